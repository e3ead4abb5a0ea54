"""`--truth` for `--match`: for each left row, a label of the right table's index."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.tables import rows
from agsdk_notebook.tables.evaluation import inputs
from agsdk_notebook.tables.evaluation.ground_truth import GroundTruth
from agsdk_notebook.tables.evaluation.score import Scorer

_NO_MATCH = -1


class MatchTruth(GroundTruth):
    """The true match of each labelled row. A value that `right_index` lacks, such as "none", means that it has none.

    Labels are compared by their position in `right_index`, because "A1" and "a1" may be different rows. The constructor
    raises `InputError` as `GroundTruth` does, or if no value is a label.
    """

    def __init__(
        self, truth_option: Any, left: Any, right_index: "pd.Index[Any]", variables: Mapping[str, Any]
    ) -> None:
        super().__init__(truth_option, left, ["match"], variables)
        self._positions_by_key = {_to_key(label): position for position, label in enumerate(right_index)}
        self._true_positions = [None if rows.is_blank(value) else self._find_position(value) for value in self._labels]
        if set(self._true_positions) - {None} == {_NO_MATCH}:
            example = self._labels[self._true_positions.index(_NO_MATCH)]
            raise InputError(
                f"--truth (truth=): none of its values, such as {example!r}, is a label "
                "of the right table's index. Call set_index on the right table with the column of those values."
            )

    def score_answers(self, answers: pd.DataFrame, positions: list[int], cost_per_row: float | None) -> Json:
        """Add the column `agrees`, and return the score with the number of true matches that were offered."""
        score = super().score_answers(answers, positions, cost_per_row)
        were_offered = [
            self._true_positions[position] in list(map(self._find_position, offered_labels))
            for position, offered_labels in zip(positions, answers["candidates"], strict=True)
            if offered_labels and self._true_positions[position] not in (None, _NO_MATCH)
        ]
        return score | {"true_matches": len(were_offered), "among_candidates": sum(were_offered)}

    def _create_scorer(self, answers: pd.DataFrame, positions: list[int]) -> Scorer:
        picks = answers.assign(match=list(map(self._find_position, answers["match"])))
        truth = pd.Series([self._true_positions[position] for position in positions], name=self._description)
        return Scorer(*inputs.read_columns({"predicted": picks, "truth": truth}, self.field))

    def _compute_details(self, scorer: Scorer) -> Json:
        """Return no metrics by label, since nearly every row has its own."""
        return {"kappa": None, "labels": {}, "confusion": {}}

    def _find_position(self, label: object) -> int:
        return self._positions_by_key.get(_to_key(label), _NO_MATCH)


def format_candidate_recall(score: Json) -> str:
    """Return the note on how many true matches the candidate search found."""
    note = f"True matches among the candidates: {score['among_candidates']:,} of {score['true_matches']:,}."
    if score["among_candidates"] < score["true_matches"]:
        note += " To find more, raise --candidates or add --embed."
    return note


def _to_key(label: object) -> str:
    """Return the same text for 7, 7.0 and "7", since a column with gaps or words changes the type of its integers."""
    label = rows.to_plain_data(label)
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return "" if label is None else str(label)
