"""The rule that a table job sends each value and file whole, or is rejected before any request."""

from collections.abc import Sequence

from agsdk_notebook.errors import InputError
from agsdk_notebook.turn import Omission

#: The size limit of one value in a table job. It exceeds a context window of a million tokens.
MAX_WHOLE_CHARACTERS = 8_000_000


def find_major_omission(omissions: Sequence[Omission]) -> Omission | None:
    return next((omission for omission in omissions if not omission.is_minor), None)


def require_whole(omissions: Sequence[Omission]) -> None:
    """Raise `InputError` if any of `omissions` is not minor."""
    if omission := find_major_omission(omissions):
        raise InputError(
            f"{omission} A table job sends each value whole, so nothing was sent for it. "
            "Pass a smaller value, or convert it to text, a list or a DataFrame."
        )
