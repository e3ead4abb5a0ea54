"""The form that cell outputs and tracebacks have in a replay key. The model gets them unchanged.

Only what varies between two runs of the same code is replaced. The replacements are hashed, so they must not change.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

from agsdk_notebook.text import strip_memory_addresses

#: Each pattern, after a substring that all its matches contain. Most texts lack the substring, and skip the search.
_SUBSTITUTIONS = [
    ("CPU times: ", re.compile(r"(?m)^CPU times: (?:user|total:) \d.*\n?"), ""),
    ("Wall time: ", re.compile(r"(?m)^Wall time: \d.*\n?"), ""),
    ("per loop", re.compile(r"(?m)^\d.* per loop \(mean ± .*\n?"), ""),
    # The times and the rate of a tqdm bar. Its counts and its postfix, such as `loss=nan`, remain.
    ("[", re.compile(r"\[[\d:]{5,}(?:<[\d:?]+)?, +[\d.?]+(?:[^,\]\n]{0,40}/s\b|s/[^,\]\n]+)"), "["),
    ("s/step", re.compile(r"\b\d+s \d+[mu]?s/step"), "s/step"),
    # Python prints a warning, with its source line, only the first time that a cell runs.
    (": OmissionWarning: ", re.compile(r"(?m)^.*: OmissionWarning: .*\n?(?:  .*\n?)?"), ""),
    ("Cell In[", re.compile(r"Cell In\[\d*\]"), "Cell"),
    ("ipykernel_", re.compile(r"(?<![^\s'\"(])[^\s'\"(]*ipykernel_\d+[/\\]+\d+\.py"), "Cell"),
]
#: The name that `tempfile` generates for a file or directory.
_TEMPORARY_NAME_PATTERN = re.compile(r"(?<=<temp>/)tmp[a-z0-9_]{8}(?!\w)")


def normalize_output(text: str, notebook_directory: Path | None) -> str:
    """Return `text` without execution counts, timings, progress rates and memory addresses.

    With `notebook_directory`, also replace that directory and this process's home, environment and temporary
    directories. Pass None for a file's text, whose key must be the same on every machine.
    """
    text = strip_memory_addresses(text)
    for substring, pattern, replacement in _SUBSTITUTIONS:
        if substring in text:
            text = pattern.sub(replacement, text)
    return _replace_directories(text, notebook_directory) if notebook_directory else text


def _replace_directories(text: str, notebook_directory: Path) -> str:
    """Replace each directory with a placeholder, and keep the rest of the path."""
    home_directory = os.path.expanduser("~")  # noqa: PTH111 (`Path.home` raises for a user who has no home.)
    placeholders = {
        tempfile.gettempdir(): "<temp>/",
        home_directory: "~/",
        sys.base_prefix: "<environment>/",
        sys.prefix: "<environment>/",
        str(notebook_directory): "…/",
    }
    # IPython's tracebacks abbreviate the home directory.
    placeholders |= {
        "~" + directory.removeprefix(home_directory): placeholder
        for directory, placeholder in placeholders.items()
        if directory.startswith(home_directory + os.sep)
    }
    # In reverse order, a directory precedes its ancestors.
    for directory in sorted(placeholders, reverse=True):
        for form in {directory, repr(directory)[1:-1]}:
            if len(form) > 1 and form in text:
                text = re.sub(rf"(?<![\w/.…~>]){re.escape(form)}(?![\w.-])(?:/|\\+)?", placeholders[directory], text)
    return _TEMPORARY_NAME_PATTERN.sub("tmp", text)
