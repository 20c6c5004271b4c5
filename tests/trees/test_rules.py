"""The arithmetic that every engine shares."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy import stats

from torchens.trees import rules
from torchens.trees.quantise import whole_weights


def test_entropy_terms_match_the_logarithm():
    edges = [int(2 ** (half / 2)) + step for half in range(2, 63) for step in (-1, 0, 1)]
    weights = [*range(1, 300), *edges]
    terms = rules.entropy_term(torch.tensor([0, *weights])).double() * rules.ENTROPY_UNIT
    expected = [0, *(weight * math.log(weight) for weight in weights)]
    assert terms.tolist() == pytest.approx(expected, rel=1e-14, abs=rules.ENTROPY_UNIT)


@pytest.mark.parametrize("weight", [1, 3, 2**31 - 1])
@pytest.mark.parametrize("spread", [1e-100, 0.5, math.nextafter(1, 0), 3.9])
def test_scaled_targets_nearly_fill_int64(weight, spread):
    scale = rules.target_scale(torch.tensor(weight), torch.tensor(spread, dtype=torch.float64))
    assert 2**60 <= weight * Fraction(spread) * Fraction(float(scale)) < 2**62


def test_draws_are_even_and_independent_between_neighbouring_keys():
    first, second = (rules.draw_below(key, torch.arange(50_000), 7) for key in (0, 1))
    assert stats.chisquare((7 * first + second).bincount(minlength=49)).pvalue > 0.001


def test_whole_weights_keep_ratios_and_lose_no_row():
    weights = torch.tensor(np.r_[0, 1e-200, np.random.default_rng(0).lognormal(size=999)])
    whole = whole_weights(weights, bits=30)
    assert whole[:2].tolist() == [0, 1]
    assert 2**29 <= whole.sum() < 2**30 + len(weights)
    torch.testing.assert_close(
        whole.double() / whole.sum(), weights / weights.sum(), rtol=1e-5, atol=1e-8
    )
