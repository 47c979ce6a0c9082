"""The settings and the loader, which do not need the CUDA module."""

import importlib.machinery
import warnings

import numpy as np
import pytest

import jaxops
from jaxops._core import native
from jaxops._framework import lowering
from tests.support import targets


def test_config_keeps_what_it_is_given():
    assert (jaxops.config.cudnn_workspace_limit, jaxops.config.cudnn_deterministic) == (
        2**30,
        False,
    )
    jaxops.config.cudnn_workspace_limit = np.int64(5)
    jaxops.config.update("cudnn_deterministic", True)
    assert repr(jaxops.config) == "Config(cudnn_workspace_limit=5, cudnn_deterministic=True)"


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("cudnn_workspace_limit", -1, ValueError),
        ("cudnn_workspace_limit", 2**63, ValueError),
        ("cudnn_workspace_limit", 1e9, TypeError),
        ("cudnn_workspace_limit", True, TypeError),
        ("cudnn_deterministic", "no", TypeError),
        ("deterministic", True, AttributeError),
    ],
)
def test_config_refuses_bad_settings(name, value, error):
    before = repr(jaxops.config)
    with pytest.raises(error, match=name):
        jaxops.config.update(name, value)
    assert repr(jaxops.config) == before


def test_a_load_failure_is_kept(tmp_path, monkeypatch):
    (tmp_path / f"_broken{importlib.machinery.EXTENSION_SUFFIXES[0]}").write_bytes(b"no library")
    monkeypatch.setattr(jaxops, "__path__", [*jaxops.__path__, str(tmp_path)])
    monkeypatch.setitem(native.BACKENDS, "cuda", native._load("broken", "CUDA", "build it"))
    cuda = jaxops.backends()["cuda"]
    assert not cuda["loaded"]
    assert "failed to load" in cuda["error"] and str(tmp_path) in cuda["error"]


def test_gpu_arrays_take_the_twin_with_one_warning(monkeypatch):
    monkeypatch.setitem(native.BACKENDS, "cuda", native._load("absent", "CUDA", "build it"))
    lowering._warn_once.cache_clear()
    x, kernel = np.ones((1, 3, 7, 2), np.float32), np.ones((3, 3, 2, 11), np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = targets(lambda x: jaxops.tanh(jaxops.conv(x, kernel)), x, platform="cuda")
    assert found == {"convolution": 1}
    assert [str(warning.message) for warning in caught] == [
        "jaxops is running plain JAX on cuda: jaxops._absent is not built; build it."
    ]
