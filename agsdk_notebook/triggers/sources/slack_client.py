"""The Slack client. Reaction triggers share one Socket Mode connection, as Slack splits events between connections."""

import asyncio
import contextlib
import html
import logging
import os
from collections.abc import Iterator
from typing import Any, Protocol

import aiohttp
from slack_sdk.errors import SlackApiError, SlackClientError
from slack_sdk.http_retry.builtin_async_handlers import AsyncRateLimitErrorRetryHandler
from slack_sdk.socket_mode.aiohttp import SocketModeClient
from slack_sdk.socket_mode.response import SocketModeResponse
from slack_sdk.web.async_client import AsyncWebClient

from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import AgentError, TriggerError
from agsdk_notebook.messages import Json
from agsdk_notebook.providers import http
from agsdk_notebook.triggers.sources.base import EventSink

_REQUIRED_SCOPES = ("reactions:read", "chat:write")
_REMEDIES_BY_ERROR_CODE = {
    "missing_scope": "Add the scope to the app and install it again.",
    "not_in_channel": "Invite the bot to the channel.",
    "channel_not_found": "Invite the bot to the channel.",
    "ratelimited": "Try again later.",
}
_logger = logging.getLogger(__name__)


class ReactionSubscriber(Protocol):
    """A consumer of reaction events. Each event goes to the most recent subscriber that matches it."""

    #: Receives the matching events.
    trigger: EventSink

    def matches(self, emoji: str, channel: str) -> bool:
        """Return True to receive the reaction with the short code `emoji` in the channel with the id `channel`."""


class SlackClient:
    """The Web API client and the Socket Mode connection for one pair of tokens. API failures raise TriggerError."""

    def __init__(self, app_token: str, bot_token: str, url: str) -> None:
        self._app_token = app_token
        self._connection_key = (app_token, bot_token, url)
        self._subscribers: list[ReactionSubscriber] = []
        self._web_client = AsyncWebClient(
            bot_token, url, timeout=20, logger=_logger, retry_handlers=[AsyncRateLimitErrorRetryHandler(3)]
        )
        self._web_client.proxy = http.get_proxy(url)

    @classmethod
    async def subscribe(cls, subscriber: ReactionSubscriber) -> "SlackClient":
        """Add `subscriber` to the client for the current tokens, connecting if needed, and return that client."""
        url = (os.environ.get("SLACK_API_URL") or AsyncWebClient.BASE_URL).rstrip("/") + "/"
        credentials = subscriber.trigger.workspace.credentials
        clients = subscriber.trigger.shared_resources.get_instances(cls)
        key = (_require_token("SLACK_APP_TOKEN", credentials), _require_token("SLACK_BOT_TOKEN", credentials), url)
        client = next((client for client in clients if client._connection_key == key), None) or cls(*key)
        client._subscribers.append(subscriber)
        if client not in clients:
            await client._connect()
            clients.append(client)
        return client

    async def unsubscribe(self, subscriber: ReactionSubscriber) -> None:
        """Remove `subscriber`, and disconnect if no subscriber remains."""
        self._subscribers.remove(subscriber)
        if not self._subscribers:
            subscriber.trigger.shared_resources.get_instances(SlackClient).remove(self)
            await self._socket_client.close()

    async def fetch_message(self, channel: str, ts: str) -> Json:
        """Return the message with the timestamp `ts` in `channel`, with its text unescaped."""
        # `conversations.history` omits thread replies, and may return an adjacent message instead.
        query: Json = {"channel": channel, "oldest": ts, "latest": ts, "inclusive": True}
        for fetch, options in (
            (self._web_client.conversations_history, query),
            (self._web_client.conversations_replies, query | {"ts": ts}),
        ):
            with _translate_errors("the request for the message"):
                messages: list[Json] = (await fetch(**options)).get("messages", [])
            for message in messages:
                if message.get("ts") == ts:
                    return message | {"text": html.unescape(message.get("text", ""))}
        raise TriggerError("The message is no longer in Slack.")

    async def post_reply(self, channel: str, thread_ts: str, text: str) -> None:
        with _translate_errors("the answer"):
            await self._web_client.chat_postMessage(
                channel=channel,
                thread_ts=thread_ts,
                markdown_text=text,
                link_names=False,
                unfurl_links=False,
                unfurl_media=False,
            )

    async def _connect(self) -> None:
        # Validate both tokens first: `SocketModeClient.connect` would retry an invalid token indefinitely.
        with _translate_errors("SLACK_BOT_TOKEN"):
            auth_response = await self._web_client.auth_test()
        self._bot_user_id = auth_response.get("user_id")
        headers = {name.lower(): value for name, value in auth_response.headers.items()}
        _check_scopes(headers.get("x-oauth-scopes"))
        with _translate_errors("SLACK_APP_TOKEN"):
            open_response = await self._web_client.apps_connections_open(app_token=self._app_token)
        self._socket_client = SocketModeClient(self._app_token, _logger, self._web_client)
        self._socket_client.proxy = self._web_client.proxy
        self._socket_client.wss_uri = open_response["url"]
        self._socket_client.socket_mode_request_listeners.append(self._handle_request)
        connect_task = asyncio.create_task(self._socket_client.connect())
        try:
            done_tasks, _ = await asyncio.wait([connect_task], timeout=20)
            if not done_tasks:
                raise TriggerError("Slack's socket did not open within 20 s. Check the network and the proxy.")
        except BaseException:
            connect_task.cancel()
            await self._socket_client.close()
            raise

    async def _handle_request(self, client: Any, request: Any) -> None:
        """Queue an event if `request` is a matching reaction, then acknowledge the request."""
        slack_event = request.payload.get("event", {}) if request.type == "events_api" else {}
        item = slack_event.get("item", {})
        if (
            slack_event.get("type") == "reaction_added"
            and item.get("type") == "message"
            and slack_event.get("user") != self._bot_user_id
        ):
            for subscriber in reversed(self._subscribers):
                if subscriber.matches(slack_event["reaction"], item["channel"]):
                    event = {
                        "channel": {"id": item["channel"]},
                        "reaction": slack_event["reaction"],
                        "reacted_to": item["ts"],
                    }
                    try:
                        subscriber.trigger.inbox.enqueue(event, request.payload.get("event_id"))
                    except AgentError as error:
                        subscriber.trigger.report_error(str(error))
                        return  # Slack redelivers a request that is not acknowledged.
                    break
        await client.send_socket_mode_response(SocketModeResponse(request.envelope_id))


