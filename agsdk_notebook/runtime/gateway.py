"""A loopback HTTP server that emulates the Gemini API for the SDK's runtime."""

import asyncio
import hmac
import json
import logging
import os
import secrets
import urllib.request
from collections.abc import Awaitable, Callable

from aiohttp import web

from agsdk_notebook.agent.sdk import models, types
from agsdk_notebook.errors import AgentError
from agsdk_notebook.messages import Json, Reply
from agsdk_notebook.runtime import gemini_codec

#: Streams part of a reply to the runtime before the reply is complete.
PartialReplySender = Callable[[Reply], Awaitable[None]]


class Gateway:
    """Passes the requests that are authenticated with `token` to a handler, and encodes the handler's replies."""

    def __init__(self, handle_request: Callable[[str, Json, PartialReplySender], Awaitable[Reply]]) -> None:
        """Create a gateway that calls `handle_request` with the model name, the request body and a sender."""
        self.token = secrets.token_urlsafe(32)
        self.url = ""
        self._handle_request = handle_request
        server = web.Server(
            self._handle_http_request, handler_cancellation=True, access_log=None, logger=logging.getLogger(__name__)
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)

    async def start(self) -> None:
        """Listen on a free loopback port, and set `url`."""
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        disable_loopback_proxy()

    def build_model_targets(self, image_model_name: str | None = None) -> list[types.ModelTarget]:
        """Return a gateway target for every model type. The SDK would use Google's URL for an omitted type."""
        endpoint = types.GeminiAPIEndpoint(base_url=self.url, api_key=self.token)
        image_target = types.ModelTarget(
            name=image_model_name or models.DEFAULT_IMAGE_GENERATION_MODEL,
            types=[types.ModelType.IMAGE],
            endpoint=endpoint,
        )
        return [types.ModelTarget(name=gemini_codec.GATEWAY_MODEL_NAME, endpoint=endpoint), image_target]

    async def close(self) -> None:
        await asyncio.shield(self._runner.cleanup())

    async def _handle_http_request(self, request: web.BaseRequest) -> web.StreamResponse:
        api_key = request.headers.get("X-Goog-Api-Key", "").encode(errors="replace")
        if not hmac.compare_digest(api_key, self.token.encode()):
            return _build_error_response(401, "The X-Goog-Api-Key header must contain the gateway's token.")
        model_name, _, method = request.path.rpartition("/")[2].rpartition(":")
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def send_event(reply: Reply, *, is_final: bool = False) -> None:
            await stream.prepare(request)
            data = json.dumps(gemini_codec.encode_response(reply, is_final=is_final))
            await stream.write(f"data: {data}\n\n".encode())

        try:
            reply = await self._handle_request(model_name, json.loads(await request.content.read()), send_event)
        except AgentError as error:
            return _build_error_response(400, str(error))
        if method != "streamGenerateContent":
            return web.json_response(gemini_codec.encode_response(reply, is_final=True))
        await send_event(reply, is_final=True)
        return stream


def disable_loopback_proxy() -> None:
    """Add the loopback hostnames to `NO_PROXY` in this process if a proxy is configured."""
    proxies = urllib.request.getproxies()
    if proxies.keys() - {"no"} and proxies.get("no") != "*":
        # The SDK's websocket client reads this process's environment, so changing only the child's is insufficient.
        hostnames = [hostname for hostname in proxies.get("no", "").split(",") if hostname]
        no_proxy = ",".join(dict.fromkeys([*hostnames, "localhost", "127.0.0.1"]))
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = no_proxy


def _build_error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"code": status, "message": message}}, status=status)
