"""The replay cache in a notebook's record file.

Its keys omit the model's URL and the notebook's directory, so that they are valid on any machine.
"""

import json
import re
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from pathlib import Path

from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import AgentError
from agsdk_notebook.messages import Json, Message, Part, Reply, Request, Text, ToolCall, ToolResult, transform_text
from agsdk_notebook.providers import request_params
from agsdk_notebook.providers.catalog import SERVICES
from agsdk_notebook.providers.destination import check_model_destination
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.replay import keys, miss_diagnosis
from agsdk_notebook.providers.replay.miss_diagnosis import RequestSummary
from agsdk_notebook.redaction import redact_nested
from agsdk_notebook.store.record_file import RecordFile, is_usable
from agsdk_notebook.store.record_schema import ModelSelectionSource, RecordLine, RequestFingerprint, has_same_content
from agsdk_notebook.store.replies import ReplyRecord
from agsdk_notebook.text import pluralize, to_single_line

#: Replaces the notebook's directory, because the SDK's tools take absolute paths. It is hashed and stored.
DIRECTORY_PLACEHOLDER = "${NOTEBOOK_FOLDER}"
_DIGEST_CHARACTERS = 34


class RecordFileCache:
    """Looks up and queues the record file lines of one turn or table job. Nothing is written until `save`."""

    def __init__(
        self, file: RecordFile, directory: Path, model: Model, cell_id: str, chosen_by: ModelSelectionSource
    ) -> None:
        file.refresh()
        self._file = file
        self._model = model
        self._cell_id = cell_id
        self._chosen_by = chosen_by
        self._directory = str(directory)
        self._directory_pattern = re.compile(rf"(?<![\w.]){re.escape(self._directory)}(?![\w-]|\.\w)")
        self._model_identity = [_serialize_model(model), serialize_instance_settings(model)]
        #: The file key and fingerprint of each request that has no reply yet, by store key.
        self._pending: dict[str, tuple[str, RequestFingerprint]] = {}
        self._queued_records: list[tuple[str, RequestFingerprint, ReplyRecord]] = []
        #: The latest argument of `_make_portable`, and its result.
        self._last_request = Request(messages=())
        self._last_portable = (self._last_request, "")

    def find_record(
        self, store_key: str, request: Request, stored_record: ReplyRecord | None, *, mark_used: bool
    ) -> ReplyRecord | None:
        """Return the file's record for `request`, or `stored_record` if the file has none.

        If both have the same content, return `stored_record`, which also has the provider data for later requests.
        With `mark_used`, queue the record for `save`, unless this notebook already has a line for it.
        """
        record = stored_record
        is_saved = False
        line = self._file.use_line(self._compute_file_key(store_key, request))
        if line and is_usable(reply := line.to_reply(), store_key):
            # A reply with tool calls is queued again, because its line also records which calls were denied.
            is_saved = self._file.is_current_notebook(line.notebook) and not reply.message.tool_calls
            message = _rewrite_message(reply.message, lambda text: text.replace(DIRECTORY_PLACEHOLDER, self._directory))
            reply = replace(reply, message=message)
            if not (stored_record and has_same_content(stored_record.reply, reply)):
                record = ReplyRecord(reply, line.created_at)
        if mark_used and record and not is_saved:
            self.register_pending(store_key, request)
            self.queue_record(store_key, record)
        return record

    def register_pending(self, store_key: str, request: Request) -> None:
        """Associate `request` with `store_key`. Call this before `queue_record`, `queue_failure` or `has_failed`."""
        portable_request, _ = self._make_portable(request)
        self._pending[store_key] = (
            self._compute_file_key(store_key, request),
            miss_diagnosis.compute_fingerprint(portable_request),
        )

    def queue_record(self, store_key: str, record: ReplyRecord) -> None:
        self._queued_records.append((*self._pending.pop(store_key), record))

    def queue_failure(self, store_key: str) -> None:
        """Queue an empty reply, which marks a failed row, unless the file has a line for the request."""
        if self._file.use_line(self._pending[store_key][0]) is None:
            self.queue_record(store_key, ReplyRecord(Reply(Message("model", ())), time.time()))

    def has_failed(self, store_key: str) -> bool:
        line = self._file.use_line(self._pending[store_key][0])
        return line is not None and not line.reply

    def save(self, denied_calls: Sequence[ToolCall], *, overwrite: bool) -> str:
        """Write the new and changed lines, and return a note for the user, or "".

        An existing line with a different reply is replaced only if `overwrite` is True.
        """
        queued_records = self._queued_records
        self._queued_records = []
        file = self._file
        # These keys, and "key", "made" and "clues" below, are the record file's format.
        header = {
            "notebook": file.notebook_name,
            "cell": self._cell_id,
            "chosen_by": self._chosen_by,
            **_serialize_model(self._model),
        }
        denied_calls = self._replace_directory(Message("model", tuple(denied_calls))).tool_calls
        has_new_lines = False
        for key, fingerprint, record in queued_records:
            reply = replace(record.reply, message=self._replace_directory(record.reply.message))
            line = RecordLine.from_reply(
                reply, denied_calls, header | {"key": key, "made": int(record.created_at), "clues": fingerprint}
            )
            old_line = file.use_line(key)
            is_unchanged = (
                old_line
                and file.is_current_notebook(old_line.notebook)
                and (old_line.reply, old_line.extras) == (line.reply, line.extras)
            )
            if not is_unchanged:
                file.put_line(line, overwrite=overwrite)
                has_new_lines = True
        if conflict_count := file.save():
            return (
                f"Another process wrote {pluralize(conflict_count, 'answer')} to {file.path.name} first, "
                "and the file was not overwritten. Rerun the cell to replay from the file."
            )
        default_model = find_recorded_model(file, self._cell_id) if has_new_lines and not self._chosen_by else None
        if default_model and format_model_label(default_model) != format_model_label(self._model):
            return f"For users who choose no model, {file.path.name} still replays the answers of {default_model}."
        return ""

    def explain_miss(self, request: Request, row_value_names: Container[str]) -> str:
        """Return how `request` differs from the most similar request in the file, or "" if that is unknown."""
        request, _ = self._make_portable(request)
        summary = RequestSummary(
            self._cell_id, format_model_label(self._model), miss_diagnosis.compute_fingerprint(request)
        )
        lines = self._file.find_lines_containing(miss_diagnosis.get_search_terms(summary))
        recorded = (RequestSummary(line.cell, _format_label(line.to_json()), line.fingerprint) for line in lines)
        return miss_diagnosis.diagnose_miss(request, summary, recorded, row_value_names)

    def _compute_file_key(self, store_key: str, request: Request) -> str:
        _, digest = self._make_portable(request)
        return f"{digest}/{store_key.partition('/')[2]}"

    def _make_portable(self, request: Request) -> tuple[Request, str]:
        """Return `request` with the placeholder instead of the notebook's directory, and the result's digest."""
        if request is not self._last_request:
            portable_request = replace(request, messages=tuple(map(self._replace_directory, request.messages)))
            digest = keys.compute_request_digest(self._model_identity, portable_request)
            self._last_request = request
            self._last_portable = (portable_request, digest[:_DIGEST_CHARACTERS])
        return self._last_portable

    def _replace_directory(self, message: Message) -> Message:
        def insert_placeholder(text: str) -> str:
            if self._directory in text and self._directory != "/":
                return self._directory_pattern.sub(DIRECTORY_PLACEHOLDER, text)
            return text

        return _rewrite_message(message, insert_placeholder)