def _require_token(variable_name: str, credentials: Credentials) -> str:
    if token := credentials.find_key(variable_name):
        return token
    raise TriggerError(f"{variable_name} is not set. Set it in the environment or in .env; see docs/triggers.md.")


def _check_scopes(header: str | None) -> None:
    """Raise TriggerError if the `x-oauth-scopes` header is present and lacks a required scope."""
    if header is None:
        return
    granted_scopes = {scope.strip() for scope in header.split(",")}
    missing_scopes = [scope for scope in _REQUIRED_SCOPES if scope not in granted_scopes]
    if not any(scope.endswith(":history") for scope in granted_scopes):
        missing_scopes.append("channels:history")
    if missing_scopes:
        raise TriggerError(
            f"SLACK_BOT_TOKEN lacks {', '.join(missing_scopes)}. {_REMEDIES_BY_ERROR_CODE['missing_scope']}"
        )


@contextlib.contextmanager
def _translate_errors(subject: str) -> Iterator[None]:
    """Convert Slack and network errors to TriggerError. `subject` names the token or request that was sent."""
    try:
        yield
    except SlackApiError as error:
        data = error.response.data if isinstance(getattr(error.response, "data", None), dict) else {}
        error_code = data.get("error", "an unreadable reply")
        scope_hint = f" (it needs {data['needed']})" if "needed" in data else ""
        remedy = _REMEDIES_BY_ERROR_CODE.get(error_code, "Check the app's tokens and settings.")
        raise TriggerError(
            f"Slack refused {subject}: {error_code}{scope_hint}. {remedy}",
            retryable=error_code == "ratelimited" or not data,
        ) from None
    except (SlackClientError, aiohttp.ClientError, TimeoutError) as error:
        raise TriggerError(
            f"Cannot reach Slack ({type(error).__name__}: {error}). Check the network.", retryable=True
        ) from None
