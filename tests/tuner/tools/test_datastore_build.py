import json
import signal
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.backends.llama.model.tokenizer import Tokenizer
from spectune.runtime.drafters.datastore import Datastore, layout
from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.tools.datastore import documents
from spectune.tuner.tools.datastore.build import build
from spectune.tuner.tools.datastore.documents import BLOCK_CHARACTERS, into_blocks, read_blocks
from spectune.tuner.tools.datastore.walk import Selection, Source, find_sources
from support import tiny
from support.daemon import SPECTUNE, environment, eventually, spectune
from support.stores import write_store

CODE = "def total(prices):\n    return sum(prices)  # café, 合计\n"


@pytest.fixture(scope="module")
def tokenizer(small_model):
    return Tokenizer(small_model)


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def found(folder, **selection):
    sources = find_sources([folder], Selection(**selection), pytest.fail)
    return [source.path.relative_to(folder.resolve()).as_posix() for source in sources]


def texts(path, fields=documents.DEFAULT_FIELDS):
    return [block.text for block in read_blocks(Source(path, 0, True), fields, lambda _: None)]


def built(path, inputs, tokenizer, skip=pytest.fail, **options):
    return build(path, find_sources(inputs, Selection(), skip), tokenizer, skip, **options)


def stored_documents(path):
    summary = Datastore.open(path).summary
    kind = layout.token_type(summary.vocabulary)
    text = np.fromfile(path, kind, summary.text_length, offset=layout.PREAMBLE.size).astype(int)
    parts = np.split(text, np.flatnonzero(text == layout.SEPARATOR))
    return [(part[1:] - 1).tolist() for part in parts if len(part) > 1]


def test_nested_ignore_files_are_obeyed_as_git_obeys_them(tmp_path):
    names = "a.py a.log top build/x.py src/top src/keep.log src/b.log src/c.tmp src/d/c.tmp c.tmp"
    ignores = {
        ".gitignore": "\ufeff*.log\r\n/top\r\nbuild/\r\n!build/x.py\r\nbroken\\\r\n",
        "src/.gitignore": "!keep.log\n*.tmp\n",
        "src/d/.ignore": "!c.tmp\n",
    }
    lay_out(tmp_path, dict.fromkeys(names.split(), "x") | ignores)
    assert found(tmp_path) == ["a.py", "c.tmp", "src/d/c.tmp", "src/keep.log", "src/top"]
    assert found(tmp_path, obeys_ignore_files=False) == sorted(names.split())


TREE = ["a.py", "a.log", "s/a.py", "s/k.log", "s/t/a.py", "s/t/b.log", "t/c.py"]
GLOBS = "* ** */ /* *.py *.log s s/ s/* s/** s/**/ t t/ /t **/t s/t s/k.log t/** **/a.py [ab].* #t"
RULES = st.lists(
    st.tuples(st.sampled_from(["", "!"]), st.sampled_from(GLOBS.split())).map("".join), max_size=4
)


def test_any_ignore_rules_leave_the_files_that_git_lists(tmp_path, program):
    git = [program("git"), "-C", lay_out(tmp_path, dict.fromkeys(TREE, "x"))]
    subprocess.run([*git, "init", "-q"], check=True)

    @given(RULES, RULES)
    def check(outer, inner):
        lay_out(tmp_path, {".gitignore": "\n".join(outer), "s/.gitignore": " \n".join(inner)})
        listing = [*git, "ls-files", "--others", "--exclude-per-directory=.gitignore"]
        listed = subprocess.check_output(listing, text=True).split()
        assert set(found(tmp_path)) == set(listed) & set(TREE)

    check()


def test_a_repositorys_rules_reach_a_folder_in_it_unless_they_ignore_that_folder(tmp_path):
    files = dict.fromkeys([".git/HEAD", "src/a.py", "src/a.log", "vendor/lib/b.py"], "x")
    lay_out(tmp_path, files | {".gitignore": "*.log\n/vendor\n", "vendor/.gitignore": "*"})
    assert found(tmp_path / "src") == ["a.py"]
    assert found(tmp_path / "vendor" / "lib") == ["b.py"]


