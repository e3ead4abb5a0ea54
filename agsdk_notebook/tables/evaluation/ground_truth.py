"""`--truth`: the ground truth of a job, which is checked before the job starts and is not sent to the model."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from agsdk_notebook.errors import InputError, suggest_name
from agsdk_notebook.messages import Json, Media
from agsdk_notebook.table_options import split_truth
from agsdk_notebook.tables import rows
from agsdk_notebook.tables.evaluation import inputs
from agsdk_notebook.tables.evaluation.encoding import MISSING, LabelEncoding
from agsdk_notebook.tables.evaluation.score import Scorer
from agsdk_notebook.template import Template
from agsdk_notebook.values import file_text, files, media

_OPTION = "--truth (truth=)"


class GroundTruth:
    """The true label of each row of `table`, and the result field that is scored against it.

    `truth_option` is a Series, a DataFrame, a list, "SOURCE" or "FIELD=SOURCE". SOURCE is a column of `table`, or else
    a path in `variables`. `field_names` lists the result's fields. The constructor raises `InputError` if the ground
    truth is not found, or does not fit the table or the fields.
    """

    def __init__(self, truth_option: Any, table: Any, field_names: list[str], variables: Mapping[str, Any]) -> None:
        if "agrees" in field_names:
            raise InputError("The schema has a field named 'agrees', a column that --truth reserves. Rename the field.")
        self._table = table.to_frame() if isinstance(table, pd.Series) else table
        index = rows.get_index(table, _OPTION)
        column_names = list(map(str, table.columns)) if rows.is_frame(table) else []
        field = ""
        source = truth_option
        if isinstance(source, str) and source not in column_names:
            field, source = split_truth(source)
        self.is_table_column = isinstance(source, str) and column_names.count(source) == 1
        if self.is_table_column:
            values = table[table.columns[column_names.index(source)]]
            self._name = source
        else:
            values = _resolve_variable(source, column_names, variables) if isinstance(source, str) else source
            values = _select_truth_column(values, [field] if field else field_names)
            (truth,) = inputs.read_columns({"truth": values})
            table_rows = inputs.LabelColumn("the table", pd.Series(0, index), index is getattr(table, "index", None))
            values = inputs.align_truth(table_rows, truth).values
            self._name = str(values.name)
        self._labels = list(rows.iter_rows(values))
        self._description = source if isinstance(source, str) else values.name
        self.field = field or (field_names[0] if len(field_names) == 1 else self._name)
        if self.field not in field_names:
            remedy = f"Write FIELD={source}" if isinstance(source, str) else "Pass series.rename(FIELD)"
            raise InputError(
                f"{_OPTION}: the result has no field {self.field!r} to score. "
                f"{remedy}, with one of {', '.join(field_names)}."
            )
        #: Whether each row of the table has a ground truth.
        self.has_label = LabelEncoding([self._select_truth(range(len(index)))]).codes[0] != MISSING
        #: The columns of the table that must not be sent.
        self.table_columns = [source] if self.is_table_column else self._find_source_columns(table)

    def _find_source_columns(self, table: Any) -> list[str]:
        """Return the columns of `table` from which a series may come: those with its name, or with all its values."""
        if not rows.is_frame(table):
            return []
        may_have_values = self.has_label.any() and len(table) == len(self._labels)
        return [
            name
            for position, name in enumerate(map(str, table.columns))
            if name == self._name
            or (may_have_values and _has_values(getattr(table, "iloc", table)[:, position], self._labels))
        ]

    def check_not_leaked(self, shared_values: Iterable[Any]) -> None:
        """Raise `InputError` if a value that is sent with every row contains the ground truth of the scored rows.

        A value may have the column if most of its rows are different ones, as few-shot examples are.
        """
        for examples in itertools.chain.from_iterable(map(_iter_frames, shared_values)):
            if self._is_leaked_by(examples):
                raise InputError(
                    "A value or an attachment would show the model the ground truth "
                    f"{self._description or 'series'!r}. Remove it from the prompt."
                )

    def _is_leaked_by(self, examples: Any) -> bool:
        if self._name not in map(str, examples.columns):  # A series may have been renamed.
            return not self.is_table_column and bool(self._find_source_columns(examples))
        table_columns = set(map(str, self._table.columns)) if rows.is_frame(self._table) else set()
        names = [name for name in map(str, examples.columns) if name in table_columns and name != self._name]
        table_rows = rows.iter_rows(self._table) if names else itertools.repeat({})
        labelled_rows = (row | {self._name: label} for row, label in zip(table_rows, self._labels, strict=False))
        scored_rows = self._identify_rows(self._table, labelled_rows, names)
        example_rows = self._identify_rows(examples, rows.iter_rows(examples), names)
        return len(scored_rows & example_rows) > min(len(scored_rows), len(example_rows)) / 2

    def _identify_rows(self, table: Any, records: Iterable[Json], names: list[str]) -> set[str]:
        """Return each labelled row as a string: its label, and its columns `names`, or else its index label."""
        return {
            str([label, *([record.get(name) for name in names] or [index_label])])
            for index_label, record in zip(rows.get_index(table, _OPTION), records, strict=True)
            if (label := record.get(self._name)) is not None
        }

    def score_answers(self, answers: pd.DataFrame, positions: list[int], cost_per_row: float | None) -> Json:
        """Add the column `agrees` to `answers`, and return the score.

        `positions` are the table positions of the first rows of `answers`. The job did not ask any later row.
        """
        scorer = self._create_scorer(answers.iloc[: len(positions)], positions)
        answers["agrees"] = pd.Series(scorer.compute_agreements()).reindex(range(len(answers))).array
        cost = None if cost_per_row is None else cost_per_row * 1000
        return scorer.compute_score() | {"cost_per_1000_rows": cost} | self._compute_details(scorer)

    def _create_scorer(self, answers: pd.DataFrame, positions: list[int]) -> Scorer:
        (column,) = inputs.read_columns({f"The field {self.field!r}": answers}, self.field)
        return Scorer(column, self._select_truth(positions))

    def _compute_details(self, scorer: Scorer) -> Json:
        try:
            return {"labels": scorer.compute_label_metrics()}
        except InputError:  # `--truth` works without the `tables` extra.
            return {"labels": None}

    def _select_truth(self, positions: Iterable[int]) -> inputs.LabelColumn:
        labels = [self._labels[position] for position in positions]
        return inputs.LabelColumn(_OPTION, pd.Series(labels, dtype="object", name=self._description))


def sample_positions(row_count: int, sample_size: int, truth: GroundTruth | None) -> list[int]:
    """Return the positions of `--sample`. If `truth` is a series, they are the first drawn that have a label.

    Raises:
        InputError: The series has no label.
    """
    if truth is None or truth.is_table_column:
        return rows.sample_positions(row_count, sample_size)
    if not truth.has_label.any():
        raise InputError(f"{_OPTION} has no label for any row, so --sample has none to draw. Label some rows first.")
    positions = rows.draw_positions(row_count, None)
    return sorted(positions[truth.has_label[positions]][:sample_size].tolist())


def _resolve_variable(source: str, column_names: list[str], variables: Mapping[str, Any]) -> Any:
    """Return the value at the path `source`. Raise `InputError` if it names neither one column nor a variable."""
    if source in column_names:
        raise InputError(f"{_OPTION}: there are several columns {source!r}. Rename them.")
    placeholders = Template("{{" + source + "}}").placeholders
    if len(placeholders) == 1 and placeholders[0].name in variables:
        try:
            return placeholders[0].resolve(variables)
        except InputError as error:
            raise InputError(f"{_OPTION} {error}".replace("{{", "").replace("}}", "")) from None
    remedy = suggest_name(source, column_names) or " Check its name."
    if not column_names:
        remedy = (
            " For a column, the table must be a DataFrame: pass it whole, and refer to its input as {{row.column}}."
        )
    raise InputError(f"{_OPTION}: there is no column or variable {source!r}.{remedy}")


def _select_truth_column(values: Any, field_names: list[str]) -> Any:
    """Return the column of a DataFrame that has a field's name, or its only one. Return any other value unchanged."""
    if not rows.is_frame(values):
        return values
    names = [name for name in values.columns if name in field_names] or list(values.columns)
    if len(names) != 1:
        raise InputError(f"{_OPTION} got a DataFrame with the columns {', '.join(map(str, names))}. Pass one of them.")
    return values[names[0]]


def _has_values(column: Any, labels: list[Any]) -> bool:
    return all(str(value) == str(label) for value, label in zip(rows.iter_rows(column), labels, strict=True))


def _iter_frames(value: Any) -> Iterator[Any]:
    """Yield the tables in `value` as DataFrames: itself, a Series, a list of dicts, or those in an attachment."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        yield pd.DataFrame(value)
    elif isinstance(value, Media) and value.name.lower().endswith(".parquet"):
        yield files.read_parquet(value)
    elif isinstance(value, Media) and value.name.lower().endswith(file_text.DELIMITED_SUFFIXES):
        for _, text in file_text.extract_text(value, str).sections:
            with contextlib.suppress(ValueError, csv.Error):
                yield pd.read_csv(io.StringIO(text), sep=None, engine="python")
    elif isinstance(value, pd.Series) or media.is_library_instance(value, "polars", "Series"):
        yield pd.DataFrame(
            {str(value.name): list(rows.iter_rows(value))}, rows.get_index(value, _OPTION), dtype="object"
        )
    elif isinstance(value, pd.DataFrame) or media.is_library_instance(value, "polars", "DataFrame"):
        yield value
