"""Descriptions of arbitrary values, for prompts and tool results. Titles and texts are hashed into replay keys."""

import inspect
import linecache
import re
import sys
from dataclasses import dataclass, replace
from typing import Any

from agsdk_notebook.errors import AgentError
from agsdk_notebook.messages import Media
from agsdk_notebook.redaction import RedactFunction, Redactor
from agsdk_notebook.text import pluralize, replace_surrogates
from agsdk_notebook.turn import Omission, Turn
from agsdk_notebook.values import cell_outputs, file_text, media
from agsdk_notebook.values.bounded_repr import BoundedRepr
from agsdk_notebook.values.lazy_tables import read_lazy_schema
from agsdk_notebook.values.media import is_library_instance
from agsdk_notebook.values.print_options import use_default_print_options
from agsdk_notebook.values.render_context import RenderContext

MAX_TEXT_CHARACTERS = 200_000
MAX_OBJECT_CHARACTERS = 12_000
_MAX_NESTED_ATTACHMENTS = 10
#: Each item is a module name, followed by class names.
_TABLE_TYPES = [
    ("pandas", "DataFrame", "Series", "Index"),
    ("pandas.io.formats.style", "Styler"),
    ("pandas.core.groupby", "DataFrameGroupBy", "SeriesGroupBy"),
    ("polars", "DataFrame", "Series", "LazyFrame"),
    ("polars.dataframe.group_by", "GroupBy"),
]
_MEDIA_TYPES = [
    ("google.antigravity.types", "Image", "Document", "Audio", "Video"),
    ("matplotlib.artist", "Artist"),
    ("seaborn.axisgrid", "Grid"),
    ("PIL.Image", "Image"),
    ("IPython.core.display", "Image"),
]
_REPR_METHODS = {
    "text/markdown": "_repr_markdown_",
    "text/html": "_repr_html_",
    "image/svg+xml": "_repr_svg_",
    "text/latex": "_repr_latex_",
    "application/json": "_repr_json_",
}


@dataclass(frozen=True)
class ValueDescription:
    """The text and attachments that represent a value to a model."""

    #: The value's type and size, which both the user and the model see.
    title: str
    text: str = ""
    attachments: tuple[Media, ...] = ()
    #: Whether `text` replaces its placeholder in the prompt, rather than following the prompt.
    is_inline: bool = False
    #: What `text` and `attachments` lack. It is empty if they represent the whole value.
    omissions: tuple[Omission, ...] = ()
    #: Replaces `text` in the replay key, if `text` has cell outputs.
    key_text: str | None = None
    #: Sentences for the user that are not omissions, such as a file's detected encoding.
    notes: tuple[str, ...] = ()


def describe_value(name: str, value: Any, redact: RedactFunction, *, max_characters: int = 0) -> ValueDescription:
    """Describe `value`, with `name` as the name of any attachment and the source of any omission.

    `max_characters` raises each default size limit that is lower, so that a value of that size is described whole.
    A value that raises when it is read is described as unreadable. Only an `AgentError` propagates.
    """
    context = RenderContext(name, redact, max_characters)
    try:
        with use_default_print_options():
            description = _describe_by_type(value, context)
    except AgentError:
        raise
    except Exception as error:
        type_name = type(value).__name__
        context.omissions = [Omission(name, 1, "value", f"reading it raised {type(error).__name__}")]
        description = ValueDescription(
            f"{type_name}, unreadable", f"<{type_name} that raised {type(error).__name__} when read>"
        )
    return replace(description, omissions=(*description.omissions, *context.omissions))


def describe_reference(
    name: str, value: Any, redactor: Redactor, key: str = "", *, max_characters: int = 0
) -> ValueDescription:
    """Describe `value` without the known secrets and those under secret-named keys in `value` itself.

    `key` is the variable, attribute or item that holds `value`. In a table or a file, only known secrets are redacted.
    """
    if not is_table_or_file(value):
        redactor = redactor.with_secrets_in({key or "a value": value}).with_output_search()
    return describe_value(name, value, redactor, max_characters=max_characters)


def is_table_or_file(value: Any) -> bool:
    is_file = isinstance(value, Media) or is_library_instance(value, "google.antigravity.types", "Document")
    return is_file or _is_table(value)


def _is_table(value: Any) -> bool:
    return any(is_library_instance(value, *table_type) for table_type in _TABLE_TYPES)


def _describe_by_type(value: Any, context: RenderContext) -> ValueDescription:
    if isinstance(value, str | Turn):
        text = replace_surrogates(context.redact(str(value)))
        title = pluralize(len(text), "character")
        max_characters = context.get_limit(MAX_TEXT_CHARACTERS)
        if len(text) > max_characters:
            title += f", cut to {max_characters:,}"
        return ValueDescription(title, context.truncate(text, max_characters), is_inline=True)
    if description := _describe_rich_value(value, context):
        return description
    if inspect.isroutine(value) or inspect.isclass(value):
        source = context.redact(_get_source(value))
        return ValueDescription("source", context.truncate(source, context.get_limit(MAX_OBJECT_CHARACTERS)))
    return _describe_object(value, context)