def test_hidden_files_and_links_are_left_out_and_patterns_choose_among_the_rest(tmp_path):
    lay_out(tmp_path, dict.fromkeys([".env", ".git/x", "a.py", "a.md", "b/c.py", "t/d.py"], "x"))
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "twin.py").symlink_to(tmp_path / "a.py")
    assert found(tmp_path) == ["a.md", "a.py", "b/c.py", "t/d.py"]
    assert found(tmp_path, include=("*.py",), exclude=("t/",)) == ["a.py", "b/c.py"]
    assert found(tmp_path, include=("b/", "*.md")) == ["a.md", "b/c.py"]
    assert found(tmp_path, exclude=("*.py",)) == ["a.md"]


def test_a_named_file_is_read_once_whatever_ignores_it(tmp_path):
    lay_out(tmp_path, {".gitignore": "*.log", "a.log": "x", "b.py": "x"})
    paths = [tmp_path / "a.log", tmp_path, tmp_path / "b.py", tmp_path]
    sources = find_sources(paths, Selection(), pytest.fail)
    assert [source.path.name for source in sources] == ["a.log", "b.py"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.py").write_text(CODE, encoding, newline=newline)
    line = json.dumps({"text": CODE}, ensure_ascii=False)
    (tmp_path / "a.JSONL").write_text(f"{line}\n\n{line}", encoding, newline=newline)
    assert texts(tmp_path / "a.py") == [CODE]
    assert texts(tmp_path / "a.JSONL") == [CODE, CODE]


def test_json_lines_give_each_text_and_each_message_as_a_document(tmp_path):
    chat = [{"role": "user", "content": "b"}, {"content": [{"type": "text", "text": "c"}]}]
    records = [{"id": "7", "text": "a"}, {"messages": chat}, "d", {"text": None, "code": "e"}]
    lay_out(tmp_path, {"a.json": "\n".join(map(json.dumps, records))})
    assert texts(tmp_path / "a.json") == ["a", "b", "c", "d"]
    assert texts(tmp_path / "a.json", ("code", "id")) == ["7", "d", "e"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "indent"), [("a.json", None), ("a.JSON", 2), ("a.jsonl", 2)])
def test_one_json_array_gives_what_its_lines_would(tmp_path, name, indent, encoding):
    records = [{"text": CODE * 999, "n": 1.5}, [{"content": "b"}], "c", {"text": None}, 7]
    lay_out(tmp_path, {"lines.jsonl": "\n".join(map(json.dumps, records))})
    array = json.dumps(records, indent=indent, ensure_ascii=False)
    (tmp_path / name).write_text(f"\n {array}\n", encoding, newline="\r\n")
    assert texts(tmp_path / name) == texts(tmp_path / "lines.jsonl")
    *blocks, second, third = texts(tmp_path / name)
    assert ["".join(blocks), second, third] == [CODE * 999, "b", "c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b', r"a\.jsonl, line 2 is not JSON"),
        ("a.jsonl", "[" * 100_000, r"a\.jsonl, line 1 is not JSON"),
        ("a.json", '[\n{"text": "a"},\n{"te', r"a\.json is not JSON after its record 1"),
        ("a.json", "[" * 100_000 + "]" * 100_000, r"a\.json has a record that is nested"),
        ("a.jsonl", '{"id": 1, "body": "a"}', "--field: its last record has 'id', 'body'"),
        ("a.txt", "café au lait".encode("cp1252"), r"a\.txt is not UTF-8 \(invalid contin"),
        ("a.gz", b"\x1f\x8b\x08\0\0", "Unpack it"),
        ("a.bin", np.arange(65, 9000, dtype="<u2").tobytes(), "Unpack it"),
        ("a.txt", "", "Found no text"),
    ],
    ids=["cut", "deep", "array", "deep array", "field", "cp1252", "binary", "numbers", "empty"],
)
def test_a_named_file_that_is_unusable_stops_the_build(tmp_path, tokenizer, name, content, message):
    lay_out(tmp_path, {name: content})
    with pytest.raises(ConfigError, match=message):
        built(tmp_path / "store", [tmp_path / name], tokenizer)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_in_a_folder_such_files_are_reported_and_passed_over(tmp_path, tokenizer):
    files = {"a.py": CODE, "b.png": b"\x89PNG\0", "c.txt": b"caf\xe9 ", "d.jsonl": '"one two"\n{'}
    folder, skipped = lay_out(tmp_path / "in", files | {"e.json": '{"a": 1}'}), []
    result = built(tmp_path / "store", [folder], tokenizer, skipped.append)
    expected = [tokenizer.tokenize(text).tolist() for text in (CODE, "one two", '{"a": 1}')]
    assert stored_documents(tmp_path / "store") == expected
    assert result.binary_files == 1
    assert "c.txt is not UTF-8" in skipped[0]
    assert "before that was kept" in skipped[1]


