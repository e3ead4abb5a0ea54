"""A seeded simulation of `estimate_shares` with a biased model."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from agsdk_notebook import estimate_shares

#: Each number of labels with each number of checked rows.
SCENARIOS = list(itertools.product([2, 8, 77], [60, 300]))


class Coverage(NamedTuple):
    #: The fraction of all intervals that contain the true share.
    coverage: float
    #: The same for the label whose share is 1%.
    rare_label_coverage: float
    #: The mean width, relative to that of the Clopper-Pearson interval of the checked rows alone.
    relative_width: float


def generate_labels(label_count, row_count, rng):
    """Return predicted and true labels. Label 0 has a share of 1%, and the others follow Zipf's law.

    The model is right in 85% of the rows, and in 60% for label 0. Half of its errors are the next label, and the rest
    are random. It has no answer for 2% of the rows, all of which have an odd label.
    """
    weights = 1 / np.arange(1, label_count)
    truth = rng.choice(np.arange(1, label_count), row_count, p=weights / weights.sum())
    truth[: row_count // 100] = 0
    offsets = np.where(rng.random(row_count) < 0.5, 1, rng.integers(1, label_count, row_count))
    is_correct = rng.random(row_count) < np.where(truth == 0, 0.6, 0.85)
    predicted = np.where(is_correct, truth, (truth + offsets) % label_count)
    predicted[rng.choice(np.flatnonzero(truth % 2), row_count // 50, replace=False)] = -1
    return predicted, truth


def to_series(codes, label_count):
    return pd.Series(pd.Categorical.from_codes(codes, [f"label {number}" for number in range(label_count)]))


def simulate_coverage(label_count, checked_count, trial_count, row_count=3000):
    """Return the coverage over `trial_count` random samples of one table."""
    rng = np.random.default_rng(0)
    predicted_codes, true_codes = generate_labels(label_count, row_count, rng)
    predicted = to_series(predicted_codes, label_count)
    truth = to_series(true_codes, label_count)
    true_shares = np.bincount(true_codes, minlength=label_count) / row_count
    hits = []
    width = 0
    baseline_width = 0
    for _ in range(trial_count):
        positions = rng.choice(row_count, checked_count, replace=False)
        shares = estimate_shares(predicted, truth.iloc[positions])
        _, _, lows, highs = shares.to_numpy()[shares.index.get_indexer(truth.cat.categories)].T
        hits.append((lows <= true_shares) & (true_shares <= highs))
        width += (highs - lows).sum()
        counts = np.bincount(true_codes[positions], minlength=label_count)
        baseline_lows = np.nan_to_num(betaincinv(counts, checked_count - counts + 1, 0.025), nan=0)
        baseline_highs = np.nan_to_num(betaincinv(counts + 1, checked_count - counts, 0.975), nan=1)
        baseline_width += (baseline_highs - baseline_lows).sum()
    return Coverage(np.mean(hits), np.mean(hits, axis=0)[0], width / baseline_width)
