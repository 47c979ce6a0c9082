"""Each changes the allocator, so needs a process: `python -m tests.robustness.memory_scenarios`."""

import collections
import concurrent.futures
import os
import pathlib
import resource
import sys
import tempfile
import threading
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

import jaxops

MIB = 1 << 20
ROW = 1 << 18  # values, which take a MiB
LARGE = 40  # rows, for a block that no thread's heap but the main one's can hold
BLOCK = 2 * LARGE * MIB


def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@jax.jit(static_argnums=1)
def step(x, rows):
    """Its temporary block takes two MiB for each row."""
    y = jaxops.relu(x + jnp.arange(rows, dtype=x.dtype)[:, None], implementation="native")
    return y[0] + y[-1]


def check_step(x, rows):
    values = np.asarray(x)
    expected = np.maximum(values, 0) + np.maximum(values + (rows - 1), 0)
    np.testing.assert_array_equal(step(x, rows), expected)


def faults(function, *arguments):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    jax.block_until_ready(function(*arguments))
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def ready_input():
    return jax.block_until_ready(jnp.asarray(np.random.default_rng(0).normal(size=ROW), "float32"))


def settles(x, tries):
    """The block moves now and then, until malloc has a gap that fits it."""
    quiet = LARGE / 8  # fresh huge pages would take LARGE
    return any(all(faults(step, x, LARGE) < quiet for _ in range(5)) for _ in range(tries))


def check_kept(x):
    assert settles(x, 100)
    check_step(x, LARGE)


def check_nothing_deadlocks(x):
    def with_callback(x):
        y = jax.pure_callback(lambda v: np.asarray(jnp.negative(v)), jax.typeof(x), step(x, 2))
        return step(y, 2)

    np.testing.assert_array_equal(jax.jit(with_callback)(x), step(-step(x, 2), 2))
    mesh = jax.make_mesh((4,), ("devices",))
    spread = jax.device_put(np.tile(x, 4), jax.NamedSharding(mesh, jax.P("devices")))
    total = jax.jit(
        jax.shard_map(lambda x: jax.lax.psum(step(x, 2), "devices"), mesh=mesh, out_specs=jax.P())
    )
    for result in [total(spread) for _ in range(20)]:
        np.testing.assert_allclose(result, 4 * step(x, 2), rtol=1e-6)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda d: check_step(jax.device_put(x, d), 2), jax.devices() * 4))


def check_functions_can_be_stored(x):
    exported = jax.export.export(step, disabled_checks=jaxops.export_checks())(x, 3)
    np.testing.assert_array_equal(exported.call(x), step(x, 3))
    compiled = step.lower(x, LARGE).compile()
    assert any(faults(compiled, x) < LARGE / 8 for _ in range(500))
    assert type(compiled._call) is type(step)  # JAX's fast dispatch, and not its Python one
    stored = serialize_executable.serialize(step.lower(x, 3).compile())
    loaded = serialize_executable.deserialize_and_load(*stored, execution_devices=list(x.devices()))
    np.testing.assert_array_equal(loaded(x), step(x, 3))


def check_flat(x):
    """Results and small arrays outlive their steps, and some inputs are still being copied."""
    rng, recent, levels = np.random.default_rng(0), collections.deque(maxlen=8), []
    unaligned = np.zeros(ROW + 1, np.float32)[1:]
    start = resident()
    for number in range(1000):
        rows = rng.choice([2, 3, 5] if number % 25 else [LARGE, LARGE + 8])
        y = step(unaligned if rng.random() < 0.3 else x, int(rows)).block_until_ready()
        recent.append((y, np.ones(rng.integers(1, 100_000))))
        levels.append(resident())
    assert max(levels[500:]) < max(levels[:500]) + BLOCK
    assert max(levels) < start + 3 * BLOCK


def left_by_a_data_set():
    before = resident()
    np.ones(4 * BLOCK, np.uint8)
    return resident() - before


def check_a_data_set_is_given_back(x):
    """Whether or not steps go on. Nothing else is trimmed, however long they pause."""
    for meanwhile in lambda: time.sleep(0.01), lambda: check_step(x, LARGE):
        limit, data = resident() + 2 * BLOCK, np.ones(4 * BLOCK, np.uint8)
        check_step(x, LARGE)
        del data
        assert any(meanwhile() or resident() < limit for _ in range(2000))

    def stays_through_a_pause():
        """Not by page faults, which also come when another array has shifted the block."""
        check_kept(x)
        kept = resident()
        time.sleep(1.1)
        return resident() > kept - BLOCK / 8

    assert any(stays_through_a_pause() for _ in range(5))


def check_a_forked_worker_keeps_nothing():
    with warnings.catch_warnings(action="ignore"):  # that JAX's threads are not forked
        worker = os.fork()
    if worker == 0:
        os._exit(left_by_a_data_set() > BLOCK / 2)
    assert os.waitpid(worker, 0)[1] == 0


def kept_after_start():
    jax.config.update("jax_num_cpu_devices", 4)
    x = ready_input()
    assert min(faults(step, x, LARGE) for _ in range(3)) >= LARGE / 2
    jaxops.enable()
    jaxops.enable()
    check_kept(x)
    check_flat(x)
    check_functions_can_be_stored(x)
    check_nothing_deadlocks(x)

    check_kept(x)
    before = resident()
    jaxops.disable()
    assert resident() < before - 0.9 * BLOCK
    assert left_by_a_data_set() < BLOCK / 2 and threading.active_count() == 1
    assert jax.config.values["jax_cpu_enable_async_dispatch"]


def kept_before_start():
    jax.config.update("jax_num_cpu_devices", 4)
    jaxops.enable()
    assert left_by_a_data_set() < BLOCK / 2
    x = ready_input()
    with tempfile.TemporaryDirectory() as cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        check_step(x, LARGE)
        assert any(name.startswith("jit_step") for name in os.listdir(cache))
        jaxops.disable()
        jaxops.enable()  # so the step now comes from the cache
        check_kept(x)
        check_a_data_set_is_given_back(x)
        check_a_forked_worker_keeps_nothing()
        check_nothing_deadlocks(x)


def say_whether_kept():
    jaxops.enable()
    print(settles(ready_input(), 500))


def under_another_allocator():
    jaxops.enable()
    check_step(ready_input(), 2)
    assert jax.config.values["jax_cpu_enable_async_dispatch"] and threading.active_count() == 1


def huge_pages_for_the_whole_block():
    @jax.jit
    def small_call_first(x):
        y = jaxops.relu(x, implementation="native") + jnp.arange(2 * LARGE, dtype=x.dtype)[:, None]
        return y @ x  # XLA's own code writes nearly all of the block

    x = ready_input()
    assert small_call_first.lower(x).compile().memory_analysis().temp_size_in_bytes > BLOCK
    fewest = min(faults(small_call_first, x) for _ in range(3))
    assert fewest < BLOCK / resource.getpagesize() / 4


if __name__ == "__main__":
    globals()[sys.argv[1]]()
