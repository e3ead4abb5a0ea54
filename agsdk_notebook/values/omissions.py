"""The reporting of omissions: to the model in its request, and to the user on the turn or as a warning."""

import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterable, Sequence

from agsdk_notebook.turn import Omission, Turn

#: The key under which a stored event or value lists the `to_json` of its omissions.
OMISSIONS_KEY = "omissions"


class OmissionWarning(UserWarning):
    """The model did not get all of its input, and no footer was displayed to report it."""


def format_notice(omissions: Iterable[Omission]) -> str:
    """Return the text that tells the model of `omissions`, or "" if there is none. Keep it out of replay keys."""
    lines = "".join(f"\n- {omission}" for omission in dict.fromkeys(omissions))
    return lines and f"\n\n[This input is incomplete. Say so if that affects your answer.{lines}]"


def format_notes(omissions: Iterable[Omission]) -> list[str]:
    """Return one note for the user about each distinct omission."""
    return [f"Not sent in full: {omission} {omission.remedy}".rstrip() for omission in dict.fromkeys(omissions)]


def report_omissions(turn: Turn, omissions: Sequence[Omission]) -> None:
    """Add `omissions` to `turn.omissions`, and a note about each to the turn's footer."""
    turn.omissions = list(dict.fromkeys([*turn.omissions, *omissions]))
    for note in format_notes(omissions):
        turn.add_note(note)


def warn_of_omissions(turn: Turn) -> None:
    """Issue one `OmissionWarning` for `turn.omissions`, if there are any, at the caller of this package."""
    if not turn.omissions:
        return
    module_names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own_frames = list(itertools.takewhile(lambda name: name.startswith("agsdk_notebook."), module_names))
    warnings.warn(" ".join(format_notes(turn.omissions)), OmissionWarning, stacklevel=len(own_frames) + 1)
