"""The state of the labelling form: the current row, its pending fields, and the meaning of each key."""

import re
from collections.abc import Callable
from typing import Any

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.tables.label_sample import LabelSample
from agsdk_notebook.tables.label_schema import LabelField

BACK_KEY = ","
SKIP_KEY = "."


def format_choice(choice: Any) -> str:
    if isinstance(choice, list):
        return ", ".join(map(format_choice, choice)) or "none"
    if isinstance(choice, bool):
        return "yes" if choice else "no"
    return str(choice)


def has_number_keys(field: LabelField) -> bool:
    """Return whether the keys 1 to 9 select the listed choices. They are search text if any choice has a digit."""
    return not any(re.search(r"\d", format_choice(choice)) for choice in field.choices)


def search_choices(field: LabelField, query: str) -> list[Any]:
    """Return the choices that contain every word of `query`: an exact match first, then the closest matches."""
    words = query.casefold().replace("_", " ").split()
    if not words:
        return field.choices
    phrase = " ".join(words)
    matches = [
        (text, choice)
        for choice in field.choices
        if (text := format_choice(choice).casefold().replace("_", " ")) and all(word in text for word in words)
    ]
    matches.sort(key=lambda match: (not match[0].startswith(phrase), f" {phrase}" not in match[0], len(match[0])))
    return [choice for _, choice in matches]


class LabelEditor:
    """Applies the user's actions to a sample. An action raises `InputError` if it is invalid or cannot be saved.

    Attributes:
        rank: The current row's rank, or `sample.row_count` when every row is labelled or skipped.
        values: The current row's selected values, by field name.
        pending_fields: The fields that have not been confirmed since the row was opened. Keys apply to the first.
        last_saved: A description of the last record that was saved.
    """

    def __init__(self, sample: LabelSample, on_save: Callable[[], object]) -> None:
        self._sample = sample
        self._on_save = on_save
        self.last_saved = ""
        self.pending_fields: list[LabelField] = []
        self._open_row(sample.find_unanswered_rank())

    def type_text(self, text: str) -> str:
        """Apply each key in `text`, and return the trailing characters that are an unfinished search query."""
        query = ""
        for key in text:
            query = "" if self._apply_key(key, query) else query + key
        return query

    def select_choice(self, field: LabelField, choice: Any) -> None:
        """Toggle `choice` in a list field. In any other field, set it and confirm the field."""
        if not self.pending_fields:
            return
        if field.is_list:
            selected = self.values.get(field.name, [])
            self.values[field.name] = [item for item in field.choices if (item in selected) != (item == choice)]
        else:
            self.values[field.name] = choice
            self._confirm_field(field)

    def confirm_active_field(self) -> None:
        """Keep the value of the first pending field, which for a list field may be empty."""
        if not self.pending_fields:
            return
        field = self.pending_fields[0]
        lengths = field.list_lengths
        if lengths is None and field.name not in self.values:
            raise InputError(f"Select a value for {field.name}, or skip the row.")
        if lengths is not None and len(self.values.setdefault(field.name, [])) not in lengths:
            raise InputError(f"Select {lengths.start} to {lengths.stop - 1} values for {field.name}, or skip the row.")
        self._confirm_field(field)

    def go_back(self) -> None:
        """Return to the row's first field or, from there, to the previous row."""
        is_row_started = 0 < len(self.pending_fields) < len(self._sample.schema.fields)
        self._open_row(self.rank if is_row_started else max(self.rank - 1, 0))

    def skip_row(self) -> None:
        if self.pending_fields:
            self._save_labels(None)
            self._open_next_row()

    def open_skipped_row(self) -> None:
        """Open the next skipped row, wrapping around to the first."""
        ranks = self._sample.skipped_ranks
        self._open_row(min(ranks, key=lambda rank: (rank <= self.rank, rank), default=self.rank))

    def _apply_key(self, key: str, query: str) -> bool:
        """Run the action of `key` and return True, or return False if `key` extends the search `query`."""
        if key == BACK_KEY and not query:
            self.go_back()
        elif key == SKIP_KEY and not query:
            self.skip_row()
        elif key == "\n" and not query.strip():
            self.confirm_active_field()
        elif self.pending_fields:
            field = self.pending_fields[0]
            is_number_key = key in "123456789" and has_number_keys(field)
            if key == "\n" or is_number_key:
                self._select_match(field, query, int(key) - 1 if is_number_key else 0)
            elif key.isalnum() and all(len(format_choice(choice)) == 1 for choice in field.choices):
                self._select_match(field, key, 0)
            else:
                return False
        return True

    def _select_match(self, field: LabelField, query: str, index: int) -> None:
        matches = search_choices(field, query)
        if index >= len(matches):
            raise InputError(f"{field.name} has no choice {index + 1 if matches else query!r}. Nothing was selected.")
        self.select_choice(field, matches[index])

    def _confirm_field(self, field: LabelField) -> None:
        """Save the row if it is complete or is being corrected, and move to the next field or row."""
        pending_fields = [other for other in self.pending_fields if other is not field]
        if not pending_fields or self._sample.labels_by_rank.get(self.rank):
            self._save_labels({other.name: self.values[other.name] for other in self._sample.schema.fields})
        if pending_fields:
            self.pending_fields = pending_fields
        else:
            self._open_next_row()

    def _save_labels(self, labels: Json | None) -> None:
        if self._sample.labels_by_rank.get(self.rank, {}) != labels:
            self._sample.save_labels(self.rank, labels)
            self._on_save()
        description = " · ".join(map(format_choice, labels.values())) if labels else "skipped"
        self.last_saved = f"Row {self.rank + 1:,}: {description}"

    def _open_next_row(self) -> None:
        """Open the first unanswered row or, while the user is reviewing earlier rows, the following one."""
        unanswered_rank = self._sample.find_unanswered_rank()
        self._open_row(min(self.rank + 1, unanswered_rank) if self._is_reviewing else unanswered_rank)

    def _open_row(self, rank: int) -> None:
        sample = self._sample
        is_finished = rank == sample.row_count
        self.texts = {} if is_finished else sample.get_row(rank).texts
        self.rank = rank
        self.values = dict(sample.labels_by_rank.get(rank) or {})
        self.pending_fields = [] if is_finished else sample.schema.fields
        self._is_reviewing = rank in sample.labels_by_rank
