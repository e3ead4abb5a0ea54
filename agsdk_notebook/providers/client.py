"""The model client for turns, rows, triggers and subagents. It adds replay, redaction and validation."""

import asyncio
import functools
import importlib
from dataclasses import replace

from agsdk_notebook.errors import InputError, ModelError, NotRecordedError, TooLongError
from agsdk_notebook.messages import (
    Message,
    Part,
    Reasoning,
    Reply,
    Request,
    Text,
    ToolResult,
    make_text_message,
)
from agsdk_notebook.providers import error_mapping, request_steps
from agsdk_notebook.providers.base import (
    MALFORMED_CALL_FINISH_REASON,
    SCHEMA_VIOLATION_FINISH_REASON,
    ModelCapabilities,
    StreamListener,
)
from agsdk_notebook.providers.budget_gate import BudgetGate
from agsdk_notebook.providers.capabilities import detect_capabilities
from agsdk_notebook.providers.destination import check_model_destination
from agsdk_notebook.providers.local import reasoning
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.protocols import anthropic, gemini, openai_chat, openai_responses
from agsdk_notebook.providers.protocols.signed_reasoning import ReasoningSignatureFilter
from agsdk_notebook.providers.rate_limit.limiter import RateLimiter
from agsdk_notebook.providers.rate_limit.retry import InteractivePolicy, RetryPolicy
from agsdk_notebook.providers.replay import cache
from agsdk_notebook.providers.replay.cache import ReplayCache
from agsdk_notebook.providers.resources import ProviderResources
from agsdk_notebook.providers.sender import RequestSender, SendOptions, UsageRecorder
from agsdk_notebook.providers.structured_output import OutputSchema, ValidatorError
from agsdk_notebook.providers.transport import HttpProvider, WireFormat
from agsdk_notebook.store.replies import ReplyRecord
from agsdk_notebook.text import to_single_line, truncate
from agsdk_notebook.usage import Usage

_WIRE_FORMATS: dict[str, WireFormat] = {
    "chat": openai_chat,
    "responses": openai_responses,
    "messages": anthropic,
    "gemini": gemini,
}


class _AlreadyStoredError(Exception):
    """Cancels a request that is about to be sent, because another run has stored `record` for it."""

    def __init__(self, record: ReplyRecord) -> None:
        self.record = record


