"""HTTP sessions (one per event loop), proxy selection and the idle timeout of a stream."""

import asyncio
import contextvars
import ipaddress
import os
import time
import urllib.request
import weakref
from collections.abc import AsyncIterator, Callable
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from agsdk_notebook.errors import InputError, ModelError
from agsdk_notebook.providers import tls

#: A reused connection that fails within this time was stale. After a later failure, the server may have the request.
_STALE_CONNECTION_SECONDS = 1
_NEVER = float("-inf")
#: The monotonic time at which the current task's request got a reused connection.
_CONNECTION_REUSED_AT = contextvars.ContextVar("connection_reused_at", default=_NEVER)


class _ReuseTrackingConnector(aiohttp.TCPConnector):
    """Sets `_CONNECTION_REUSED_AT`. aiohttp's tracing also reports reuse, but adds overhead to every request."""

    def __init__(self) -> None:
        # `RateLimiter` bounds the connection count. Common servers close an idle connection after 5 s.
        super().__init__(limit=0, keepalive_timeout=4)
        self._used_protocols: weakref.WeakSet[Any] = weakref.WeakSet()

    async def connect(self, *args: Any, **kwargs: Any) -> aiohttp.connector.Connection:
        _CONNECTION_REUSED_AT.set(_NEVER)
        connection = await super().connect(*args, **kwargs)
        if connection.protocol in self._used_protocols:
            _CONNECTION_REUSED_AT.set(time.monotonic())
        else:
            self._used_protocols.add(connection.protocol)
        return connection


class HttpSessionPool:
    """Holds one aiohttp session per event loop, and closes the session when its loop shuts down."""

    def __init__(self) -> None:
        self._sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncIterator[None]]] = {}

    async def get_session(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            session = aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(total=None),
                cookie_jar=aiohttp.DummyCookieJar(),
                connector=_ReuseTrackingConnector(),
            )
            finalizer = self._close_on_shutdown(loop, session)
            self._sessions[loop] = (session, finalizer)
            await anext(finalizer)
        return self._sessions[loop][0]

    async def post(self, url: str, data: bytes, headers: dict[str, str], proxy: str | None) -> aiohttp.ClientResponse:
        """Send a POST request and return the response, which the caller must release.

        Resend the request if a reused connection was stale: llama.cpp, for one, closes a keep-alive connection
        after each stream. The server has not received the request in that case.
        """
        session = await self.get_session()
        ssl = tls.get_ssl_option(url)
        while True:
            try:
                return await session.post(url, data=data, headers=headers, proxy=proxy, ssl=ssl, allow_redirects=False)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
                if time.monotonic() > _CONNECTION_REUSED_AT.get() + _STALE_CONNECTION_SECONDS:
                    raise

    async def close(self) -> None:
        """Close the running loop's session."""
        if entry := self._sessions.get(asyncio.get_running_loop()):
            _, finalizer = entry
            await anext(finalizer, None)

    async def _close_on_shutdown(
        self, loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession
    ) -> AsyncIterator[None]:
        # A loop finalizes its suspended async generators at shutdown. asyncio has no other shutdown hook.
        try:
            yield
        finally:
            del self._sessions[loop]
            await session.close()


def is_loopback(hostname: str) -> bool:
    try:
        return ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return hostname == "localhost"


def get_proxy(target_url: str) -> str | None:
    """Return the system's proxy URL for `target_url`, or None. Loopback hosts never use a proxy."""
    url = urlsplit(target_url)
    if is_loopback(url.hostname or "") or urllib.request.proxy_bypass(url.netloc):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def get_idle_timeout_seconds() -> float:
    """Return AGSDK_STALL_SECONDS (default 60). Raise `InputError` if it is not a number."""
    value = os.environ.get("AGSDK_STALL_SECONDS")
    try:
        return max(float(value or 60), 0.05)
    except ValueError:
        raise InputError(f"AGSDK_STALL_SECONDS must be a number of seconds, such as 120, got {value!r}.") from None


class IdleTimeout:
    """An async context manager that raises a retryable `ModelError` unless `reset` is called within the timeout.

    It counts timer ticks instead of elapsed time, so a cell that blocks the event loop costs only one tick.
    """

    TICKS_PER_TIMEOUT = 10
    #: Multiplies the timeout while no text is streaming, since a model may be reasoning or reading a long prompt.
    FIRST_OUTPUT_TIMEOUT_FACTOR = 5
    #: The same for the flex service tier, where a request may be queued for 15 minutes.
    FLEX_TIER_TIMEOUT_FACTOR = 15

    def __init__(
        self, source: object, is_busy: Callable[[], bool] = lambda: False, *, is_flex_tier: bool = False
    ) -> None:
        """Create a timeout whose error names `source`. Time does not count while `is_busy` returns True."""
        self._is_streaming_text = False
        self._output_character_count = 0
        self._source = source
        self._is_busy = is_busy
        self._first_output_factor = self.FLEX_TIER_TIMEOUT_FACTOR if is_flex_tier else self.FIRST_OUTPUT_TIMEOUT_FACTOR
        self._tick_seconds = get_idle_timeout_seconds() / self.TICKS_PER_TIMEOUT
        self._idle_ticks = 0
        self._deadline = asyncio.timeout(None)

    def reset(self) -> None:
        self._idle_ticks = 0

    def record_output(self, character_count: int, is_streaming_text: bool) -> None:
        """Reset the timeout if the reply has grown to `character_count`. Call this after each read of events.

        Empty events do not reset it. They select the longer timeout, as a server may be buffering a tool call.
        """
        has_grown = character_count > self._output_character_count
        self._output_character_count = character_count
        self._is_streaming_text = is_streaming_text and has_grown
        if has_grown:
            self.reset()

    async def __aenter__(self) -> Self:
        await self._deadline.__aenter__()
        self._schedule_tick()
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        self._timer.cancel()
        try:
            await self._deadline.__aexit__(*exc_info)
        except TimeoutError:
            idle_seconds = (self._idle_ticks - 1) * self._tick_seconds
            raise ModelError(
                f"{self._source} stalled: it sent no output for {idle_seconds:g} s. "
                "Run the cell again, or raise AGSDK_STALL_SECONDS.",
                retryable=True,
            ) from None

    def _schedule_tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._handle_tick)

    def _handle_tick(self) -> None:
        self._idle_ticks = 0 if self._is_busy() else self._idle_ticks + 1
        factor = 1 if self._is_streaming_text else self._first_output_factor
        if self._idle_ticks > self.TICKS_PER_TIMEOUT * factor:
            self._deadline.reschedule(0)
        else:
            self._schedule_tick()
