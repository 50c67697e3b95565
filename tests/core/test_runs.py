"""Sets of byte offsets, against a mask."""

import numpy as np

from aclasync._core.runs import Runs


def test_runs_behave_as_a_mask_does():
    rng = np.random.default_rng(0)
    mask, runs = np.zeros(40, bool), Runs.of_range(0, 0)
    for _ in range(2000):
        lo, hi = sorted(rng.integers(0, 41, 2).tolist())
        assert np.array_equal(runs.part(lo, hi).edges, Runs.of_mask(mask[lo:hi]).edges)
        mask[lo:hi] = new = rng.random(hi - lo) < rng.choice([0, 0.5, 1])
        runs = runs.replaced(lo, hi, Runs.of_mask(new))
        assert np.array_equal(runs.edges, Runs.of_mask(mask).edges)
        assert np.array_equal(runs.mask(40), mask)
