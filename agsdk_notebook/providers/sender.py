"""The attempts of one request: admission by budgets and rate limits, retries, health checks and billing."""

import asyncio
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from agsdk_notebook.errors import ErrorScope, InputError, ModelError
from agsdk_notebook.messages import Request, ToolSpec, make_text_message
from agsdk_notebook.providers import error_mapping, request_steps, tokens
from agsdk_notebook.providers.base import Provider, ResponseBuilder, StreamListener
from agsdk_notebook.providers.budget_gate import BudgetGate
from agsdk_notebook.providers.local import reasoning
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.rate_limit.limiter import RateLimiter
from agsdk_notebook.providers.rate_limit.quotas import RequestPermit
from agsdk_notebook.providers.rate_limit.retry import RetryPolicy, RetryState
from agsdk_notebook.usage import Usage

HEALTH_CHECK_PROMPT = "Reply with OK."
_HEALTH_CHECK_TOOL = ToolSpec("do_nothing", "Do nothing.", {"type": "object", "properties": {}})


class UsageRecorder(Protocol):
    """Records the usage of a run's model calls, and charges it to the run's budgets."""

    def mark_request_sent(self) -> None:
        """Record that a request reached the provider, whether it succeeded or was rejected."""

    def add_note(self, note: str) -> None:
        """Tell the user about a change to a request."""

    def charge(self, usage: Usage, recorded_at: float | None = None) -> None:
        """Record the usage of one model call, including a call that failed mid-stream.

        Args:
            usage: The token counts and the cost.
            recorded_at: For a replayed reply, the Unix time at which it was recorded.
        """


@dataclass(frozen=True)
class SendOptions:
    """The settings of one model call, which apply to each of its attempts."""

    listener: StreamListener = field(default_factory=StreamListener)
    #: Called while an attempt waits for the rate limiter. It raises to cancel the call.
    before_send: Callable[[], None] = lambda: None
    #: Accept a reply that stops at the length limit.
    allow_truncated: bool = False
    is_health_check: bool = False
    #: The reply is the thoughts of prompted reasoning, and its tokens are counted as such.
    is_reasoning: bool = False


@dataclass(frozen=True)
class RequestSender:
    """Sends prepared requests to one provider, and charges the usage of every attempt."""

    model: Model
    provider: Provider
    rate_limiter: RateLimiter
    retry_policy: RetryPolicy
    budget_gate: BudgetGate
    usage_recorder: UsageRecorder
    _health_check_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def send_with_retries(self, request: Request, options: SendOptions) -> ResponseBuilder:
        """Send `request` within the budget and the rate limits, retrying until the retry policy raises."""
        model = self.model
        estimated_tokens = tokens.estimate_request_tokens(request)
        retry_state = RetryState()
        if model.tpm and estimated_tokens > model.tpm:
            raise ModelError(
                f"This request has about {estimated_tokens:,} tokens, more than --tpm {model.tpm:,}. "
                "Send less, or raise --tpm (tpm= in Python)."
            )
        listener = options.listener
        gate = self.budget_gate
        min_output_tokens = 0.0
        rejected_limit = None
        while True:
            reservation = await gate.reserve(self.provider.capabilities, estimated_tokens, min_output_tokens, listener)
            output_limit = reservation.max_output_tokens
            limited_request = replace(request, max_output_tokens=output_limit) if output_limit else request
            builder = ResponseBuilder(listener)
            failure = None
            try:
                permit = await self.retry_policy.acquire_permit(
                    self.rate_limiter, model, estimated_tokens, listener, options.before_send
                )
                try:
                    await self._send_once(limited_request, builder, permit, options)
                    gate.record_reply(reservation, estimated_tokens, builder.usage)
                except ModelError as error:
                    failure = error
            finally:
                gate.release(reservation)
            if failure is None and output_limit and builder.finish_reason == "length":
                min_output_tokens = output_limit * request_steps.CUT_REPLY_GROWTH
            elif failure is None:
                if rejected_limit:
                    gate.record_rejected_limit(rejected_limit)
                return builder
            elif output_limit and failure.status in (400, 422) and gate.is_untested_limit(output_limit):
                # The added limit may exceed the model's maximum. A rejected request is free, so retry without it.
                rejected_limit = output_limit
                min_output_tokens = math.inf
            elif failure.suspected_error and options.is_health_check:
                raise failure.suspected_error
            else:
                if failure.suspected_error and not retry_state.has_passed_health_check:
                    await self._raise_if_confirmed(failure.suspected_error, request)
                    retry_state.has_passed_health_check = True
                retry_state.failed_permits.append(permit)
                await self.retry_policy.wait_before_retry(self.rate_limiter, failure, retry_state, builder)

    async def _send_once(
        self, request: Request, builder: ResponseBuilder, permit: RequestPermit, options: SendOptions
    ) -> None:
        """Stream one attempt into `builder`. Release `permit` and charge the usage, also on failure or cancellation."""
        builder.on_response = functools.partial(self.rate_limiter.record_headers, permit)
        failure = None
        try:
            builder.was_sent = True
            await self.provider.stream(request, builder)
            error_mapping.check_stream_complete(self.model, builder.finish_reason)
        except BaseException as error:
            was_rejected = isinstance(error, InputError) or (
                isinstance(error, ModelError) and (error.status or error.is_systemic)
            )
            builder.was_sent = not (was_rejected and builder.is_empty)
            failure = error
            raise
        finally:
            builder.usage = builder.usage.drop_invalid_values()
            self.rate_limiter.record_completion(
                time.monotonic(), permit, builder.usage if builder.was_sent else None, failure
            )
            self.retry_policy.release_permit(is_success=bool(builder.finish_reason))
            if builder.was_sent or (isinstance(failure, ModelError) and failure.status):
                self.usage_recorder.mark_request_sent()
            if builder.was_sent:
                if options.is_reasoning:
                    builder.usage = reasoning.count_as_thoughts(builder.usage)
                usage = request_steps.price_usage(self.model, builder, lambda: tokens.estimate_request_tokens(request))
                self.usage_recorder.charge(usage)

    async def send_health_check(self, *, with_tools: bool = False) -> None:
        """Send a minimal request with the model's settings and no user data. Raise `ModelError` if it fails."""
        tools = (_HEALTH_CHECK_TOOL,) if with_tools else ()
        request = Request(messages=(make_text_message("user", HEALTH_CHECK_PROMPT),), tools=tools)
        await self.send_with_retries(request, SendOptions(is_health_check=True))

    async def _raise_if_confirmed(self, suspected_error: ModelError, request: Request) -> None:
        """Raise a systemic or transient error, unless the provider accepts a health check in place of `request`."""
        async with self._health_check_lock:  # A failed check aborts a table job before the next is sent.
            try:
                await self.send_health_check(with_tools=bool(request.tools))
            except ModelError as error:
                if error.scope is not ErrorScope.REQUEST:
                    raise
                if error.status:
                    raise suspected_error from None
