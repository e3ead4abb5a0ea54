"""The HTTP server for webhooks, which runs on the background loop: connection limits, routing and responses.

Response bodies are an interface that senders may depend on: do not reword them.
"""

import asyncio
import logging
import os
import weakref
from collections.abc import Awaitable, Callable
from typing import Protocol

from aiohttp import web

from agsdk_notebook.errors import AgentError, InboxFullError, InputError, TooLongError, TriggerError
from agsdk_notebook.store.database import Store
from agsdk_notebook.triggers.sources import webhook_request
from agsdk_notebook.triggers.sources.base import EventSink

DEFAULT_PORT = 8765
MAX_WAIT_SECONDS = 300
MAX_BODY_BYTES = 25 * 10**6
MAX_CONNECTIONS = min(400, os.sysconf("SC_OPEN_MAX") // 3) if hasattr(os, "sysconf") else 400
HEADER_TIMEOUT_SECONDS = 10
BODY_TIMEOUT_SECONDS = 30
#: The limit on the total size of all bodies whose signatures are not verified yet.
MAX_UNAUTHENTICATED_BYTES = 50 * 10**6
#: A body of up to this size is read even when MAX_UNAUTHENTICATED_BYTES is exceeded.
_SMALL_BODY_BYTES = 2**16
_KEEPALIVE_TIMEOUT_SECONDS = 75
_READ_ERRORS_BY_STATUS = {
    408: f"the body did not arrive whole within {BODY_TIMEOUT_SECONDS} s",
    413: f"the body is over {MAX_BODY_BYTES // 10**6} MB",
    503: "too many large bodies are waiting for their signatures to be checked",
}
_open_servers: "weakref.WeakSet[asyncio.Server]" = weakref.WeakSet()


class HttpListener:
    """An HTTP listener that limits the connections, time and memory that unauthenticated clients can use."""

    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.Response]]) -> None:
        self._handler = handler
        self._http_server = web.Server(
            self._serve_request, access_log=None, logger=logging.getLogger(__name__), lingering_time=2
        )
        #: The timer that closes each connection with no authenticated request in progress, oldest first.
        self._close_timers: dict[web.RequestHandler, asyncio.TimerHandle] = {}
        self._unauthenticated_bytes = 0

    async def start(self, host: str, port: int) -> int:
        """Listen on `host`, and return the bound port. Raise TriggerError if that fails."""
        loop = asyncio.get_running_loop()
        try:
            self._socket_server = await loop.create_server(self._accept_connection, host, port, backlog=128)
        except (OSError, UnicodeError) as error:
            errno = getattr(error, "errno", None) or 0
            reason = os.strerror(errno) if errno > 0 else str(error)
            raise TriggerError(
                f"Cannot listen on {host}:{port}: {reason}. Choose another --port (port=) or --host (host=)."
            ) from None
        _open_servers.add(self._socket_server)
        return int(self._socket_server.sockets[0].getsockname()[1])

    async def close(self) -> None:
        self._socket_server.close()
        for connection in list(self._close_timers):
            self._close_connection(connection)
        await self._http_server.shutdown(0.5)

    def mark_authenticated(self, request: web.BaseRequest) -> None:
        """Exempt the connection of `request` from its close timer and from eviction."""
        self._cancel_close_timer(request.protocol)

    async def read_body(self, request: web.BaseRequest) -> bytes:
        """Return the request's body, or raise an HTTPException with a status in _READ_ERRORS_BY_STATUS."""
        body = bytearray()
        counted_bytes = 0
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                while max(request.content_length or 0, len(body)) <= MAX_BODY_BYTES:
                    if not (chunk := await request.content.readany()):
                        return bytes(body)
                    body += chunk
                    if request.protocol in self._close_timers:
                        self._unauthenticated_bytes += len(chunk)
                        counted_bytes += len(chunk)
                        if (
                            self._unauthenticated_bytes > MAX_UNAUTHENTICATED_BYTES
                            and counted_bytes > _SMALL_BODY_BYTES
                        ):
                            raise web.HTTPServiceUnavailable
        except (TimeoutError, ConnectionError, web.RequestPayloadError):
            raise web.HTTPRequestTimeout from None
        finally:
            self._unauthenticated_bytes -= counted_bytes
            body.clear()  # An exception's traceback would keep the buffer alive.
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, 0)

    def _accept_connection(self) -> web.RequestHandler:
        connection = self._http_server()
        self._set_close_timer(connection, HEADER_TIMEOUT_SECONDS)
        # With `call_soon`, the eviction would run before `connection` has its transport.
        asyncio.get_running_loop().call_later(0, self._evict_excess_connections)
        return connection

    def _evict_excess_connections(self) -> None:
        """Close the oldest idle or unauthenticated connections above MAX_CONNECTIONS, so that new senders get in."""
        open_count = sum(connection.transport is not None for connection in self._http_server.connections)
        while open_count > MAX_CONNECTIONS and self._close_timers:
            oldest = next(iter(self._close_timers))
            if oldest.transport is not None:
                open_count -= 1
            self._close_connection(oldest)

    async def _serve_request(self, request: web.BaseRequest) -> web.Response:
        self._set_close_timer(request.protocol, BODY_TIMEOUT_SECONDS + 1)
        try:
            return await self._handler(request)
        finally:
            is_authenticated = request.protocol not in self._close_timers
            self._set_close_timer(
                request.protocol, _KEEPALIVE_TIMEOUT_SECONDS if is_authenticated else HEADER_TIMEOUT_SECONDS
            )

    def _cancel_close_timer(self, connection: web.RequestHandler) -> None:
        if timer := self._close_timers.pop(connection, None):
            timer.cancel()

    def _set_close_timer(self, connection: web.RequestHandler, timeout: float) -> None:
        self._cancel_close_timer(connection)
        loop = asyncio.get_running_loop()
        self._close_timers[connection] = loop.call_later(timeout, self._close_connection, connection)

    def _close_connection(self, connection: web.RequestHandler) -> None:
        self._cancel_close_timer(connection)
        connection.force_close()


