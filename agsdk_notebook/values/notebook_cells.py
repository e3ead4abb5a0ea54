"""Notebook cells, parsed from the frontend's document or a file, and their text for a model.

The text is hashed into replay keys, in the form that `CellText.normalize` gives it.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from agsdk_notebook import magic_syntax
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json, Media
from agsdk_notebook.output_buffer import OutputBuffer
from agsdk_notebook.redaction import RedactFunction
from agsdk_notebook.text import to_single_line
from agsdk_notebook.tracebacks import join_traceback
from agsdk_notebook.values import cell_outputs, media
from agsdk_notebook.values.cell_outputs import join_lines
from agsdk_notebook.values.key_normalization import normalize_output
from agsdk_notebook.values.render_context import RenderContext

#: The key of this package's entry in the metadata of a cell or an output.
METADATA_KEY = "agsdk"
_CELL_TYPES = ("code", "markdown", "raw")
PLOT_PLACEHOLDER = "[a plot]\n"
LONG_SOURCE_REASON = "a long source is cut"
LONG_OUTPUT_REASON = "a long output is cut"
#: Matches base64 data that starts with the signature of a PNG or a JPEG file.
_BASE64_IMAGE_PATTERN = re.compile(r"(?:iVBORw0KGgo|/9j/)[A-Za-z0-9+/]*={0,2}")
_MAX_FILE_BYTES = 500 * 10**6
#: Matches the footer in answers that earlier releases saved without a "part" in their metadata.
_LEGACY_FOOTER_PATTERN = re.compile(r"(?:\A|\n\n)[^\n]* · [\d.]+ s(?: · \w+)?(?:\n\n(?s:.*))?\Z")


@dataclass(frozen=True)
class CellText:
    """The redacted text of one cell, before any truncation."""

    number: int
    cell_type: str
    source: str
    output: str
    traceback: str = ""

    def normalize(self, notebook_directory: Path | None) -> "CellText":
        """Return the text for the replay key, as `normalize_output` defines it. The source is unchanged."""
        output = normalize_output(self.output, notebook_directory).strip("\n")
        return replace(self, output=output, traceback=normalize_output(self.traceback, notebook_directory))


@dataclass(frozen=True)
class NotebookCell:
    """A snapshot of one cell, with its outputs in the notebook format."""

    #: The cell's position in the notebook, from 1.
    number: int
    id: str | None
    cell_type: str
    source: str
    #: For a Markdown cell, its attachments as `display_data` outputs.
    outputs: Sequence[Json] = ()
    agsdk_metadata: Json = field(default_factory=dict)
    #: The kernel's bounded copy from which `outputs` were read, if they were.
    output_buffer: OutputBuffer | None = None

    @property
    def is_readable(self) -> bool:
        """False for a cell of an unknown type that has no source."""
        return self.cell_type in _CELL_TYPES or bool(self.source)

    @property
    def has_only_agent_magics(self) -> bool:
        """Whether this is a code cell that contains only this package's magics."""
        if self.cell_type != "code" or "%" not in self.source:
            return False
        return bool(magic_syntax.parse_cell(self.source)) or all(map(_is_agent_line, self.source.split("\n")))

    def format_source(self, redact: RedactFunction) -> str:
        return redact(self.source if self.cell_type == "code" else cell_outputs.strip_data_urls(self.source))

    def render(
        self, context: RenderContext, *, image_placeholder: str, sends_images: bool, sends_traceback: bool
    ) -> CellText:
        """Return the cell's text without this package's footers and status messages, and record what it lacks.

        Args:
            context: Redacts the text and collects the omissions.
            image_placeholder: The text for each image among the outputs.
            sends_images: Whether the caller attaches the result of `extract_images`.
            sends_traceback: Whether to include an error's traceback as well as its message.
        """
        outputs = [_prefer_dataframe_html(output) for output in map(self._filter_output, self.outputs) if output]
        output_text = cell_outputs.format_outputs(
            cell_outputs.merge_streams(outputs),
            context,
            image_placeholder=image_placeholder if self.cell_type == "code" else "",
        )
        if self.output_buffer:
            cell_outputs.add_buffer_omissions(self.output_buffer, context)
        inline_images = self._decode_data_urls()
        context.add_omission(inline_images.count(None), "embedded file", "not a PNG or JPEG image")
        if not sends_images:
            image_count = sum(bool(cell_outputs.get_image_mime_type(output.get("data", {}))) for output in outputs)
            context.add_omission(image_count + sum(map(bool, inline_images)), "image", "only text is sent")
        traceback = self.format_traceback(context.redact) if sends_traceback else ""
        if not traceback and any(output["output_type"] == "error" for output in outputs):
            context.add_omission(1, "traceback", "only the exception's message is sent")
        source = self.format_source(context.redact)
        return CellText(self.number, self.cell_type, source, output_text.strip("\n"), traceback)

    def format_traceback(self, redact: RedactFunction) -> str:
        """Return the cell's traceback, or "" if it has none."""
        return redact(join_traceback(line for output in self.outputs for line in output.get("traceback", ())))

    def extract_images(self) -> list[Media]:
        """Return the cell's plots, or the images that were pasted into a Markdown cell."""
        plots = cell_outputs.extract_images(self.outputs, f"the plot of cell {self.number}")
        return [*plots, *filter(None, self._decode_data_urls())]

    def _decode_data_urls(self) -> list[Media | None]:
        """Return the image of each data URL that `format_source` replaces, or None for one that is not an image."""
        images: list[Media | None] = []
        for url in cell_outputs.DATA_URL_PATTERN.findall(self.source) if self.cell_type != "code" else ():
            encoded = url.partition(",")[2]
            is_image = _BASE64_IMAGE_PATTERN.fullmatch(encoded) and len(encoded) % 4 == 0
            images.append(media.decode_base64_image(f"the image in cell {self.number}", encoded) if is_image else None)
        return images

    def _filter_output(self, output: Json) -> Json | None:
        """Return `output`, an answer's text as a stream output, or None for a footer or a status message."""
        part = output.get("metadata", {}).get(METADATA_KEY, {}).get("part")
        bundle = output.get("data", {})
        text = join_lines(bundle.get("text/plain", ""))
        if part == "call":
            return output
        if part is None and "text/markdown" in bundle and _LEGACY_FOOTER_PATTERN.search(text):
            text = _LEGACY_FOOTER_PATTERN.sub("", text)
        elif part != "answer":
            return None if part or self.has_only_agent_magics else output
        return {"output_type": "stream", "text": f"{text}\n"} if text else None


