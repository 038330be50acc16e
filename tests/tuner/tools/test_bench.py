"""`bench`, `record`, `replay` and `calibrate`."""

import json
import re

import pytest
import rich

from spectune.runtime.errors import ConfigError
from spectune.tuner.tools.bench.contender import SERVE, Contender, Result
from spectune.tuner.tools.bench.display import render
from spectune.tuner.tools.bench.probe import Work
from spectune.tuner.tools.bench.prompts import Prompt, read_prompts
from spectune.tuner.tools.bench.race import Race, RaceRound
from spectune.tuner.tools.bench.results import tally
from spectune.tuner.tools.traces import CostTable, read_costs, read_traces
from support.commands import invoke
from support.daemon import free_port, spectune
from support.families import write_qwen
from support.traces import RECORDED


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text(
        "Count to twenty.\n\nName three rivers.\nCount to twenty.\n"
    )
    return tmp_path / "prompts.txt"


def race_of(has_draft_model, **timings):
    """Each contender's (first token, end) seconds for 100 tokens of one prompt."""
    fixed = {"prompt": 0, "task": "chat", "tokens": 100, "drafted_tokens": 0, "accepted_tokens": 0}
    names = {name.replace("_", "-"): each for name, each in timings.items()}
    return Race(
        contenders=[
            Contender(name=n, command=[], has_draft_model=has_draft_model and n != "target-only")
            for n in names
        ],
        prompts=[Prompt(prompt="a", task="chat")],
        max_tokens=100,
        temperature=0,
        results=[
            Result(
                contender=n, text=n, first_token_seconds=a, seconds=b, peak_memory_bytes=1, **fixed
            )
            for n, (a, b) in names.items()
        ],
    )


@pytest.mark.parametrize(("has_draft_model", "peer_speedup"), [(True, 2.0), (False, 2.5)])
def test_a_draft_models_prefill_counts_before_the_first_token_or_after(
    has_draft_model, peer_speedup
):
    race = race_of(has_draft_model, target_only=(10, 20), tuned=(10, 15), peer=(11, 15))
    standings = tally(race).contenders
    assert standings["tuned"].clocks["decode"]["all"].speedup.value == 2
    assert standings["peer"].clocks["decode"]["chat"].speedup.value == peer_speedup
    assert standings["peer"].clocks["with_prefill"]["all"].tokens_per_second == 100 / 15
    assert [each.same_text for each in standings.values()] == [1, 0, 0]


def test_a_prefill_so_noisy_that_no_time_is_left_gives_no_figure(capsys):
    standings = tally(race_of(True, target_only=(30, 32), tuned=(25, 27)))
    clocks = json.loads(standings.model_dump_json())["contenders"]["tuned"]["clocks"]
    assert clocks["decode"]["all"]["speedup"]["value"] is None
    assert clocks["from_first_token"]["all"]["speedup"]["value"] == 1
    rich.print(render(standings))
    assert "too noisy" in capsys.readouterr().out


def test_a_race_takes_turns_saves_each_row_and_resumes(tmp_path, tiny_model, prompts):
    flags = ["-m", tiny_model, "-md", tiny_model, "--prompts", prompts, "-o", tmp_path / "race"]
    flags += ["--fixed", "3,0"]
    table = spectune("bench", *flags, "--max-tokens", 12, "--epsilon", 0.3)
    assert "same text" in table.stdout
    assert "█" in table.stdout
    saved = json.loads((tmp_path / "race" / "race.json").read_text())
    order = [each["contender"] for each in saved["results"]]
    assert order == ["target-only", "n3-p0", "tuned", "n3-p0", "tuned", "target-only"]

    del saved["results"][4:]
    (tmp_path / "race" / "race.json").write_text(json.dumps(saved))
    resumed = spectune("bench", *flags, "--max-tokens", 12, "--epsilon", 0.3, "--json")
    results = json.loads((tmp_path / "race" / "race.json").read_text())["results"]
    assert (results[:4], len(results)) == (saved["results"], 6)
    contenders = json.loads(resumed.stdout)["contenders"]
    assert [each["same_text"] for each in contenders.values()] == [2, 2, 2]
    assert "--epsilon" in contenders["tuned"]["command"]
    assert "other max_tokens" in spectune("bench", *flags, "--epsilon", 0.3).stderr


def test_a_line_of_prompts_may_be_a_whole_request(tmp_path, tiny_model):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "fixed"}}}
    turns = [{"role": role, "content": "w1 w2"} for role in ("user", "assistant", "user")]
    lines = [
        {"prompt": "w1 w2", "ignore_eos": True},
        {"prompt": "w1 w2", "ignore_eos": True, "system": "w3 " * 20, "max_tokens": 3},
        {"messages": turns, "response_format": schema},
    ]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["-m", tiny_model, "--prompts", tmp_path / "prompts.jsonl", "-o", tmp_path / "race"]
    assert spectune("bench", *flags, "--max-tokens", 12, "--only", "target-only").returncode == 0
    plain, own, bound = json.loads((tmp_path / "race" / "race.json").read_text())["results"]
    assert (plain["tokens"], own["tokens"]) == (12, 3)
    assert own["prompt_tokens"] > plain["prompt_tokens"] + 20
    assert bound["text"] == '"fixed"'


