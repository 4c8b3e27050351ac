"""The native core under the sanitizers, and its kernels at every vector level."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import halay
from halay import _native
from tests.pool import ROOT
from tests.requirements import require_programs

HERE = Path(__file__).parent
NATIVE = ROOT / "native"
# The files that need Python.
GLUE = [path for path in NATIVE.glob("*.c") if re.search(r"\bPyObject\b", path.read_text())]
FLAGS = ["-std=gnu11", "-O1", "-g1", "-D_GNU_SOURCE", "-ffp-contract=off", "-pthread"]
STRICT = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
MEMORY = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def compile_core(folder, *flags, compiler="gcc", sources=None):
    require_programs(compiler)
    sources = sources or [path for path in NATIVE.glob("*.c") if path not in GLUE]
    subprocess.run([compiler, *FLAGS, *STRICT, *flags, "-fPIC", f"-I{NATIVE}", "-c", *sources], cwd=folder, check=True)

    def link(*inputs):
        program = folder / "program"
        subprocess.run(
            [compiler, *FLAGS, *flags, f"-I{NATIVE}", *inputs, *folder.glob("*.o"), "-o", program], check=True
        )
        return program

    return link


def run(*command, **options):
    # The sanitizers of older compilers crash at start under the wide address randomisation of newer kernels.
    return subprocess.run(["setarch", "-R", *command], capture_output=True, text=True, timeout=600, **options)


def checksums(*command):
    result = run(*command)
    assert result.returncode == 0, result.stderr
    return dict(line.split() for line in result.stdout.splitlines())


@pytest.fixture(scope="module")
def link_memory_checked(tmp_path_factory):
    return compile_core(tmp_path_factory.mktemp("memory"), *MEMORY)


@pytest.mark.slow
def test_protocol_has_no_memory_error(link_memory_checked):
    result = run(link_memory_checked(HERE / "protocol.c"), "300")
    assert (result.returncode, result.stdout, result.stderr) == (0, "ok\n", "")


def test_protocol_has_no_race_and_would_show_one(tmp_path):
    link = compile_core(tmp_path, "-fsanitize=thread")
    result = run(link(HERE / "protocol.c"), "150")
    assert (result.returncode, result.stdout, result.stderr) == (0, "ok\n", "")

    publish = "atomic_store(&slot->step, step)"
    weakened = publish.replace("store", "store_explicit")[:-1] + ", memory_order_relaxed)"
    source = (NATIVE / "channel.c").read_text()
    assert publish in source
    (tmp_path / "channel.c").write_text(source.replace(publish, weakened))
    link = compile_core(tmp_path, "-fsanitize=thread", sources=[tmp_path / "channel.c"])
    assert (
        "data race"
        in run(link(HERE / "protocol.c"), "20", env={**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}).stderr
    )


def test_every_vector_level_gives_the_same_bits(link_memory_checked):
    found = checksums(link_memory_checked(HERE / "levels.c"))
    assert _native.kernels() in found
    assert len(set(found.values())) == 1, found


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compares x86-64 with an emulated aarch64")
def test_neon_gives_the_same_bits(link_memory_checked, tmp_path):
    require_programs("qemu-aarch64")
    link = compile_core(tmp_path, "-O2", "-static", compiler="aarch64-linux-gnu-gcc")
    expected = checksums(link_memory_checked(HERE / "levels.c"))["sse2"]
    assert checksums("qemu-aarch64", link(HERE / "levels.c")) == {"neon": expected}
    assert run("qemu-aarch64", link(HERE / "protocol.c"), "100").stdout == "ok\n"


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86-64 processors")
@pytest.mark.parametrize(("processor", "level"), [("Nehalem", "sse2"), ("SandyBridge", "sse2"), ("Haswell", "avx2")])
def test_the_same_build_runs_on_an_older_processor(processor, level):
    require_programs("qemu-x86_64")
    script = """if True:
        import struct
        from halay import _native as core

        halves = bytearray(struct.pack("e", 1.5) * 999)
        at = core.address_of(halves)
        core.combine(struct.pack("QIIdd", len(halves), 0, 1, 1, 1), [at, at], at, 1)  # A sum of float16.
        print(core.kernels(), set(struct.unpack("999e", halves)))
    """
    result = run("qemu-x86_64", "-cpu", processor, sys.executable, "-c", script)
    assert result.stdout == f"{level} {{3.0}}\n", result.stderr


@pytest.mark.slow
def test_extension_has_no_memory_error(link_memory_checked, tmp_path):
    package = tmp_path / "halay"
    shutil.copytree(Path(halay.__file__).parent, package, ignore=shutil.ignore_patterns("*.so"))
    glue = [*GLUE, f"-I{sysconfig.get_path('include')}", *STRICT]
    shutil.copy(link_memory_checked("-shared", "-fPIC", *glue), package / "_native.abi3.so")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}

    where = run(sys.executable, "-c", "from halay import _native; print(_native.__file__)", env=environment)
    assert where.stdout.startswith(str(package)), where.stderr
    tests = ["tests/numpy/test_properties.py", *(f"tests/engine/test_{name}.py" for name in ("shutdown", "shortcuts"))]
    tests += ["-m", "", "-k", "np3 and not gloo and not mpi"]  # The sanitizer stops at any exception of C++ libraries.
    result = run(sys.executable, "-m", "pytest", "-qp", "no:cacheprovider", *tests, env=environment, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_best_level_is_chosen_unless_one_is_named():
    flags = Path("/proc/cpuinfo").read_text().split()
    baseline = "neon" if platform.machine() == "aarch64" else "sse2"
    assert _native.kernels() == ("avx512" if "avx512bw" in flags else "avx2" if "avx2" in flags else baseline)

    script = "import halay.numpy as hvd, halay._native as core; hvd.init(); print(core.kernels(), hvd.allreduce(2.0))"
    assert (
        run(sys.executable, "-c", script, env={**os.environ, "HALAY_KERNELS": baseline}).stdout == f"{baseline} 2.0\n"
    )
    assert (
        "HALAY_KERNELS is 'mmx'" in run(sys.executable, "-c", script, env={**os.environ, "HALAY_KERNELS": "mmx"}).stderr
    )
