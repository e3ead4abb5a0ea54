"""`--votes`: the selection of each row's answer from several independent ones, and their test-retest agreement."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.providers import request_params
from agsdk_notebook.providers.model import Model
from agsdk_notebook.tables.executor import RowTask
from agsdk_notebook.tables.result_frame import ResultColumns, to_storable
from agsdk_notebook.text import pluralize
from agsdk_notebook.turn import Turn

AGREEMENT_COLUMN = "agreement"
#: The request fields that select the most likely token at these values, in lower case and without underscores.
_GREEDY_PARAMS = (("temperature", 0), ("topk", 1), ("topp", 0), ("minp", 1), ("dosample", False))


def check_independent_sampling(model: Model) -> None:
    """Raise `InputError` if a setting of `model` makes it give the same answer to every vote."""
    problem = "--votes (votes=) needs independent answers, but"
    if model.temperature == 0 or (model.temperature is None and model.is_local and not model.name):
        raise InputError(
            f"{problem} {model} runs at temperature 0. "
            "Add --temperature 0.7 to `%agent use` (temperature=0.7 in Python)."
        )
    for path, value in request_params.iter_leaves(model.params):
        name = path.rpartition(".")[2].replace("_", "").lower()
        is_fixed_seed = name in ("seed", "randomseed") and value not in (None, -1)  # -1 selects a random seed.
        if is_fixed_seed or (name, value) in _GREEDY_PARAMS:
            raise InputError(f"{problem} --param {path}={value} (params=) makes the model repeat one. Remove it.")


class VoteSummary:
    """Counts the votes of a job. `tasks_by_vote` has a list for each vote, with the task of each row.

    The votes are compared on the categorical fields of `columns`, or on all fields if none is categorical.
    """

    def __init__(self, columns: ResultColumns, tasks_by_vote: Sequence[Sequence[RowTask]]) -> None:
        self._columns = columns
        self._vote_count = len(tasks_by_vote)
        self._field_names = columns.categorical_names or columns.names
        self._errors: list[str] = []
        #: The numbers of rows that have at least two answers, and of those whose votes all agree.
        self._compared_count = 0
        self._unanimous_count = 0
        #: Over those rows, the sum of the share of pairs that agree on all fields, and on each.
        self._pair_share_total = 0.0
        self._field_share_totals = dict.fromkeys(self._field_names, 0.0)
        #: The task of each row's selected answer, or of its first vote if it has no answer.
        self.selected_tasks: list[RowTask] = []
        self.agreements: list[float | None] = []
        for votes in zip(*tasks_by_vote, strict=True):
            self._add_row(votes)

    def to_json(self) -> Json:
        """Return the value of `attrs["votes"]`. A share is None if no row has two answers."""
        row_count = self._compared_count
        return {
            "count": self._vote_count,
            "rows": row_count,
            "unanimous": self._unanimous_count,
            "test_retest": self._pair_share_total / row_count if row_count else None,
            "fields": {
                name: total / row_count if row_count else None for name, total in self._field_share_totals.items()
            },
            "unanswered": len(self._errors),
        }

    def add_notes(self, turn: Turn) -> None:
        """Report the test-retest agreement, and the votes that have no answer."""
        if row_count := self._compared_count:
            turn.add_note(
                f"Test-retest agreement on {', '.join(self._field_names)}: two votes for a row agree "
                f"{self._pair_share_total / row_count:.1%} of the time. All {self._vote_count} agree in "
                f"{self._unanimous_count:,} of {pluralize(row_count, 'row')}."
            )
        if self._errors:
            total = pluralize(len(self.selected_tasks) * self._vote_count, "vote")
            turn.add_note(
                f"No answer for {len(self._errors):,} of {total}, which lowers the agreement column. "
                f"The first: {self._errors[0]}"
            )

    def _add_row(self, votes: Sequence[RowTask]) -> None:
        self._errors += [task.error for task in votes if task.error]
        tasks = [task for task in votes if not task.error]
        if not tasks:
            self.selected_tasks.append(votes[0])
            self.agreements.append(None)
            return
        answers = [self._read_labels(task) for task in tasks]
        label_counts = [Counter(labels) for labels in zip(*answers, strict=True)]

        def count_majority_fields(answer: tuple[Hashable, ...]) -> int:
            return sum(
                counts[label] == max(counts.values()) for counts, label in zip(label_counts, answer, strict=True)
            )

        answer = max(answers, key=count_majority_fields)
        support_count = min(counts[label] for counts, label in zip(label_counts, answer, strict=True))
        self.selected_tasks.append(tasks[answers.index(answer)])
        self.agreements.append(support_count / self._vote_count)
        if len(answers) > 1:
            self._compared_count += 1
            self._unanimous_count += support_count == self._vote_count
            self._pair_share_total += _compute_pair_share(Counter(answers))
            for name, counts in zip(self._field_names, label_counts, strict=True):
                self._field_share_totals[name] += _compute_pair_share(counts)

    def _read_labels(self, task: RowTask) -> tuple[Hashable, ...]:
        record = self._columns.to_record(task.value)
        to_label = _to_category if self._columns.categorical_names else _to_comparable
        return tuple(to_label(to_storable(record.get(name))) for name in self._field_names)


def _compute_pair_share(counts: Counter[Any]) -> float:
    """Return the probability that two different votes are equal, given the number of votes for each value."""
    return sum(math.comb(count, 2) for count in counts.values()) / math.comb(counts.total(), 2)


def _to_category(value: Any) -> Hashable:
    """Return a key for the value of a categorical field. A list of labels is a set."""
    return frozenset(map(repr, value)) if isinstance(value, list) else repr(value)


def _to_comparable(value: Any) -> Hashable:
    """Return a key for the value of any field, which ignores case, runs of white space and a final full stop."""
    if isinstance(value, dict):
        return frozenset((name, _to_comparable(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(_to_comparable, value))
    if isinstance(value, str):
        return " ".join(value.casefold().split()).removesuffix(".")
    return value if isinstance(value, Hashable) else repr(value)
