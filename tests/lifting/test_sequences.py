"""Attention, recurrence and what models do around them, against a loop."""

import numpy as np
import pytest

from tests.lifting import sequences
from tests.lifting.looping import check
from tests.lifting.sequences import ATTENTION, OTHERS

pytestmark = pytest.mark.as_shipped


def clips(rng, lengths=(67, 1, 21)):
    return [rng.standard_normal((n, sequences.WIDTH), np.float32) for n in lengths]


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_runs_on_the_real_rows(name, rng):
    calls = check(ATTENTION[name], sequences.weights(rng), clips(rng))
    assert calls["score_loop"] >= 2


@pytest.mark.parametrize("name", OTHERS)
def test_a_function_of_a_sequence_equals_a_loop(name, rng):
    check(OTHERS[name], sequences.weights(rng), clips(rng))
