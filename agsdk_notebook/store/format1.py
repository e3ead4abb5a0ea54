"""Support for store format 1 (release 0.1.0): migrating such a store, and looking up its cached replies.

A format 1 key hashes the whole request in Gemini's wire format, including the built-in prompt texts, so keys
cannot be migrated. Instead, on a cache miss the request is serialized as release 0.1.0 would have sent it, and
a record with that key is stored again under the current key. The user's data is rendered as it is today, so
a record is never found if its request had less of that data.

Every text and every dict's key order in this module is hashed. Do not reword or reorder them.
"""

import base64
import hashlib
import json
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from agsdk_notebook.messages import (
    Json,
    Media,
    Message,
    Part,
    Reasoning,
    Reply,
    Request,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
    get_key_text,
    make_text_message,
)
from agsdk_notebook.store import serialization
from agsdk_notebook.text import format_code_block
from agsdk_notebook.usage import Usage

QueryFunction = Callable[..., list[sqlite3.Row]]
#: A format 1 key, its reply, and the timestamp of that.
_Match = tuple[str, Reply, float]

_SCHEMA_CHANGES = """
    ALTER TABLE records RENAME TO records_1;
    ALTER TABLE triggers ADD COLUMN dollars REAL NOT NULL DEFAULT 0;
    UPDATE conversations SET data = json_set(data, '$.settings.system', NULL)
        WHERE json_extract(data, '$.settings.system') = '';
    ALTER TABLE snapshots DROP COLUMN used;
    CREATE TABLE replies (key TEXT NOT NULL, draft INTEGER NOT NULL, data TEXT NOT NULL, PRIMARY KEY (key, draft));
    CREATE TABLE attachments (digest TEXT PRIMARY KEY, used REAL NOT NULL, data BLOB NOT NULL)"""
_CREATE_SUMMARIES_TABLE = """
    CREATE TABLE summaries_1 AS SELECT DISTINCT json_extract(data, '$.prompt') AS prompt,
        json_extract(data, '$.summary') AS summary FROM turns WHERE summary IS NOT NULL"""
#: A migrated reply with tool calls keeps its format 1 message under this tag, because later keys hash that message.
_PROVIDER_DATA_TAG = "format 1"
_PREAMBLE = (
    "You are an assistant in a Jupyter notebook, working with an analyst. Be concise, and never make up data. "
    "Format your replies in Markdown."
)
_RUN_PYTHON_TOOL = {
    "name": "run_python",
    "description": "Run Python in the user's live notebook kernel, with their variables. You get what it prints,\n"
    "its plots and the value of its last line. The user may be asked to approve each call.",
    "parametersJsonSchema": {
        "additionalProperties": False,
        "properties": {"code": {"type": "string"}},
        "required": ["code"],
        "type": "object",
    },
}
_HOOK_DENIAL_PREFIX = "Encountered error in step execution: denied by pre-tool hook: "
#: Maps the first of a part's `key_parts` to a function that builds the format 1 text from the others.
_TEXT_FORMATTERS: dict[str, Callable[..., str]] = {
    "schema": "\n\nReply with only a JSON object that fits this schema:\n{}".format,
    "code": "\n\nGive the code in one Python code block.".format,
    "fix": lambda code, error: (
        f"This notebook cell failed:\n{format_code_block(code, 'python')}\nThe error:\n{format_code_block(error)}\n"
        "Say briefly why, then give the whole corrected cell in one Python code block."
    ),
    "cell": "\n\n`cell {}` (code and output):".format,
    "plot": "\n\n`plot of cell {}` (image/png):".format,
    "summary": "A summary of our conversation so far:\n{}".format,
    "go on": (
        "The following is a <SYSTEM_MESSAGE> not actually sent by the user. It is provided by the system as "
        "important information to pay attention to.\n\n<SYSTEM_MESSAGE>\n{}\n</SYSTEM_MESSAGE>"
    ).format,
    "summary read": "Noted.".format,
    "no such tool": "Denied: there is no tool {} in this turn.".format,
    "denied by the user": "Denied by the user. Do not try it again.".format,
    "nobody to ask": "Denied: nobody is there to approve this call. Do not try it again.".format,
    "denied by a hook": lambda reason: _HOOK_DENIAL_PREFIX + re.sub(r"^(Denied by policy) '(.*)'", r'\1 "\2"', reason),
}


