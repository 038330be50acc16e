from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.sampling.transcript import Transcript

ALPHABET = "ab 日🙂"


@given(
    st.text(ALPHABET, max_size=30),
    st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=1),
    st.integers(1, 5),
)
def test_pieces_join_to_the_text_before_the_stop_string_however_they_are_cut(text, stops, size):
    transcript, data, sent = Transcript(tuple(stops)), text.encode(), ""
    for start in range(0, len(data), size):
        sent += transcript.add(data[start : start + size])
        if transcript.stop:
            break
    assert sent + transcript.flush() == (text.partition(stops[0])[0] if stops else text)
    assert bool(transcript.stop) == any(stop in text for stop in stops)


def test_the_earliest_of_several_stop_strings_wins():
    assert Transcript(("three", "two")).add(b"one two three") == "one "


def test_text_is_held_back_only_while_it_could_become_a_stop_string():
    transcript = Transcript(("</end>",))
    assert [transcript.add(piece) for piece in (b"a <", b"/e", b"m>")] == ["a ", "", "</em>"]


def test_invalid_bytes_become_replacement_characters():
    assert Transcript(()).add(b"a\xffb") == "a\ufffdb"


@given(st.lists(st.sampled_from(["a", "b", "ab", "<c>"]), max_size=12), st.integers(0, 3))
def test_a_control_token_counts_in_a_stop_string_and_is_never_sent(pieces, number):
    stop = ["<c>", "a<c>", "<c>b", "b<c><c>a"][number]
    transcript, sent = Transcript((stop,)), ""
    for piece in pieces:
        sent += transcript.add_hidden(piece) if piece == "<c>" else transcript.add(piece.encode())
        if transcript.stop:
            break
    assert sent + transcript.flush() == "".join(pieces).partition(stop)[0].replace("<c>", "")
    assert bool(transcript.stop) == (stop in "".join(pieces))
