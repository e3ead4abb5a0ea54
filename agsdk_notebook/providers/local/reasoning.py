"""Prompted reasoning for the built-in model, which has no thinking mode: one request for thoughts, one to answer."""

from dataclasses import replace

from agsdk_notebook.messages import Message, Request, Text, ToolResult, make_text_message
from agsdk_notebook.providers.base import StreamListener
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.structured_output import format_schema_instruction
from agsdk_notebook.usage import Usage

_MAX_THOUGHT_TOKENS = {"minimal": 128, "low": 256, "medium": 512, "high": 1024, "xhigh": 2048, "max": 4096}
_REASONING_INSTRUCTION = "\n\nWork through this step by step, in short plain sentences."
_ANSWER_INSTRUCTION = "Now give only your final answer to my question."


def get_reasoning_model(model: Model, request: Request) -> Model | None:
    """Return the settings with which to request thoughts, or None if `request` gets no prompted reasoning."""
    if not model.is_local or model.name or model.thinking not in _MAX_THOUGHT_TOKENS:
        return None
    # After a tool result, a further instruction makes this model ignore the result.
    if not request.messages or request.messages[-1].get_parts(ToolResult):
        return None
    max_tokens = _MAX_THOUGHT_TOKENS[model.thinking]
    return replace(model, thinking=None, max_tokens=min(max_tokens, model.max_tokens or max_tokens))


def build_reasoning_request(request: Request) -> Request:
    """Return `request` with an instruction to reason, and without its schema, which would force an immediate answer."""
    instruction = format_schema_instruction(request.schema) if request.schema else ""
    *earlier_messages, last_message = request.messages
    parts = [
        replace(part, text=part.text.replace(instruction, "")) if isinstance(part, Text) else part
        for part in last_message.parts
    ]
    messages = (*earlier_messages, Message("user", (*parts, Text(_REASONING_INSTRUCTION))))
    return replace(request, messages=messages, appendix=request.appendix.replace(instruction, ""), schema=None)


def build_answer_request(request: Request, thoughts: str) -> Request:
    """Return the request for the answer to `request`, which follows the model's `thoughts`."""
    instruction = format_schema_instruction(request.schema) if request.schema else ""
    messages = (
        *build_reasoning_request(request).messages,
        make_text_message("model", thoughts),
        make_text_message("user", _ANSWER_INSTRUCTION + instruction),
    )
    return replace(request, messages=messages)


def count_as_thoughts(usage: Usage) -> Usage:
    """Return `usage` with its output tokens as thought tokens."""
    return replace(usage, output_tokens=usage.output_tokens and 0, thought_tokens=usage.output_tokens)


class ThoughtListener(StreamListener):
    """Forwards the text of a reply to `listener` as thoughts."""

    def __init__(self, listener: StreamListener) -> None:
        self._listener = listener

    def write_delta(self, text: str, thoughts: str) -> None:
        self._listener.write_delta("", thoughts + text)

    def set_wait_status(self, status: str, seconds: float = 0) -> None:
        self._listener.set_wait_status(status, seconds)