# Migration


def upgrade_from_format1(connection: sqlite3.Connection) -> None:
    """Migrate the schema, snapshots and turns to format 2. The cached replies stay as they are, in `records_1`."""

    def write_media(media: Media) -> str:
        connection.execute("REPLACE INTO attachments VALUES (?, ?, ?)", (media.digest, time.time(), media.data))
        return media.digest

    def convert_snapshot(data: str) -> object:
        return [serialization.encode_message(_decode_message(message), write_media) for message in json.loads(data)]

    for statement in _SCHEMA_CHANGES.split(";"):
        connection.execute(statement)
    for table, convert in (("snapshots", convert_snapshot), ("turns", _convert_turn)):
        for (row_id,) in connection.execute(f"SELECT rowid FROM {table}").fetchall():
            (data,) = connection.execute(f"SELECT data FROM {table} WHERE rowid = ?", (row_id,)).fetchone()
            connection.execute(f"UPDATE {table} SET data = ? WHERE rowid = ?", (json.dumps(convert(data)), row_id))
    connection.execute(_CREATE_SUMMARIES_TABLE)


def _convert_turn(data: str) -> object:
    turn = json.loads(data)
    for step in turn["steps"]:
        # Format 1 has no field for a denial, so it is recognised by the error text that release 0.1.0 stored.
        step["denied"] = bool(step["tool"]) and (step["error"] or "").startswith("Denied")
        # Format 1 has only the turn's total usage, which is assigned to the last step.
        step["usage"] = turn["usage"] if step is turn["steps"][-1] else None
    return turn


def _decode_message(data: Json) -> Message:
    parts = [_decode_part(part) for part in data["parts"]]
    for index, part in enumerate(parts):
        if isinstance(part, ToolCall):
            parts[index] = replace(part, provider_data={**part.provider_data, _PROVIDER_DATA_TAG: data})
            break
    # "echo" has the data, such as signed reasoning, that each provider expects in later requests.
    provider_data = {tag: value for tag, value in data.get("echo", {}).items() if value and "/" in tag}
    if provider_data:
        parts.insert(0, Reasoning("", provider_data))
    return Message(data["role"], tuple(parts))


def _decode_part(data: Json) -> Part:
    if call := data.get("functionCall"):
        signature = {"gemini": {"thoughtSignature": data["thoughtSignature"]}} if "thoughtSignature" in data else {}
        return ToolCall(call["id"], call["name"], call.get("args", {}), signature)
    if result := data.get("functionResponse"):
        ((outcome, text),) = result["response"].items()
        return ToolResult(result.get("id", ""), result["name"], text, is_error=outcome == "error")
    if inline_data := data.get("inlineData"):
        return Media(data.get("name", ""), inline_data["mimeType"], base64.b64decode(inline_data["data"]))
    return Text(data.get("text", ""))


# Lookup of cached replies


def has_records(query: QueryFunction) -> bool:
    return bool(query("SELECT 1 FROM records_1 LIMIT 1"))


def find_record(query: QueryFunction, model_identity: Sequence[object], request: Request, suffix: str) -> _Match | None:
    """Return the record for `request` and the `suffix` of its current key, or None.

    `model_identity` is the model's URL, name and settings.
    """
    if suffix == "summary":
        return _find_summary(query, model_identity, request)
    key = f"{_hash_request(model_identity, request)}/{suffix}"
    rows = query("SELECT data FROM records_1 WHERE key = ?", key)
    if not rows:
        return None
    record = json.loads(rows[0]["data"])
    return key, _decode_reply(record), record["made"]