class WebhookRoute(Protocol):
    """The settings with which a `WebhookServer` routes and authenticates one webhook's requests."""

    host: str
    #: None or 0 reuses a server on `host`. If there is no server, None means DEFAULT_PORT and 0 any free port.
    port: int | None
    path: str
    #: None disables authentication.
    secret: str | None
    #: Receives the events.
    trigger: EventSink


class WebhookServer:
    """Serves all webhooks on one host and port, from the first registered route until the last is removed."""

    def __init__(self, host: str, store: Store) -> None:
        self.host = host
        self.port = 0
        self.store = store
        #: While a trigger is being redefined, two routes have its path. The later route handles requests.
        self.routes: list[WebhookRoute] = []
        self._pending_writes: list[tuple[Callable[[], int], asyncio.Future[int]]] = []
        self._listener = HttpListener(self._handle_request)

    @classmethod
    async def register_route(cls, route: WebhookRoute) -> "WebhookServer":
        """Add `route` to the server for its host and port, starting one if needed, and return that server."""
        servers = route.trigger.shared_resources.get_instances(cls)
        for server in servers:
            if server.host == route.host and route.port in (None, 0, server.port):
                break
        else:
            server = cls(route.host, route.trigger.workspace.store)
            server.port = await server._listener.start(route.host, DEFAULT_PORT if route.port is None else route.port)
            servers.append(server)
        server.routes.append(route)
        return server

    async def unregister_route(self, route: WebhookRoute) -> None:
        """Remove `route`, and close the server if it has no other route."""
        self.routes.remove(route)
        if not self.routes:
            route.trigger.shared_resources.get_instances(WebhookServer).remove(self)
            await self._listener.close()

    async def _handle_request(self, request: web.BaseRequest) -> web.Response:
        """Route and authenticate `request`. Answer a handshake directly, and queue any other request as an event."""
        path = request.path.rstrip("/") or "/"
        route = next((route for route in reversed(self.routes) if route.path == path), None)
        if route is None:
            return _build_error_response(404, "no trigger has this path")
        if request.method != "POST":
            return _build_error_response(405, "triggers take POST", {"Allow": "POST"})
        is_authenticated = route.secret is None or webhook_request.has_valid_secret(request.headers, route.secret)
        if is_authenticated:
            self._listener.mark_authenticated(request)
        elif not webhook_request.has_signature_header(request.headers):
            return _build_error_response(401, "invalid trigger secret")
        try:
            body = await self._listener.read_body(request)
        except web.HTTPException as error:
            return _build_error_response(error.status, _READ_ERRORS_BY_STATUS[error.status])
        if not is_authenticated and not webhook_request.has_valid_signature(request.headers, body, route.secret or ""):
            return _build_error_response(401, "invalid trigger secret")
        self._listener.mark_authenticated(request)
        if challenge := request.headers.get("webhook-challenge"):
            return web.Response(status=204, headers=webhook_request.build_challenge_headers(challenge, route.secret))
        if request.headers.get("X-GitHub-Event") == "ping":
            return web.json_response({"status": "listening", "trigger": route.trigger.name})
        return await self._accept_event(route.trigger, request, body)

    async def _accept_event(self, trigger: EventSink, request: web.BaseRequest, body: bytes) -> web.Response:
        """Queue the request's event. Respond with the run's result if it ends within `?wait=`, or else with 202."""
        try:
            wait_seconds = _parse_wait_seconds(request.query.get("wait", "0"))
            event = webhook_request.build_event(webhook_request.parse_body(body, request.content_type), request.headers)
            trigger.check_event_size(event)
            run_id = await self._enqueue_in_batch(
                lambda: trigger.inbox.enqueue(event, webhook_request.get_delivery_id(request.headers))
            )
        except TooLongError as error:
            return _build_error_response(413, str(error))
        except InputError as error:
            return _build_error_response(400, str(error))
        except InboxFullError as error:
            return _build_error_response(503, f"the inbox is full: it holds {error.limit}", {"Retry-After": "30"})
        except AgentError:
            return _build_error_response(503, "the event could not be stored", {"Retry-After": "30"})
        loop = asyncio.get_running_loop()
        deadline = loop.time() + wait_seconds
        while loop.time() < deadline and self.routes:
            status, reply = trigger.inbox.get_run_result(run_id)
            if status == "done":
                return web.json_response({"status": "done", "trigger": trigger.name, "reply": reply})
            if status in ("failed", "stopped"):  # The error is not disclosed to the sender. `%trigger runs` has it.
                return web.json_response(
                    {"status": status, "trigger": trigger.name, "error": f"the run {status}"}, status=502
                )
            await asyncio.sleep(0.02)
        return web.json_response({"status": "accepted", "trigger": trigger.name}, status=202)

    async def _enqueue_in_batch(self, enqueue: Callable[[], int]) -> int:
        """Call `enqueue` in the next batch and return its run id. A batch shares one commit, and so one disk sync."""
        future: asyncio.Future[int] = asyncio.Future()
        if not self._pending_writes:
            asyncio.get_running_loop().call_soon(self._commit_batch)
        self._pending_writes.append((enqueue, future))
        return await asyncio.shield(future)

    def _commit_batch(self) -> None:
        writes = self._pending_writes
        self._pending_writes = []
        results: list[int | Exception] = []
        try:
            with self.store.transaction():
                for enqueue, _ in writes:
                    try:
                        results.append(enqueue())
                    except TriggerError as error:  # A full inbox fails only this request, not the batch.
                        results.append(error)
        except Exception as error:
            results = [error] * len(writes)
        for (_, future), result in zip(writes, results, strict=True):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)


def _parse_wait_seconds(text: str) -> float:
    seconds = float(text) if text.replace(".", "", 1).isdecimal() else -1
    if not 0 <= seconds <= MAX_WAIT_SECONDS:
        raise InputError(f"wait takes a number of seconds from 0 to {MAX_WAIT_SECONDS}")
    return seconds


def _build_error_response(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=headers)


def _release_inherited_sockets() -> None:
    """Replace the listening sockets with the null device in a forked child, which would otherwise hold the ports."""
    with open(os.devnull) as null_device:  # noqa: PTH123
        for server in list(_open_servers):
            for socket in server.sockets:
                os.dup2(null_device.fileno(), socket.fileno())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_inherited_sockets)