def _describe_object(value: Any, context: RenderContext) -> ValueDescription:
    """Describe `value` by its bounded `repr`, and attach the images that it contains."""
    attachments: dict[bytes, Media] = {}

    def format_nested_value(item: Any) -> str | None:
        if len(attachments) >= context.get_limit(_MAX_NESTED_ATTACHMENTS):
            if isinstance(item, Media) or any(is_library_instance(item, *media_type) for media_type in _MEDIA_TYPES):
                context.add_omission(1, "attachment", f"only the first {_MAX_NESTED_ATTACHMENTS} in a value are sent")
            return None
        nested = _describe_rich_value(item, context)
        if nested and nested.attachments:
            # Deduplicate by content, because the Axes of one figure all render the same image.
            attachments.setdefault(nested.attachments[0].data, nested.attachments[0])
            return f"<{type(item).__name__}, attached>"
        if not nested and read_lazy_schema(item):
            context.add_omission(None, "row", "only the repr of a lazy table is sent")
        return f"<{nested.title}:\n{nested.text}\n>" if nested else None

    formatter = BoundedRepr(context.get_limit(MAX_OBJECT_CHARACTERS), context, format_nested_value)
    text = formatter.format_value(value.tolist() if is_library_instance(value, "numpy", "ndarray") else value)
    # The formatter redacts each leaf, but a secret that is recognized by its key is visible only in the whole text.
    text = replace_surrogates(context.redact(text))
    return ValueDescription(
        type(value).__name__ + (", cut" if formatter.is_truncated else ""),
        text,
        tuple(attachments.values()),
        is_inline=len(text) <= 200 and "\n" not in text and not attachments,
    )


def _describe_rich_value(value: Any, context: RenderContext) -> ValueDescription | None:
    """Describe a table, an array, a chart, media or an object with a rich repr. Return None for any other value."""
    if _is_table(value):
        from agsdk_notebook.values.dataframes import describe_table

        return ValueDescription(*describe_table(value, context))
    if is_library_instance(value, "numpy", "ndarray") and not (
        value.size and is_library_instance(value.flat[0], "matplotlib.artist", "Artist")
    ):
        from agsdk_notebook.values.dataframes import describe_array

        return ValueDescription(*describe_array(value, context))
    if is_library_instance(value, "plotly.basedatatypes", "BaseFigure"):
        return ValueDescription("Plotly figure", cell_outputs.describe_chart("Plotly", value.to_plotly_json(), context))
    if is_library_instance(value, "altair", "TopLevelMixin"):
        with sys.modules["altair"].data_transformers.enable("default", max_rows=None):
            return ValueDescription("Altair chart", cell_outputs.describe_chart("Vega", value.to_dict(), context))
    attachment = value if isinstance(value, Media) else media.convert_to_media(context.source, value)
    if attachment is None:
        return _describe_rich_repr(value, context)
    media.check_size(attachment.name, len(attachment.data))
    if media.is_text(attachment):
        content = file_text.extract_text(attachment, context.redact)
        context.merge_omissions(content.omissions)
        return ValueDescription(content.title, content.text)
    if is_library_instance(value, "PIL.Image", "Image"):
        media.add_image_omissions(value, context)
    return ValueDescription(attachment.mime_type, attachments=(attachment,))


def _describe_rich_repr(value: Any, context: RenderContext) -> ValueDescription | None:
    """Describe `value` by its IPython `_repr_*_` methods. Return None if it has none, or has a custom `repr`."""
    has_rich_repr = any(hasattr(type(value), name) for name in _REPR_METHODS.values())
    if not has_rich_repr or not cell_outputs.is_default_repr(repr(value)):
        return None
    bundle = {
        mime_type: data for mime_type, name in _REPR_METHODS.items() if (data := media.call_repr_method(value, name))
    }
    if not (text := cell_outputs.format_mime_bundle(bundle, context)):
        return None
    text = replace_surrogates(context.redact(text))
    return ValueDescription(type(value).__name__, context.truncate(text, context.get_limit(MAX_OBJECT_CHARACTERS)))


def _get_source(value: Any) -> str:
    try:
        return inspect.getsource(value)
    except (OSError, TypeError):
        return _find_class_source(value) or f"{value.__name__}: {inspect.getdoc(value) or 'no source found'}"


def _find_class_source(value: Any) -> str:
    """Return the latest definition of a class in a notebook cell, or "".

    `inspect` cannot find such a class, because `__main__` has no file. IPython keeps each cell in `linecache`.
    """
    if value.__module__ != "__main__":
        return ""
    header_pattern = re.compile(rf"class {re.escape(value.__name__)}\b")
    for filename, entry in reversed(list(linecache.cache.items())):
        lines: list[str] = entry[2] if len(entry) == 4 and re.search("ipykernel|ipython-input", filename) else []
        if header_indexes := [index for index, line in enumerate(lines) if header_pattern.match(line)]:
            start = header_indexes[-1]
            decorators = [line for line in lines[max(start - 1, 0) : start] if line.startswith("@")]
            return "".join(decorators + inspect.getblock(lines[start:]))
    return ""
