"""A parser of server-sent events that throttles socket reads to the display's frame rate."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Iterable, Iterator

import aiohttp
import pydantic_core

MAX_STREAM_BYTES = 64 * 2**20
#: A wakeup per delta costs more than parsing the delta, so a long stream is read once per frame.
_FRAME_SECONDS = 0.06
#: After this many bytes, about 1,500 deltas, the view redraws less often, so the stream is read less often too.
_LONG_STREAM_BYTES = 2**18
_LONG_STREAM_FRAME_SECONDS = 0.14
#: Reads are not throttled for this long after the first chunk.
_UNTHROTTLED_SECONDS = 0.3
#: A chunk of this size indicates a backlog, so the next read is not delayed.
_BACKLOG_BYTES = 2**15
_FIELD_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry)?:")


class StreamTooLargeError(Exception):
    """The response exceeded `MAX_STREAM_BYTES`."""


class InvalidJsonError(Exception):
    """An event or a response body is not JSON. `sample` holds its first 2,000 bytes."""

    def __init__(self, data: bytes) -> None:
        self.sample = data[:2000].decode(errors="replace")


async def iter_event_batches(response: aiohttp.ClientResponse) -> AsyncIterator[Iterable[object]]:
    """Yield the decoded events of `response`, one batch per read. Exhaust each batch before requesting the next."""
    is_event_stream = False
    buffer = bytearray()
    parser = _EventParser()
    throttle_at: float | None = None
    async for chunk in response.content.iter_any():
        if response.content.total_bytes > MAX_STREAM_BYTES:
            raise StreamTooLargeError
        is_long_stream = response.content.total_bytes > _LONG_STREAM_BYTES
        next_frame_at = time.monotonic() + (_LONG_STREAM_FRAME_SECONDS if is_long_stream else _FRAME_SECONDS)
        throttle_at = throttle_at or time.monotonic() + _UNTHROTTLED_SECONDS
        buffer += chunk
        if not is_event_stream:
            is_event_stream = _is_event_stream(buffer[:1000], response.content_type)
        if is_event_stream and b"\n" in chunk:
            *lines, buffer = buffer.split(b"\n")
            yield parser.parse_lines(lines)
            if parser.is_done:
                return
        if time.monotonic() > throttle_at and len(chunk) < _BACKLOG_BYTES:
            await _pause_reading(response, next_frame_at - time.monotonic())
    if not is_event_stream and buffer.strip():  # A server that ignores `stream` sends one JSON document.
        yield [_parse_json(bytes(buffer))]
    elif buffer.endswith(b"}"):  # The last line may have no newline.
        yield parser.parse_lines([buffer])


def _is_event_stream(prefix: bytearray, content_type: str) -> bool:
    """Return whether a body that starts with `prefix` is an event stream. Gateways mislabel both streams and JSON."""
    if content_type == "text/event-stream":
        return bytes(prefix.lstrip()[:1]) not in (b"", b"{")
    return bool(_FIELD_PATTERN.match(prefix))


class _EventParser:
    def __init__(self) -> None:
        self.is_done = False
        self._data_lines: list[bytes] = []

    def parse_lines(self, lines: list[bytearray]) -> Iterator[object]:
        """Yield the events that `lines` complete.

        An event may span several `data:` lines. Some servers omit the blank line between events, so a line that is
        valid JSON is yielded immediately.
        """
        for line in lines:
            if line.startswith(b"data:"):
                data = bytes(line[5:].strip())
                if data == b"[DONE]":
                    self.is_done = True
                    return
                if data and not self._data_lines:
                    try:
                        event = _load_json(data)
                    except ValueError:
                        self._data_lines.append(data)
                    else:
                        yield event
                elif data:
                    self._data_lines.append(data)
            elif self._data_lines and not line.strip():
                data = b"\n".join(self._data_lines)
                self._data_lines = []
                yield _parse_json(data)


def _load_json(data: bytes) -> object:
    """Decode `data` with the faster parser. Only `json` accepts an event that has half of a surrogate pair."""
    try:
        return pydantic_core.from_json(data, cache_strings="keys")
    except ValueError:
        return json.loads(data)


def _parse_json(data: bytes) -> object:
    try:
        return json.loads(data)
    except ValueError:
        raise InvalidJsonError(data) from None


async def _pause_reading(response: aiohttp.ClientResponse, seconds: float) -> None:
    """Let incoming data accumulate in the socket's buffer for `seconds`."""
    transport = response.connection and response.connection.transport
    if transport and transport.is_reading():
        transport.pause_reading()
        try:
            await asyncio.sleep(seconds)
        finally:
            if not transport.is_closing():
                transport.resume_reading()
