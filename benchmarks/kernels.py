"""Matrix products by type, instruction set and width, beside stock and this machine's limit.

Run it with `.venv/bin/python benchmarks/kernels.py`, on an idle machine. The limit is the larger of
two measured times: reading the weights' bytes, and making their products in registers.
"""

import ctypes
import mmap
import platform
import runpy
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np

from spectune.runtime.backends.llama import native
from spectune.runtime.backends.llama.ggml.products import Products
from spectune.tuner.loading.hardware import usable_cores

HERE = Path(__file__).parent
BUILD = runpy.run_path(str(HERE.parent / "native/build.py"))
ROUNDS_IN_REGISTERS = 10_000_000
STREAMS = (1, 2, 4, 8)


class Limits:
    def __init__(self, instructions: str, size_bytes: int, threads: int) -> None:
        isa = next(each for each in BUILD["ISAS"][platform.machine()] if each.name == instructions)
        with TemporaryDirectory() as folder:
            path = Path(folder, f"{instructions}.so")
            BUILD["build"](path, [HERE / "limits.cpp"], [], isa.flags, ["-shared"])
            self._library = ctypes.CDLL(str(path))
        self._library.multiply_all.restype = ctypes.c_int64
        memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = np.frombuffer(memory, np.uint8)
        self._bytes[:] = 1
        self._threads = threads

    def bytes_per_second(self) -> float:
        """With as many streams a thread as this machine likes best."""

        def read(streams: int, thread: int) -> int:
            share = np.array_split(self._bytes, self._threads)[thread]
            place = ctypes.c_void_p(share.ctypes.data), ctypes.c_int64(share.size)
            self._library.read_all(*place, streams)
            return share.size

        return max(self._rate(partial(read, streams)) for streams in STREAMS)

    def products_per_second(self, is_8_bits: bool) -> float:
        rounds = ctypes.c_int64(ROUNDS_IN_REGISTERS)
        return self._rate(lambda _: self._library.multiply_all(rounds, is_8_bits))

    def _rate(self, work: Callable[[int], int]) -> float:
        with ThreadPoolExecutor(self._threads) as pool:
            started = time.perf_counter()
            return sum(pool.map(work, range(self._threads))) / (time.perf_counter() - started)


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


@click.command()
@click.option("--types", default=",".join(native.TYPES), show_default=True)
@click.option("--widths", default="1,2,4,8,16,32,256", show_default=True)
@click.option("--megabytes", default=512, show_default=True, help="Well beyond the CPU's cache.")
@click.option("--rounds", default=5, show_default=True)
@click.option("--threads", default=usable_cores())
def main(types: str, widths: str, megabytes: int, rounds: int, threads: int) -> None:
    size_bytes = megabytes * 2**20
    limits = {each: Limits(each, size_bytes, threads) for each in native.instruction_sets()}
    for name, limit in limits.items():
        read = spread([limit.bytes_per_second() / 1e9 for _ in range(rounds)])
        wide, narrow = (
            spread([limit.products_per_second(is_8_bits) / 1e9 for _ in range(rounds)])
            for is_8_bits in (True, False)
        )
        print(f"{name}: {read} GB/s; billions of products a second: {wide}, or narrow {narrow}")
    print("type | instructions | width | ms a billion weights | over stock | share of the limit")
    for type_name in types.split(","):
        with ExitStack() as stack:
            stock, *owns = (
                stack.enter_context(Products(type_name, size_bytes, each, threads))
                for each in (None, *limits)
            )
            for width in map(int, widths.split(",")):
                for own, (name, limit) in zip(owns, limits.items(), strict=True):
                    row = race(own, stock, limit, type_name == "q8_0", width, rounds)
                    print(f"{type_name} | {name} | {width} | {row}", flush=True)


def race(
    own: Products, stock: Products, limit: Limits, is_8_bits: bool, width: int, rounds: int
) -> str:
    times, gains, shares = [], [], []
    for _ in range(rounds):
        reading = own.size_bytes / limit.bytes_per_second()
        multiplying = width * own.weight_count / limit.products_per_second(is_8_bits)
        times.append(own.seconds(width))
        gains.append(stock.seconds(width) / times[-1])
        shares.append(max(reading, multiplying) / times[-1])
    milliseconds = statistics.median(times) * 1e12 / own.weight_count
    return f"{milliseconds:.1f} | {spread(gains)} | {spread(shares)}"


if __name__ == "__main__":
    main()
