"""A scripted model provider on loopback. It serves four protocols, and rejects what the real services reject."""

import asyncio
import contextlib
import getpass
import json
import tempfile
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import filelock
from aiohttp import web

from tests.support import request_rules
from tests.support.protocols import MockPromptCache, ProtocolCodec, create_codec

MODELS_BY_PROTOCOL = {
    "openai": "openai/gpt-4o",
    "gemini": "gemini/gemini-3.8-flash",
    "responses": "azure/gpt-6-luna",
    "messages": "anthropic/claude-sonnet-5",
}


@dataclass
class MockReply:
    """A scripted reply. `text` is a string or a list of deltas, in which a `threading.Event` pauses the stream."""

    text: object = ""
    thoughts: str = ""
    tool_calls: list = field(default_factory=list)
    #: "stop", "length", "safety", "error" (an error event), "drop" (a reset socket) or None (no final event).
    finish_reason: str | None = "stop"
    #: Prompt and output token counts. A prompt count of None is computed by `MockPromptCache`, except on Gemini.
    usage: tuple | None = (100, 20)
    thought_field: str = "reasoning_content"
    deltas_per_second: float = 0
    #: The delay before the first event, after the request has acquired the provider's `semaphore`.
    delay_seconds: float = 0
    headers: dict = field(default_factory=dict)


@dataclass
class MockError:
    status: int
    message: str = "no"
    headers: dict = field(default_factory=dict)
    body: str | None = None


def make_sse_response(*payloads):
    """Return a 200 response whose server-sent events are exactly `payloads`."""
    return MockError(200, body="".join(f"data: {json.dumps(payload)}\n\n" for payload in payloads))


def make_tool_call(name, /, **arguments):
    return MockReply(tool_calls=[(name, arguments)])


def make_echo_reply(request):
    return f"re: {request.last_text[:60]}"


@dataclass
class RecordedRequest:
    path: str
    headers: dict
    body: dict
    received_at: float
    codec: ProtocolCodec
    is_disconnected: bool = False
    delta_timestamps: list = field(default_factory=list)

    @property
    def messages(self):
        """The (role, text) of each message except the system prompt, in the same form for every protocol."""
        return list(self.codec.get_messages())

    @property
    def texts(self):
        return [text for _, text in self.messages]

    @property
    def last_text(self):
        return self.texts[-1]

    @property
    def tool_results(self):
        return [text for role, text in self.messages if role == "tool"]

    @property
    def system_prompt(self):
        return self.codec.get_system_prompt()

    @property
    def schema(self):
        """The JSON schema that a Chat Completions request asks the server to enforce, or None."""
        return self.body.get("response_format", {}).get("json_schema", {}).get("schema")

    @property
    def tool_names(self):
        return self.codec.get_tool_names()


