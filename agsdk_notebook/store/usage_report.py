"""The usage of all stores under a directory, for `agsdk usage` and `%agent usage --project`."""

import contextlib
import csv
import functools
import io
import os
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from agsdk_notebook.errors import InputError, StoreError, suggest_name
from agsdk_notebook.store.database import APPLICATION_ID, read_format_version
from agsdk_notebook.store.turn_usage import TOTAL_COLUMNS, TurnUsage, UsageTotal, read_turn_usages
from agsdk_notebook.text import expand_user_path, format_dollars, to_single_line

#: For each field of `--by`, a function of a turn, its local date and its notebook's path. "" means no value.
_FIELD_GETTERS: dict[str, Callable[[TurnUsage, date, str], str]] = {
    "day": lambda turn, day, notebook: day.isoformat(),
    "month": lambda turn, day, notebook: day.isoformat()[:7],
    "notebook": lambda turn, day, notebook: notebook,
    "chat": lambda turn, day, notebook: turn.chat_name or "",
    "trigger": lambda turn, day, notebook: "" if turn.origin == "cell" else turn.origin,
    "model": lambda turn, day, notebook: turn.model,
}
#: The start of a cell that a spreadsheet would evaluate. In some locales, a semicolon or a tab starts a cell too.
_FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])|^(?=[\t\r])")
_TEXT_HEADER = ("TURNS", "TOKENS", "REPLAYED", "COST", "UNCOUNTED", "UNPRICED")


@dataclass(frozen=True)
class UsageReport:
    """Usage totals, grouped by `fields` and sorted by their values."""

    fields: Sequence[str]
    totals_by_group: dict[tuple[str, ...], UsageTotal]
    #: One message for each store or directory that could not be read, and is missing from the totals.
    read_errors: Sequence[str]

    def format_csv(self) -> str:
        """Return the report as CSV, with an apostrophe before any name that a spreadsheet would evaluate."""
        output = io.StringIO()
        writer = csv.writer(output, lineterminator="\n")
        writer.writerow([*self.fields, *TOTAL_COLUMNS])
        for group, total in self.totals_by_group.items():
            # The writer quotes only the line terminator, so a carriage return would start a new row.
            names = [_FORMULA_START.sub("'", name).replace("\r", "\n") for name in group]
            writer.writerow([*names, *(value and round(value, 10) for value in total.to_row())])
        return output.getvalue().removesuffix("\n")

    def format_text(self) -> str:
        """Return the report as aligned columns, with a last row for the sum of all groups."""
        rows = [[*map(str.upper, self.fields), *_TEXT_HEADER]]
        for group, total in self.totals_by_group.items():
            rows.append([*(to_single_line(name, 200) or "-" for name in group), *_format_total(total)])
        padding = [""] * (len(self.fields) - 1)
        rows.append(["total", *padding, *_format_total(UsageTotal.aggregate(self.totals_by_group.values()))])
        formats = [
            f"{'<' if index < len(self.fields) else '>'}{max(map(len, column))}"
            for index, column in enumerate(zip(*rows, strict=True))
        ]
        return "\n".join("  ".join(map(format, row, formats)) for row in rows)


def build_usage_report(
    working_directory: Path,
    store_directory: Path,
    *,
    directory: str | Path | None = None,
    since: str | date | None = None,
    until: str | date | None = None,
    by: str | Sequence[str] | None = None,
) -> UsageReport:
    """Sum the turns of every store at or below `directory`. A turn that a copied store repeats counts once.

    Args:
        working_directory: The base of a relative `directory`, and its default.
        store_directory: The current store, which is included wherever it is if `directory` is None.
        directory: The directory to search.
        since: The first local date to include.
        until: The last local date to include.
        by: The fields to group by, as a sequence or separated by commas. By default, month and notebook.

    Raises:
        InputError: `directory`, a date or a field is invalid.
    """
    fields = _parse_fields(by or "month,notebook")
    first_day = _parse_date("--since", since or date.min)
    last_day = _parse_date("--until", until or date.max)
    if first_day > last_day:
        raise InputError(f"--since {first_day} is after --until {last_day}. Swap the dates.")
    root = working_directory / expand_user_path(directory or ".")
    if not os.path.isdir(root):  # noqa: PTH112 - `Path.is_dir` can raise `PermissionError`.
        raise InputError(f"{root} is not a directory. Pass the directory that contains the notebooks.")
    root = root.resolve()
    read_errors: list[str] = []
    paths = _find_database_paths(root, read_errors)
    if directory is None and os.path.exists(store_directory / "store.db"):
        paths.append(store_directory.parent.resolve() / store_directory.name / "store.db")
    getters = [_FIELD_GETTERS[name] for name in fields]
    totals: dict[tuple[str, ...], UsageTotal] = defaultdict(UsageTotal)
    counted_turn_ids = set()
    for path in dict.fromkeys(paths):
        try:
            for turn, notebook in _read_store(path, root):
                day = date.fromtimestamp(turn.started_at)
                if first_day <= day <= last_day and turn.id not in counted_turn_ids:
                    counted_turn_ids.add(turn.id)
                    totals[tuple([get_value(turn, day, notebook) for get_value in getters])].add_turn(turn)
        except StoreError as error:
            read_errors.append(str(error))
        except (OSError, sqlite3.Error, AttributeError, TypeError, ValueError, OverflowError) as error:
            read_errors.append(f"Cannot read {path}: {error}. Check its permissions, or restore it from a backup.")
    return UsageReport(fields, dict(sorted(totals.items())), read_errors)


