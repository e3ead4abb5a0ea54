"""`--match`: a job that finds each left row's match among its nearest right rows, in one request per row."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd

from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.errors import InputError
from agsdk_notebook.table_options import MatchOptions
from agsdk_notebook.tables import rows, truth_columns
from agsdk_notebook.tables.candidate_job import CandidateJob, select_labels
from agsdk_notebook.tables.evaluation.ground_truth import sample_positions
from agsdk_notebook.tables.evaluation.match_truth import MatchTruth, format_candidate_recall
from agsdk_notebook.tables.job import TableJob
from agsdk_notebook.tables.progress import JobProgress
from agsdk_notebook.text import pluralize
from agsdk_notebook.turn import Turn


class MatchJob(CandidateJob):
    """A validated `--match` job."""

    flag = "--match"

    def __init__(
        self,
        spec: TurnSpec,
        workspace: Workspace,
        left: object,
        right: object,
        prompt: str,
        variables: Mapping[str, Any],
        options: MatchOptions,
    ) -> None:
        super().__init__(spec, workspace, prompt, variables, options)
        self._index = rows.get_index(left, self.flag)
        self._check_labels(right, "the right table")
        right_jsons = self._serialize_table(right)
        right_index = rows.get_index(right, self.flag).to_flat_index()
        #: The labels of the rows that can be offered.
        self._right_index = right_index[[position for position, row_json in enumerate(right_jsons) if row_json]]
        self._right_labels = self._right_index.tolist()
        if not self._right_labels:
            raise InputError("--match got a right table with no rows, or only empty ones. Check how you selected it.")
        if empty_count := len(right_index) - len(self._right_labels):
            self._notes.append(
                f"Not offered, because all their values are missing: {pluralize(empty_count, 'right row')}."
            )
        truth = options.get("truth")
        self._truth = None if truth is None else MatchTruth(truth, left, right_index, variables)
        if self._truth:
            self._truth.check_not_leaked(self._shared_values)
            self._truth_columns = self._truth.table_columns
        else:
            self._truth_columns = truth_columns.load_truth_columns(spec, workspace, prompt, left)
        self._notes += [f"The ground truth column {column} was not sent." for column in self._truth_columns]
        self._positions = list(range(len(self._index)))
        if sample := options.get("sample"):
            self._is_size_confirmed = True
            self._positions = sample_positions(len(self._index), sample, self._truth)
            self._index = self._index[self._positions]
            left = rows.select_rows(left, self._positions)
        self._set_rows(self._serialize_table(left, self._truth_columns), list(filter(None, right_jsons)))

    async def run(self, table_job: TableJob, progress: JobProgress) -> None:
        await truth_columns.save_truth_columns(self.spec, self.workspace, self.prompt, self._truth_columns)
        await super().run(table_job, progress)

    def build_frame(self, turn: Turn, progress: JobProgress) -> pd.DataFrame:
        picks = list(map(self._get_pick, self._row_jsons))
        offered_labels = [
            list(map(self._get_corpus_label, self._neighbors[row_json].positions))
            if row_json in self._neighbors
            else []
            for row_json in self._row_jsons
        ]
        columns = {
            "match": select_labels(self._right_index, [pick[0] if pick else None for pick in picks]),
            "similarity": pd.Series([pick[1] if pick else None for pick in picks], dtype="Float64"),
            "candidates": pd.Series(offered_labels, dtype="object"),
            "error": pd.Series(map(self._get_error, self._row_jsons), dtype="string"),
        }
        frame = pd.DataFrame(columns).set_axis(self._index)
        if progress.answered_count:
            turn.add_note(_summarize_matches(frame))
        if self._truth:
            frame.attrs["score"] = score = self._truth.score_answers(frame, self._positions, progress.cost_per_row)
            if score["true_matches"]:
                turn.add_note(format_candidate_recall(score))
        return frame

    def _get_corpus_label(self, position: int) -> object:
        return self._right_labels[position]


def _summarize_matches(frame: pd.DataFrame) -> str:
    """Return the footer's counts of matches, of rows without one, and of right rows with several."""
    pick_counts = Counter(frame["match"].dropna())
    summary = f"Matched {pick_counts.total():,} of {pluralize(len(frame), 'row')}."
    unmatched = frame["candidates"][frame["match"].isna().to_numpy() & frame["error"].isna().to_numpy()]
    for candidate_count, row_count in sorted(Counter(map(len, unmatched)).items()):
        summary += f" For {pluralize(row_count, 'row')}, none of the {pluralize(candidate_count, 'candidate')} matched."
    shared_count = sum(count > 1 for count in pick_counts.values())
    return f"{summary} Picked more than once: {pluralize(shared_count, 'right row')}."
