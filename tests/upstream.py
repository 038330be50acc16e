"""Runs llama-server's own tests against it and against spectune, and counts the outcomes.

    cd tests && LLAMA_SERVER=PATH LLAMA_SOURCE=FOLDER python -m upstream [PYTEST'S OPTIONS]

A generated model stands in for their small story models, so the words of an answer are not checked.
A test that llama-server then fails needs its own model.
"""

import os
import re
import string
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path

import pytest

from support import tiny, vision
from support.daemon import free_port

PROGRAMS = {"peer": os.environ["LLAMA_SERVER"], "own": str(Path(sys.prefix, "bin/spectune"))}
MISSING = {
    "Embeddings and reranking": "test_embedding.py test_rerank.py test_systemone.py",
    "Audio": "test_compat_oai_speech.py test_realtime.py test_compat_oai_transcription.py",
    "LoRA": "test_lora.py",
    "Several models, and sleeping": "test_router.py test_sleep.py",
    "Tools that the server runs": "test_mcp_servers.py test_proxy.py test_tools_builtin.py",
    "Context shift": "test_ctx_shift.py",
    "Vertex AI's routes": "test_compat_gcp.py",
}
"""By feature, the files that are not run."""
LISTED = {
    "Tools that the server runs": "tools_drive_by tools_refuse cors_proxy defaults_to_localhost",
    "Embeddings and reranking": "vision_embeddings",
    "Context shift": "cancel_request",
    "Several models, and sleeping": "models_sse",
    "Other features": "chat_template$ assistant_prefill vllm_compat verbose_debug stream_resume "
    "test_synth with_and_without_draft post_backend_sampling",
    "The log": "clear_and_restore",
    "Shared context": "server_props server_slots context_size_exceeded",
    "Origins": "cors_options cors_origins_localhost cross_site_navigation",
    "Shapes": "test_chat_completion$ chat_completion_stream$ completion_with_openai_library "
    "with_timings_per_token logprobs_stream n_probs_stream without_tool_call_fast "
    "messages_basic messages_streaming ignore_eos_.*logit_bias",
    "Statuses": "mutual_exclusion with_response_format grammar_rejected empty_messages "
    "metrics_disabled invalid_chat_completion_req",
    "An image with no projector": "tool_result_with_image vision_format_accepted",
    "An image's absolute path": "local_media_file",
    "Slots share their cache": "slot_restore_draft_state",
}
"""By the row of docs/clients.md that explains them, patterns for the tests that may fail."""
PASSED, FAILED, OWN_MODEL, SKIPPED = "Passed", "Failed", "Its own model", "Skipped upstream"
OUTSIDE = "Names a host on the internet"
PICTURES = "https://huggingface.co/ggml-org-dev/tinygemma3-GGUF/resolve/main/test"


def write_stand_in(path):
    letters = string.ascii_lowercase
    pairs = ["".join(each) for each in product(["▁", *letters], letters)]

    def only_text(writer):
        writer.add_array("tokenizer.ggml.suppress_tokens", [*range(3 + 128, 3 + 256)])

    return tiny.write_llama(path, words=["▁", *pairs, *tiny.FIM], extra=only_text)


def serve_pictures(folder):
    """Returns the address on this machine of stand-ins for their two pictures."""
    for seed, name in enumerate(["11_truck.png", "91_cat.png"]):
        vision.picture(seed, 32, 32).save(folder / name)
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


