"""Whether real agents complete a tool round trip against a running daemon, and lm-eval a task.

Run it with `.venv/bin/python benchmarks/clients.py URL [NAME ...]`, with `codex`, `claude`,
`opencode` and `lm_eval` on PATH. The two SDKs run in the Python beside `lm_eval`. Each agent must
read a file and repeat its secret word, so the model must be one that calls tools. It runs with its
default prompt, tools and permissions, in a new home, with telemetry and updates off.
"""

import argparse
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

WORDS = ("walnut", "lantern", "harbour", "violin", "copper", "orchard")
QUESTIONS = [
    ("The capital of France is", ["Paris", "banana", "seven"]),
    ("One, two, three, four,", ["five", "river", "blue"]),
    ("The opposite of hot is", ["cold", "table", "Monday"]),
    ("Roses are red, violets are", ["blue", "engine", "twelve"]),
]
AGENTS_SDK = """
import sys
from pathlib import Path
from agents import Agent, Runner, function_tool

@function_tool
def read_file(path: str) -> str:
    "Reads a text file."
    return Path(Path(path).name).read_text()

agent = Agent(name="reader", model=sys.argv[1], tools=[read_file])
print(Runner.run_sync(agent, sys.argv[2]).final_output)
"""
PYDANTIC_AI = """
import sys
from pathlib import Path
from pydantic_ai import Agent

def read_file(path: str) -> str:
    "Reads a text file."
    return Path(Path(path).name).read_text()

print(Agent(f"openai:{sys.argv[1]}", tools=[read_file]).run_sync(sys.argv[2]).output)
"""


@dataclass(frozen=True)
class Trial:
    url: str
    model: str
    context: int
    folder: Path
    seconds: int
    secret: str

    def task(self, how: str) -> str:
        return f"{how}, and then tell me the secret word that is in it."


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    passes: Callable[[str], bool] | None = None
    """Given what it printed. By default, if that holds the secret word."""


def codex(trial: Trial) -> Launch:
    settings = {
        "model_provider": "spectune",
        "model_providers.spectune.name": "spectune",
        "model_providers.spectune.base_url": f"{trial.url}/v1",
        "model_context_window": trial.context,
        "analytics.enabled": False,
        "feedback.enabled": False,
        "check_for_update_on_startup": False,
        "features.plugins": False,
    }
    flags = [f"--config={name}={json.dumps(value)}" for name, value in settings.items()]
    task = trial.task("Run the command `cat secret.txt` to read that file")
    return Launch(["codex", "exec", "--skip-git-repo-check", "-m", trial.model, *flags, task])


