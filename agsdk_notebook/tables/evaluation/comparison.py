"""`compare`: the paired comparison of two runs against one ground truth."""

import math
from typing import Any

import numpy as np
import pandas as pd

from agsdk_notebook.errors import InputError
from agsdk_notebook.tables.evaluation import inputs, reports
from agsdk_notebook.tables.evaluation.encoding import MISSING, LabelEncoding
from agsdk_notebook.tables.evaluation.extra import import_extra
from agsdk_notebook.tables.evaluation.score import Z_SCORE


class Comparison(reports.ReportDict):
    """The result of `compare`."""

    def build_report(self) -> reports.Report:
        return reports.build_comparison_report(self)


def compare(first: Any, second: Any, truth: Any, *, field: str | None = None) -> Comparison:
    """Compare the accuracy of two runs on the rows that have a ground truth and an answer in both.

    Args:
        first: The result of a table job, one of its columns, or a list.
        second: The same for the other run. Its index must contain that of `first`, or the reverse.
        truth: The true labels, missing where unknown.
        field: The column to score, if an argument is a DataFrame with several.

    Returns:
        A dict that displays as a report. `first` and `second` are the accuracies, `difference` is `second` minus
        `first`, `interval` is its 95% interval, `p_value` is from McNemar's exact test, and `rows` has the scored rows
        whose answers differ.

    Raises:
        InputError: The arguments cannot be aligned, no row can be scored, or the `tables` extra is not installed.
    """
    stats = import_extra("scipy.stats", "compare")
    first_run, second_run, all_truth = inputs.read_columns({"first": first, "second": second, "truth": truth}, field)
    row_count = max(len(first_run.values), len(second_run.values))
    positions = inputs.match_rows(first_run, second_run)
    first_run = first_run.select_rows(np.flatnonzero(positions >= 0))
    second_run = second_run.select_rows(positions[positions >= 0])
    indexed_run = first_run if first_run.has_index else second_run
    columns = [first_run, second_run, inputs.align_truth(indexed_run, all_truth)]
    first_codes, second_codes, truth_codes = LabelEncoding(columns).codes
    has_truth = truth_codes != MISSING
    is_scored = has_truth & (first_codes != MISSING) & (second_codes != MISSING)
    if not (scored_count := int(is_scored.sum())):
        raise InputError("No row has a ground truth and an answer in both runs. Run both on the labelled rows.")
    is_first_correct = is_scored & (first_codes == truth_codes)
    is_second_correct = is_scored & (second_codes == truth_codes)
    only_first_count = int((is_first_correct & ~is_second_correct).sum())
    only_second_count = int((is_second_correct & ~is_first_correct).sum())
    discordant_count = only_first_count + only_second_count
    is_different = is_scored & (first_codes != second_codes)
    correct_runs = np.select([is_first_correct, is_second_correct], ["first", "second"], "neither")
    different_rows = {column.parameter: column.values.array[is_different] for column in columns}
    return Comparison(
        scored=scored_count,
        first=int(is_first_correct.sum()) / scored_count,
        second=int(is_second_correct.sum()) / scored_count,
        difference=(only_second_count - only_first_count) / scored_count,
        interval=_compute_difference_interval(only_first_count, only_second_count, scored_count),
        p_value=float(stats.binomtest(only_first_count, discordant_count).pvalue) if discordant_count else 1.0,
        only_first=only_first_count,
        only_second=only_second_count,
        no_truth=int((~has_truth).sum()),
        unanswered=int(has_truth.sum()) - scored_count,
        unanswered_first=int((has_truth & (first_codes == MISSING)).sum()),
        unanswered_second=int((has_truth & (second_codes == MISSING)).sum()),
        unpaired=row_count - len(is_scored),
        rows=pd.DataFrame(
            different_rows | {"correct": correct_runs[is_different]}, indexed_run.values.index[is_different]
        ),
    )


def _compute_difference_interval(only_first_count: int, only_second_count: int, scored_count: int) -> list[float]:
    """Return the Bonett-Price 95% interval: the Wald interval after one row is added to each discordant count."""
    total_count = scored_count + 2
    center = (only_second_count - only_first_count) / total_count
    variance = ((only_first_count + only_second_count + 2) / total_count - center**2) / total_count
    half_width = Z_SCORE * math.sqrt(variance)
    return [max(center - half_width, -1), min(center + half_width, 1)]
