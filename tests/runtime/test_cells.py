"""Counting shared cells, against a cache in which each cell has a number."""

from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from spectune.runtime.cells import Cells

SLOTS = st.integers(0, 3)
CHANGES = st.tuples(st.sampled_from(["add", "cut", "copy"]), SLOTS, SLOTS, st.integers(0, 12))


@given(st.lists(CHANGES, max_size=40), st.sampled_from([0, 3]))
def test_the_count_is_exact_without_a_window_and_never_too_low(changes, window):
    cached, numbers = [[] for _ in range(4)], count()
    cells = Cells(cached, window)
    for change, slot, source, length in changes:
        if change == "add":
            cached[slot] += [next(numbers) for _ in range(length)]
        elif change == "cut":
            del cached[slot][length:]
            cells.note_cut(slot)
        elif source != slot:
            cached[slot].clear()
            cells.note_cut(slot)
            cached[slot] += cached[source][:length]
            cells.note_copy(source, slot)
        distinct = len({cell for own in cached for cell in own})
        assert cells.held() >= distinct
        assert window or cells.held() == distinct
