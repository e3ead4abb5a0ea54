"""The user's decision about a tool call, and the table that determines when a stored one applies."""

import enum
from dataclasses import dataclass, field
from typing import Self

from agsdk_notebook.messages import DENIED_KEY_PARTS, CacheKeyParts, Json

#: In the `key_parts` of an approved call's result, this precedes the user's note.
APPROVAL_NOTE_KEY_PART = "approved with a note"


@dataclass(frozen=True)
class Denial:
    """The result of a call that may not run."""

    #: The tool result that the model receives.
    text: str
    key_parts: CacheKeyParts


@dataclass(frozen=True)
class ApprovalDecision:
    """The user's answer about one call. The default is a plain approval."""

    is_denied: bool = False
    note: str = ""
    edited_arguments: Json | None = None
    #: False if `edited_arguments` held a secret, which the store redacts.
    is_complete: bool = True
    #: A hash of the cell's source. Empty in decisions of store format 1.
    source_digest: str = field(default="", compare=False)
    #: False if another user, another machine or a release before 0.3.0 stored it.
    is_signed: bool = field(default=True, compare=False)

    def to_json(self) -> Json:
        """Return the stored form. Its keys are part of the store format and must not change."""
        return {
            "denied": self.is_denied,
            "note": self.note,
            "edited": self.edited_arguments,
            "is_whole": self.is_complete,
            "asked": self.source_digest,
        }

    @classmethod
    def from_json(cls, data: Json, *, is_signed: bool) -> Self:
        return cls(
            is_denied=data.get("denied", False),
            note=data.get("note", ""),
            edited_arguments=data.get("edited"),
            is_complete=data.get("is_whole", True),
            source_digest=data.get("asked", ""),
            is_signed=is_signed,
        )

    @property
    def is_plain_approval(self) -> bool:
        return self == ApprovalDecision()

    def to_outcome(self) -> Denial | Self:
        """Return the denial, or this decision if the call may run."""
        if not self.is_denied:
            return self
        if self.note:
            return Denial(f"Denied by the user, who says: {self.note}", ("denied with a note", self.note))
        return Denial("Denied by the user. Do not try it again.", DENIED_KEY_PARTS)


def append_approval_note(text: str, key_parts: CacheKeyParts, note: str) -> tuple[str, CacheKeyParts]:
    """Return the `text` and `key_parts` of a call's result, extended with any `note` that came with its approval."""
    if not note:
        return text, key_parts
    result_key_parts = key_parts or ("result", text)
    return f"{text}\n\nThe user approved this, and says: {note}", (*result_key_parts, APPROVAL_NOTE_KEY_PART, note)


class ApprovalAction(enum.Enum):
    #: Apply the stored decision. It applies once per kernel.
    REPEAT = enum.auto()
    #: Deny the call, as the author of the record file did.
    DENY_AS_RECORDED = enum.auto()
    #: Run the call under a standing permission, and store nothing.
    RUN = enum.auto()
    #: Run the call under an answer to an earlier form, and store that as its approval.
    RUN_AND_STORE = enum.auto()
    #: Show the form.
    ASK = enum.auto()


def choose_action(
    stored: ApprovalDecision, *, is_repeatable: bool, was_declined: bool, is_allowed: bool, is_covered: bool
) -> ApprovalAction:
    """Return the action for a call that normally needs approval. The first matching row of the table wins.

    Args:
        stored: The stored decision about this call, or a plain approval if there is none.
        is_repeatable: `stored` was made for this call in this cell, and has not been applied in this kernel.
        was_declined: The call comes from a record file whose author denied or edited it.
        is_allowed: `%agent allow`, Always or a policy covers the tool.
        is_covered: "Approve all in this turn", or this kernel's consent to read, covers the call.
    """
    has_unseen_edit = stored.edited_arguments is not None and not stored.is_signed
    can_run = stored.is_complete and not stored.is_denied and not has_unseen_edit
    table = (
        (is_repeatable and stored.is_complete and (stored.is_signed or stored.is_denied), ApprovalAction.REPEAT),
        (was_declined and stored.is_plain_approval, ApprovalAction.DENY_AS_RECORDED),
        (can_run and is_allowed, ApprovalAction.RUN),
        (can_run and is_covered, ApprovalAction.RUN_AND_STORE),
    )
    return next((action for condition, action in table if condition), ApprovalAction.ASK)
