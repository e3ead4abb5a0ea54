"""The command line of the benchmarks."""

import argparse
import datetime
import importlib
import importlib.metadata
import os
import platform
import re
import sys
import time
import traceback
from pathlib import Path

from benchmarks import peers

SECTIONS = (
    "row_cost",
    "cost",
    "local_packs",
    "operators",
    "evaluation",
    "labels",
    "tables",
    "batches",
    "row_files",
    "spending",
    "streaming",
    "protocols",
    "browser",
    "document",
    "sharing",
    "chats",
    "data",
    "triggers",
    "interfaces",
    "table_interfaces",
    "notebooks",
)
#: The sections whose `generate_tables` takes the value of `--data`.
DATA_SECTIONS = ("row_cost", "local_packs", "operators")
PAGE_PATH = Path(__file__).parents[1] / "docs" / "performance.md"


def describe_environment():
    """Return a sentence with the date, the hardware and the versions of the measured packages."""
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    cpu_model = match[1] if match else platform.machine()
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("google-antigravity", "ipykernel")]
    versions += peers.format_versions()
    return (
        f"Measured on {datetime.date.today()} on {os.cpu_count()} cores of {cpu_model}, "
        f"{platform.system()}, Python {platform.python_version()}, with {', '.join(versions)}."
    )


def render_table(title, header, rows):
    separator = ["---"] * len(header)
    lines = [f"| {' | '.join(map(str, row))} |" for row in [header, separator, *rows]]
    return f"## {title}\n\n" + "\n".join(lines)


def replace_in_page(pattern, text):
    """Replace the first match of the regular expression `pattern` in docs/performance.md with `text`."""
    page = PAGE_PATH.read_text(encoding="utf-8")
    PAGE_PATH.write_text(re.sub(pattern, lambda _: text, page, count=1, flags=re.DOTALL), encoding="utf-8")


def run_section(section, options):
    """Print the tables of `section`, and with `--write` replace or add them in docs/performance.md."""
    arguments = [options.data] if section in DATA_SECTIONS else []
    for title, header, rows in importlib.import_module(f"benchmarks.{section}").generate_tables(*arguments):
        table = render_table(title, header, rows)
        print(table, end="\n\n", flush=True)
        if options.write:
            # A table that is not from the run of all sections has its own date and versions.
            footnote = f"{describe_environment()}\n\n" if options.sections else ""
            pattern = rf"## {re.escape(title)}\n.*?(?=## |<!-- end -->)|(?=<!-- end -->)"
            replace_in_page(pattern, f"{table}\n\n{footnote}")


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Run the benchmarks and print the results. By default, run every SECTION.",
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--write", action="store_true", help="also update the results in docs/performance.md")
    parser.add_argument(
        "--data",
        type=lambda path: Path(path).resolve(),
        metavar="DIRECTORY",
        help="the directory of the data sets; without it, the benchmarks that need them are skipped",
    )
    options = parser.parse_args()
    failed_sections = []
    if options.write and not options.sections:
        for toolkit in peers.PEERS:
            toolkit.ensure_installed()
        replace_in_page("(?<=<!-- results -->).*(?=<!-- end -->)", f"\n\n{describe_environment()}\n\n")
    for section in options.sections or SECTIONS:
        print(f"{time.strftime('%X')} {section}", file=sys.stderr)
        try:
            run_section(section, options)
        except Exception:  # One failure must not discard the rest of an hour's run.
            traceback.print_exc()
            failed_sections.append(section)
    if failed_sections:
        sys.exit(f"These sections failed: {', '.join(failed_sections)}")


main()