class LoopbackServer:
    """An aiohttp application on a thread of its own."""

    def __init__(self, routes, port=0, ssl_context=None):
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        application = web.Application(client_max_size=10**9)
        application.add_routes(routes)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        self.run_coroutine(self._runner.setup())
        self.run_coroutine(web.TCPSite(self._runner, "127.0.0.1", port, backlog=1024, ssl_context=ssl_context).start())
        scheme = "https" if ssl_context else "http"
        self.url = f"{scheme}://127.0.0.1:{self._runner.addresses[0][1]}"

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(30)

    def close(self):
        self.run_coroutine(self._runner.cleanup())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class MockProvider(LoopbackServer):
    def __init__(self, port=0, *, strict=True, ssl_context=None, extra_routes=()):
        """Start the server. Benchmarks turn `strict` off, because request validation competes for CPU."""
        self.requests = []
        self.reply_queue = []
        #: Used when `reply_queue` is empty.
        self.default_reply = make_echo_reply
        #: The reason for each request that failed validation, even if the client recovered.
        self.validation_errors = []
        #: The responses of llama.cpp's and Ollama's information endpoints, by path.
        self.info_responses = {}
        self.ollama_context_length = 4096
        #: Set this to an `asyncio.Semaphore` to simulate a server that queues requests.
        self.semaphore = contextlib.nullcontext()
        self._is_strict = strict
        self._prompt_cache = MockPromptCache()
        self._loaded_ollama_models = []
        routes = [web.get("/api/ps", self._list_ollama_models), web.post("/api/generate", self._load_ollama_model)]
        routes += [web.get("/props", self._get_server_info), web.post("/api/show", self._get_server_info)]
        super().__init__(
            [*routes, *extra_routes, web.post("/{path:.*}", self._handle_model_request)], port, ssl_context
        )

    def enqueue(self, *replies):
        self.reply_queue += replies

    @property
    def environment(self):
        root_url_variables = ("GOOGLE_GEMINI_BASE_URL", "OLLAMA_HOST", "ANTHROPIC_BASE_URL", "AZURE_OPENAI_ENDPOINT")
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "AZURE_OPENAI_API_KEY": "not-needed",
            **dict.fromkeys(root_url_variables, self.url),
        }

    async def _list_ollama_models(self, request):
        models = [
            {"name": f"{name}:latest", "context_length": self.ollama_context_length}
            for name in self._loaded_ollama_models
        ]
        return web.json_response({"models": models})

    async def _load_ollama_model(self, request):
        self._loaded_ollama_models.append((await request.json())["model"])
        return web.json_response({"done": True})

    async def _get_server_info(self, request):
        return web.json_response(
            self.info_responses.get(request.path, {}), status=200 if request.path in self.info_responses else 404
        )

    async def _handle_model_request(self, request):
        body = await request.json()
        if (codec := create_codec(request.path, body)) is None:
            raise web.HTTPNotFound
        recorded = RecordedRequest(request.path_qs, dict(request.headers), body, time.time(), codec)
        validation_error = self._is_strict and request_rules.find_validation_error(recorded)
        self.requests.append(recorded)
        if validation_error:
            self.validation_errors.append(validation_error)
            reply = MockError(400, validation_error)
        else:
            reply = self.reply_queue.pop(0) if self.reply_queue else self.default_reply
        reply = reply(recorded) if callable(reply) else reply
        if isinstance(reply, MockError):
            text = reply.body or json.dumps({"error": {"message": reply.message}})
            content_type = {"<": "text/html", "d": "text/event-stream"}.get(text[0], "application/json")
            return web.Response(status=reply.status, text=text, headers=reply.headers, content_type=content_type)
        reply = reply if isinstance(reply, MockReply) else MockReply(reply)
        if reply.delay_seconds:
            async with self.semaphore:
                await asyncio.sleep(reply.delay_seconds)
        if reply.usage and reply.usage[0] is None:
            prompt, *codec.cache_token_counts = self._prompt_cache.process_request(codec)
            reply = replace(reply, usage=(prompt, reply.usage[1]))
        if codec.name == "chat" and not body.get("stream"):
            await asyncio.sleep(len(reply.text) / reply.deltas_per_second if reply.deltas_per_second else 0)
            return web.json_response(codec.build_non_streaming_response(reply), headers=reply.headers)
        try:
            return await self._stream_reply(request, recorded, reply)
        except (asyncio.CancelledError, ConnectionError):
            recorded.is_disconnected = True
            raise asyncio.CancelledError from None

    async def _stream_reply(self, request, recorded, reply):
        codec = recorded.codec
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"} | reply.headers)
        await response.prepare(request)

        async def send(events):
            names = (f"event: {event['type']}\r\n" if "type" in event else "" for event in events)
            lines = (f"{name}data: {json.dumps(event)}\r\n\r\n" for name, event in zip(names, events, strict=True))
            await response.write("".join(lines).encode())

        await send(codec.build_start_events(reply))
        started_at = time.monotonic()
        for index, delta in enumerate([reply.text] if isinstance(reply.text, str) else reply.text):
            if (
                reply.deltas_per_second
                and (delay := started_at + index / reply.deltas_per_second - time.monotonic()) > 0
            ):
                await asyncio.sleep(delay)
            if isinstance(delta, threading.Event):
                while not delta.is_set():
                    await asyncio.sleep(0.005)
            elif delta:
                recorded.delta_timestamps.append(time.time())
                await send(codec.build_text_events(delta))
        if reply.finish_reason == "drop":
            request.transport.abort()
        elif reply.finish_reason == "error":
            await send([codec.build_error_event()])
        elif reply.finish_reason:
            await send(codec.build_end_events(reply))
            await response.write_eof(codec.stream_terminator)
        return response


@contextlib.contextmanager
def serve_on_fixed_port(port):
    """Yield a `MockProvider` on `port`, after waiting for any other test run that uses that port."""
    lock_path = Path(tempfile.gettempdir(), f"agsdk-tests-{getpass.getuser()}-port-{port}.lock")
    with filelock.FileLock(lock_path), contextlib.closing(MockProvider(port)) as server:
        yield server
