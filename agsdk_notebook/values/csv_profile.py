"""Column statistics for delimited text that is too long to send. Each value is quoted as written, never retyped.

The text is hashed into replay keys, so do not reword it.
"""

import contextlib
import csv
import io
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation

from agsdk_notebook.redaction import RedactFunction
from agsdk_notebook.text import truncate
from agsdk_notebook.values import dataframes

_MAX_VALUE_CHARACTERS = 40


def format_profile(text: str, line_count: int, redact: RedactFunction) -> str:
    """Return statistics of each column below the first line, or "" unless all sampled lines have as many fields."""
    is_sampled = line_count > dataframes.MAX_UNSAMPLED_ROWS
    if is_sampled:
        # The line after a position is used, because a long line is more likely to contain the position.
        starts = {0, *(text.find("\n", position) + 1 for position in dataframes.sample_positions(len(text)).tolist())}
        text = "".join(text[start : text.find("\n", start) + 1] for start in sorted(starts))
    sample = io.StringIO(redact(text))
    delimiter = max(",;\t|", key=text[: text.find("\n")].count)
    try:
        columns = list(zip(*filter(None, csv.reader(sample, delimiter=delimiter, strict=True)), strict=True))
    except (csv.Error, ValueError):
        return ""
    sampling_note = (
        dataframes.format_sampling_note(columns[0][1:], line_count, "lines") if is_sampled and columns else ""
    )
    profile = [f"Columns below the first line, split at {delimiter!r}{sampling_note}:"]
    for column in columns[: dataframes.MAX_PROFILE_COLUMNS]:
        profile.append(f"- {_quote_value(column[0])}: {_format_statistics(column[1:])}")
    if len(columns) > dataframes.MAX_PROFILE_COLUMNS:
        profile.append(f"- and {len(columns) - dataframes.MAX_PROFILE_COLUMNS:,} more")
    return "\n".join(profile)


def _format_statistics(values: Sequence[str]) -> str:
    counts = Counter(values)
    statistics = [f"{counts.pop('', 0):,} empty", f"{len(counts):,} distinct"]
    if counts:
        with contextlib.suppress(InvalidOperation):  # The column has a value that is not a number.
            minimum = _quote_value(min(counts, key=Decimal))
            maximum = _quote_value(max(counts, key=Decimal))
            statistics.append(f"from {minimum} to {maximum} if '.' is the decimal point")
        most_common = ", ".join(f"{_quote_value(value)} ({count:,})" for value, count in counts.most_common(3))
        statistics.append(f"most common: {most_common}")
    return ", ".join(statistics)


def _quote_value(value: str) -> str:
    return repr(truncate(value, _MAX_VALUE_CHARACTERS))