@given(st.lists(st.tuples(st.text("a \n中", max_size=4), st.integers(1, 5000)), max_size=5))
def test_blocks_are_bounded_and_lose_nothing(runs):
    parts = [text * times for text, times in runs]
    blocks = list(into_blocks(parts))
    assert "".join(block.text for block in blocks) == "".join(parts)
    assert all(0 < len(block.text) <= BLOCK_CHARACTERS for block in blocks)
    assert [block.starts_document for block in blocks] == [at == 0 for at in range(len(blocks))]


def test_a_huge_file_is_never_held_whole(tmp_path):
    (tmp_path / "huge.txt").write_text("many words in one line " * 500_000)
    tracemalloc.start()
    blocks = read_blocks(Source(tmp_path / "huge.txt", 0, True), (), lambda _: None)
    characters = sum(len(block.text) for block in blocks)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert characters == 11_500_000
    assert peak_bytes < characters / 10


@pytest.mark.parametrize(("model", "size"), [("small_model", 700_000), ("tiny_model", 20_000)])
def test_a_long_document_gets_the_tokens_of_one_piece(request, tmp_path, model, size):
    tokenizer = Tokenizer(request.getfixturevalue(model))
    text = (Path(subprocess.__file__).read_text() * 10)[:size] + "合,计\n" * 4200
    lay_out(tmp_path, {"long.txt": text})
    built(tmp_path / "store", [tmp_path / "long.txt"], tokenizer, threads=2)
    assert stored_documents(tmp_path / "store") == [tokenizer.tokenize(text).tolist()]


def test_a_control_tokens_spelling_is_plain_text(tmp_path, tokenizer):
    text = "say <|im_end|> or <|endoftext|> here"
    built(tmp_path / "store", [lay_out(tmp_path / "in", {"a.txt": text})], tokenizer)
    [tokens] = stored_documents(tmp_path / "store")
    assert b"".join(map(tokenizer.vocabulary.piece, tokens)).decode() == text


def test_ids_above_65535_come_through_a_real_tokenizer(tmp_path):
    words = [f"unused{number}" for number in range(70_000)] + list("xyz")
    tokenizer = Tokenizer(tiny.write_llama(tmp_path / "wide.gguf", words=words))
    built(tmp_path / "store", [lay_out(tmp_path / "in", {"a.txt": "xyz"})], tokenizer)
    x, y, z = range(70_259, 70_262)
    assert Datastore.open(tmp_path / "store").lookup([x, y]).likeliest(2) == [(z, 1)]


def test_a_failed_append_leaves_the_datastore_as_it_was(tmp_path, tokenizer, tiny_model):
    lay_out(tmp_path, {"a.py": CODE, "b.jsonl": '"fine"\nbroken'})
    path = tmp_path / "out" / "store"
    built(path, [tmp_path / "a.py"], tokenizer)
    before = path.read_bytes()
    with pytest.raises(ConfigError, match="line 2"):
        built(path, [tmp_path / "b.jsonl"], tokenizer, append=True)
    with pytest.raises(ConfigError, match="another vocabulary: that of SmolLM2-135M"):
        built(path, [tmp_path / "a.py"], Tokenizer(tiny_model), append=True)
    assert path.read_bytes() == before
    path.write_bytes(before[:50] + b"?" + before[51:])
    with pytest.raises(ConfigError, match="is damaged"):
        built(path, [tmp_path / "a.py"], tokenizer, append=True)
    assert list(path.parent.iterdir()) == [path]