class Client:
    """Gets replies from one model. It holds no conversation state, so all rows of `--each` share one instance."""

    def __init__(
        self,
        model: Model,
        resources: ProviderResources,
        usage_recorder: UsageRecorder,
        replay_cache: ReplayCache | None = None,
        retry_policy: RetryPolicy | None = None,
        budget_gate: BudgetGate | None = None,
    ) -> None:
        self.model = model
        self.resources = resources
        self.usage_recorder = usage_recorder
        self.replay_cache = replay_cache
        #: Whether every prompt includes its schema, because a reply had the wrong shape.
        self.shows_schema = False
        self._retry_policy = retry_policy or InteractivePolicy(resources.retry_limits)
        self._budget_gate = budget_gate or BudgetGate(model, tuple)
        self._sender: RequestSender | None = None

    @functools.cached_property
    def rate_limiter(self) -> RateLimiter:
        return self.resources.get_rate_limiter(self.model)

    def with_model(self, model: Model) -> "Client":
        """Return a client for `model` without a replay cache. It shares the budgets, retry policy and usage."""
        return Client(model, self.resources, self.usage_recorder, None, self._retry_policy, self._budget_gate)

    async def get_sender(self) -> RequestSender:
        """Return the sender. It is created on the first cache miss, so that a replay needs no server."""
        if self._sender is None:
            self.check_can_send()
            model = self.model
            capabilities = await detect_capabilities(model, self.resources)
            if wire_format := _WIRE_FORMATS.get(model.protocol):
                provider = HttpProvider(model, capabilities, wire_format, self.resources)
            else:
                adapter = await asyncio.to_thread(
                    importlib.import_module, "agsdk_notebook.providers.protocols.pydantic_ai"
                )
                provider = adapter.PydanticAiProvider(model, capabilities, self.resources)
            # A concurrent call may have created a sender meanwhile.
            self._sender = self._sender or RequestSender(
                model, provider, self.rate_limiter, self._retry_policy, self._budget_gate, self.usage_recorder
            )
        return self._sender

    @property
    def offline_reason(self) -> str:
        """The reason why requests are disabled, or "" if they are enabled."""
        if cache.get_replay_mode(self.resources.credentials) == "only":
            return "AGSDK_REPLAY is `only`, so nothing was sent."
        return self.resources.offline_reason

    def check_can_send(self, request: Request | None = None, scope_description: str = "") -> None:
        """Check that requests are enabled and would go to the configured server.

        Args:
            request: The request whose cache miss the error explains. Defaults to the last lookup.
            scope_description: The part of the cell's work that has no record, for the error message.

        Raises:
            NotRecordedError: Requests are disabled.
            ModelError: The request would bypass a configured base URL.
        """
        if not self.offline_reason:
            check_model_destination(self.model, self.resources.credentials)
            return
        if self.replay_cache is None:
            raise NotRecordedError(f"This request has no record. {self.offline_reason}", is_systemic=True)
        miss_reason = self.replay_cache.explain_miss(request)
        message = f"{self.replay_cache.requester_label} has no recorded answer{scope_description}"
        if miss_reason:
            message += f": {miss_reason}"
        raise NotRecordedError(f"{message}. {self.offline_reason}", is_systemic=True)

    async def get_capabilities(self) -> ModelCapabilities:
        return (await self.get_sender()).provider.capabilities

    async def check_media_supported(self, message: Message) -> None:
        check_media_supported(self.model, await self.get_capabilities(), message)

    async def check_context_window(self, token_count: int) -> None:
        """Raise `TooLongError` if `token_count` exceeds 95% of the context window."""
        capabilities = await self.get_capabilities()
        if capabilities.context_window and token_count > capabilities.context_window * 0.95:
            remedy = error_mapping.TOO_LONG_REMEDY
            if capabilities.truncates_prompts:
                remedy = "Send less, or restart Ollama with a larger OLLAMA_CONTEXT_LENGTH."
            raise TooLongError(
                f"This turn needs about {token_count:,} tokens, "
                f"but the context window of {self.model} is {capabilities.context_window:,}. {remedy}"
            )

    def has_cached_reply(self, request: Request) -> bool:
        return bool(self.replay_cache and self.replay_cache.find_record(request))

    async def get_reply(
        self,
        request: Request,
        listener: StreamListener,
        schema: OutputSchema | None = None,
        *,
        allow_truncated: bool = False,
    ) -> Reply:
        """Return a complete, validated reply, replayed from the cache or fetched from the model."""
        cache_key, reply = self.lookup_reply(request, listener, schema)
        if reply is None:
            reply, is_replayed = await self.fetch_reply(
                cache_key, request, listener, schema, allow_truncated=allow_truncated
            )
            if not is_replayed:
                reply = await self.commit_reply(cache_key, listener, schema) or reply
        return replace(reply, message=strip_unsent_parts(reply.message))

    def lookup_reply(
        self, request: Request, listener: StreamListener, schema: OutputSchema | None
    ) -> tuple[str, Reply | None]:
        """Return the cache key for `request`, and its recorded reply or None.

        A record that fails a validator of `schema` stays in the store, and the request uses the next sample's key.
        """
        if self.replay_cache is None:
            return "", None
        while True:
            cache_key, record = self.replay_cache.claim_key(request)
            if record is None:
                self.replay_cache.register_pending(cache_key, request)
                return cache_key, None
            if reply := _validate_record(record, schema):
                self._replay_reply(reply, record.created_at, listener)
                return cache_key, reply

    async def fetch_reply(
        self,
        cache_key: str,
        request: Request,
        listener: StreamListener,
        schema: OutputSchema | None,
        *,
        allow_truncated: bool = False,
    ) -> tuple[Reply, bool]:
        """Send `request`, unless another run stores a reply for `cache_key` first.

        Return the reply and whether it was replayed. If it was not, call `commit_reply` next.
        """
        options = SendOptions(listener, functools.partial(self._check_not_stored, cache_key, schema), allow_truncated)
        try:
            reply = await self._send_with_reasoning(request, schema, options)
        except _AlreadyStoredError as stored:
            assert self.replay_cache
            self.replay_cache.use_record(cache_key, stored.record)
            self._replay_reply(stored.record.reply, stored.record.created_at, listener)
            return stored.record.reply, True
        if self.replay_cache:
            self.replay_cache.record_reply(cache_key, reply)
        return reply, False

    async def commit_reply(self, cache_key: str, listener: StreamListener, schema: OutputSchema | None) -> Reply | None:
        """Wait until the new reply is on disk. Return another run's reply if that was stored first, else None."""
        existing_record = await self.replay_cache.commit(cache_key) if self.replay_cache else None
        reply = _validate_record(existing_record, schema) if existing_record else None
        if reply:
            listener.reject_reply("Another run stored its answer to this request first, so that answer is used.")
            listener.write_delta(reply.message.text, reply.message.thoughts)
        return reply

    def lookup_summary(self, request: Request) -> tuple[Reply, int] | None:
        """Return the recorded summary that compacted `request` and its count of kept trailing messages, or None."""
        cached_summary = self.replay_cache.find_summary(request) if self.replay_cache else None
        if cached_summary is None:
            return None
        record, kept_message_count = cached_summary
        self.usage_recorder.charge(Usage.from_replayed(record.reply.usage), record.created_at)
        return record.reply, kept_message_count

    async def fetch_summary(
        self, oversized_request: Request, summary_request: Request, max_characters: int, kept_message_count: int
    ) -> tuple[Reply, int]:
        """Fetch the summary that replaces all but the last `kept_message_count` messages of `oversized_request`.

        Return the summary and its count of kept messages, which are another run's if that run stored them first.
        """
        cache_key = self.replay_cache.expect_summary(oversized_request) if self.replay_cache else ""
        before_send = functools.partial(self._check_not_stored, cache_key, None)
        try:
            reply = await self._send_with_checks(
                summary_request, SendOptions(before_send=before_send, allow_truncated=True)
            )
        except _AlreadyStoredError:
            return self.lookup_summary(oversized_request) or await self.fetch_summary(
                oversized_request, summary_request, max_characters, kept_message_count
            )
        summary = truncate(reply.message.text.strip(), max_characters)
        reply = replace(reply, message=make_text_message("model", summary))
        if self.replay_cache:
            return await self.replay_cache.record_summary(cache_key, reply, kept_message_count)
        return reply, kept_message_count

    def _check_not_stored(self, cache_key: str, schema: OutputSchema | None) -> None:
        """Raise `_AlreadyStoredError`, with the validated reply, if the store now has a valid reply for `cache_key`."""
        record = self.replay_cache.read_stored(cache_key) if self.replay_cache else None
        if record and (reply := _validate_record(record, schema)):
            raise _AlreadyStoredError(replace(record, reply=reply))

    def _replay_reply(self, reply: Reply, recorded_at: float, listener: StreamListener) -> None:
        listener.write_delta(reply.message.text, reply.message.thoughts)
        self.usage_recorder.charge(Usage.from_replayed(reply.usage), recorded_at)

    async def _send_with_reasoning(self, request: Request, schema: OutputSchema | None, options: SendOptions) -> Reply:
        """Send `request`. With prompted reasoning, first request the thoughts, and add them to the reply."""
        reasoning_model = reasoning.get_reasoning_model(self.model, request)
        if reasoning_model is None:
            return await self._send_with_validation(request, schema, options)
        first_reply = await self.with_model(reasoning_model)._send_with_checks(
            reasoning.build_reasoning_request(request),
            replace(
                options, listener=reasoning.ThoughtListener(options.listener), allow_truncated=True, is_reasoning=True
            ),
        )
        thoughts = first_reply.message.text
        if not first_reply.message.tool_calls:  # The request for a final answer would prevent the call.
            request = reasoning.build_answer_request(request, thoughts)
        reply = await self._send_with_validation(request, schema, options)
        message = Message("model", (Reasoning(thoughts), *reply.message.parts))
        # Later requests omit the thoughts, so the reported size of the context does not apply.
        return replace(reply, message=message, usage=first_reply.usage + reply.usage, context_tokens=0)

    async def _send_with_validation(self, request: Request, schema: OutputSchema | None, options: SendOptions) -> Reply:
        """Send `request`, and resend it with the validation error while the reply does not match `schema`."""
        rejected_usage: Usage | None = None
        max_attempts = self.resources.retry_limits.max_schema_attempts
        for _ in range(max_attempts):
            if self.shows_schema:
                request = request.with_schema_text()
            reply = await self._send_with_checks(request, options)
            if rejected_usage:  # The recorded usage includes the rejected attempts.
                reply = replace(reply, usage=rejected_usage + reply.usage)
            try:
                return request_steps.validate_reply(reply, schema)
            except ValueError as error:
                validation_error = to_single_line(str(error), 400)
                rejected_usage = reply.usage
                self.shows_schema |= not isinstance(error, ValidatorError)
            options.listener.reject_reply(validation_error)
            feedback = request_steps.make_schema_feedback(validation_error)
            # More servers can enforce a schema without tools, but tool results need their tools to be declared.
            has_tool_results = any(message.get_parts(ToolResult) for message in request.messages)
            keep_tools = has_tool_results and (await self.get_capabilities()).supports_schema_with_tools
            tools = request.tools if keep_tools else ()
            request = replace(request, messages=(*request.messages, reply.message, feedback), tools=tools)
        raise request_steps.create_schema_error(self.model, max_attempts, validation_error)

    async def _send_with_checks(self, request: Request, options: SendOptions) -> Reply:
        """Prune, redact and send `request`, then check the reply's finish reason and tool calls."""
        if request.provider_data and self.model.protocol not in request.provider_data:
            raise ModelError(f"This built-in tool needs a Gemini model, not {self.model}.")
        sender = await self.get_sender()
        capabilities = sender.provider.capabilities
        redact = self.resources.credentials.redact
        request = await request_steps.prepare_request(
            self.model, capabilities, request, redact, self.usage_recorder.add_note
        )
        signature_filter = None
        if self.model.traits.has_prefix_bound_reasoning:
            signature_filter = ReasoningSignatureFilter(request, self.model.provider_tag)
            request = signature_filter.filtered_request
        builder = await sender.send_with_retries(request, options)
        violates_schema = request.schema and builder.finish_reason == SCHEMA_VIOLATION_FINISH_REASON
        if violates_schema or builder.finish_reason == MALFORMED_CALL_FINISH_REASON:  # A retry usually succeeds.
            options.listener.reject_reply(f"The reply ended with {builder.finish_reason}.")
            builder = await sender.send_with_retries(request, options)
        # The record is redacted, so redact the live reply too: later turns need the same cache keys in both cases.
        message = builder.build_message().redact(redact)
        usage = builder.usage
        prompt_tokens = usage.prompt_tokens or 0
        context_window = capabilities.context_window
        if capabilities.truncates_prompts and context_window and prompt_tokens >= context_window - 8:
            await self.check_context_window(prompt_tokens)  # A full window means that the server truncated the prompt.
        if builder.tool_call_error and builder.finish_reason == "stop":
            raise builder.tool_call_error
        error_mapping.check_finish_reason(
            self.model, builder.finish_reason or "", message, allow_truncated=options.allow_truncated
        )
        if not request.tools:
            request_steps.check_no_tool_calls(self.model, message)
        if signature_filter:
            message = signature_filter.add_prefix_hashes(message)
        return Reply(message, usage, prompt_tokens + (usage.output_tokens or 0), builder.provider_data)


def check_media_supported(model: Model, capabilities: ModelCapabilities, message: Message) -> None:
    """Raise `InputError` for the first attachment of `message` that `model` does not support."""
    for media in message.media:
        if reason := capabilities.get_unsupported_reason(media):
            raise InputError(
                f"{model} does not support {media.name} ({media.canonical_mime_type}); {reason}. "
                "Convert the file, or choose another model with -m (model= in Python)."
            )


def _validate_record(record: ReplyRecord, schema: OutputSchema | None) -> Reply | None:
    """Return the record's reply with its parsed value, or None if a validator of `schema` rejects it."""
    try:
        return request_steps.validate_reply(record.reply, schema)
    except ValueError:  # Validators are not in the JSON schema, so they are not in the cache key.
        return None


def strip_unsent_parts(message: Message) -> Message:
    """Return the model's `message` as later requests include it."""
    return Message("model", tuple(filter(_should_resend, message.parts)))


def _should_resend(part: Part) -> bool:
    """Return whether later requests include `part`. Providers accept only signed reasoning, and reject blank text."""
    if isinstance(part, Reasoning):
        return bool(part.provider_data)
    if isinstance(part, Text):
        return bool(part.text.strip() or part.provider_data)
    return True
