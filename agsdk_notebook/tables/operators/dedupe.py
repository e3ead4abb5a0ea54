"""`--dedupe`: a job that matches each row against the earlier rows, and groups the rows that are linked."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.table_options import DedupeOptions
from agsdk_notebook.tables.candidate_job import CandidateJob, select_labels
from agsdk_notebook.tables.progress import JobProgress
from agsdk_notebook.text import pluralize
from agsdk_notebook.turn import Turn


class DedupeJob(CandidateJob):
    """A validated `--dedupe` job."""

    flag = "--dedupe"

    def __init__(
        self,
        spec: TurnSpec,
        workspace: Workspace,
        table: object,
        prompt: str,
        variables: Mapping[str, Any],
        options: DedupeOptions,
    ) -> None:
        super().__init__(spec, workspace, prompt, variables, options)
        self._index = self._check_labels(table)
        self._set_rows(self._serialize_table(table), None)
        self._labels = self._index.tolist()
        #: The table position of each distinct row's first occurrence.
        self._first_positions: dict[str, int] = {}
        for position, row_json in enumerate(self._row_jsons):
            if row_json:
                self._first_positions.setdefault(row_json, position)

    def build_frame(self, turn: Turn, progress: JobProgress) -> pd.DataFrame:
        """Return each row's group and link. A row with an error has no group, since it may be a duplicate."""
        parents: list[int | None] = []
        roots: list[int] = []
        for position, row_json in enumerate(self._row_jsons):
            parent = self._first_positions.get(row_json)
            if parent == position:
                pick = self._get_pick(row_json)
                parent = self._first_positions[self._corpus[pick[0]]] if pick else None
            parents.append(parent)
            roots.append(position if parent is None else roots[parent])
        errors = list(map(self._get_error, self._row_jsons))
        groups = [None if error else root for root, error in zip(roots, errors, strict=True)]
        columns = {
            "group": select_labels(self._index, groups),
            "duplicate_of": select_labels(self._index, parents),
            "error": pd.Series(errors, dtype="string"),
        }
        sizes = columns["group"].value_counts(sort=False).loc[lambda counts: counts > 0]
        if progress.answered_count:
            turn.add_note(
                f"{pluralize(len(sizes), 'group')} in {pluralize(sizes.sum(), 'row')}. "
                f"The largest is group {sizes.idxmax()}, with {pluralize(sizes.max(), 'row')}."
            )
        return pd.DataFrame(columns).set_axis(self._index)

    def _get_corpus_label(self, position: int) -> object:
        return self._labels[self._first_positions[self._corpus[position]]]
