"""The stored result of each attempt at a request in a batch: its encoding, its checks, and what a retry changes.

A result is a JSON object, which is empty if the batch had none. Its keys are part of the store's format.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from agsdk_notebook.errors import ModelError
from agsdk_notebook.messages import Json, Reply, Request
from agsdk_notebook.providers import error_mapping, prices, request_steps
from agsdk_notebook.providers.base import SCHEMA_VIOLATION_FINISH_REASON, StreamError
from agsdk_notebook.providers.batches.base import PARSE_ERRORS, BatchApi
from agsdk_notebook.providers.structured_output import OutputSchema
from agsdk_notebook.redaction import RedactFunction
from agsdk_notebook.store import serialization
from agsdk_notebook.store.batches import StoredBatch
from agsdk_notebook.text import to_single_line
from agsdk_notebook.usage import Usage

#: A row has no later turn that needs its reasoning, and a rejection of these features would take hours to arrive.
_OMITTED_FEATURES = frozenset({"summary", "encryption", "earlier reasoning"})


def encode_result(api: BatchApi, batch: StoredBatch, status: int, body: Json) -> tuple[Json, Usage | None]:
    """Return the stored form of a response with `status` and `body`, and its priced usage if it is billed."""
    if status != 200:
        return {"status": status, "error": body}, None
    try:
        builder = api.decode_response(body)
        builder.usage = builder.usage.drop_invalid_values()
        usage = request_steps.price_usage(api.model, builder, lambda: batch.prompt_tokens // batch.request_count)
        context_tokens = (usage.prompt_tokens or 0) + (usage.output_tokens or 0)
        reply = serialization.encode_reply(Reply(builder.build_message(), usage, context_tokens, builder.provider_data))
    except StreamError as error:
        return {"status": error_mapping.infer_status(json.dumps(error.error)), "error": error.error}, None
    except (ModelError, *PARSE_ERRORS) as error:
        return {"unreadable": to_single_line(repr(error), 200)}, estimate_usage(api, batch, 1)
    finish_reason = str(builder.finish_reason) if builder.finish_reason else None  # It may have any JSON type.
    return {"reply": reply, "finish_reason": finish_reason, "output_limit": batch.output_limit}, usage


def estimate_usage(api: BatchApi, batch: StoredBatch, request_count: int) -> Usage:
    """Return the estimated input of `request_count` requests of `batch` that were billed, but have no usable result."""
    prompt_tokens = batch.prompt_tokens // batch.request_count
    cost_usd = prices.calculate_cost(api.model, Usage(prompt_tokens), prices.BATCH_CONTEXT) or 0
    return Usage(estimated_tokens=prompt_tokens * request_count, estimated_usd=cost_usd * request_count)


def check_results(api: BatchApi, results: Sequence[Json], schema: OutputSchema | None, redact: RedactFunction) -> Reply:
    """Return the validated reply in the last of a request's `results`, with the usage of all of them.

    Raises:
        ModelError: The last attempt failed. If the error is retryable, the last result now says what a retry changes.
    """
    model = api.model
    result = results[-1]
    if "error" in result:
        raise _map_error_result(api, result, redact)
    if "unreadable" in result:
        raise ModelError(f"{model} sent an invalid response: {result['unreadable']}. Check the base URL.")
    if not result:
        raise ModelError("The batch expired or ended with no result for this row. Ask again.", retryable=True)
    reply = serialization.decode_reply(result["reply"])
    finish_reason = result["finish_reason"]
    error_mapping.check_stream_complete(model, finish_reason)
    if finish_reason == "length" and result["output_limit"]:
        result["min_output_tokens"] = result["output_limit"] * request_steps.CUT_REPLY_GROWTH
        raise ModelError(
            f"The reply was cut at {result['output_limit']:,} tokens, which was its share of the budget. "
            "Raise --max-cost (max_cost=).",
            retryable=True,
        )
    try:
        error_mapping.check_finish_reason(model, finish_reason, reply.message, allow_truncated=False)
        request_steps.check_no_tool_calls(model, reply.message)
        reply = request_steps.validate_reply(reply, schema)
    except ModelError as error:
        error.retryable = finish_reason == SCHEMA_VIOLATION_FINISH_REASON
        raise
    except ValueError as error:
        result["validation_error"] = to_single_line(str(error), 400)
        schema_error = request_steps.create_schema_error(model, len(results), result["validation_error"])
        schema_error.retryable = True
        raise schema_error from None
    for earlier_result in results[:-1]:
        if "reply" in earlier_result:
            reply = replace(reply, usage=serialization.decode_usage(earlier_result["reply"]["usage"]) + reply.usage)
    return reply


def add_feedback(request: Request, results: Sequence[Json]) -> Request:
    """Return `request` followed by each invalid reply in `results` and its validation error."""
    for result in results:
        if "validation_error" in result:
            invalid_message = serialization.decode_reply(result["reply"]).message
            feedback = request_steps.make_schema_feedback(result["validation_error"])
            request = replace(request, messages=(*request.messages, invalid_message, feedback))
    return request


def get_omitted_features(results: Sequence[Json]) -> frozenset[str]:
    """Return the optional features of the protocol that the next attempt omits."""
    return _OMITTED_FEATURES.union(*(result.get("rejected_features", ()) for result in results))


def get_min_output_tokens(results: Sequence[Json]) -> int:
    """Return the lowest output limit that the next attempt may have, or 0 if no reply was cut."""
    return max((result.get("min_output_tokens", 0) for result in results), default=0)


def count_feedback_tokens(results: Sequence[Json]) -> int:
    """Return the tokens of the invalid replies that `add_feedback` adds to a request."""
    return sum(result["reply"]["usage"]["output_tokens"] or 0 for result in results if "validation_error" in result)


def _map_error_result(api: BatchApi, result: Json, redact: RedactFunction) -> ModelError:
    """Return the error of a rejected request. It is retryable also if it names an optional feature."""
    error = error_mapping.map_http_error(api.model, result["status"], {}, json.dumps(result["error"]), redact)
    patterns = api.wire_format.OPTIONAL_FEATURE_ERROR_PATTERNS
    features = {feature for feature, pattern in patterns.items() if re.search(pattern, error.response_body)}
    if features := features - _OMITTED_FEATURES:
        result["rejected_features"] = sorted(features)
        error.retryable = True
    return error
