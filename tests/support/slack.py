"""A mock of Slack's Web API and Socket Mode, on loopback."""

import uuid

from aiohttp import web

from tests.support.provider import LoopbackServer

APP_TOKEN = "xapp-1-test-0123456789"
BOT_TOKEN = "xoxb-test-0123456789"


class MockSlack(LoopbackServer):
    def __init__(self):
        self.scopes = "reactions:read,channels:history,chat:write"
        self.messages = [
            {"ts": "1.0", "user": "U1", "text": "Parent &amp; more", "thread_ts": "1.0"},
            {"ts": "2.0", "user": "U2", "text": "In the thread", "thread_ts": "1.0"},
            {"ts": "3.0", "user": "U1", "text": "Alone"},
        ]
        self.posted_messages = []
        self.acknowledged_envelope_ids = []
        self.sockets = []
        #: The errors to return from the next calls of chat.postMessage.
        self.post_errors = []
        super().__init__(
            [web.route("*", "/api/{method}", self._handle_api_call), web.get("/socket", self._handle_socket)]
        )

    def send_reaction(self, emoji, channel="C1", ts="3.0", event_id=None, user="U9"):
        item = {"type": "message", "channel": channel, "ts": ts}
        event = {"type": "reaction_added", "user": user, "reaction": emoji, "item": item}
        payload = {"type": "event_callback", "event_id": event_id or uuid.uuid4().hex, "event": event}
        envelope = {"type": "events_api", "envelope_id": uuid.uuid4().hex, "payload": payload}
        self.run_coroutine(self.sockets[-1].send_json(envelope))
        return envelope["envelope_id"]

    def request_reconnect(self):
        self.run_coroutine(self.sockets[-1].send_json({"type": "disconnect", "reason": "refresh_requested"}))

    async def _handle_socket(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"type": "hello"})
        self.sockets.append(socket)
        async for message in socket:
            self.acknowledged_envelope_ids.append(message.json()["envelope_id"])
        return socket

    async def _handle_api_call(self, request):
        method = request.match_info["method"]
        is_json = request.content_type == "application/json"
        arguments = {**request.query, **(await request.json() if is_json else await request.post())}
        token = APP_TOKEN if method == "apps.connections.open" else BOT_TOKEN
        if request.headers.get("Authorization") != f"Bearer {token}":
            return web.json_response({"ok": False, "error": "invalid_auth"})
        if "markdown_text" in arguments and ("text" in arguments or len(arguments["markdown_text"]) > 12_000):
            return web.json_response(
                {"ok": False, "error": "markdown_text_conflict" if "text" in arguments else "msg_too_long"}
            )
        if method == "chat.postMessage" and self.post_errors:
            error = self.post_errors.pop(0)
            rate_limit_options = {"status": 429, "headers": {"Retry-After": "0"}} if error == "ratelimited" else {}
            return web.json_response({"ok": False, "error": error}, **rate_limit_options)
        return web.json_response(
            {"ok": True, **self._build_result(method, arguments)}, headers={"X-OAuth-Scopes": self.scopes}
        )

    def _build_result(self, method, arguments):
        if method == "conversations.history":  # It omits thread replies, and returns the preceding message.
            top_level_messages = [
                message for message in self.messages if message.get("thread_ts", message["ts"]) == message["ts"]
            ]
            return {
                "messages": [message for message in top_level_messages if message["ts"] <= arguments["latest"]][-1:]
            }
        if method == "conversations.replies":
            return {"messages": [message for message in self.messages if message["ts"] == arguments["ts"]]}
        if method == "chat.postMessage":
            self.posted_messages.append(arguments)
        return {"user_id": "UBOT", "url": f"{self.url.replace('http', 'ws')}/socket"}