def parse_cells(notebook: Json) -> list[NotebookCell]:
    """Return every cell of `notebook`. nbformat allows a cell of an unknown type, which may have no source."""
    return [
        NotebookCell(
            cell_number,
            cell.get("id"),
            cell["cell_type"],
            join_lines(cell["source"] if cell["cell_type"] in _CELL_TYPES else cell.get("source", "")),
            cell.get("outputs") or _convert_attachments(cell),
            dict(cell.get("metadata", {}).get(METADATA_KEY, {})),
        )
        for cell_number, cell in enumerate(notebook["cells"], 1)
    ]


def _convert_attachments(cell: Json) -> list[Json]:
    return [{"output_type": "display_data", "data": bundle} for bundle in (cell.get("attachments") or {}).values()]


def read_notebook_file(path: Path, parse: Callable[[bytes], Json] = json.loads) -> Json:
    """Return the notebook at `path` in nbformat 4. Raise `InputError` if it is unreadable, too large or malformed.

    The notebook is not validated against the nbformat schema, which takes seconds for a large file.
    """
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path.name} is over {_MAX_FILE_BYTES // 10**6} MB. Clear its outputs, and save it.")
        notebook = parse(path.read_bytes())
        if notebook["nbformat"] < 4:
            import nbformat

            notebook = nbformat.reads(json.dumps(notebook), 4)
        parse_cells(notebook)
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check its name and permissions.") from None
    except InputError:
        raise
    except Exception as error:  # nbformat's conversion raises many exception types.
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else to_single_line(str(error), 100)
        raise InputError(f"{path.name} is not a notebook ({cause}). Fix it, or save it again from Jupyter.") from None
    return notebook


def format_cells(cells: Iterable[CellText], context: RenderContext, max_characters: int) -> str:
    """Return the cells as text, with each source and each cell's output truncated to `max_characters`."""
    blocks = []
    for cell in cells:
        source = context.truncate(cell.source, max_characters, LONG_SOURCE_REASON)
        blocks.append(f"[cell {cell.number}, {cell.cell_type}]\n{source}")
        output_text = "\n".join(filter(None, [cell.output, cell.traceback]))
        if output_text.strip():
            blocks.append(f"[output]\n{context.truncate(output_text, max_characters, LONG_OUTPUT_REASON)}")
    return "\n".join(blocks)


def _prefer_dataframe_html(output: Json) -> Json:
    """Keep only the HTML of a DataFrame output, because its plain text wraps wide rows and depends on alignment."""
    markup = join_lines(output.get("data", {}).get("text/html", ""))
    return output | {"data": {"text/html": markup}} if 'class="dataframe"' in markup else output


def _is_agent_line(line: str) -> bool:
    """Return True if `line` is blank, a comment, or one of our line magics with no assignment."""
    if magic := magic_syntax.parse_line(line):
        return not (magic.target or magic.is_cell_magic or magic.name == "%unload_ext")
    return line.lstrip(" \t")[:1] in ("", "#")
