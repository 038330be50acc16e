"""Copies a range of one slot's keys and values, in the layers that attend to the whole context.

llama.cpp copies only whole sequences. So a range is made into one, under a borrowed id.
"""

import ctypes
from typing import Self

import llama_cpp

from spectune.runtime.backends.llama import common
from spectune.runtime.backends.llama.cache.rollback import address_of

_PARKED = 255
"""llama.cpp's highest sequence id. It can hold cells and load them, but cannot save them."""
_POINTER = ctypes.c_void_p
_COPY_TYPES = (ctypes.c_size_t, _POINTER, ctypes.c_int32, _POINTER, ctypes.c_size_t)


class Blocks:
    def __init__(self, cache: llama_cpp.llama_memory_t) -> None:
        self._cache = cache
        self._save = common.function("spectune_save_cells", *_COPY_TYPES)
        self._load = common.function("spectune_load_cells", *_COPY_TYPES)

    @classmethod
    def of(cls, handle: llama_cpp.llama_context_p, *, has_window: bool) -> Self | None:
        """Returns None for a context whose memory cannot be cut up, such as a recurrent one."""
        find = common.function("spectune_full_attention", _POINTER, _POINTER, ctypes.c_bool)
        cache = find(llama_cpp.llama_get_memory(handle), has_window)
        return cls(cache) if cache else None

    def save(self, slot: int, start: int, end: int, *, lender: int) -> bytearray:
        """The lender's cells are set aside meanwhile, so it should be the id with the fewest."""
        self.park(lender, -1)
        try:
            self._empty(lender)
            source = _PARKED if lender == slot else slot
            llama_cpp.llama_memory_seq_cp(self._cache, source, lender, start, end)
            data = bytearray(self._save(self._cache, lender, None, 0))
            if not data or not self._save(self._cache, lender, address_of(data), len(data)):
                raise MemoryError(common.last_error())
            return data
        finally:
            self._empty(lender)
            self.unpark(lender)

    def load(self, slot: int, data: bytearray) -> bool:
        """Adds the cells to the slot, or returns False and adds none."""
        if not self._load(self._cache, _PARKED, address_of(data), len(data)):
            self._empty(_PARKED)
            return False
        self.unpark(slot)
        return True

    def park(self, sequence: int, count: int) -> None:
        """Holds on to so many of its first cells, or with -1 to all, until `unpark`."""
        llama_cpp.llama_memory_seq_cp(self._cache, sequence, _PARKED, 0, count)

    def unpark(self, sequence: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._cache, _PARKED, sequence, -1, -1)
        self._empty(_PARKED)

    def _empty(self, sequence: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._cache, sequence, -1, -1)