def claude(trial: Trial) -> Launch:
    env = {
        "ANTHROPIC_BASE_URL": trial.url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "ANTHROPIC_MODEL": trial.model,
        "API_TIMEOUT_MS": str(1000 * trial.seconds),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    task = trial.task(f"Use the Read tool on the file {trial.folder / 'secret.txt'}")
    return Launch(["claude", "-p", task], env)


def opencode(trial: Trial) -> Launch:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{trial.url}/v1"},
        "models": {trial.model: {}},
    }
    config = {"provider": {"spectune": provider}, "autoupdate": False, "share": "disabled"}
    env = {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_DISABLE_MODELS_FETCH": "1"}
    task = trial.task(f"Use the read tool on the file {trial.folder / 'secret.txt'}")
    model = f"spectune/{trial.model}"
    return Launch(["opencode", "run", "--title", "secret", "-m", model, task], env)


def sdk(program: str, trial: Trial) -> Launch:
    python = Path(shutil.which("lm_eval") or sys.executable).resolve().with_name("python")
    env = {
        "OPENAI_BASE_URL": f"{trial.url}/v1",
        "OPENAI_API_KEY": "unused",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }
    task = trial.task("Use the read_file tool on the file secret.txt")
    return Launch([str(python), "-c", program, trial.model, task], env)


def lm_eval(trial: Trial) -> Launch:
    data = trial.folder / "questions.jsonl"
    rows = [json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS]
    data.write_text("\n".join(rows))
    task = {
        "task": "plain_facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (trial.folder / "plain_facts.yaml").write_text(json.dumps(task))

    def is_all_right(_: str) -> bool:
        (results,) = trial.folder.glob("results*.json")
        return bool(json.loads(results.read_text())["results"]["plain_facts"]["acc,none"] == 1)

    command = ["lm_eval", "--model", "local-completions", "--batch_size", "4"]
    command += ["--model_args", f"model={trial.model},base_url={trial.url}/v1/completions"]
    command += ["--tasks", "plain_facts.yaml", "--output_path", "results.json"]
    return Launch(command, {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}, is_all_right)


CLIENTS: dict[str, Callable[[Trial], Launch]] = {
    "lm-eval": lm_eval,
    "agents-sdk": lambda trial: sdk(AGENTS_SDK, trial),
    "pydantic-ai": lambda trial: sdk(PYDANTIC_AI, trial),
    "codex": codex,
    "opencode": opencode,
    "claude": claude,
}


def attempt(launch: Launch, trial: Trial) -> str:
    """Says how it went. Any host but the daemon's is behind a proxy that takes no connection."""
    home = trial.folder.parent
    with socket.socket() as shut, (home / "out").open("w") as out, (home / "log").open("w") as log:
        shut.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{shut.getsockname()[1]}"
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "PWD": str(trial.folder)}
        env |= {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "NO_PROXY": httpx.URL(trial.url).host}
        client = subprocess.Popen(
            launch.command,
            cwd=trial.folder,
            env=env | launch.env,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=log,
            start_new_session=True,
        )
        try:
            if status := client.wait(trial.seconds):
                return f"fail: exit status {status}"
        except subprocess.TimeoutExpired:
            return "fail: out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(client.pid, signal.SIGKILL)
    printed = (home / "out").read_text()
    is_right = launch.passes(printed) if launch.passes else trial.secret in printed
    return "pass" if is_right else "fail: wrong answer"


def counts(http: httpx.Client) -> list[float]:
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    names = ("requests", "prompt_tokens", "prompt_tokens_cached", "generation_tokens")
    return [sum(s.value for s in samples if s.name == f"spectune_{name}_total") for name in names]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(CLIENTS)}")
    parser.add_argument("--seconds", type=int, default=2400, help="the time that each may take")
    parser.add_argument("--homes", default=os.environ.get("CLIENT_HOMES"), help="where they go")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CLIENTS):
        parser.error(f"no such client: {', '.join(unknown)}")
    url, failures = options.url.rstrip("/"), 0
    http = httpx.Client(base_url=url, trust_env=False, timeout=60)
    (model,) = http.get("/v1/models").raise_for_status().json()["data"]
    print("| Client | Result | Seconds | Requests | Prefilled | Cached | Generated |")
    print("|---|---|---|---|---|---|---|")
    for name in options.names or CLIENTS:
        home = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=options.homes))
        secret = secrets.choice(WORDS)
        trial = Trial(url, model["id"], model["meta"]["n_ctx"], home / "w", options.seconds, secret)
        trial.folder.mkdir()
        (trial.folder / "secret.txt").write_text(f"The secret word is {secret}.\n")
        launch, before, started = CLIENTS[name](trial), counts(http), time.monotonic()
        is_there = shutil.which(launch.command[0])
        result = attempt(launch, trial) if is_there else "fail: not on PATH"
        seconds = time.monotonic() - started
        used = [after - earlier for after, earlier in zip(counts(http), before, strict=True)]
        if result == "pass":
            shutil.rmtree(home)
        else:
            result, failures = f"{result}, see {home}", failures + 1
        cells = [name, result, *(f"{each:,.0f}" for each in (seconds, *used))]
        print(f"| {' | '.join(cells)} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
