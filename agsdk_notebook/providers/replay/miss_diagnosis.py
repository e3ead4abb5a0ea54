"""Request fingerprints, and the diagnosis of a cache miss by comparison with the most similar recorded request."""

import json
import re
from collections.abc import Container, Iterable
from typing import NamedTuple

from agsdk_notebook.messages import (
    DENIED_KEY_PARTS,
    UNATTENDED_KEY_PARTS,
    Json,
    Message,
    Part,
    Request,
    Text,
    ToolResult,
)
from agsdk_notebook.providers.replay import keys
from agsdk_notebook.store.record_schema import RequestFingerprint
from agsdk_notebook.text import to_single_line

#: The cause of a miss for each item of `RequestFingerprint.parts`.
_PART_CAUSES = [
    f"{part} changed" for part in ("the instructions", "the tools", "the schema", "an earlier turn", "the prompt")
]
_HISTORY_INDEX = 3
_PROMPT_INDEX = 4
#: Part of the stored fingerprint format: the prompt is hashed without the matches of this pattern, including any that
#: the user typed. It removes value headings, whose type and size change with the value and not with the prompt.
_VALUE_HEADING_PATTERN = re.compile(r"\n\n`[^`\n]*` \(.*\):")
_SHORT_HASH_LENGTH = 6


class RequestSummary(NamedTuple):
    """The data that is stored with a reply to diagnose later cache misses."""

    cell_id: str
    #: The model's name and settings.
    model_label: str
    fingerprint: RequestFingerprint


def compute_fingerprint(request: Request) -> RequestFingerprint:
    """Hash each component of `request` separately. Fingerprints are stored, so the hashed data must not change."""
    history, prompt, tool_results = _split_request(request)
    parts = (
        _compute_short_hash([request.instructions, request.appendix]),
        _compute_short_hash(keys.get_tools_key(request)),
        _compute_short_hash(request.schema),
        keys.hash_text(keys.serialize_message_keys(history))[:_SHORT_HASH_LENGTH],
        _compute_short_hash([_get_template_key(text) for text in prompt.get_parts(Text) if text.key_text != ""]),
    )
    value_parts: tuple[Part, ...] = (*_get_value_texts(prompt), *prompt.media)
    return RequestFingerprint.model_construct(
        parts=parts,
        values=tuple(_compute_short_hash(keys.get_part_key(part)) for part in value_parts),
        results=tuple(_compute_short_hash(keys.get_part_key(result)) for result in tool_results),
    )


def get_search_terms(summary: RequestSummary) -> list[str]:
    """Return strings of which every comparable recorded request contains at least one."""
    return [summary.cell_id, summary.fingerprint.parts[_PROMPT_INDEX], summary.fingerprint.parts[_HISTORY_INDEX]]


def diagnose_miss(
    request: Request,
    summary: RequestSummary,
    recorded_summaries: Iterable[RequestSummary],
    row_value_names: Container[str],
) -> str:
    """Return the first difference between `request` and the most similar recorded request, or "" if there is none.

    `summary` describes `request`. `row_value_names` names the values that come from a row of a table job.
    """
    _, prompt, tool_results = _split_request(request)
    arguments_by_call_id = {call.id: call.arguments for message in request.messages for call in message.tool_calls}
    causes = [
        *_PART_CAUSES,
        *(_describe_changed_value(text.value_name, row_value_names) for text in _get_value_texts(prompt)),
        *(f"the attachment {media.name} changed" for media in prompt.media),
        *(_describe_changed_result(result, arguments_by_call_id.get(result.call_id, {})) for result in tool_results),
    ]
    if not summary.cell_id:
        causes[_PROMPT_INDEX] = "the prompt is new or changed"
    candidates = (
        (_list_changes(summary, recorded, causes), recorded.cell_id != summary.cell_id)
        for recorded in recorded_summaries
        if _is_comparable(recorded, summary)
    )
    # Prefer the fewest changes, then the same cell.
    changes, _ = min(candidates, key=lambda candidate: (len(candidate[0]), candidate[1]), default=([], False))
    return changes[0] if changes else ""


def _describe_changed_value(name: str, row_value_names: Container[str]) -> str:
    return "the rows are new or changed" if name in row_value_names else f"the value of `{name}` changed"


def _describe_changed_result(result: ToolResult, arguments: Json) -> str:
    name = result.name
    if result.key_parts == UNATTENDED_KEY_PARTS:
        return f"no user is available to approve `{name}`. Add `%agent allow {name}`, or `agsdk run --allow {name}`"
    if result.key_parts == DENIED_KEY_PARTS:
        return f"`{name}` was denied in this run, or was edited or denied with a note in the recorded run"
    argument_list = to_single_line(", ".join(f"{key}={value!r}" for key, value in arguments.items()), 200)
    return f"the result of `{name}({argument_list})` changed"


def _is_comparable(recorded: RequestSummary, current: RequestSummary) -> bool:
    """Return whether the requests have the same position or prompt, and the same number of tool results."""
    if recorded.cell_id and current.cell_id:
        has_same_position = recorded.cell_id == current.cell_id
    else:  # Without cell ids, the earlier turns identify the position in the conversation.
        has_same_position = recorded.fingerprint.parts[_HISTORY_INDEX] == current.fingerprint.parts[_HISTORY_INDEX]
    has_same_prompt = recorded.fingerprint.parts[_PROMPT_INDEX] == current.fingerprint.parts[_PROMPT_INDEX]
    has_same_step = len(recorded.fingerprint.results) == len(current.fingerprint.results)
    return (has_same_position or has_same_prompt) and has_same_step


def _list_changes(current: RequestSummary, recorded: RequestSummary, causes: list[str]) -> list[str]:
    """Return the differences between two requests. `causes` has one description per hash of `current`."""
    changes = []
    if recorded.model_label != current.model_label:
        changes.append(f"the model changed from {recorded.model_label} to {current.model_label}")
    new_hashes = _list_hashes(current.fingerprint)
    old_hashes = _list_hashes(recorded.fingerprint)
    if len(new_hashes) != len(old_hashes):
        return [*changes, causes[_PROMPT_INDEX], "its values changed"]
    return changes + [cause for cause, new, old in zip(causes, new_hashes, old_hashes, strict=True) if new != old]


def _list_hashes(fingerprint: RequestFingerprint) -> list[str]:
    return [*fingerprint.parts, *fingerprint.values, *fingerprint.results]


def _split_request(request: Request) -> tuple[tuple[Message, ...], Message, list[ToolResult]]:
    """Return the messages of earlier turns, the current turn's prompt, and the current turn's tool results."""
    messages = request.messages
    prompt_indexes = (
        index
        for index in reversed(range(len(messages)))
        if messages[index].role == "user" and not messages[index].get_parts(ToolResult)
    )
    prompt_index = next(prompt_indexes, 0)
    tool_results = [result for message in messages[prompt_index + 1 :] for result in message.get_parts(ToolResult)]
    return messages[:prompt_index], messages[prompt_index] if messages else Message("user", ()), tool_results


def _get_value_texts(prompt: Message) -> list[Text]:
    return [text for text in prompt.get_parts(Text) if text.value_name]


def _get_template_key(text: Text) -> object:
    """Return the key data of `text` without the content or heading of any value."""
    if text.value_name:  # Only the first word, because the number in "cell 3" changes when the cell moves.
        return text.value_name.partition(" ")[0]
    return text.key_parts or _VALUE_HEADING_PATTERN.sub("", text.text)


def _compute_short_hash(data: object) -> str:
    return keys.hash_text(json.dumps(data, sort_keys=True))[:_SHORT_HASH_LENGTH]