class Comparison:
    def __init__(self, folder):
        self.outcomes = {}
        self._folder = folder
        self._model = str(write_stand_in(folder / "stand-in.gguf"))
        self._seeing = [str(path) for path in vision.write_pair(folder, "non-causal")]
        self._pictures = serve_pictures(folder)

    def pytest_configure(self):
        import requests
        import utils

        get = requests.get
        requests.get = lambda url, **options: get(self._at_home(url), **options)
        start = utils.ServerProcess.start

        def start_with_stand_in(server, *_, **__):
            if "tinygemma3" in (server.model_hf_repo or ""):
                server.model_file, os.environ["LLAMA_ARG_MMPROJ"] = self._seeing
            elif server.model_url or "stories" not in (server.model_hf_repo or "stories"):
                pytest.fail(OWN_MODEL)
            elif server.model_file != self._seeing[0]:
                server.model_file = self._model
            if server.no_mmproj:
                os.environ.pop("LLAMA_ARG_MMPROJ", None)
            server.model_hf_repo, server.model_hf_file = None, None
            if server.model_draft_hf_repo:
                server.model_draft, server.model_draft_hf_repo = self._model, None
            server.n_threads = server.n_threads or 1
            start(server, 60)

        utils.ServerProcess.start = start_with_stand_in
        utils.ServerPreset.load_all = lambda: None
        utils.download_file = lambda *_, **__: self._model
        utils.get_lan_ip = lambda _: None
        utils.match_regex = lambda *_: True

    def _at_home(self, url):
        return url.replace(PICTURES, self._pictures)

    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize("program", PROGRAMS, indirect=True)

    def pytest_collection_modifyitems(self, items):
        for item in items:
            for feature in (e for e, files in MISSING.items() if item.path.name in files.split()):
                self.outcomes[_test_of(item)] = feature
            if "https://" in str(item.callspec.params.get("image_url")):
                self.outcomes[_test_of(item)] = OUTSIDE
            if item.get_closest_marker("slow") or item.get_closest_marker("heavy"):
                self.outcomes.setdefault(_test_of(item), OWN_MODEL)
        items[:] = sorted(items, key=lambda item: item.callspec.params["program"] == "own")

    @pytest.fixture(autouse=True)
    def program(self, request, monkeypatch, tmp_path):
        monkeypatch.setenv("LLAMA_SERVER_BIN_PATH", PROGRAMS[request.param])
        monkeypatch.setenv("SPECTUNE_STATE_DIR", str(tmp_path))
        monkeypatch.setenv("LLAMA_CACHE", str(self._folder))
        os.environ.pop("LLAMA_ARG_MMPROJ", None)
        if address_of := getattr(request.module, "get_img_url", None):
            monkeypatch.setattr(
                request.module, "get_img_url", lambda name: self._at_home(address_of(name))
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if _test_of(item) in self.outcomes:
            pytest.skip()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report, is_own = (yield), item.callspec.params["program"] == "own"
        if report.skipped:
            self.outcomes.setdefault(_test_of(item), SKIPPED)
        elif report.failed:
            outcome = self.outcomes[_test_of(item)] = _reason_for(item) if is_own else OWN_MODEL
            report.outcome = "failed" if outcome == FAILED else "passed"
        elif is_own and report.when == "call":
            self.outcomes[_test_of(item)] = PASSED
        return report


def _reason_for(item):
    rows = (row for row, p in LISTED.items() if re.search(p.replace(" ", "|"), item.originalname))
    return next(rows, FAILED)


def _test_of(item):
    """Its name without the program, which is its first or last parameter."""
    program = item.callspec.params["program"]
    return re.sub(rf"(?<=\[){program}\b|\b{program}(?=]$)", "", item.nodeid, count=1)


def main():
    os.chdir(Path(os.environ["LLAMA_SOURCE"], "tools/server/tests"))
    os.environ["LLAMA_SERVER_TEST_PORT_BASE"] = str(free_port())
    with tempfile.TemporaryDirectory() as folder:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
        subprocess.run([*install, "requests", "websockets", "wget"], check=True)
        sys.path += [folder, str(Path.cwd())]
        comparison = Comparison(Path(folder))
        status = pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]], [comparison])
    for outcome, count in Counter(comparison.outcomes.values()).most_common():
        print(f"| {outcome} | {count} |")
    return status


if __name__ == "__main__":
    sys.exit(main())