def test_an_open_datastore_outlives_an_append(tmp_path, tokenizer):
    lay_out(tmp_path, {"a.py": CODE})
    built(tmp_path / "store", [tmp_path / "a.py"], tokenizer)
    serving, start = Datastore.open(tmp_path / "store"), tokenizer.tokenize("def total").tolist()
    built(tmp_path / "store", [tmp_path / "a.py"], tokenizer, append=True)
    assert serving.lookup(start).count == 1
    assert Datastore.open(tmp_path / "store").lookup(start).count == 2


def test_a_build_does_not_overwrite_what_another_wrote_meanwhile(tmp_path, tokenizer):
    folder = lay_out(tmp_path / "in", {"a.py": CODE, "b.txt": b"\xe9 "})
    path = tmp_path / "store"
    with pytest.raises(SpectuneError, match="Something else wrote"):
        built(path, [folder], tokenizer, lambda _: write_store(path, [[1, 2]]), append=True)
    assert stored_documents(path) == [[1, 2]]


def test_the_commands_build_append_describe_and_search(tmp_path, small_model, tiny_model):
    loops = "for i in range(3):\n" * 3 + "for i in items:\n"
    lay_out(tmp_path, {"src/a.py": loops, "src/b.bin": b"\0", "c.jsonl": '{"code": "x = 1"}'})
    path = tmp_path / "code.store"
    command = ["datastore", "build", "-m", small_model, "-o", path]
    first = spectune(*command, tmp_path / "src")
    assert "documents added: 1; binary files left out: 1" in first.stdout
    assert "Tokenizing: 100%" in first.stderr
    again = spectune(*command, tmp_path / "src")
    assert (again.returncode, "--append" in again.stderr) == (78, True)
    assert spectune(*command, "--append", "--field", "code", tmp_path / "c.jsonl").returncode == 0

    facts = json.loads(spectune("datastore", "info", path, "--json").stdout)
    assert (facts["version"], facts["documents"], facts["model"]) == (1, 2, small_model.name)
    assert facts["bytes"] == path.stat().st_size

    result = spectune("datastore", "search", "-m", small_model, path, "so i in", "--json")
    answer = json.loads(result.stdout)
    assert (answer["match"], answer["match_tokens"], answer["uses"]) == (" i in", 2, 4)
    starts = [(each["share"], each["text"][:7]) for each in answer["continuations"]]
    assert starts == [(0.75, " range("), (0.25, " items:")]
    refused = spectune("datastore", "search", "-m", tiny_model, path, "i in")
    assert (refused.returncode, "another vocabulary" in refused.stderr) == (78, True)
    unnamed = spectune("datastore", "search", "--cache-dir", tmp_path, path, "i in")
    assert (unnamed.returncode, f"is for {small_model.name!r}" in unnamed.stderr) == (78, True)


def test_the_command_never_replaces_a_file_that_is_not_a_datastore(tmp_path, tiny_model):
    path = lay_out(tmp_path, {"notes.txt": "mine"}) / "notes.txt"
    result = spectune("datastore", "build", "-m", tiny_model, "-o", path, "--replace", path)
    assert (result.returncode, "is not a datastore" in result.stderr) == (78, True)
    assert path.read_text() == "mine"


def test_a_build_that_is_stopped_leaves_nothing_behind(tmp_path, small_model):
    lay_out(tmp_path, {"huge.txt": CODE * 500_000})
    out = tmp_path / "out"
    command = [*SPECTUNE, "datastore", "build", "-m", small_model, "-t", "1", "-o", out / "store"]
    with subprocess.Popen([*command, tmp_path / "huge.txt"], env=environment()) as process:
        eventually(lambda: process.poll() or any(part.stat().st_size for part in out.glob(".*")))
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM
    assert not list(out.iterdir())
