"""Approval of tool calls: the forms, and the stored decisions that Run All reapplies."""

import asyncio
import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from agsdk_notebook.agent.decisions import (
    APPROVAL_NOTE_KEY_PART,
    ApprovalAction,
    ApprovalDecision,
    Denial,
    choose_action,
)
from agsdk_notebook.agent.run import LoopRun
from agsdk_notebook.agent.tool import ToolCallContext
from agsdk_notebook.agent.tool_registry import EDIT_CELL, READ_NOTEBOOK, READ_TOOL_NAMES, RUN_PYTHON
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.agent.workspace import Question
from agsdk_notebook.messages import DENIED_KEY_PARTS, UNATTENDED_KEY_PARTS, Json, Message, ToolCall, ToolResult
from agsdk_notebook.providers.replay import cache
from agsdk_notebook.redaction import redact_nested
from agsdk_notebook.store import key_value

APPROVE = "Approve"
APPROVE_ALL = "Approve all in this turn"
ALWAYS = "Always"
ALWAYS_FOR_NOTEBOOK = "Always for this notebook"
EDIT = "Edit"
DENY = "Deny"
_RUN = "Run"
_BACK = "Back"
_UNSENT_NOTE_MESSAGE = "Your note was not sent: this result cannot carry one. Write it in your next question."
#: The first element of `key_parts` in each result whose call the user denied, edited or rejected.
_DECLINED_KEY_PREFIXES = (DENIED_KEY_PARTS, ("denied with a note",), ("edited",), ("edit rejected",))


