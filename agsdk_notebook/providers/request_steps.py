"""The steps before and after sending that an online request and a request in a batch share."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from agsdk_notebook.errors import ModelError
from agsdk_notebook.messages import Message, Reply, Request, make_text_message
from agsdk_notebook.providers import prices, tokens
from agsdk_notebook.providers.base import ModelCapabilities, ResponseBuilder
from agsdk_notebook.providers.image_scaling import downscale_images
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.request_pruning import prune_messages
from agsdk_notebook.providers.structured_output import OutputSchema
from agsdk_notebook.redaction import RedactFunction, redact_request
from agsdk_notebook.text import pluralize
from agsdk_notebook.usage import Usage

#: After an added output limit has cut a reply, the retry's limit is at least this many times larger.
CUT_REPLY_GROWTH = 4


async def prepare_request(
    model: Model,
    capabilities: ModelCapabilities,
    request: Request,
    redact: RedactFunction,
    add_note: Callable[[str], None],
) -> Request:
    """Return `request` as it may be sent: pruned, redacted, and with images that `model` accepts."""
    if (messages := prune_messages(request.messages, capabilities)) != request.messages:
        request = replace(request, messages=messages)
    request = redact_request(request, redact)
    if model.traits.limits_image_pixels and any(message.media for message in request.messages):
        messages, note = await asyncio.to_thread(downscale_images, request.messages)
        request = replace(request, messages=messages)
        if note:
            add_note(note)
    return request


def price_usage(model: Model, builder: ResponseBuilder, estimate_prompt_tokens: Callable[[], int]) -> Usage:
    """Add the cost, and an estimate of the tokens that the provider did not report, to `builder.usage`. Return it."""
    usage = builder.usage
    if usage.cost_usd is None:
        usage.cost_usd = prices.calculate_cost(model, usage, builder.price_context, builder.priced_units)
    if usage.total_tokens is None or builder.finish_reason is None:
        output_tokens = tokens.estimate_message_tokens([builder.build_message()])
        unreported_output = max(output_tokens - (usage.output_tokens or 0), 0)
        unreported_prompt = 0 if usage.total_tokens else estimate_prompt_tokens()
        unreported_usage = Usage(unreported_prompt, output_tokens=unreported_output)
        usage.estimated_tokens = unreported_prompt + unreported_output
        usage.estimated_usd = prices.calculate_cost(model, unreported_usage, builder.price_context) or 0
    return usage


def check_no_tool_calls(model: Model, message: Message) -> None:
    if message.tool_calls:
        raise ModelError(f"{model} called {message.tool_calls[0].name}, but the request has no tools. Ask again.")


def validate_reply(reply: Reply, schema: OutputSchema | None) -> Reply:
    """Return `reply` with its parsed value. Raise `ValueError` if the text does not match `schema`."""
    if schema is None or reply.message.tool_calls:
        return reply
    return Reply(
        reply.message, reply.usage, reply.context_tokens, reply.provider_data, schema.parse_reply(reply.message.text)
    )


def make_schema_feedback(validation_error: str) -> Message:
    return make_text_message(
        "user", f"That does not fit the schema: {validation_error}. Reply with only the mended JSON."
    )


def create_schema_error(model: Model, attempt_count: int, validation_error: str) -> ModelError:
    return ModelError(
        f"{model} gave no valid answer in {pluralize(attempt_count, 'attempt')} ({validation_error}). "
        "Loosen the schema, or use a stronger model."
    )
