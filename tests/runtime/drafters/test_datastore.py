import struct
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectune.runtime.drafters.datastore import MAX_MATCH_TOKENS, Datastore, layout
from spectune.runtime.drafters.datastore.stamp import Stamp
from spectune.runtime.drafters.datastore.writer import Writer
from spectune.runtime.errors import ConfigError
from support.daemon import ROOT
from support.stores import Numerals, fill, write_store

HIGHEST = 262_143
EDGES = [0, 1, 254, 255, 256, 65_534, 65_535, 65_536, 131_071, HIGHEST]
PINNED = [[5, 70_000, 7, 8], [HIGHEST, 70_000, 7, 9, 0], [5, 70_000, 7, 8, 1]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stores")


@st.composite
def corpora(draw, highest=HIGHEST):
    """Few ids and repeated phrases, so that matches of every length occur."""
    ids = st.sampled_from([each for each in EDGES if each <= highest]) | st.integers(0, highest)
    token = st.sampled_from(draw(st.lists(ids, min_size=1, max_size=4)))
    phrases = draw(st.lists(st.lists(token, min_size=1, max_size=20), min_size=1, max_size=4))
    text = st.lists(st.sampled_from(phrases), max_size=8).map(joined)
    documents = draw(st.lists(text, min_size=1, max_size=5))
    return documents, draw(text) + draw(st.lists(token | ids, max_size=1))


def joined(lists):
    return [each for part in lists for each in part]


def brute_force(documents, suffix, continuation_tokens):
    for length in range(min(len(suffix), MAX_MATCH_TOKENS), 0, -1):
        continuations = [
            document[at : at + continuation_tokens]
            for document in documents
            for at in range(length, len(document))
            if document[at - length : at] == suffix[-length:]
        ]
        if continuations:
            return length, continuations
    return 0, []


def assert_is_trie_of(node, length, continuations):
    if not continuations:
        assert node is None
        return
    counts = Counter(each[0] for each in continuations)
    ranked = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    assert (node.match_tokens, node.count) == (length, len(continuations))
    assert node.likeliest(len(ranked) + 1) == ranked
    assert node.likeliest(1) == ranked[:1]
    for token in counts:
        rest = [each[1:] for each in continuations if each[0] == token and each[1:]]
        assert_is_trie_of(node.child(token), length + 1, rest)
    for absent in {-1, 77, 65_535, HIGHEST + 1} - counts.keys():
        assert node.child(absent) is None


@pytest.mark.parametrize("highest", [254, 65_534, 65_535, HIGHEST])
@settings(max_examples=80)
@given(st.data(), st.sampled_from([7, 40, 1000]), st.integers(1, 12))
def test_lookups_equal_a_brute_force_search(folder, highest, data, chunk_tokens, depth):
    documents, suffix = data.draw(corpora(highest))
    with (folder / "store").open("w+b") as file:
        fill(Writer(file, Stamp(model="m", size=highest + 1, digest=""), chunk_tokens), documents)
    store = Datastore.open(folder / "store")
    for query in suffix, suffix[-1:], suffix[-3:], documents[0][:-1], joined(documents[:2])[:-1]:
        root = store.lookup(query, continuation_tokens=depth)
        assert_is_trie_of(root, *brute_force(documents, query, depth))


def test_lookups_equal_a_brute_force_search_among_thousands_of_uses(tmp_path):
    random = np.random.default_rng(0)
    documents = [random.choice(EDGES[-4:], size).tolist() for size in random.integers(1, 400, 50)]
    store = Datastore.open(write_store(tmp_path / "store", documents, chunk_tokens=3000))
    for length in range(1, 12):
        suffix = random.choice(EDGES[-4:], length).tolist()
        root = store.lookup(suffix, continuation_tokens=3)
        assert_is_trie_of(root, *brute_force(documents, suffix, 3))


@given(corpora(300), st.integers(0, 5), st.sampled_from([5, 16, 1000]))
def test_appending_gives_the_very_file_that_one_build_does(folder, corpus, split, chunk_tokens):
    documents, vocabulary = corpus[0], Numerals(301)
    whole = write_store(folder / "whole", documents, vocabulary, chunk_tokens)
    first = write_store(folder / "first", documents[:split], vocabulary, chunk_tokens)
    with first.open("rb") as earlier, (folder / "both").open("w+b") as file:
        fill(Writer.continuing(file, earlier, first, vocabulary), documents[split:])
    assert (folder / "both").read_bytes() == whole.read_bytes()


def test_neither_a_match_nor_a_continuation_runs_across_two_documents(tmp_path):
    store = Datastore.open(write_store(tmp_path / "store", [[1, 2, 3], [4, 5, 6]]))
    assert store.lookup([1, 2, 3]) is None
    assert store.lookup([2, 3, 4]).match_tokens == 1
    assert store.lookup([1, 2]).likeliest(5) == [(3, 1)]
    assert store.lookup([1, 2]).child(3) is None


@pytest.mark.parametrize("stranger", [-1, 65_535, 65_536 + 1, 2**40])
def test_an_id_that_the_corpus_lacks_ends_the_match(tmp_path, stranger):
    store = Datastore.open(write_store(tmp_path / "store", [[1, 2, 3], [2, 4]], Numerals(10)))
    assert store.lookup([1, stranger]) is None
    assert store.lookup([stranger, 2]).likeliest(5) == [(3, 1), (4, 1)]


@pytest.mark.parametrize("chunk_tokens", [700, 100_000])
def test_too_many_matches_are_sampled_evenly(tmp_path, chunk_tokens):
    # Both the first in the file and the first in sorted order all go on with 10.
    documents = [[1, 5, 10]] * 600 + [[2, 5, 20]] * 1800 + [[3, 5, 30]] * 600
    store = Datastore.open(write_store(tmp_path / "store", documents, chunk_tokens=chunk_tokens))
    assert store.match([5]).uses == 3000
    assert store.lookup([5], max_matches=100).likeliest(3) == [(20, 60), (10, 20), (30, 20)]
    assert store.lookup([5], max_matches=1).count == 1


@pytest.mark.parametrize("length", [1, 2, 500])
def test_a_token_takes_eight_bytes_however_short_the_documents(tmp_path, length):
    path = write_store(tmp_path / "store", [[HIGHEST] * length] * (5000 // length))
    assert path.stat().st_size / 5000 == pytest.approx(8, abs=0.1)


def test_the_writer_refuses_an_id_outside_the_vocabulary(tmp_path):
    with pytest.raises(ValueError, match="do not fit 10 tokens"):
        write_store(tmp_path / "store", [[1, 10]], Numerals(10))


def test_a_change_to_any_byte_and_a_cut_at_any_byte_are_refused_by_name(tmp_path):
    whole = write_store(tmp_path / "store", PINNED, chunk_tokens=8).read_bytes()
    changed = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    cut = [whole[:at] for at in range(len(whole))]
    for data in [*changed, *cut, whole + b"\0", whole + whole]:
        (tmp_path / "hurt.store").write_bytes(data)
        with pytest.raises(ConfigError, match=r"hurt\.store (is damaged|is not a data|has format)"):
            Datastore.open(tmp_path / "hurt.store")


def test_a_newer_format_is_refused_with_its_number(tmp_path):
    (tmp_path / "store").write_bytes(layout.MAGIC + struct.pack("<I", 2) + bytes(100))
    with pytest.raises(ConfigError, match=r"has format 2, .* Upgrade spectune"):
        Datastore.open(tmp_path / "store")


@pytest.mark.parametrize(("name", "reason"), [("absent", "No such file"), (".", "Is a directory")])
def test_what_cannot_be_read_is_refused_with_the_reason(tmp_path, name, reason):
    with pytest.raises(ConfigError, match=reason):
        Datastore.open(tmp_path / name)


@dataclass
class Listed:
    pieces: list

    @property
    def size(self):
        return len(self.pieces)

    def piece(self, token):
        return self.pieces[token]


@pytest.mark.parametrize(
    "pieces",
    [
        [b"a", b"d", b"bc", b""],
        [b"ab", b"c", b"d", b""],
        [b"a", b"bc", b"d", b"e"],
        [b"", b"a", b"bc", b"d"],
        [b"a", b"bc", b"d"],
    ],
)
def test_another_vocabulary_is_refused_by_name(tmp_path, pieces):
    path = write_store(tmp_path / "code.store", [[0, 1, 3]], Listed([b"a", b"bc", b"d", b""]))
    with pytest.raises(ConfigError, match=r"code\.store .* another vocabulary: that of test\.gguf"):
        Datastore.open(path).check_vocabulary(Listed(pieces))


def test_padding_does_not_make_another_vocabulary(tmp_path):
    store = Datastore.open(write_store(tmp_path / "store", [[0, 1]], Listed([b"a", b"b", b""])))
    for padding in 0, 5:
        store.check_vocabulary(Listed([b"a", b"b", *[b""] * padding]))
    assert store.summary.vocabulary.size == 3


def test_format_1_still_opens():
    store = Datastore.open(ROOT / "tests" / "data" / "datastore-v1.store")
    store.check_vocabulary(Numerals(HIGHEST + 1))
    assert (store.summary.documents, store.summary.tokens) == (3, 14)
    assert store.lookup([70_000, 7]).likeliest(2) == [(8, 2), (9, 1)]
    for suffix in [document[:end] for document in PINNED for end in range(6)]:
        assert_is_trie_of(store.lookup(suffix), *brute_force(PINNED, suffix, 10))


def test_reading_needs_neither_llama_cpp_nor_the_sorter():
    script = "import sys, spectune.runtime.drafters.datastore; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "spectune.runtime.drafters.datastore.store" in modules
    assert not {"llama_cpp", "pydivsufsort"} & set(modules)