class ApprovalManager:
    """Decides the tool calls of one turn, with one form open at a time."""

    def __init__(self, spec: TurnSpec, run: LoopRun) -> None:
        self._spec = spec
        self._run = run
        self._workspace = run.workspace
        self._form_lock = asyncio.Lock()
        self._call_counts: Counter[str] = Counter()
        self._is_turn_approved = False
        self._source_digest = key_value.make_key(spec.cell.source.strip())
        #: True after a read under an earlier kernel's approval, which is valid for a replay but not for a request.
        self.has_unconfirmed_read = False

    async def ask_user(self, question: Question) -> list[str] | None:
        """Return the user's answer to `question`, or None if the cell is unattended."""
        async with self._form_lock:
            return await self._show_form(question)

    def create_call_context(
        self, name: str, arguments: Json, step_index: int, *, was_declined: bool
    ) -> ToolCallContext:
        """Return the context that the notebook tools receive for this call."""

        async def ask_user(question: Question) -> list[str] | None:
            async with self._form_lock:
                with self._mark_waiting(step_index):
                    return await self._show_form(question)

        key = self._make_call_key(name, arguments) if self._is_notebook_tool(name, EDIT_CELL) else None
        return ToolCallContext(self._run.turn, self._spec.cell, ask_user, key, self._run.is_replaying, was_declined)

    async def decide_call(
        self, name: str, arguments: Json, step_index: int, *, requires_approval: bool, was_declined: bool
    ) -> Denial | ApprovalDecision:
        """Return the denial of a call, or its approval with any edit and note.

        `was_declined` is True if the call comes from a record file whose author denied or edited it.
        """
        permissions = self._spec.permissions
        # edit_cell shows a separate form, which includes the diff.
        if self._is_notebook_tool(name, EDIT_CELL):
            return ApprovalDecision()
        if not (requires_approval or permissions.requires_approval_by_default(name)):
            return ApprovalDecision()
        if not permissions.can_ask_user:
            if requires_approval and name not in permissions.allowed_names:
                return Denial(f"Denied: a trigger may call {name} only with --allow {name}.", ("not allowed", name))
            return ApprovalDecision()
        async with self._form_lock:
            decision = await self._get_decision(
                name, arguments, step_index, requires_approval=requires_approval, was_declined=was_declined
            )
        return decision.to_outcome() if decision else self._deny_unattended(name)

    async def confirm_read(self) -> Denial | None:
        """Ask for consent before a replayed read is sent, since the notebook may have changed. Return any denial."""
        if self.can_always_read or self._consent_key in self._workspace.consent_keys:
            return None
        async with self._form_lock:
            decision = await self._ask_for_decision(READ_NOTEBOOK, {}, ApprovalDecision())
        outcome = decision.to_outcome() if decision else self._deny_unattended(READ_NOTEBOOK)
        if isinstance(outcome, Denial):
            return outcome
        if outcome.note:
            self._run.turn.add_note(_UNSENT_NOTE_MESSAGE)
        return None

    @property
    def can_always_read(self) -> bool:
        """True if the read tools are allowed, or the user chose "Always for this notebook" for this provider."""
        if not self._spec.permissions.allowed_names.isdisjoint(READ_TOOL_NAMES):
            return True
        _, is_signed = key_value.get_signed_value(self._workspace.store, self._consent_key)
        return is_signed

    async def _get_decision(
        self, name: str, arguments: Json, step_index: int, *, requires_approval: bool, was_declined: bool
    ) -> ApprovalDecision | None:
        """Carry out the action that `choose_action` returns. Return None if it needs a form in an unattended cell."""
        is_read = self._is_notebook_tool(name, *READ_TOOL_NAMES)
        key = self._make_call_key(name, arguments)
        stored, is_repeatable = self._load_decision(key, name, arguments)
        action = choose_action(
            stored,
            is_repeatable=is_repeatable,
            was_declined=was_declined,
            is_allowed=not requires_approval
            or (self.can_always_read if is_read else name in self._spec.permissions.allowed_names),
            is_covered=self._consent_key in self._workspace.consent_keys if is_read else self._is_turn_approved,
        )
        decision: ApprovalDecision | None = stored
        if action is ApprovalAction.REPEAT and key:
            self._workspace.used_decision_keys.add(key)
            self.has_unconfirmed_read |= is_read and not stored.is_denied
        elif action is ApprovalAction.DENY_AS_RECORDED:
            self._run.turn.add_note(f"{name} did not run: the author of the record file denied or edited this call.")
            decision = ApprovalDecision(is_denied=True)
        elif action is ApprovalAction.ASK:
            with self._mark_waiting(step_index):
                decision = await self._ask_for_decision(name, arguments, stored)
        if key and decision and action in (ApprovalAction.ASK, ApprovalAction.RUN_AND_STORE):
            self._save_decision(key, decision, name, arguments)
        return decision

    def _deny_unattended(self, name: str) -> Denial:
        """Return the denial of a call that no user is available to approve, and add the remedy to the notes."""
        tool_name = READ_NOTEBOOK if self._is_notebook_tool(name, *READ_TOOL_NAMES) else name
        remedy = f"To allow it: `%agent allow {tool_name}`, or `agsdk run --allow {tool_name}`."
        if name in self._spec.permissions.allowed_names:
            remedy = "This call was edited or denied earlier, so run the cell in JupyterLab and answer the form."
        self._run.turn.add_note(f"{name} was denied because no user is available to approve it. {remedy}")
        return Denial("Denied: nobody is there to approve this call. Do not try it again.", UNATTENDED_KEY_PARTS)

    @contextlib.contextmanager
    def _mark_waiting(self, step_index: int) -> Iterator[None]:
        self._run.steps.update_step(step_index, "WAITING_FOR_USER")
        yield
        self._run.steps.update_step(step_index, "ACTIVE")

    def _is_notebook_tool(self, name: str, *candidates: str) -> bool:
        """Return True if `name` is one of `candidates`, and not a user's function of the same name."""
        return name in candidates and name in self._spec.permissions.notebook_tool_names

    def _load_decision(self, key: str | None, name: str, arguments: Json) -> tuple[ApprovalDecision, bool]:
        """Return the stored decision about a call, and whether it is repeatable as `choose_action` defines that."""
        is_replayed = self._run.is_replaying
        is_read = self._is_notebook_tool(name, *READ_TOOL_NAMES)
        decision = self._read_decision(key) if key and (is_replayed or not is_read) else None
        if decision is None:
            objection = None
            if is_replayed and not is_read:
                # A reply replays in any cell, so a denial or an edit of its call must apply in any cell too.
                objection = self._read_decision(_make_objection_key(name, arguments))
            return objection or ApprovalDecision(), False
        is_current = is_replayed or (not decision.is_denied and decision.source_digest in ("", self._source_digest))
        return decision, is_current and key not in self._workspace.used_decision_keys

    def _read_decision(self, key: str) -> ApprovalDecision | None:
        data, is_signed = key_value.get_signed_value(self._workspace.store, key)
        return None if data is None else ApprovalDecision.from_json(data, is_signed=is_signed)

    def _save_decision(self, key: str, decision: ApprovalDecision, name: str, arguments: Json) -> None:
        """Store `decision` under `key`, and a denial or an edit also under a key that is independent of the cell."""
        store = self._workspace.store
        objection_key = _make_objection_key(name, arguments)
        self._workspace.used_decision_keys.add(key)
        redactor = self._workspace.credentials.get_redactor()
        is_complete = redact_nested(decision.edited_arguments, redactor) == decision.edited_arguments
        data = replace(decision, is_complete=is_complete, source_digest=self._source_digest).to_json()
        key_value.set_value(store, key, **data)
        key_value.set_value(store, objection_key, **data)
        if decision.is_plain_approval:
            key_value.delete_value(store, objection_key)
            if name in self._spec.permissions.allowed_names:  # An approval by Always is never stored.
                key_value.delete_value(store, key)

    async def _ask_for_decision(self, name: str, arguments: Json, stored: ApprovalDecision) -> ApprovalDecision | None:
        """Show the approval form, prefilled with any edit in `stored`. Return None if the cell is unattended."""
        form_arguments = arguments if stored.edited_arguments is None else stored.edited_arguments
        question = self._make_question(name, form_arguments)
        if not stored.is_signed and stored.edited_arguments is not None:
            origin = "This edit was stored by another user, on another machine or by an earlier version."
            question = replace(question, text=f"{question.text} {origin}")
        note = ""
        while True:
            answer = await self._show_form(question)
            if answer is None:
                return None
            choice, *typed_text = answer or [DENY]
            note = self._workspace.credentials.get_redactor()("".join(typed_text).strip()) or note
            if choice == DENY:
                return ApprovalDecision(is_denied=True, note=note)
            if choice != EDIT:
                break
            if (edited := await self._ask_for_edit(name, form_arguments)) is not None:
                return ApprovalDecision(note=note, edited_arguments=None if edited == arguments else edited)
        if note and not self._can_amend_result(name):
            self._run.turn.add_note(_UNSENT_NOTE_MESSAGE)
        if choice == ALWAYS_FOR_NOTEBOOK:
            key_value.set_value(self._workspace.store, self._consent_key)
        elif self._is_notebook_tool(name, *READ_TOOL_NAMES):
            self._workspace.consent_keys.add(self._consent_key)
        elif choice == ALWAYS:
            self._spec.permissions.allowed_names.add(name)
        self._is_turn_approved |= choice == APPROVE_ALL
        return ApprovalDecision(note=note, edited_arguments=stored.edited_arguments)

    def _can_amend_result(self, name: str) -> bool:
        """Return False if the runtime runs the tool at an SDK config's endpoint, and sends its result itself."""
        return self._spec.model.uses_builtin_client or name in self._spec.permissions.functions

    async def _ask_for_edit(self, name: str, arguments: Json) -> Json | None:
        """Return `arguments` as the user edits them, or None if the user clicks Back."""
        code, language = format_arguments(name, arguments)
        text = "The model will be told what you ran."
        while True:
            question = Question(text, [_RUN, _BACK], code, language, is_editable=True)
            choice, *edited_code = await self._show_form(question) or [_BACK]
            if choice != _RUN:
                return None
            code = "".join(edited_code)
            try:
                return {"code": code} if language == "python" else dict(**json.loads(code))
            except (ValueError, TypeError) as error:
                text = f"The arguments must be a JSON object ({error}). Fix them, or click Back."

    def _make_question(self, name: str, arguments: Json) -> Question:
        if self._is_notebook_tool(name, *READ_TOOL_NAMES):
            text = (
                "Let the agent read this notebook, until the kernel ends? The cells above, their outputs and the "
                f"values of all your variables may be sent to {self._spec.model}."
            )
            options = [APPROVE, ALWAYS_FOR_NOTEBOOK, DENY] if self._workspace.history.notebook_key else [APPROVE, DENY]
            hint = "“Always for this notebook” lasts across restarts, until you run `%agent store clear marks`."
            return Question(text, options, allows_note=True, hint=hint if ALWAYS_FOR_NOTEBOOK in options else "")
        text = "Run this code in your kernel?" if name == RUN_PYTHON else f"Let the agent call {name}?"
        options = [APPROVE, APPROVE_ALL, ALWAYS, EDIT, DENY]
        if not self._can_amend_result(name):
            options.remove(EDIT)
        code, language = format_arguments(name, arguments)
        hint = f"“Always” lets this chat make any `{name}` call without asking, until the kernel ends."
        return Question(text, options, code, language, allows_note=True, hint=hint)

    async def _show_form(self, question: Question) -> list[str] | None:
        prompter = self._spec.prompter
        return await prompter(self._run.turn, question) if prompter else None

    @property
    def _consent_key(self) -> str:
        """The store key of the consent to send this notebook to the model's provider and server."""
        model = self._spec.model
        netloc = (
            urlsplit(model.resolved_url_or_empty).netloc if model.uses_builtin_client and not model.is_local else ""
        )
        return key_value.make_key("reading", self._workspace.history.notebook_key, model.credential_scope, netloc)

    def _make_call_key(self, name: str, arguments: Json) -> str | None:
        """Return the store key of this occurrence of a call, or None if the notebook or the cell is unknown."""
        notebook_key = self._workspace.history.notebook_key
        cell_id = self._spec.cell.id
        if not (notebook_key and cell_id and cache.get_replay_mode(self._workspace.credentials) != "off"):
            return None
        recipient = [self._consent_key] if self._is_notebook_tool(name, *READ_TOOL_NAMES) else []
        call = json.dumps([name, arguments, *recipient], sort_keys=True, default=str)
        self._call_counts[call] += 1
        return key_value.make_key("approval", notebook_key, cell_id, call, self._call_counts[call])