def _parse_fields(by: str | Sequence[str]) -> list[str]:
    fields = [name.strip() for name in (by.split(",") if isinstance(by, str) else by)]
    for name in fields:
        if name not in _FIELD_GETTERS:
            raise InputError(
                f"--by has no field {name!r}.{suggest_name(name, _FIELD_GETTERS)} "
                f"Use any of {', '.join(_FIELD_GETTERS)}, separated by commas."
            )
    return list(dict.fromkeys(fields))


def _parse_date(flag: str, value: str | date) -> date:
    if isinstance(value, date):
        return date(value.year, value.month, value.day)  # A `datetime` cannot be compared with a `date`.
    try:
        return date.fromisoformat(value)
    except (TypeError, ValueError):
        raise InputError(f"{flag} must be a date in the format YYYY-MM-DD, got {value!r}.") from None


def _find_database_paths(root: Path, read_errors: list[str]) -> list[Path]:
    """Return each `store.db` under `root`, and append to `read_errors` for each directory that cannot be listed."""

    def record_error(error: OSError) -> None:
        read_errors.append(f"Cannot search {error.filename}: {error.strerror}. Check its permissions.")

    paths = []
    for parent, directory_names, file_names in os.walk(root, onerror=record_error):
        if "store.db" in file_names:
            paths.append(Path(parent, "store.db"))
        # `os.walk` follows no symbolic link, but `.agsdk` may be a link to a local disk.
        if ".agsdk" in directory_names and os.path.islink(link := Path(parent, ".agsdk")):  # noqa: PTH114
            paths.append(link / "store.db")
    return sorted(paths)


def _read_store(path: Path, root: Path) -> Iterator[tuple[TurnUsage, str]]:
    """Yield each turn in the database `path` with its notebook's path, which is relative to `root` if it is inside."""
    if not path.is_file():
        return
    # Without a write-ahead log, `mode=ro` would create one, or fail in a read-only directory.
    mode = "mode=ro" if Path(f"{path.resolve()}-wal").exists() else "immutable=1"
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as connection:
        if path.parent.name != ".agsdk" and not _has_application_id(connection):
            return
        version = read_format_version(connection, path)
        paths_by_key = dict(connection.execute("SELECT key, path FROM notebooks")) if version >= 3 else {}

        @functools.cache
        def get_notebook_path(key: str) -> str:
            notebook = path.parent.parent / paths_by_key.get(key, key)
            return key and (notebook.relative_to(root) if notebook.is_relative_to(root) else notebook).as_posix()

        for turn in read_turn_usages(connection) if version else ():
            yield turn, get_notebook_path(turn.notebook_key)


def _has_application_id(connection: sqlite3.Connection) -> bool:
    """Return whether the database is a store, as opposed to another program's file of the same name."""
    try:
        return bool(connection.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname != "SQLITE_NOTADB":
            raise
        return False


def _format_total(total: UsageTotal) -> Iterable[str]:
    """Return the cells of `_TEXT_HEADER`."""
    usage = total.usage
    counts = (total.turn_count, usage.total_tokens, usage.replayed_tokens)
    return (
        *("unknown" if count is None else f"{count:,}" for count in counts),
        "unknown" if usage.cost_usd is None else format_dollars(usage.cost_usd),
        f"{total.uncounted_turn_count:,}",
        f"{total.unpriced_turn_count:,}",
    )
