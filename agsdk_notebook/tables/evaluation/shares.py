"""`estimate_shares`: each label's share of a table, corrected for the model's errors with a checked random sample.

For each label, the rows form three strata: those that the model gave the label, those that it did not, and those with
no answer. The checked rows of a stratum estimate how many of its unchecked rows have the label.
"""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from agsdk_notebook.errors import InputError
from agsdk_notebook.tables.evaluation import inputs, reports
from agsdk_notebook.tables.evaluation.encoding import MISSING, LabelEncoding, count_pairs
from agsdk_notebook.tables.evaluation.extra import import_extra

#: An array with a row for each label, and a column for each stratum.
StratumArray = NDArray[Any]

_PREDICTED, _NOT_PREDICTED, _UNANSWERED = range(3)
_TAIL_PROBABILITY = 0.025
#: The pseudo-count that a stratum's limit adds to the outcome that narrows the interval. 0 gives the Clopper-Pearson
#: interval, which is wider than needed, and 0.5 the Jeffreys interval, whose coverage falls to 89% for some shares.
_PSEUDO_COUNT = 0.3


class Shares(pd.DataFrame):
    """The result of `estimate_shares`. A frame that is derived from it is a plain DataFrame."""

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *reports.describe_shares(self)])

    def _repr_html_(self) -> str | None:
        if list(self.columns) != reports.SHARE_COLUMNS or "checked" not in self.attrs:  # It was changed in place.
            return pd.DataFrame(self)._repr_html_()  # type: ignore[operator, no-any-return]
        return reports.build_shares_report(self).render_html()


def estimate_shares(predicted: Any, truth: Any, *, field: str | None = None) -> Shares:
    """Estimate the share of the rows that truly have each label.

    Args:
        predicted: The result of a job on the whole table, one of its columns, or a list.
        truth: The true labels of a random sample of those rows, missing or absent elsewhere.
        field: The column to use, if an argument is a DataFrame with several.

    Returns:
        A DataFrame by label. `counted` is its share of the model's answers, and `estimate` its corrected share of all
        rows, with the 95% interval `low` to `high`. `attrs` has the numbers of `rows`, `checked` and `unanswered`.

    Raises:
        InputError: The arguments cannot be aligned, no row is checked, or the `tables` extra is not installed.
    """
    answers, all_truth = inputs.read_columns({"predicted": predicted, "truth": truth}, field)
    aligned_truth = inputs.align_truth(answers, all_truth)
    row_count = len(answers.values)
    if len(all_truth.values) > row_count:
        raise InputError(
            f"predicted has only {row_count:,} of the {len(all_truth.values):,} rows of truth. Run the job on the "
            "whole table. For the shares within these rows, pass truth.loc[predicted.index]."
        )
    encoding = LabelEncoding([answers, aligned_truth])
    for label in _list_declared_labels(answers.values):
        encoding.number_label(label)
    answer_codes, truth_codes = encoding.codes
    is_checked = truth_codes != MISSING
    if not is_checked.any():
        raise InputError("truth has no labels. Label a random sample of the rows, with `%agent label`.")
    row_counts = _count_strata(encoding, answer_codes)
    checked_counts = _count_strata(encoding, answer_codes[is_checked])
    true_counts = np.zeros_like(row_counts)
    for truth_code, answer_code, count in count_pairs(truth_codes[is_checked], answer_codes[is_checked]):
        for label in encoding.label_sets[truth_code]:
            if answer_code == MISSING:
                true_counts[label, _UNANSWERED] += count
            else:
                true_counts[label, _PREDICTED if label in encoding.label_sets[answer_code] else _NOT_PREDICTED] += count
    estimates = _estimate_row_counts(row_counts, checked_counts, true_counts)
    lows = _compute_lower_limits(row_counts, checked_counts, true_counts)
    highs = row_count - _compute_lower_limits(row_counts, checked_counts, checked_counts - true_counts)
    if not encoding.is_multi_label:
        estimates = estimates * row_count / estimates.sum()
    unanswered_count = int((answer_codes == MISSING).sum())
    shares = pd.DataFrame(
        {
            "counted": row_counts[:, _PREDICTED] / ((row_count - unanswered_count) or np.nan),
            "estimate": estimates / row_count,
            "low": np.minimum(lows, estimates) / row_count,
            "high": np.maximum(highs, estimates) / row_count,
        },
        pd.Index(encoding.labels, name=answers.values.name),
    )
    result = Shares(shares.sort_values("estimate", ascending=False, kind="stable"))
    result.attrs = {"rows": row_count, "checked": int(is_checked.sum()), "unanswered": unanswered_count}
    return result


def _list_declared_labels(values: "pd.Series[Any]") -> list[Any]:
    """Return the labels that the dtype of `values` allows, which may occur in no row."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return [getattr(label, "value", label) for label in values.dtype.categories]
    return [True, False] if values.dtype.kind == "b" else []


def _count_strata(encoding: LabelEncoding, answer_codes: NDArray[np.intp]) -> StratumArray:
    """Return how many of the rows with `answer_codes` are in each stratum."""
    answered_codes = answer_codes[answer_codes != MISSING]
    counts = np.zeros((len(encoding.labels), 3), dtype=int)
    for code, count in enumerate(np.bincount(answered_codes).tolist()):
        for label in encoding.label_sets[code]:
            counts[label, _PREDICTED] += count
    counts[:, _NOT_PREDICTED] = len(answered_codes) - counts[:, _PREDICTED]
    counts[:, _UNANSWERED] = len(answer_codes) - len(answered_codes)
    return counts


def _estimate_row_counts(
    row_counts: StratumArray, checked_counts: StratumArray, true_counts: StratumArray
) -> NDArray[np.float64]:
    """Return the estimated number of rows with each label. `true_counts` are the checked rows that have it."""
    # A stratum with no checked row has the model's answer, or without an answer the rate of all checked rows.
    default_rates = np.zeros(row_counts.shape)
    default_rates[:, _PREDICTED] = 1
    default_rates[:, _UNANSWERED] = true_counts.sum(axis=1) / checked_counts.sum(axis=1)
    rates = np.divide(true_counts, checked_counts, out=default_rates, where=checked_counts > 0)
    return np.asarray((row_counts * rates).sum(axis=1))


def _compute_lower_limits(
    row_counts: StratumArray, checked_counts: StratumArray, true_counts: StratumArray
) -> NDArray[np.float64]:
    """Return the lower 95% limit of the number of rows with each label, which `true_counts` checked rows have.

    The count in a stratum's unchecked rows is beta-binomial. Their sum is approximated by the scaled beta distribution
    with the same mean and variance.
    """
    beta_quantile = import_extra("scipy.special", "estimate_shares").betaincinv
    unchecked_counts = row_counts - checked_counts
    rates = np.where(true_counts > 0, true_counts + _PSEUDO_COUNT, 0) / (checked_counts + 1)
    variances = unchecked_counts * rates * (1 - rates) * (row_counts + 1) / (checked_counts + 2)
    mean = (unchecked_counts * rates).sum(axis=1)
    unchecked_count = unchecked_counts.sum(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):  # The result is NaN if no unchecked row need have the label.
        concentration = mean * (unchecked_count - mean) / variances.sum(axis=1) - 1
        rate = mean / unchecked_count
        quantiles = beta_quantile(rate * concentration, (1 - rate) * concentration, _TAIL_PROBABILITY)
    return np.asarray(true_counts.sum(axis=1) + np.floor(np.nan_to_num(quantiles) * unchecked_count))
