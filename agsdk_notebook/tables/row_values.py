"""What one row of `--each` contributes to its request: the values of its placeholders, and its attachments."""

from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agsdk_notebook.errors import InputError, suggest_name
from agsdk_notebook.messages import Json
from agsdk_notebook.providers import quotes
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.tables import rows
from agsdk_notebook.tables.row_files import RowFile
from agsdk_notebook.template import Placeholder, Template
from agsdk_notebook.text import replace_surrogates
from agsdk_notebook.values.cell_outputs import is_default_repr
from agsdk_notebook.values.describe import ValueDescription, describe_value
from agsdk_notebook.values.prompt import describe_data
from agsdk_notebook.values.whole import MAX_WHOLE_CHARACTERS, find_major_omission, require_whole

#: One row's value for each row placeholder in the template, then its attachments. Plain data is held as its text.
RowValues = tuple[ValueDescription | RowFile | str, ...]


class Row(NamedTuple):
    """A row of a table, without the excluded columns."""

    #: The labels of the named index levels.
    labels: dict[str, Any]
    data: Any


def split_attachments(attach: object) -> tuple[list[object], list[str]]:
    """Return the values of `-a` that every row shares, and those that refer to the row."""
    shared_attachments = []
    row_attachments = []
    for item in attach if isinstance(attach, list | tuple) else [attach]:
        if isinstance(item, str) and any(placeholder.name == "row" for placeholder in Template(item).placeholders):
            row_attachments.append(item)
        else:
            shared_attachments.append(item)
    return shared_attachments, row_attachments


def get_files(values: RowValues) -> list[RowFile]:
    return [value for value in values if isinstance(value, RowFile)]


