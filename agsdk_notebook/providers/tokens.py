"""Token count estimates that need no tokenizer."""

import functools
import json
import re
import string
from collections.abc import Iterable
from typing import assert_never

from agsdk_notebook.messages import (
    Media,
    Message,
    Part,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolResult,
    cache_per_message,
)

_LETTER_BYTES = (string.ascii_letters + " ").encode()
_NON_ASCII_BYTES = bytes(range(128, 256))
# Media token counts vary severalfold by provider. These are low estimates, because an overestimate rejects the turn.
MIN_TOKENS_PER_ATTACHMENT = 1000
_TOKENS_PER_PDF_PAGE = 250
_AUDIO_VIDEO_BYTES_PER_TOKEN = 5000
#: The assumed ratios of a provider's count to those estimates, for a reservation that no reply can correct.
_IMAGE_MARGIN = 4
_OTHER_MEDIA_MARGIN = 12
_PDF_PAGE_PATTERN = re.compile(rb"/Type\s*/Page\b")


def estimate_text_tokens(text: str) -> int:
    """Estimate tokens from byte counts. Digits and punctuation use far more tokens per byte than letters."""
    data = text.encode(errors="replace")
    non_letters = data.translate(None, _LETTER_BYTES)
    letter_count = len(data) - len(non_letters)
    symbol_count = len(non_letters.translate(None, _NON_ASCII_BYTES))
    non_ascii_count = len(non_letters) - symbol_count
    return round(letter_count / 4.2 + symbol_count * 0.9 + non_ascii_count / 3)


#: All rows of a job have the same system prompt.
_estimate_system_tokens = functools.lru_cache(maxsize=4)(estimate_text_tokens)


def estimate_message_tokens(messages: Iterable[Message]) -> int:
    return sum(map(_estimate_single_message_tokens, messages))


def estimate_request_tokens(request: Request) -> int:
    system_text = request.system_prompt + request.omitted_schema_text
    for tool in request.tools:
        system_text += f"{tool.name} {tool.description} {json.dumps(tool.parameters)}"
    return _estimate_system_tokens(system_text) + estimate_message_tokens(request.messages)


def estimate_max_request_tokens(request: Request) -> int:
    """Return the result of `estimate_request_tokens`, with high estimates for attachments."""
    token_count = estimate_request_tokens(request)
    for message in request.messages:
        for media in message.media:
            margin = _IMAGE_MARGIN if media.mime_type.startswith("image/") else _OTHER_MEDIA_MARGIN
            token_count += (margin - 1) * _estimate_part_tokens(media)
    return token_count


@cache_per_message
def _estimate_single_message_tokens(message: Message) -> int:
    return 4 + sum(map(_estimate_part_tokens, message.parts))


def _estimate_part_tokens(part: Part) -> int:
    match part:
        case Text() | Reasoning():
            return estimate_text_tokens(part.text)
        case Media():
            return max(_estimate_media_tokens(part), MIN_TOKENS_PER_ATTACHMENT)
        case ToolCall():
            return estimate_text_tokens(part.id + part.name + json.dumps(part.arguments, ensure_ascii=False))
        case ToolResult():
            media_tokens = sum(map(_estimate_part_tokens, part.media))
            return estimate_text_tokens(part.call_id + part.name + part.text) + media_tokens
        case _:
            assert_never(part)


def _estimate_media_tokens(media: Media) -> int:
    if media.mime_type == "application/pdf":
        return len(_PDF_PAGE_PATTERN.findall(media.data)) * _TOKENS_PER_PDF_PAGE
    return 0 if media.mime_type.startswith("image/") else len(media.data) // _AUDIO_VIDEO_BYTES_PER_TOKEN