def format_model_label(model: Model) -> str:
    """Return the model's name and the settings that affect its answers."""
    return _format_label(_serialize_model(model))


def serialize_instance_settings(model: Model) -> str | None:
    """Return the settings of a pydantic-ai model instance as JSON, or None if there are none."""
    settings = getattr(model.instance, "settings", None)
    return json.dumps(settings, sort_keys=True, default=str) if settings else None


def find_recorded_model(file: RecordFile, cell_id: str) -> Model | None:
    """Return the predominant model in `file` for `cell_id`, or None if there is no valid one.

    Use the model only for cache lookups. The user did not choose it, so no request may be sent to it.
    """
    file.refresh()
    header = file.find_predominant_model(cell_id)
    if header is None:
        return None
    provider, _, name = header.model.partition("/")
    if provider not in SERVICES or name != to_single_line(name, 200):
        return None
    return Model(
        provider,
        name,
        thinking=header.thinking,
        temperature=header.temperature,
        max_tokens=header.max_tokens,
        params=header.params,
    )


def get_unavailable_reason(model: Model, credentials: Credentials) -> str:
    """Return why no request can be sent to `model` with `credentials`, or "" if one can."""
    try:
        check_model_destination(model, credentials)
        if not model.is_local and model.resolved_url:
            model.get_api_key(credentials)
    except AgentError as error:
        return str(error)
    return ""


def _serialize_model(model: Model) -> Json:
    """Return the model's fields for a record line. They are hashed and stored, so they must not change."""
    name = f"local/{Path(model.name).name}" if model.is_local and model.name else str(model)
    temperature = None if model.temperature is None else float(model.temperature)  # 0 and 0.0 must hash equally.
    fields: Json = {
        "model": name,
        "thinking": model.thinking,
        "temperature": temperature,
        "max_tokens": model.max_tokens,
    }
    if model.replay_params:
        fields["params"] = model.replay_params
    return fields


def _format_label(fields: Json) -> str:
    setting_keys = ("thinking", "temperature", "max_tokens")
    options = [f" --{key.replace('_', '-')} {fields[key]}" for key in setting_keys if fields[key] is not None]
    options += [f" --param {assignment}" for assignment in request_params.format_assignments(fields.get("params", {}))]
    return to_single_line(f"{fields['model']}{''.join(options)}", 120)


def _rewrite_message(message: Message, transform: Callable[[str], str]) -> Message:
    """Return `message` with `transform` applied to its texts, tool arguments and tool results."""

    def rewrite_part(part: Part) -> Part:
        if isinstance(part, ToolCall):
            return replace(part, arguments=redact_nested(part.arguments, transform))
        if isinstance(part, Text | ToolResult):
            part = transform_text(part, transform)
            if (key_parts := tuple(map(transform, part.key_parts))) != part.key_parts:
                return replace(part, key_parts=key_parts)
        return part

    return Message(message.role, tuple(map(rewrite_part, message.parts)))
