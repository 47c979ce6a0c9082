"""JAXOPS_CUDA and JAXOPS_ONEDNN, through pip, as far as the build's configuration."""

import os
import pathlib
import runpy
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]


def _failure_of_pip(folder, *arguments, **variables):
    """On a machine without nvcc."""
    places = [*os.get_exec_path(), "/usr/local/cuda/bin"]
    hidden = ";".join(place for place in places if pathlib.Path(place, "nvcc").exists())
    env = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA", "JAXOPS"))}
    pip = [sys.executable, "-m", "pip", "wheel", "--no-index", "--no-build-isolation", "--no-deps"]
    pip += ["-w", folder, f"-Ccmake.define.CMAKE_IGNORE_PATH={hidden}", *arguments]
    pip += ["-Cbuild.targets=nothing", ROOT]
    done = subprocess.run(pip, env=env | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode
    return " ".join((done.stdout + done.stderr).split())


def test_the_variable_asks_for_cuda_and_so_for_nvcc(tmp_path):
    assert "JAXOPS_CUDA=ON needs nvcc" in _failure_of_pip(tmp_path, JAXOPS_CUDA="on")


def test_the_flag_overrides_the_variable(tmp_path):
    failure = _failure_of_pip(tmp_path, "-Ccmake.define.JAXOPS_CUDA=ON", JAXOPS_CUDA="OFF")
    assert "JAXOPS_CUDA=ON needs nvcc" in failure


def test_a_misspelt_value_is_refused(tmp_path):
    assert "JAXOPS_ONEDNN is 'of'; set it to" in _failure_of_pip(tmp_path, JAXOPS_ONEDNN="of")


@pytest.mark.parametrize("as_variables", [False, True])
@pytest.mark.parametrize(
    ("options", "fetched"),
    [
        ({}, False),
        ({"JAXOPS_CUDA": "OFF"}, False),
        ({"JAXOPS_CUDA": "ON"}, True),
        ({"JAXOPS_CUDA": "ON", "CUDNN_ROOT": "/opt"}, False),
    ],
)
def test_the_option_alone_fetches_cudnn(monkeypatch, options, fetched, as_variables):
    monkeypatch.setattr(os, "environ", options if as_variables else {})
    backend = runpy.run_path(str(ROOT / "build_backend/jaxops_build.py"))
    settings = {f"cmake.define.{name}": value for name, value in options.items()}
    found = backend["_optional_requirements"]({} if as_variables else settings)
    assert any("cudnn" in name for name in found) == fetched
