"""Plain-text tracebacks. A model reads them, so changing their format changes replay keys."""

import re
import traceback
from collections.abc import Callable, Iterable

from agsdk_notebook.text import strip_control_codes, strip_memory_addresses, truncate

#: Takes the count, the unit and the reason of an omission. A count of 0 means that nothing was omitted.
AddOmission = Callable[[int | None, str, str], None]

_MAX_CHAINED_EXCEPTIONS = 3
_MAX_MESSAGE_CHARACTERS = 4000
_CONTEXT_SEPARATOR = "\nWhile handling that exception:\n"
_CARET_COLOUR_CODE = re.compile(r"\^\[\[[0-9;]*m")
_CARET_HIGHLIGHTED_LINE = re.compile(
    r"""
    ^ (?: \x1b\[[0-9;]*m | [^\w\n] )*+ \d+  # The arrow and the line number.
    (?: \x1b\[[0-9;]*m | [ ] )++
    [^\x1b\n]* \^\[\[39[;m]                 # Source code whose colour is reset in caret notation, not by ESC.
    """,
    re.MULTILINE | re.VERBOSE,
)


def join_traceback(entries: Iterable[str]) -> str:
    """Join the `traceback` entries of a Jupyter error output into text without colour codes.

    IPython 9 passes highlighted source lines through Pygments a second time, and Pygments 3 then writes each
    ESC as `^[`. Such codes are removed only if a source line was highlighted with them: in any other traceback
    they are the user's own text. The installed version cannot decide this, since outputs are saved in notebooks.
    """
    text = "\n".join(entries)
    if _CARET_HIGHLIGHTED_LINE.search(text):
        text = _CARET_COLOUR_CODE.sub("", text)
    return strip_control_codes(text)


def format_traceback(error: BaseException, add_omission: AddOmission = lambda count, unit, reason: None) -> str:
    """Format `error` after up to three exceptions that caused it or were being handled when it was raised.

    A cause with the same type and message as `error` is skipped. `add_omission` is called for each part that is cut.
    """
    text = _format_exception(error, add_omission)
    current = error
    for _ in range(_MAX_CHAINED_EXCEPTIONS):
        if (previous := get_previous_exception(current)) is None:
            return text
        if previous is not current.__cause__:
            text = _format_exception(previous, add_omission) + _CONTEXT_SEPARATOR + text
        elif (type(previous), str(previous)) != (type(error), str(error)):
            text = _format_exception(previous, add_omission) + "\nThat caused:\n" + text
        current = previous
    if get_previous_exception(current) is not None:
        add_omission(None, "earlier exception", f"only the last {_MAX_CHAINED_EXCEPTIONS + 1} of a chain are sent")
    return text


def get_previous_exception(error: BaseException) -> BaseException | None:
    """Return the exception that Python prints before `error`: its cause, or else its context."""
    return error.__cause__ if error.__suppress_context__ else error.__context__


def to_legacy_traceback(text: str) -> str:
    """Return the text that release 0.2.0 hashed into replay keys for `text`, a result of `format_traceback`."""
    return strip_memory_addresses(re.sub(r'File ".*?", ', "", text.rpartition(_CONTEXT_SEPARATOR)[2]))


def _format_exception(error: BaseException, add_omission: AddOmission) -> str:
    """Format the first and last four frames of `error`, without this package's frames, and then its message."""
    frames = [
        f"  in {frame.f_code.co_name}, line {summary.lineno}: {summary.line}\n"
        for (frame, _), summary in zip(
            traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=False
        )
        if not frame.f_globals.get("__name__", "").startswith(("agsdk_notebook", "IPython.core", "asyncio"))
    ]
    # The location of a SyntaxError is formatted like a frame, without a file name.
    message = re.sub(r'\A  File ".*?", ', "  ", "".join(traceback.format_exception_only(error)))
    add_omission(len(frames[4:-4]), "stack frame", "only the first and last 4 are sent")
    add_omission(len(message[_MAX_MESSAGE_CHARACTERS:]), "character", "an exception's message is over the size limit")
    if isinstance(error, BaseExceptionGroup):
        add_omission(len(error.exceptions), "sub-exception", "only the message of an exception group is sent")
    return ("".join(frames[:4] + frames[4:][-4:]) + truncate(message, _MAX_MESSAGE_CHARACTERS)).strip("\n")
