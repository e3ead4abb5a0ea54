"""The score of one column of answers against a ground truth, for `--truth` and `evaluate`."""

import math
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from agsdk_notebook.messages import Json
from agsdk_notebook.tables.evaluation import inputs, reports
from agsdk_notebook.tables.evaluation.encoding import MISSING, LabelEncoding, count_pairs
from agsdk_notebook.tables.evaluation.extra import import_extra

#: The z-score of a 95% confidence interval.
Z_SCORE = 1.96


class Score(reports.ReportDict):
    """The result of `evaluate`."""

    def build_report(self) -> reports.Report:
        return reports.build_score_report(self)


def evaluate(predicted: Any, truth: Any, *, field: str | None = None) -> Score:
    """Score a model's labels against the true ones.

    Args:
        predicted: The result of a table job, one of its columns, or a list.
        truth: The true labels, missing where unknown. Its index must contain that of `predicted`, or the reverse.
        field: The column to score, if an argument is a DataFrame with several.

    Returns:
        A dict like `attrs["score"]` of a job with `truth=`. It displays as a report.

    Raises:
        InputError: The arguments cannot be aligned or scored, or the `tables` extra is not installed.
    """
    answers, all_truth = inputs.read_columns({"predicted": predicted, "truth": truth}, field)
    scorer = Scorer(answers, inputs.align_truth(answers, all_truth))
    score = Score(scorer.compute_score(), labels=scorer.compute_label_metrics())
    if len(all_truth.values) > len(answers.values):
        truth_count = int((LabelEncoding([all_truth]).codes[0] != MISSING).sum())
        score["not_predicted"] = truth_count - score["scored"] - score["unanswered"]
    return score


class Scorer:
    """The metrics of `answers` against `truth`, which have the same rows."""

    def __init__(self, answers: inputs.LabelColumn, truth: inputs.LabelColumn) -> None:
        self._field = answers.values.name
        self._column = truth.values.name
        self._encoding = LabelEncoding([truth, answers])
        self._truth_codes, self._answer_codes = self._encoding.codes
        self._is_scored = (self._truth_codes != MISSING) & (self._answer_codes != MISSING)
        self._pair_counts = count_pairs(self._truth_codes[self._is_scored], self._answer_codes[self._is_scored])

    def compute_agreements(self) -> pd.arrays.BooleanArray:
        """Return whether each answer agrees, with a missing value for a row that is not scored."""
        return pd.arrays.BooleanArray(self._truth_codes == self._answer_codes, ~self._is_scored)

    def compute_score(self) -> Json:
        """Return the part of the score that needs no optional dependency."""
        scored_count = int(self._is_scored.sum())
        agreed_count = sum(count for truth, answer, count in self._pair_counts if truth == answer)
        no_truth_count = int((self._truth_codes == MISSING).sum())
        confusion: dict[str, dict[str, int]] = {}
        format_value = self._encoding.format_value
        for truth, answer, count in self._pair_counts:
            confusion.setdefault(format_value(truth), {})[format_value(answer)] = count
        return {
            "field": "predicted" if self._field is None else str(self._field),
            "column": "truth" if self._column is None else str(self._column),
            "scored": scored_count,
            "agreed": agreed_count,
            "agreement": agreed_count / scored_count if scored_count else None,
            "interval": compute_wilson_interval(agreed_count, scored_count) if scored_count else None,
            "kappa": self._compute_kappa(agreed_count, scored_count),
            "no_truth": no_truth_count,
            "unanswered": len(self._is_scored) - scored_count - no_truth_count,
            "not_predicted": 0,
            "cost_per_1000_rows": None,
            "confusion": confusion,
        }

    def _compute_kappa(self, agreed_count: int, scored_count: int) -> float | None:
        """Return Cohen's kappa, or None if chance agreement is certain.

        scikit-learn's function builds a dense confusion matrix, which does not fit in memory for a free-text field.
        """
        truth_counts, answer_counts = (
            np.bincount(codes[self._is_scored], minlength=len(self._encoding.label_sets))
            for codes in self._encoding.codes
        )
        chance_count = int(truth_counts @ answer_counts)
        if chance_count == scored_count**2:
            return None
        return (agreed_count * scored_count - chance_count) / (scored_count**2 - chance_count)

    def compute_label_metrics(self) -> dict[str, Json]:
        """Return each label's precision, recall, F1 and support. A ratio whose denominator is zero is None.

        Raises:
            InputError: scikit-learn is not installed.
        """
        metrics = import_extra("sklearn.metrics", "evaluate")
        label_sets = self._encoding.label_sets
        # One decision for each label of a row, so that single-label and multi-label fields have the same form.
        decision_counts: Counter[tuple[int, int]] = Counter()
        for truth, answer, count in self._pair_counts:
            for label in label_sets[truth] | label_sets[answer]:
                true_label = label if label in label_sets[truth] else MISSING
                decision_counts[true_label, label if label in label_sets[answer] else MISSING] += count
        if not decision_counts:
            return {}
        labels = sorted(set(map(max, decision_counts)))
        true_labels, answer_labels = zip(*decision_counts, strict=True)
        *ratios, supports = metrics.precision_recall_fscore_support(
            true_labels,
            answer_labels,
            labels=labels,
            sample_weight=list(decision_counts.values()),
            average=None,
            zero_division=np.nan,
        )
        table = pd.DataFrame(dict(zip(("precision", "recall", "f1"), ratios, strict=True)))
        table = table.astype("object").where(table.notna(), None).assign(support=supports.astype(int))
        names = (str(self._encoding.labels[label]) for label in labels)
        return dict(zip(names, table.to_dict("records"), strict=True))  # type: ignore[arg-type]


def compute_wilson_interval(success_count: int, total_count: int) -> list[float]:
    denominator = total_count + Z_SCORE**2
    center = (success_count + Z_SCORE**2 / 2) / denominator
    variance = success_count * (total_count - success_count) / total_count
    half_width = Z_SCORE * math.sqrt(variance + Z_SCORE**2 / 4) / denominator
    return [max(center - half_width, 0), min(center + half_width, 1)]
