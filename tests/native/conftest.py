import platform

import pytest

from spectune.runtime.backends.llama import native
from support.daemon import ROOT
from support.kernels import BUILD, InDriver, InGgml

ISAS = {isa.name: isa for isas in BUILD["ISAS"].values() for isa in isas}
EVERY_ISA = [
    pytest.param(name, marks=() if name in native.instruction_sets() else pytest.mark.emulated)
    for name in ISAS
]


@pytest.fixture(scope="session", params=EVERY_ISA)
def kernels(request, tmp_path_factory, program):
    """Each instruction set: inside ggml where this CPU has it, and otherwise emulated."""
    isa, path = ISAS[request.param], tmp_path_factory.mktemp("driver") / "driver"
    if isa.name in native.instruction_sets():
        yield InGgml(isa.name)
        return
    if platform.machine() != "x86_64" or "avx2" not in native.instruction_sets():
        pytest.skip("emulation is set up for machines with AVX2")
    if isa.name == "dotprod":
        compiler, emulator = program("aarch64-linux-gnu-g++"), [program("qemu-aarch64")]
        driver = InDriver(path, isa, compiler=compiler, emulator=emulator)
    else:
        flags = [f"-isystem{ROOT}/tests/native/emulated", "-DSPECTUNE_EMULATED", "-Wno-psabi"]
        driver = InDriver(path, isa._replace(options=ISAS["avx2"].options), flags)
    yield driver
    driver.close()


@pytest.fixture(scope="session", params=native.instruction_sets())
def instructions(request):
    return request.param
