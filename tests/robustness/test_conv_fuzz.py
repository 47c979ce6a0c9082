"""Builds and runs tests/native/conv_fuzz.cc. JAXOPS_FUZZ_CASES sets its number of cases."""

import os
import pathlib
import shlex
import subprocess

from jaxops import _cpu
from tests.core import kernels

ROOT = pathlib.Path(__file__).parents[2]


def test_random_convolutions_on_every_kernel(tmp_path):
    program, facts = tmp_path / "conv_fuzz", _cpu.info()
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}"]
    source = ROOT / "tests/native/conv_fuzz.cc"
    subprocess.run([*compiler, *flags, source, "-o", program, "-ldl"], check=True)
    folder = pathlib.Path(_cpu.__file__).parent
    libraries = [folder / f"libjaxops_cpu_{name}.so" for name in facts["instruction_sets"]]
    count = os.environ.get("JAXOPS_FUZZ_CASES", "600")
    done = subprocess.run([program, "0", count, *libraries], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    # A ragged batch whose typical image is one pixel wide, though a real one is not.
    subprocess.run([program, "8705", "1", *libraries], check=True)
    ran = {line.split(":")[0] for line in done.stdout.splitlines()}
    assert ran == {
        name for name in (*kernels.CONVOLUTION, "pairs") if name != "onednn" or facts["onednn"]
    }