class RowReader:
    """Resolves `placeholders` and the `attachments` templates in each row of `table`.

    `excluded_columns` are never sent. The constructor raises `InputError` for a reference to an unusable column.
    """

    def __init__(
        self,
        table: Any,
        placeholders: list[Placeholder],
        attachments: Sequence[str],
        excluded_columns: Sequence[str],
        redactor: Redactor,
    ) -> None:
        self.placeholders = placeholders
        self._attachments = [Template(attachment) for attachment in attachments]
        self._excluded_columns = excluded_columns
        self._redactor = redactor
        self._is_frame = rows.is_frame(table)
        self._table = table
        if self._is_frame:
            self._check_columns()

    def iter_rows(self, table: Any) -> Iterator[Row]:
        """Yield the rows of `table`, which is the constructor's table or a selection of its rows."""
        for labels, data in zip(rows.iter_index_labels(table), rows.iter_rows(table), strict=True):
            if self._excluded_columns:
                data = {name: value for name, value in data.items() if name not in self._excluded_columns}
            yield Row(labels, data)

    def read_values(self, row: Row) -> RowValues:
        """Return the values of `row`. Raise `InputError` if it is empty or cannot be sent whole."""
        resolved = {placeholder: self.resolve_placeholder(placeholder, row) for placeholder in self.placeholders}
        attached_items = self._resolve_attachments(row)
        if not attached_items and all(
            rows.is_blank(value if placeholder.path else row.data) for placeholder, value in resolved.items()
        ):
            raise InputError("This row is empty where the prompt refers to it, so it was not asked.")
        paths = [item for item in attached_items if isinstance(item, Path)]
        values = [self._describe_value(placeholder, value, paths) for placeholder, value in resolved.items()]
        return (*values, *map(self._describe_attachment, attached_items))

    def resolve_placeholder(self, placeholder: Placeholder, row: Row) -> Any:
        """Return the plain data to which `placeholder` refers in `row`."""
        if placeholder.path and str(placeholder.path[0]) in row.labels:
            return rows.to_plain_data(placeholder.resolve({"row": row.labels}))
        # In a Series or a list, a path refers to the element itself, unless it names the Series.
        refers_to_element = (
            placeholder.path
            and not self._is_frame
            and str(placeholder.path[0]) != str(getattr(self._table, "name", ""))
        )
        data = row.data if refers_to_element else rows.merge_index_labels(self._table, *row)
        return rows.to_plain_data(placeholder.resolve({"row": data}))

    def check_quotable(self, row: Row, values: RowValues) -> None:
        """Raise `InputError` if `row` has no text, or has a PDF, from which no `Quote` could be checked."""
        descriptions = self._describe_objects(values)
        has_pdf = any(media.mime_type == "application/pdf" for item in descriptions for media in item.attachments)
        if has_pdf or not any(map(str.strip, self._iter_texts(row, values, descriptions))):
            raise InputError(
                f"The schema has a Quote, but this row has {'a PDF with ' if has_pdf else ''}no text against which to "
                "check it, so it was not asked. For an image or a PDF, extract its text or declare the field as str."
            )

    def build_validation_context(self, row: Row, values: RowValues, *, has_quotes: bool) -> Json:
        """Return what a pydantic validator gets as `info.context`."""
        context = {"row": rows.merge_index_labels(self._table, *row)}
        if has_quotes:
            rendered_texts = [value for value in values if isinstance(value, str)]
            texts = self._iter_texts(row, values, self._describe_objects(values))
            context[quotes.ROW_TEXTS_KEY] = quotes.normalize_texts([*texts, *rendered_texts])
        return context

    def _describe_objects(self, values: RowValues) -> list[ValueDescription]:
        """Return the descriptions of the `values` that are not plain data. Files are read."""
        objects = (item for item in values if not isinstance(item, str))
        return [item.describe(self._redactor) if isinstance(item, RowFile) else item for item in objects]

    def _iter_texts(self, row: Row, values: RowValues, descriptions: list[ValueDescription]) -> Iterator[str]:
        """Yield the strings that are sent of `row`, unescaped, except for the names of its attached files."""
        file_names = {file.name for file in get_files(values)}
        for placeholder in self.placeholders:
            value = self.resolve_placeholder(placeholder, row) if placeholder.path else row.data
            for leaf in rows.iter_leaves(value):
                if isinstance(leaf, str) and not (file_names and Path(leaf).name in file_names):
                    yield self._redactor(leaf)
        yield from (description.text for description in descriptions)

    def _resolve_attachments(self, row: Row) -> list[Any]:
        """Return the paths and objects that `row` attaches. Raise `InputError` if one is missing."""

        def resolve(placeholder: Placeholder) -> Any:
            value = self.resolve_placeholder(placeholder, row) if placeholder.path else row.data
            if rows.is_blank(value) or (isinstance(value, list) and not value):
                raise InputError(f"{placeholder} names no file in this row, so it was not asked.")
            return value

        items = []
        for template in self._attachments:
            if len(template.segments) == 3 and not template.render(lambda _: ""):
                value = resolve(template.placeholders[0])
                items += value if isinstance(value, list) else [value]
            else:
                items.append(template.render(lambda placeholder: str(resolve(placeholder))))
        return items

    def _describe_attachment(self, item: Any) -> RowFile | ValueDescription:
        if isinstance(item, str | Path):
            return RowFile.from_path(item)
        if rows.is_plain_data(item):
            raise InputError(
                f"-a (attach=) needs a path or an image in each row, got a {type(item).__name__}. "
                "Name the column of paths, as in -a {{row.path}}."
            )
        return self._describe_object("attachment", item)

    def _describe_value(self, placeholder: Placeholder, value: Any, paths: Container[object]) -> ValueDescription | str:
        """Return the complete text or description of `value`. `paths` are those of the row's attached files."""
        if isinstance(value, str):
            return replace_surrogates(self._redactor(str(value)))
        if not rows.is_plain_data(value) and not isinstance(value, Path):
            for leaf in rows.iter_leaves(value):
                rows.check_not_file(leaf, paths)
            description = describe_value(placeholder.source, value, self._redactor)
            if not (
                find_major_omission(description.omissions) or is_default_repr(description.text or description.title)
            ):
                return description
            if (records := rows.to_records(value)) is None:
                return self._describe_object(placeholder.source, value)
            value = records
        return describe_data(rows.to_json_data(value, paths), self._redactor).text

    def _describe_object(self, name: str, value: Any) -> ValueDescription:
        description = describe_value(name, value, self._redactor, max_characters=MAX_WHOLE_CHARACTERS)
        if is_default_repr(description.text or description.title):
            raise rows.create_unsendable_error(value)
        require_whole(description.omissions)
        return description

    def _check_columns(self) -> None:
        table = self._table
        names = {path[0] for path in rows.get_column_paths(table) if path} | set(rows.get_index_levels(table))
        attached = [placeholder for template in self._attachments for placeholder in template.placeholders]
        for placeholder in (*self.placeholders, *attached):
            path = tuple(map(str, placeholder.path))
            if path and path[0] in self._excluded_columns:
                raise InputError(f"{placeholder} would show the model the ground truth. Remove it from the prompt.")
            if path and path[0] not in names:
                remedy = suggest_name(path[0], names) or " Check its name."
                raise InputError(f"{placeholder}: there is no column {path[0]!r}.{remedy}")
            rows.check_unique_columns(table, path)