def test_a_race_saved_in_format_1_resumes(tmp_path, tiny_model, prompts):
    shared = [*SERVE, "-m", str(tiny_model), "-c", "256", "-t", "1", "-ub", "512", "-ngl", "0"]
    commands = {
        name: [*shared, "-fa", "off", "--repack", *own, "--state-dir", f"{tmp_path}/state/{name}"]
        for name, own in [("target-only", ["--no-tune"]), ("tuned", [])]
    }
    (result,) = race_of(False, target_only=(1, 2)).model_dump()["results"]
    saved = {
        "version": 1,
        "contenders": [
            {"name": name, "command": command, "has_draft_model": False}
            for name, command in commands.items()
        ],
        "prompts": [each.model_dump() for each in read_prompts(prompts)],
        "max_tokens": 4,
        "temperature": 0,
        "results": [result],
    }
    (tmp_path / "race.json").write_text(json.dumps(saved))
    flags = ["-m", tiny_model, "-c", 256, "-t", 1, "-ngl", 0, "--prompts", prompts, "-o", tmp_path]
    assert "other clients" in spectune("bench", *flags, "--max-tokens", 4, "--clients", 2).stderr
    resumed = spectune("bench", *flags, "--max-tokens", 4)
    assert resumed.returncode == 0, resumed.stderr
    results = json.loads((tmp_path / "race.json").read_text())["results"]
    assert (results[0], len(results)) == (result, 4)


def test_under_load_the_speed_is_all_tokens_over_the_time_until_the_last_answer(capsys):
    race = race_of(False, target_only=(1, 2), tuned=(1, 2))
    work = {"suffix": Work(drafted_tokens=40, accepted_tokens=30, seconds=0.1)}
    race.clients, race.heats = (
        2,
        [
            RaceRound(contender=name, first_prompt=first, tokens=200, seconds=seconds, **found)
            for name, first, seconds, found in [
                ("target-only", 0, 4, {}),
                ("tuned", 2, 3, {"drafters": work, "worst_latency_seconds": {"/health": 0.07}}),
                ("tuned", 0, 2, {"drafters": work, "worst_latency_seconds": {"/health": 0.01}}),
                ("target-only", 2, 6, {}),
            ]
        ],
    )
    standings = tally(race)
    tuned = standings.contenders["tuned"]
    total = tuned.clocks["with_prefill"]["all"]
    assert total.tokens_per_second == 80
    assert [value for _, value in total.speedup] == pytest.approx([2, 2, 2])
    assert tuned.worst_latency_seconds == {"/health": 0.07}
    assert tuned.drafters["suffix"].time_share == pytest.approx(0.04)
    rich.print(render(standings))
    assert re.search(r"70 ms.*tuned +suffix +80 +75% +2.50 +4.0%", capsys.readouterr().out, re.S)


def test_clients_race_in_full_heats_and_every_contender_gets_the_settings(tmp_path, tiny_model):
    (tmp_path / "prompts").write_text("".join(f"Count to {n}.\n" for n in range(5)))
    flags = ["-m", tiny_model, "-md", tiny_model, "-t", 1, "--prompts", tmp_path / "prompts"]
    flags += ["--max-tokens", 12, "-cram", 7, "--fixed", "3,0", "-o", tmp_path, "--json"]
    assert "6 clients need as many prompts" in spectune("bench", *flags, "--clients", 6).stderr
    raced = spectune("bench", *flags, "--clients", 2)
    assert "first 4 of 5" in raced.stderr
    heats = json.loads((tmp_path / "race.json").read_text())["heats"]
    order = ["target-only", "n3-p0", "tuned", "n3-p0", "tuned", "target-only"]
    assert [each["contender"] for each in heats] == order
    contenders = json.loads(raced.stdout)["contenders"]
    for each in contenders.values():
        assert "-np 2 --cache-ram 7" in " ".join(each["command"])
        assert each["worst_latency_seconds"].keys() == {"/health", "/metrics"}
        accepted = sum(work["accepted_tokens"] for work in each["drafters"].values())
        assert accepted == each["accepted_tokens"]
    assert contenders["n3-p0"]["drafters"]["model"]["accepted_tokens"] > 0


def test_an_mtp_head_races_as_a_draft_model_does(tmp_path):
    target = write_qwen(tmp_path / "target.gguf", head=True)
    (tmp_path / "one").write_text("Count.")
    flags = ["-m", target, "-t", 1, "--prompts", tmp_path / "one", "--max-tokens", 8, "--alone"]
    raced = spectune("bench", *flags, "-o", tmp_path, "--json")
    contenders = json.loads(raced.stdout)["contenders"]
    assert list(contenders) == ["target-only", "n3-p0", "n3-p0+ngram3x7", "tuned-alone", "tuned"]
    assert contenders["n3-p0+ngram3x7"]["same_text"] == 1
    assert (contenders["target-only"]["drafted_tokens"], contenders["n3-p0"]["same_text"]) == (0, 1)
    assert contenders["n3-p0"]["drafters"]["model"]["drafted_tokens"] > 0
    assert "model" not in contenders["tuned-alone"]["drafters"]


