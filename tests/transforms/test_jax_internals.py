"""Each private name of JAX's is there, is in the manual, and is reported when it has moved."""

import importlib
import pathlib
import pkgutil
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import _jax
from jaxops._core import memory
from jaxops._jax import (
    branchless,
    compiling,
    equations,
    jitted,
    lowering,
    symbolic,
    tracing,
    transfer,
)
from jaxops._jax.private import MovedError, Private

PRIVATE = {
    *branchless.PATCHES,
    *(
        value
        for module in pkgutil.iter_modules(_jax.__path__)
        for value in vars(importlib.import_module(f"jaxops._jax.{module.name}")).values()
        if isinstance(value, Private)
    ),
}


def explain_a_shard_map():
    mesh = jax.make_mesh((1,), ("data",))
    jaxops.explain(
        jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()), jnp.ones(2)
    )


# What needs each. Those that install a patch are called as if for the first time.
ERRORS = {
    lowering.LOWER_JAXPR: lambda: lowering.wrap_functions(None),
    lowering.RULES: lambda: lowering.wrap_lowering(jax.lax.add_p, None, None),
    lowering.PLATFORM_RULES: lambda: lowering.wrap_lowering(jax.lax.add_p, "cpu", None),
    symbolic.SIZE_CLASS: symbolic._install.__wrapped__,
    tracing.TRACE_CONTEXT: lambda: (
        tracing._trace_context.cache_clear(),
        jaxops.freeze(jnp.sin)(1.0),
    ),
    tracing.EXTEND_AXES: explain_a_shard_map,
}
WARNINGS = {
    compiling.COMPILE: memory._install.__wrapped__,
    transfer.PUT: lambda: jaxops.LoDTensor.from_list([np.ones((2, 2, 1), "f")] * 2).to_list(),
    **dict.fromkeys(
        [*branchless.PATCHES, branchless.FORI_CONDITION], branchless.install.__wrapped__
    ),
}


def test_the_manual_lists_them_all():
    page = (pathlib.Path(__file__).parents[2] / "docs/jax-internals.md").read_text()
    assert set(re.findall(r"`(jax\._src[\w.]+)`", page)) == {
        f"{p.module}.{p.name}" for p in PRIVATE
    }
    assert {*ERRORS, *WARNINGS} == PRIVATE
    assert all(private.get() is not None for private in PRIVATE)


@pytest.mark.parametrize("private", [*ERRORS, *WARNINGS], ids=lambda private: private.name)
def test_a_name_that_has_moved(private, monkeypatch):
    """It is hidden from jaxops alone, since JAX itself still needs it."""
    jaxops.freeze(jnp.sin)  # which installs the real hook, once for the process
    usual = Private.get
    monkeypatch.setattr(Private, "set", lambda *_: None)
    monkeypatch.setattr(
        Private, "get", lambda p: usual(p._replace(module="jax") if p == private else p)
    )
    message = rf"needs jax[\w.]*\.{private.name}, which JAX .* has moved .* Upgrade jaxops"
    expect = pytest.raises if private in ERRORS else pytest.warns
    with expect(MovedError if private in ERRORS else UserWarning, match=message):
        (ERRORS | WARNINGS)[private]()


def test_other_things_that_have_moved():
    (call,) = jax.make_jaxpr(jax.jit(jnp.sin))(1.0).eqns
    for use in (
        lambda: equations.body_of(call.replace(params={})),
        lambda: equations.has_own_placement(call.replace(params={})),
        lambda: equations.scan_counts({}),
        lambda: jitted.parts_of(object()),
    ):
        with pytest.raises(MovedError, match="has moved or changed"):
            use()


def test_an_import_that_has_moved():
    program = "import jax.extend.core as core; del core.DropVar; import jaxops"
    failure = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert re.search(r"ImportError: jaxops needs .*DropVar.* Upgrade jaxops", failure)
