"""Conversion between messages and the runtime's variant of the Gemini protocol.

The decoded tool results, tool schemas and system appendix are hashed into replay keys, so their form must not change.
"""

import re
from collections.abc import Iterator

from agsdk_notebook.messages import Json, Message, Part, Reply, Request, Text, ToolResult, ToolSpec
from agsdk_notebook.providers.protocols import gemini

#: The model name by which the runtime requests the turn's model.
GATEWAY_MODEL_NAME = "notebook"
#: The nonexistent tool name that the runtime receives for a call of a tool that the turn does not have.
DENIED_TOOL_NAME = "refused_call"
#: `define_subagent` would let the model give a subagent any tool, and `schedule` would start unrequested turns.
BLOCKED_TOOL_NAMES = {"define_subagent", "schedule"}
#: The SDK's name for each built-in tool that the runtime declares to the model under another name.
SDK_TOOL_NAMES = {
    "write_to_file": "create_file",
    "replace_file_content": "edit_file",
    "multi_replace_file_content": "edit_file",
    "notebook_edit": "edit_file",
    "list_dir": "list_directory",
    "grep_search": "search_directory",
    "find_by_name": "find_file",
}
#: The tools that the runtime adds implicitly, each with the SDK tool that enables it.
COMPANION_TOOL_NAMES = {"manage_task": "run_command"}
#: The parameters that the runtime adds to every tool's schema.
_RUNTIME_PARAMETERS = ("toolAction", "toolSummary")
_TIMESTAMP_LINES_PATTERN = re.compile(r"\A(?:(?:Created|Completed) At: .*\n)+")
_USER_REQUEST_PATTERN = re.compile(r"\A<USER_REQUEST>\n(.*)\n</USER_REQUEST>\n<ADDITIONAL_METADATA>.*\Z", re.DOTALL)


def get_session_id(body: Json) -> str | None:
    """Return the session id of the requesting agent, or None for a built-in tool's internal request."""
    return body.get("sessionId")


def decode_request(body: Json) -> Request:
    """Decode an agent's request. A built-in tool's internal request is passed through in `provider_data`."""
    if get_session_id(body) is None:
        return Request(messages=(), provider_data={gemini.PROVIDER_TAG: body})
    instructions = "\n".join(part.get("text", "") for part in body.get("systemInstruction", {}).get("parts", []))
    messages = tuple(message for message in map(_decode_message, body["contents"]) if message.parts)
    tools = tuple(_decode_tools(body))
    return Request(instructions=instructions, messages=messages, tools=tools, enable_prompt_cache=True)


def extract_system_appendix(request: Request) -> str:
    """Return the text about skills and subagents that the runtime appends to the system instructions."""
    return request.instructions.partition("</System>")[2]


def get_new_parts(request: Request) -> list[Part]:
    """Return the parts of the messages that follow the model's last reply in `request`."""
    reply_index = max((index for index, message in enumerate(request.messages) if message.role == "model"), default=0)
    return [part for message in request.messages[reply_index + 1 :] for part in message.parts]


def encode_response(reply: Reply, *, is_final: bool) -> Json:
    """Encode `reply` as a Gemini response. Only a final response has a finish reason and usage."""
    parts = gemini.encode_parts(reply.message)
    if thoughts := reply.message.thoughts:
        parts = [{"text": thoughts, "thought": True}, *(part for part in parts if not part.get("thought"))]
    candidate: Json = {"content": {"role": "model", "parts": parts}}
    if not is_final:
        return {"candidates": [candidate]}
    token_counts = {gemini_name: getattr(reply.usage, name) for name, gemini_name in gemini.USAGE_FIELD_NAMES.items()}
    return {
        "candidates": [candidate | {"finishReason": "STOP"} | reply.provider_data.get(gemini.PROVIDER_TAG, {})],
        "usageMetadata": {name: count for name, count in token_counts.items() if count is not None},
    }


def parse_mcp_tool_name(name: str, server_names: list[str]) -> tuple[str, str] | None:
    """Split a name of the form `mcp_{server}_{tool}` into server and tool. Return None if no server matches."""
    for server_name in sorted(server_names, key=len, reverse=True):
        prefix = f"mcp_{server_name}_"
        if name.startswith(prefix):
            return server_name, name.removeprefix(prefix)
    return None


def _decode_message(content: Json) -> Message:
    parts = tuple(part for raw_part in content["parts"] for part in _decode_part(raw_part))
    # The runtime also sends tool results with the role "model".
    is_from_model = content["role"] == "model" and not any(isinstance(part, ToolResult) for part in parts)
    return Message("model" if is_from_model else "user", parts)


def _decode_part(raw_part: Json) -> Iterator[Part]:
    """Yield the decoded part without the runtime's timestamps and wrappers, or nothing for a thought or empty text."""
    if result := raw_part.get("functionResponse"):
        response = result["response"]
        output = _TIMESTAMP_LINES_PATTERN.sub("", str(response.get("output", response.get("error", response))))
        # The runtime reports a call with invalid arguments as ordinary output, and runs no hook for it.
        is_error = "error" in response or output.startswith("Error invalid tool call")
        media = tuple(gemini.decode_media(part) for part in result.get("parts", []) if "inlineData" in part)
        yield ToolResult(result.get("id", ""), result["name"], output, is_error, media)
    elif "functionCall" in raw_part:
        yield gemini.decode_tool_call(raw_part)
    elif "inlineData" in raw_part:
        yield gemini.decode_media(raw_part)
    elif raw_part.get("text") and not raw_part.get("thought"):
        yield Text(_USER_REQUEST_PATTERN.sub(r"\1", raw_part["text"]))


def _decode_tools(body: Json) -> Iterator[ToolSpec]:
    """Yield the tools that `body` declares, without `_RUNTIME_PARAMETERS`."""
    for tool in body.get("tools", []):
        for declaration in tool.get("functionDeclarations", []):
            schema = declaration.get("parametersJsonSchema") or {"type": "object"}
            properties = {
                name: value for name, value in schema.get("properties", {}).items() if name not in _RUNTIME_PARAMETERS
            }
            required = [name for name in schema.get("required", []) if name not in _RUNTIME_PARAMETERS]
            parameters = schema | {"properties": properties, "required": required}
            name = declaration["name"]
            description = declaration.get("description", "")
            yield ToolSpec(name, description, parameters, "mcp" if name.startswith("mcp_") else "builtin")