def _find_summary(query: QueryFunction, model_identity: Sequence[object], request: Request) -> _Match | None:
    """Return the summary with which `request` was compacted, or None. It has no format 1 key.

    The request for a summary cannot be reconstructed, because its size depended on token estimates. So each
    summary that was stored for the last prompt is tried, until the compacted request has a record.
    """
    prompt_indices = [
        index
        for index, message in enumerate(request.messages)
        if message.role == "user" and not message.get_parts(ToolResult)
    ]
    prompt = _encode_message(request.messages[prompt_indices[-1]])["parts"][0].get("text") if prompt_indices else None
    for (summary,) in query("SELECT summary FROM summaries_1 WHERE prompt = ?", prompt):
        summary_messages = (
            make_text_message("user", "", ("summary", summary)),
            make_text_message("model", "", ("summary read",)),
        )
        for start in reversed(prompt_indices):
            compacted_request = replace(request, messages=summary_messages + request.messages[start:])
            if find_record(query, model_identity, compacted_request, "0"):
                rows = query("SELECT data FROM records_1 WHERE instr(json_extract(data, '$.text'), ?)", summary)
                usage = _decode_reply(json.loads(rows[0]["data"])).usage if rows else Usage()
                provider_data = {"summary": {"kept": len(request.messages) - start}}
                return "", Reply(make_text_message("model", summary), usage, provider_data=provider_data), time.time()
    return None


def _decode_reply(record: Json) -> Reply:
    text_parts = [{"text": record["text"]}] if record["text"].strip() else []
    message_data: Json = {"role": "model", "parts": text_parts + record["parts"]}
    if any("functionCall" in part for part in record["parts"]):
        message_data["echo"] = record["extras"]
    reasoning_parts = (Reasoning(record["thoughts"]),) if record["thoughts"] else ()
    message = Message("model", reasoning_parts + _decode_message(message_data).parts)
    return Reply(message, serialization.decode_usage(record["usage"]), record["context_tokens"])


def _hash_request(model_identity: Sequence[object], request: Request) -> str:
    gemini_data = request.provider_data.get("gemini")
    system_prompt = replace(request, preamble=request.preamble and _PREAMBLE).system_prompt
    # run_python was the only default tool in release 0.1.0.
    format1_tools = (tool for tool in request.tools if tool.origin != "default" or tool.name == "run_python")
    tools = [_encode_tool(tool) for tool in sorted(format1_tools, key=lambda tool: tool.name)]
    messages = list(map(_encode_message, request.messages))
    key_parts = (model_identity, system_prompt, messages, tools, request.schema, gemini_data)
    return hashlib.sha256(json.dumps(key_parts).encode()).hexdigest()


def _encode_tool(tool: ToolSpec) -> Json:
    if tool.name == "run_python":
        return _RUN_PYTHON_TOOL
    # The two dicts differ only in key order, which the hash depends on.
    if tool.origin == "function":
        return {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.parameters}
    return {"description": tool.description, "name": tool.name, "parametersJsonSchema": tool.parameters}


def _encode_message(message: Message) -> Json:
    if message.tool_calls:
        # A call without the tag is newer than format 1, so no record follows it and any value will do.
        return message.tool_calls[0].provider_data.get(_PROVIDER_DATA_TAG, {})
    return {"role": message.role, "parts": list(_encode_parts(message))}


def _encode_parts(message: Message) -> Iterator[Json]:
    for result in message.get_parts(ToolResult):
        response = {"error" if result.is_error else "output": _format_text(result)}
        yield {"functionResponse": {"id": result.call_id, "name": result.name, "response": response}}
    if texts := message.get_parts(Text):
        yield {"text": "".join(map(_format_text, texts))}
    for media in message.media:
        part = {"inlineData": {"mimeType": media.canonical_mime_type, "data": media.base64_data}}
        yield part | {"name": media.name} if media.name else part


def _format_text(part: Text | ToolResult) -> str:
    """Return the text of `part` as release 0.1.0 worded it."""
    formatter = _TEXT_FORMATTERS.get(next(iter(part.key_parts), ""))
    return formatter(*part.key_parts[1:]) if formatter else get_key_text(part)
