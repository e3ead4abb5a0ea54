"""The one reader of files, for `-a`, a watch's `{{files}}` and the rows of a table job.

The titles, texts and error messages are hashed into replay keys, so do not reword them.
"""

import binascii
import io
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import MAX_MEDIA_BYTES, Media
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.text import UTF_8, expand_user_path, pluralize, replace_surrogates, to_single_line
from agsdk_notebook.values import cell_outputs, file_text, media, notebook_cells
from agsdk_notebook.values.describe import MAX_TEXT_CHARACTERS, ValueDescription, describe_value
from agsdk_notebook.values.render_context import RenderContext
from agsdk_notebook.values.whole import find_major_omission

#: The size limit of a text file, workbook or Parquet file of which an excerpt or a profile may be sent.
MAX_EXCERPTED_BYTES = 200 * 10**6
_MAX_CELL_CHARACTERS = 6000


def describe_file(
    file: str | Path, redactor: Redactor, *, max_characters: int = 0, offset: int = 0
) -> ValueDescription:
    """Describe `file`, and return what the description lacks in its `omissions`.

    Args:
        file: The path of a text file, workbook, Parquet file, notebook, image, PDF, audio or video file.
        redactor: Redacts the text.
        max_characters: Of a longer text, only the start and end are sent. By default, up to 20 MB are sent whole.
        offset: The first byte to read of a text file. Any other file is read from its start.

    Raises:
        InputError: `file` is missing, a directory, unreadable, too large or of an unsupported type.
    """
    path = expand_user_path(file)
    context = RenderContext(path.name, redactor)
    description = _describe_by_suffix(path, redactor, context, max_characters, offset)
    return replace(description, omissions=(*description.omissions, *context.omissions))


def describe_whole_file(file: str | Path, redactor: Redactor) -> ValueDescription:
    """Describe all of `file`. Raise `InputError` as `describe_file` does, and also for a major omission."""
    path = expand_user_path(file)
    context = RenderContext(path.name, redactor, MAX_MEDIA_BYTES)
    description = _describe_by_suffix(path, redactor, context, MAX_MEDIA_BYTES, 0)
    description = replace(description, omissions=(*description.omissions, *context.omissions))
    if omission := find_major_omission(description.omissions):
        raise InputError(f"{path.name} cannot be sent whole. {omission} {omission.remedy or 'Split the file.'}")
    return description


def _describe_by_suffix(
    path: Path, redactor: Redactor, context: RenderContext, max_characters: int, offset: int
) -> ValueDescription:
    suffix = path.suffix.lower()
    if suffix == ".ipynb" and path.is_file():
        try:
            return _describe_notebook(path, redactor, context, max_characters or MAX_TEXT_CHARACTERS)
        except (KeyError, TypeError, AttributeError, binascii.Error) as error:
            raise InputError(
                f"{path.name} has a malformed output ({to_single_line(repr(error), 100)}). "
                "Clear its outputs, and save it."
            ) from None
    if suffix in (".parquet", *file_text.WORKBOOK_SUFFIXES):
        offset = 0
    attachment = media.load_media_file(path, context.max_characters or MAX_EXCERPTED_BYTES, offset)
    if not media.is_text(attachment):
        return ValueDescription(attachment.mime_type, attachments=(media.normalize_image_file(attachment, context),))
    if suffix == ".parquet":
        description = describe_value(
            path.name, read_parquet(attachment), redactor, max_characters=context.max_characters
        )
        return replace(description, text=context.truncate(description.text, max_characters or MAX_TEXT_CHARACTERS))
    content = file_text.extract_text(attachment, redactor)
    context.merge_omissions(content.omissions)
    if not max_characters:
        max_characters = MAX_MEDIA_BYTES if len(content.text) <= MAX_MEDIA_BYTES else MAX_TEXT_CHARACTERS
    context.add_omission(offset, "byte", "only the appended text is sent")
    note = f"{path.name} was read as {content.encoding}. If that is the wrong encoding, save it as UTF-8."
    notes = () if content.encoding == UTF_8 else (note,)
    return ValueDescription(content.title, content.format_excerpt(max_characters, context), notes=notes)


def read_parquet(attachment: Media) -> object:
    """Return the DataFrame in a Parquet file. Raise `InputError` if it cannot be read."""
    import pandas as pd

    try:
        # The default backend converts an integer column with a missing value to floats.
        return pd.read_parquet(io.BytesIO(attachment.data), dtype_backend="numpy_nullable")
    except Exception as error:  # Each engine raises different exception types.
        raise InputError(
            f"Cannot read {attachment.name} as Parquet ({to_single_line(str(error), 150)}). "
            "Check that the file is complete and that pyarrow is installed."
        ) from None


def _describe_notebook(path: Path, redactor: Redactor, context: RenderContext, max_characters: int) -> ValueDescription:
    cells = notebook_cells.parse_cells(notebook_cells.read_notebook_file(path))
    context.add_omission(sum(not cell.is_readable for cell in cells), "cell", "of an unknown type", len(cells))
    redactor = redactor.with_secrets_in(sources=(cell.source for cell in cells)).with_output_search()
    context = replace(context, redact=redactor)
    all_images = [image for cell in cells for image in cell.extract_images()]
    images, omission_marker = cell_outputs.limit_images(all_images, context)
    cell_texts = [
        cell.render(context, image_placeholder=notebook_cells.PLOT_PLACEHOLDER, sends_images=True, sends_traceback=True)
        for cell in cells
        if cell.is_readable
    ]

    def format_notebook(texts: Iterable[notebook_cells.CellText], context: RenderContext) -> tuple[str, bool]:
        text = replace_surrogates(notebook_cells.format_cells(texts, context, context.get_limit(_MAX_CELL_CHARACTERS)))
        return context.truncate(text, max_characters) + omission_marker, len(text) > max_characters

    text, _ = format_notebook(cell_texts, context)
    key_text, is_truncated = format_notebook((cell.normalize(None) for cell in cell_texts), context.without_omissions())
    title = f"notebook, {pluralize(len(cells), 'cell')}"
    return ValueDescription(f"{title}, cut" if is_truncated else title, text, images, key_text=key_text)
