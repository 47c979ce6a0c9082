"""The saved file: what it holds, how it is written, and the errors for a bad one."""

import json
import os
import pickle
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.freezing.support import conv, counted, draw
from tests.saving.support import reloaded, spec
from tests.support import assert_close, cpu_settings, normal

pytestmark = pytest.mark.as_shipped


@pytest.fixture
def layer(rng):
    kernel = draw(rng, 64, 256)
    return lambda x: x @ kernel


def with_member(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for each, content in (members | {name: change(members[name])}).items():
            archive.writestr(each, content)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16, jnp.float8_e4m3fn])
def test_weights_keep_their_type(path, rng, dtype):
    kernel = jnp.asarray(rng.uniform(-100, 100, (3, 3, 64, 128)), dtype)
    scale, x = draw(rng, 128), normal(rng, 2, 5, 5, 64)

    def f(x):
        return conv(x, kernel.astype(x.dtype) * scale)

    found, calls = counted(reloaded(path, f, spec("b, h, w, 64")), x)
    assert_close(found, f(x))
    assert calls["packed_conv"] == 1 and path.stat().st_size < 1.2 * kernel.nbytes
    with np.load(path, allow_pickle=False) as members:
        assert members["weights/0"].tobytes() == np.asarray(kernel).tobytes()


def test_it_packs_for_the_cpu_that_loads_it(path, layer, rng):
    x = normal(rng, 9, 64)
    jaxops.save(path, jaxops.freeze(layer), x)
    for name in jaxops.backends()["cpu"]["instruction_sets"]:
        with cpu_settings(instruction_set=name):
            found, calls = counted(jaxops.load(path), x)
        assert_close(found, layer(x))
        assert calls["packed_conv"] == 1


def test_a_failed_save_leaves_the_earlier_file(path, layer, monkeypatch):
    def full(_):
        raise OSError("no space left")

    jaxops.save(path, jaxops.freeze(layer), spec("b, 64"))
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        jaxops.save(path, jaxops.freeze(jnp.sin), spec("3"))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
    monkeypatch.undo()
    path.chmod(0o600)
    jaxops.save(path, jaxops.freeze(jnp.sin), spec("3"))
    assert path.read_bytes() != before and path.stat().st_mode & 0o777 == 0o600


def test_a_loaded_model_outlives_its_file(path, layer, rng):
    """One row is left to XLA, so its plain kernel is read from the file again."""
    x, loaded = normal(rng, 9, 64), reloaded(path, layer, spec("b, 64"))
    loaded(x)
    jaxops.save(path, jaxops.freeze(jnp.sin), x)
    path.unlink()
    assert_close(loaded(x[:1]), layer(x[:1]))
    assert_close(pickle.loads(pickle.dumps(loaded))(x), layer(x))


def test_a_file_that_is_overwritten_in_place_is_noticed(path, layer, rng):
    x, loaded = normal(rng, 9, 64), reloaded(path, layer, spec("b, 64"))
    loaded(x)
    path.write_bytes(bytes(path.stat().st_size))
    assert_close(loaded(x[:5]), layer(x[:5]))
    with pytest.raises(OSError, match="overwritten after it was loaded"):
        loaded(x[:1])


def test_a_stack_of_layers_is_read_once(path, rng, monkeypatch):
    stack, x = draw(rng, 4, 32, 32), normal(rng, 9, 32)

    def f(x):
        return jax.lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, stack)[0]

    loaded = reloaded(path, f, x)
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    found, calls = counted(loaded, x)
    assert_close(found, f(x))
    assert calls["packed_conv"] == 4


def test_damaged_and_foreign_files(path, layer):
    jaxops.save(path, jaxops.freeze(layer), spec("b, 64"))
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    np.savez(other := path.with_suffix(".npz"), weights=np.ones(3))
    cut = whole[:10], whole[: len(whole) // 2], whole[:-1]
    for content in (*cut, b"", flipped, pickle.dumps({}), other.read_bytes()):
        path.write_bytes(content)
        with pytest.raises(
            ValueError, match=r"model\.jaxops' is damaged, cut short, or no file of"
        ):
            jaxops.load(path)
    with pytest.raises(FileNotFoundError):
        jaxops.load(path.with_name("missing"))


def test_a_newer_file(path, layer):
    jaxops.save(path, jaxops.freeze(layer), spec("b, 64"))
    with_member(path, "jaxops.json", lambda text: json.dumps(json.loads(text) | {"version": 99}))
    with pytest.raises(ValueError, match=r"format version 99.*upgrade jaxops"):
        jaxops.load(path)


def test_nothing_in_a_file_is_run_as_python(path, layer):
    jaxops.save(path, jaxops.freeze(lambda x: layer(x).reshape(-1)), spec("b, 64"))
    with_member(path, "jaxops.json", lambda text: text.replace(b"256*b", b"b.__class__"))
    with pytest.raises(ValueError, match="no formula for a size"):
        jaxops.load(path)(jnp.ones((2, 64)))
    np.save(pickled := path.with_suffix(".npy"), np.array([print]), allow_pickle=True)
    with_member(path, "weights/0.npy", lambda _: pickled.read_bytes())
    with pytest.raises(ValueError, match="damaged"):
        jaxops.load(path)


def test_what_cannot_be_saved(path, layer):
    x = spec("3, 64")

    def printing(x):
        jax.debug.print("{}", x)
        return x

    def calling_back(x):
        return jax.pure_callback(np.sin, x, x)

    for f, message in (
        (printing, "side effect"),
        (calling_back, "uses pure_callback"),
        (lambda x: jax.tree_util.Partial(jnp.add, x), "results cannot be described"),
    ):
        with pytest.raises(TypeError, match=message):
            jaxops.save(path, jaxops.freeze(f), x)
    with pytest.raises(TypeError, match="static argument holds a"):
        jaxops.save(path, jaxops.freeze(lambda x, f: f(x), static_argnums=1), x, layer)
    with pytest.raises(TypeError, match="frozen is a function"):
        jaxops.save(path, layer, x)
    with pytest.raises(TypeError, match="path is a Frozen"):
        jaxops.save(jaxops.freeze(layer), path, x)
    with pytest.raises(OSError, match="in a folder that exists"):
        jaxops.save(path / "inside", jaxops.freeze(layer), x)
    assert not any(path.parent.iterdir())