def find_declined_calls(messages: Sequence[Message]) -> list[ToolCall]:
    """Return the calls that the user denied, edited or rejected."""
    calls = (call for message in messages for call in message.tool_calls)
    results = (result for message in messages for result in message.get_parts(ToolResult))
    pairs = zip(calls, results, strict=False)  # Results follow their calls in order.
    return [call for call, result in pairs if result.key_parts[:1] in _DECLINED_KEY_PREFIXES]


def has_user_text(messages: Sequence[Message]) -> bool:
    """Return whether a tool result in `messages` has an edit or a note that the user typed in a form."""
    return any(
        APPROVAL_NOTE_KEY_PART in result.key_parts
        or (result.key_parts[:1] in _DECLINED_KEY_PREFIXES and any(result.key_parts[1:]))
        for message in messages
        for result in message.get_parts(ToolResult)
    )


def _make_objection_key(name: str, arguments: Json) -> str:
    return key_value.make_key("objection", json.dumps([name, arguments], sort_keys=True, default=str))


def format_arguments(name: str, arguments: Json) -> tuple[str, str]:
    """Return a call's arguments as source code, and the language of that code."""
    if name == RUN_PYTHON and arguments.keys() == {"code"}:
        return str(arguments["code"]), "python"
    return json.dumps(arguments, indent=2, ensure_ascii=False, default=str), "json"
