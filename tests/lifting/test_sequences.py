"""Attention, recurrence and what models do around them, against a loop."""

import pytest

from tests.lifting import sequences
from tests.lifting.looping import check
from tests.lifting.sequences import ATTENTION, OTHERS, clips
from tests.shipped import attention_programs

pytestmark = pytest.mark.as_shipped


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_runs_on_the_real_rows(name, rng):
    calls = check(ATTENTION[name], sequences.weights(rng), clips(rng), pads=False)
    assert calls["score_loop"] >= 2


@pytest.mark.parametrize("seed", [0, 6, 30])
@pytest.mark.sampled(1)
def test_a_random_spelling_between_two_inputs(seed):
    assert attention_programs.check_lifted(seed)


@pytest.mark.sampled(14)
@pytest.mark.parametrize("name", OTHERS)
def test_a_function_of_a_sequence_equals_a_loop(name, rng):
    check(OTHERS[name], sequences.weights(rng), clips(rng))
