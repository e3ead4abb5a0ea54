"""The CPU time of `evaluate`, `compare` and `estimate_shares`, and the coverage of the shares' intervals."""

import time

import numpy as np

from agsdk_notebook import compare, estimate_shares, evaluate
from benchmarks.measure import RESULT_HEADER
from tests.support.share_simulation import SCENARIOS, generate_labels, simulate_coverage, to_series

_LABEL_COUNT = 77
_CHECKED_COUNT = 300
_TRIAL_COUNT = 500


def measure_cpu_time(function, *arguments):
    """Return the CPU time of a call and its HTML report, as text."""
    started_at = time.process_time()
    function(*arguments)._repr_html_()
    return f"{time.process_time() - started_at:.2f} s of CPU"


def measure_functions(row_count):
    """Yield a result row for each function. The labels are strings, which are slower than a job's categories."""
    rng = np.random.default_rng(0)
    predicted_codes, true_codes = generate_labels(_LABEL_COUNT, row_count, rng)
    predicted = to_series(predicted_codes, _LABEL_COUNT).astype("object")
    truth = to_series(true_codes, _LABEL_COUNT).astype("object")
    checked = truth.sample(_CHECKED_COUNT, random_state=0).reindex(truth.index)
    size = f"{row_count:,} rows, {_LABEL_COUNT} labels"
    yield f"`evaluate`, {size}, all checked", measure_cpu_time(evaluate, predicted, truth)
    yield f"`compare`, {size}, all checked", measure_cpu_time(compare, predicted, truth, truth)
    yield f"`estimate_shares`, {size}, {_CHECKED_COUNT} checked", measure_cpu_time(estimate_shares, predicted, checked)
    lists = predicted.map(lambda label: [label, "other"], na_action="ignore")
    yield "the same with a list of two labels in each row", measure_cpu_time(estimate_shares, lists, checked)


def measure_coverage(label_count, checked_count):
    result = simulate_coverage(label_count, checked_count, _TRIAL_COUNT)
    return (
        f"95% intervals of `estimate_shares`: {label_count} labels, {checked_count} of 3,000 rows checked, "
        f"{_TRIAL_COUNT} simulated samples",
        f"{result.coverage:.1%} coverage, and {result.rare_label_coverage:.1%} for a label of 1%; "
        f"{result.relative_width:.2f} times the width from the checked rows alone",
    )


def generate_tables():
    list(measure_functions(3000))  # The first calls import scikit-learn and SciPy.
    rows = [*measure_functions(3000), *measure_functions(1_000_000)]
    yield "Evaluation", RESULT_HEADER, rows + [measure_coverage(*scenario) for scenario in SCENARIOS]