def test_workers_cannot_be_raced():
    refused = invoke("bench", "--rpc", f"127.0.0.1:{free_port()}").exception
    assert "one daemon at a time" in str(refused)


@pytest.mark.parametrize("clients", [1, 2])
def test_a_real_llama_server_can_join_a_race(tmp_path, llama_server, small_model, prompts, clients):
    flags = ["-m", small_model, "--prompts", prompts, "--max-tokens", 8, "-o", tmp_path, "--json"]
    flags += ["--clients", clients, "-c", 1024, "-t", 1, "-ctk", "f32"]
    raced = spectune("bench", *flags, "--peer", llama_server, "--peer-flags", "-fa off")
    peer = json.loads(raced.stdout)["contenders"]["peer"]
    assert peer["same_text"] == 2
    assert "--cache-type-k" in peer["command"]
    assert ("--kv-unified" in peer["command"]) == (clients > 1)


def test_what_is_recorded_can_be_replayed(tmp_path, small_model, prompts):
    traces, costs = tmp_path / "traces.jsonl", tmp_path / "costs.json"
    flags = ["-m", small_model, "-md", small_model, "--prompts", prompts, "--state-dir", tmp_path]
    sizes = ["--max-tokens", 20, "--rounds", 1, "--depth", 8]
    assert spectune("record", *flags, *sizes, "--traces", traces, "--costs", costs).returncode == 0
    for trace in read_traces(traces):
        rows = zip(trace.draft_tokens, trace.output_tokens, trace.draft_confidence, strict=True)
        assert {draft == target for draft, target, share in rows if share > 0.65} == {True}
    assert read_costs(costs).draft_ms.keys() == read_costs(costs).verify_ms.keys()
    replayed = json.loads(spectune("replay", traces, "--costs", costs, "--json").stdout)
    assert replayed["tuned"].keys() == replayed["best_fixed"].keys() == {"all", "default"}
    assert "exists already" in spectune("record", *flags, "--traces", traces).stderr


def test_a_cost_table_is_linear_between_and_beyond_its_widths():
    table = CostTable(
        verify_ms={1: 10, 5: 30}, draft_ms={1: 1, 32: 9}, draft_prefill_ms_per_token=2
    )
    assert [table.verify_seconds(width) for width in (1, 3, 9)] == [0.01, 0.02, 0.05]
    assert [table.draft_seconds(width) for width in (32, 50)] == [0.009, 0.1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2: Invalid JSON"),
        ('{"prompt_tokens": [1]}', "line 2: output_tokens"),
        ('{"prompt_tokens": [1], "output_tokens": [1, 2], "draft_tokens": [1]}', "one entry"),
        ('{"version": 2, "prompt_tokens": [1], "output_tokens": [1]}', "line 2: version"),
    ],
)
def test_a_bad_trace_is_named_by_its_line(tmp_path, line, message):
    (tmp_path / "traces.jsonl").write_text(RECORDED.read_text().partition("\n")[0] + f"\n{line}\n")
    with pytest.raises(ConfigError, match=message):
        read_traces(tmp_path / "traces.jsonl")


@pytest.mark.parametrize(
    "data",
    [
        b'\xef\xbb\xbf{"prompt": "caf\xc3\xa9"}\r\n\r\n{"prompt": "b", "source": 1}',
        "café\r\nb\r\n".encode("utf-16"),
        '[\n  { "prompt": "café" },\n  { "prompt": "b" }\n]'.encode(),
        "  café\rb\rcafé\r".encode(),
    ],
)
def test_prompts_are_read_however_the_file_was_saved(tmp_path, data):
    (tmp_path / "prompts").write_bytes(data)
    assert [each.prompt for each in read_prompts(tmp_path / "prompts")] == ["café", "b"]


def test_serve_uses_the_calibration_for_whatever_the_user_has_not_set(tmp_path, tiny_model, serve):
    state_dir = tmp_path / "state"
    calibrated = spectune("calibrate", "-m", tiny_model, "--state-dir", state_dir, "--rounds", 2)
    assert "tried" in calibrated.stdout
    (file,) = state_dir.glob("calibration-*.json")
    kernels = {"threads": 1, "flash_attn": "on", "repack": False}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"kernels": kernels}))
    for flags, changes in ([], {}), (["-fa", "off", "-t", 2], {"flash_attn": "off", "threads": 2}):
        lines = map(json.loads, serve("-m", tiny_model, *flags).log.splitlines())
        loaded = next(line for line in lines if line["event"] == "target loaded")
        assert (kernels | changes).items() <= loaded.items()
