"""The text of a file's bytes: decoded as written or, for a workbook, one CSV table per sheet.

The titles, texts and error messages are hashed into replay keys, so do not reword them.
"""

import io
from dataclasses import dataclass, replace
from pathlib import PurePath

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import MAX_MEDIA_BYTES, Media
from agsdk_notebook.redaction import RedactFunction
from agsdk_notebook.text import TRUNCATION_MARKER_SUFFIX, UTF_8, decode_bytes, pluralize, to_single_line, truncate
from agsdk_notebook.turn import Omission
from agsdk_notebook.values.render_context import SIZE_LIMIT_REASON, RenderContext

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
#: The signatures of ZIP and OLE containers. Many programs export HTML or tab-separated text with the suffix .xls.
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
DELIMITED_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
#: Each secret costs a pass over the text. If a text is too long to be sent whole, only this much of each end is
#: redacted, which is far more than any excerpt.
_REDACTED_EDGE_CHARACTERS = 4 * 10**6


@dataclass(frozen=True)
class FileText:
    """The redacted text of a file."""

    title: str
    #: The heading and text of each sheet. A text file has one section, with an empty heading.
    sections: list[tuple[str, str]]
    suffix: str
    encoding: str = UTF_8
    #: What `sections` lack of the file.
    omissions: tuple[Omission, ...] = ()

    @property
    def text(self) -> str:
        return "\n".join(heading + text for heading, text in self.sections)

    def format_excerpt(self, max_characters: int, context: RenderContext) -> str:
        """Return the text within about `max_characters`, and record its omissions in `context`.

        Short sections are whole, and the others share the rest of the limit equally.
        """
        section_limit = remaining_characters = max_characters
        for index, length in enumerate(sorted(len(text) for _, text in self.sections)):
            section_limit = remaining_characters // (len(self.sections) - index)
            if length > section_limit:
                break
            remaining_characters -= length
        sections = [(heading, self._truncate(text, section_limit, context)) for heading, text in self.sections]
        return replace(self, sections=sections).text

    def _truncate(self, text: str, max_characters: int, context: RenderContext) -> str:
        """Return the start and end of `text`. A table is cut between lines, and is followed by its profile."""
        if len(text) <= max_characters:
            return text
        line_count = text.count("\n", 0, len(text) - 1) + 1
        lines = pluralize(line_count, "line")
        kept_length = max_characters
        excerpt = truncate(text, max_characters)
        if self.suffix in DELIMITED_SUFFIXES:
            from agsdk_notebook.values.csv_profile import format_profile  # It imports pandas, which is slow.

            profile = format_profile(text, line_count, context.redact)
            if len(profile) > max_characters // 2:
                profile = ""
            tail_length = (max_characters - len(profile)) // 4
            head = text[: 3 * tail_length]
            head = head[: head.rfind("\n") + 1] or head
            tail = text[len(text) - tail_length :].partition("\n")[2]
            kept_length = len(head) + len(tail)
            marker = f"[… {lines} in all, {len(text) - kept_length:,} {TRUNCATION_MARKER_SUFFIX}"
            excerpt = f"{head}{marker}\n{tail}\n{profile}"
        reason = f"{SIZE_LIMIT_REASON}; the start and end of {lines} are sent"
        context.add_omission(len(text) - kept_length, "character", reason, len(text))
        return excerpt


def extract_text(media: Media, redact: RedactFunction) -> FileText:
    """Return the text of `media`, with "\\n" as the line ending. Raise `InputError` if it has none."""
    suffix = PurePath(media.name).suffix.lower()
    if suffix in DELIMITED_SUFFIXES and media.data.startswith(_WORKBOOK_SIGNATURES):
        return _read_workbook(media, suffix, redact)
    try:
        text, encoding = decode_bytes(media.data)
    except UnicodeError:
        raise InputError(
            f"{media.name} is not UTF-8 text, an image, a PDF, audio or video. "
            "Save it as UTF-8, or load it in a cell and send it as {{variable}}."
        ) from None
    text = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
    edge = _REDACTED_EDGE_CHARACTERS
    if len(text) > MAX_MEDIA_BYTES + 2 * edge:
        head = redact(text[:edge])
        tail = redact(text[-edge:])
        if (head, tail) != (text[:edge], text[-edge:]):  # Most files have no secret, and are then not copied.
            text = "".join([head, text[edge:-edge], tail])
    else:
        text = redact(text)
    title = f"text file, {pluralize(len(text), 'character')}"
    if encoding != UTF_8:
        title += f", read as {encoding}"
    return FileText(title, [("", text)], suffix, encoding)


def _read_workbook(media: Media, suffix: str, redact: RedactFunction) -> FileText:
    from agsdk_notebook.values import workbooks  # Imported lazily, so that other prompts do not load calamine.

    context = RenderContext(media.name, redact)
    try:
        sheets = [(redact(heading), redact(text)) for heading, text in workbooks.iter_sheets(media.data, context)]
    except Exception as error:  # calamine also raises OSError and ValueError.
        raise InputError(
            f"Cannot read {media.name} as a workbook ({to_single_line(str(error), 150)}). "
            "Save it again without a password, or export it as CSV."
        ) from None
    return FileText(f"workbook, {pluralize(len(sheets), 'sheet')}", sheets, suffix, omissions=tuple(context.omissions))
