"""Plans outlive their buffers, and the team's threads rest between steps."""

import concurrent.futures
import time

import jax
import numpy as np

import jaxops
from jaxops import _cpu
from tests.support import cpu_settings, skip_unless_cpu


def layer():
    skip_unless_cpu()
    return jax.jit(lambda x, kernel: jaxops.conv(x, kernel, implementation="native"))


def counts(seed):
    rng = np.random.default_rng(seed)
    x, kernel = (rng.integers(-3, 4, s).astype(np.float32) for s in ((2, 400, 64), (1, 64, 96)))
    return x, kernel, x.astype(float) @ kernel[0]


def test_a_call_is_planned_once_for_each_setting():
    run, before = layer(), _cpu.plans()
    for planned, settings in enumerate([{}, {"workers": 5}], start=1):
        with cpu_settings(**settings):
            for x, kernel, expected in [counts(seed) for seed in range(3)]:
                np.testing.assert_array_equal(run(x, kernel), expected)
        assert _cpu.plans() - before == planned


def test_runs_that_overlap_keep_their_own_buffers():
    run = layer()

    def repeat(seed):
        x, kernel, expected = counts(seed)
        return all(np.array_equal(run(x, kernel), expected) for _ in range(100))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, range(4)))


def test_no_thread_spins_after_a_step():
    run, (x, kernel, _) = layer(), counts(0)
    for _ in range(20):
        run(x, kernel).block_until_ready()

    def is_idle():
        start = time.process_time()
        time.sleep(0.05)
        return time.process_time() - start < 0.005

    # NumPy's own threads spin for a while after its products.
    assert any(is_idle() for _ in range(20))


def test_a_simulation_runs_the_same_work_and_reports_each_call():
    run, (x, kernel, expected) = layer(), counts(0)
    with cpu_settings(workers=8, simulate=True):
        np.testing.assert_array_equal(run(x, kernel), expected)
    ((name, seconds, predicted, _),) = _cpu.take_simulated()
    assert name == "jaxops_conv direct (1, 2, 400, 64) (1, 1, 64, 96)"
    assert predicted >= seconds / 8 > 0
    assert not _cpu.take_simulated()
