"""Helpers that decode, truncate, sanitize and format text.

A model reads the output of `truncate`, `to_single_line`, `pluralize` and `format_code_block`, so changing that output
changes replay keys.
"""

import contextlib
import os
import re
from pathlib import Path

TRUNCATION_MARKER_SUFFIX = "characters left out …]"
UTF_8 = "utf-8"
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,}")
#: A control character and the rest of its escape sequence. An alternation of the two would be three times slower.
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f](?:(?<=\x1b)\[[0-9;?]*[A-Za-z])?")


def decode_bytes(data: bytes) -> tuple[str, str]:
    """Return the text of `data` and the name of its encoding. Raise `UnicodeError` if `data` is binary."""
    # chardet reports UTF-8 with many control codes, such as a coloured log, as binary.
    if b"\0" not in data:
        with contextlib.suppress(UnicodeError):
            return data.decode("utf-8-sig"), UTF_8
    import chardet  # Imported lazily, because the import is slow.

    encoding = chardet.detect(data, max_bytes=len(data), prefer_superset=True)["encoding"]
    if encoding is None:
        raise UnicodeError("it is not text")
    # A file that is still being written may end in an incomplete character.
    return data.decode(encoding, "replace"), encoding


def truncate(text: str, max_characters: int, *, keep_end: bool = True) -> str:
    """Shorten `text` to `max_characters`, plus a marker that counts the omitted characters.

    With `keep_end`, a quarter of the kept text is from the end. Disable it for Markdown, whose end may not parse alone.
    """
    if len(text) <= max_characters:
        return text
    tail_length = max_characters // 4 if keep_end else 0
    marker = f"[… {len(text) - max_characters:,} {TRUNCATION_MARKER_SUFFIX}"
    return text[: max_characters - tail_length] + marker + text[len(text) - tail_length :]


def to_single_line(text: str, max_characters: int) -> str:
    """Collapse the white space in `text`, and shorten it to `max_characters` with an ellipsis."""
    line = " ".join(strip_control_codes(text).split(maxsplit=max_characters)[:max_characters])
    return line if len(line) <= max_characters else line[: max_characters - 1] + "…"


def replace_surrogates(text: str) -> str:
    """Replace the lone surrogates that JSON can carry but UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def join_surrogate_pairs(text: str) -> str:
    """Combine each UTF-16 surrogate pair in `text` into one character. A stream can split a pair across two deltas."""
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def strip_control_codes(text: str) -> str:
    """Remove ANSI escape sequences and control characters, except tabs and newlines."""
    return _CONTROL_CODE.sub("", replace_surrogates(text))


def escape_invisible(code: str) -> str:
    """Escape the characters that are invisible or reorder text, so that `code` is displayed as it will run."""
    return "".join(
        character if character.isprintable() or character in "\n\t" else character.encode("unicode_escape").decode()
        for character in code
    )


def strip_memory_addresses(text: str) -> str:
    """Remove the " at 0x…" of default reprs, which differs between runs."""
    return _MEMORY_ADDRESS.sub("", text)


def pluralize(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_dollars(amount: float) -> str:
    """Format `amount` with two decimals, or with four if it is under $1 and not a whole number of cents."""
    if 0 < amount < 0.0001:
        return "under $0.0001"
    return f"${amount:,.2f}" if amount >= 1 or round(amount, 4) == round(amount, 2) else f"${amount:.4f}"


def format_code_block(code: str, language: str = "") -> str:
    """Return a Markdown code block whose fence is longer than any run of backticks in `code`."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("```+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit of which there are at least two, such as "90 minutes"."""
    for unit, unit_seconds in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * unit_seconds:
            return pluralize(round(seconds / unit_seconds), unit)
    return pluralize(round(max(seconds, 0)), "second")


def format_reply_markdown(reply: str, *, is_streaming: bool = False) -> str:
    """Return `reply` as Markdown. With `is_streaming`, omit the closing fence of a JSON reply.

    JSON goes in a code block, because Markdown would join its lines and interpret its punctuation.
    """
    if not re.match(r'\s*[\[{][\[{\s]*"', reply):
        return reply
    if is_streaming:
        return format_code_block(reply, "json").rpartition("\n")[0]
    return format_code_block(reply, "json") if reply.rstrip().endswith(("}", "]")) else reply


def expand_user_path(path: str | Path) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, return a name such as `~$book.xlsx` unchanged."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
