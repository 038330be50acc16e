"""A context's CPU threads. Without a pool or OpenMP, ggml starts them anew for every pass."""

import ctypes

import llama_cpp

from spectune.runtime.backends.llama.library import ggml

_POINTER = ctypes.c_void_p
_MOST_THREADS = 512
_POLLING = 1
"""The least that is not none. Idle threads that spin for longer would slow another model's pass."""


class _PoolParams(ctypes.Structure):
    """Mirrors ggml_threadpool_params."""

    _fields_ = (
        ("cpumask", ctypes.c_bool * _MOST_THREADS),
        ("n_threads", ctypes.c_int),
        ("prio", ctypes.c_int),
        ("poll", ctypes.c_uint32),
        ("strict_cpu", ctypes.c_bool),
        ("paused", ctypes.c_bool),
    )


class ThreadPools:
    """llama.cpp touches the last pool when it moves to another, so all last until `close`."""

    def __init__(self, handle: llama_cpp.llama_context_p) -> None:
        self._handle = handle
        self._pools: dict[int, int] = {}

    def use(self, threads: int, batch_threads: int) -> None:
        """One pool serves single tokens and batches, so that a draft does not wake a second."""
        size = max(threads, batch_threads)
        if size not in self._pools:
            params = _PoolParams(n_threads=size, poll=_POLLING)
            new_pool = ggml("ggml_threadpool_new", _POINTER, ctypes.POINTER(_PoolParams))
            self._pools[size] = new_pool(params)
        prototype = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _POINTER)
        attach = prototype(("llama_attach_threadpool", llama_cpp.llama_cpp._lib))
        attach(self._handle, self._pools[size], self._pools[size])
        llama_cpp.llama_set_n_threads(self._handle, threads, batch_threads)

    def close(self) -> None:
        """Call it once the context is freed."""
        for pool in self._pools.values():
            ggml("ggml_threadpool_free", None, _POINTER)(pool)
