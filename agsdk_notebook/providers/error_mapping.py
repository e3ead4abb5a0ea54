"""Mapping of HTTP errors, stream errors and finish reasons to a `ModelError` that names the remedy.

The status and the structured fields set an error's scope. The message may quote the user's data, so it selects only
the remedy and the `suspected_error`, which `RequestSender` confirms with a health check.
"""

import datetime
import email.utils
import json
import re
import time
from collections.abc import Iterator, Mapping

from agsdk_notebook.errors import ModelError, TooLongError
from agsdk_notebook.messages import Json, Message
from agsdk_notebook.providers.model import Model
from agsdk_notebook.redaction import RedactFunction
from agsdk_notebook.text import to_single_line

TOO_LONG_REMEDY = "Send less, or choose a model with a larger context window (`%agent use MODEL --context-window N`)."
_MAX_DETAIL_CHARACTERS = 4000
_CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context[ _](length|size|window)|prompt is too long|input tokens? (count|exceed)|maximum number of tokens", re.I
)
_NO_CREDIT_PATTERN = re.compile(
    r"insufficient[_ ](quota|balance)|credit balance is too low|billing_hard_limit|spend(ing)?[_ ](limit|cap)"
    r"|API usage limits|prepayment credits",
    re.I,
)
_DAILY_QUOTA_PATTERN = re.compile(r"per[ _-]?day|daily (quota|limit)", re.I)
_INVALID_KEY_PATTERN = re.compile(r"API_KEY_INVALID|API key not valid", re.I)
_EXCEEDS_MINUTE_QUOTA_PATTERN = re.compile(r"request too large.{0,400}per min", re.I)
_MODERATION_PATTERN = re.compile(r"moderation|flagged|content[ _](filter|policy|management)", re.I)
_NEEDS_RESPONSES_API_PATTERN = re.compile(r"v1/responses|Responses API")
#: Matches the error codes that mean no credit. 1113 is Z.ai's.
_NO_CREDIT_CODE_PATTERN = re.compile(
    r"insufficient_quota|credit_balance_exhausted|billing_(error|hard_limit)|(spend|usage)_limit_|^1113$", re.M
)
#: The HTTP status that is equivalent to an error event whose codes match the pattern. The first match applies.
_STATUS_BY_CODE_PATTERN = {
    r"rate.?limit|too_many_requests|no_capacity|resource_exhausted": 429,
    r"overloaded|unavailable": 529,
    r"timeout|deadline_exceeded": 504,
    r"authentication|invalid_api_key": 401,
    r"permission": 403,
    r"too_large": 413,
    r"invalid|bad.?request|validation|context|content_(filter|policy)|image|_policy": 400,
}
#: The fields that hold an error code, and the fields in which they are nested. None holds a part of the request.
_CODE_FIELDS = ("code", "type", "status", "reason", "error_code", "error_type", "quotaId")
_CODE_PARENT_FIELDS = ("error", "metadata", "details", "violations")
_CODE_PATTERN = re.compile(r"[\w.-]{1,100}")
_NUMBER_PATTERN = re.compile(r"\d+(\.\d+)?")
_NO_CREDIT_REMEDY = "Check the account's credit and its spending limit."
_DAILY_QUOTA_REMEDY = "The daily quota is exhausted. Wait for its reset, raise it, or use another model."
#: The fields that may hold an error message. OpenRouter puts the upstream error in "metadata", and Gemini puts the
#: quota's name in "details".
_ERROR_FIELDS = ("error", "message", "msg", "detail", "metadata", "raw", "reasons", "details", "violations", "quotaId")


def map_http_error(
    model: Model, status: int, headers: Mapping[str, str], body: str, redact: RedactFunction
) -> ModelError:
    """Return the error for an HTTP response whose `status` is not 200."""
    detail = extract_error_detail(body, redact)
    message = f"{model} returned HTTP {status}: {detail}"
    codes = _extract_error_codes(body)
    if status == 402 and "in_flight_budget_exhausted" in codes:  # OpenRouter's credit is reserved by other requests.
        status = 429
    if remedy := _find_systemic_remedy(model, status, codes, body):
        return ModelError(f"{message} {remedy}", status=status, is_systemic=True)

    error: ModelError
    if status in (413, 429) and _EXCEEDS_MINUTE_QUOTA_PATTERN.match(detail):
        error = TooLongError(f"{message} The request exceeds the per-minute token quota. Send less.", status=status)
    elif status in (408, 429) or status >= 500:
        error = ModelError(
            f"{message} Try again later, or use another model.",
            status=status,
            retryable=True,
            retry_after=parse_retry_after(headers, body),
        )
    elif status == 413 or _CONTEXT_OVERFLOW_PATTERN.search(body):
        error = TooLongError(f"{message} {TOO_LONG_REMEDY}", status=status)
    else:
        error = ModelError(f"{message} {_choose_request_remedy(body)}", status=status)
    if status in (400, 422):  # Only a validation error can reject an optional feature.
        error.response_body = body
    if remedy := _find_suspected_remedy(model, status, body):
        error.suspected_error = ModelError(f"{message} {remedy}", status=status, is_systemic=True)
    return error


def _find_systemic_remedy(model: Model, status: int, codes: str, body: str) -> str | None:
    """Return the remedy if `status` or `codes` show that every request would fail, else None."""
    if status == 401 or _INVALID_KEY_PATTERN.search(codes):  # Gemini reports an invalid API key with status 400.
        return f"The API key was rejected. {model.key_remedy}"
    if status == 402 or _NO_CREDIT_CODE_PATTERN.search(codes):
        return _NO_CREDIT_REMEDY
    if status == 429 and _DAILY_QUOTA_PATTERN.search(codes):
        return _DAILY_QUOTA_REMEDY
    if status >= 400 and status not in (404, 405):
        return None
    if remedy := _find_suspected_remedy(model, status, body):
        return remedy
    remedy = "Check the model's name."
    if not model.is_local and model.resolved_url:
        remedy = f"Check the model's name and the base URL {model.resolved_url}."
    if model.protocol in ("responses", "messages"):
        remedy += " If the server supports only Chat Completions, add --api chat."
    return remedy


def _find_suspected_remedy(model: Model, status: int, body: str) -> str | None:
    """Return the remedy for a systemic cause that `body` mentions or that a 403 may have, else None."""
    if _NO_CREDIT_PATTERN.search(body):
        return _NO_CREDIT_REMEDY
    if status == 403 or _INVALID_KEY_PATTERN.search(body):  # Content moderation and firewalls also return 403.
        return f"The API key was rejected. {model.key_remedy}"
    if status == 429 and _DAILY_QUOTA_PATTERN.search(body):
        return _DAILY_QUOTA_REMEDY
    if status == 429 or status >= 500:
        return None
    if "anthropic-workspace-id" in body:
        return "Name the workspace: `%agent use … --header anthropic-workspace-id=VARIABLE`."
    if model.protocol == "chat" and _NEEDS_RESPONSES_API_PATTERN.search(body):
        return "This model needs the Responses protocol: add --api responses to `%agent use`."
    if model.temperature is not None and "temperature" in body:
        return "Omit --temperature, or turn thinking off with --thinking none."
    return None


def _choose_request_remedy(body: str) -> str:
    if _MODERATION_PATTERN.search(body):
        return "Content moderation rejected this request. Rephrase the prompt."
    if re.search(r"support tools|tool choice requires", body):
        return "Remove the tools with `%agent tools remove run_python`."
    return "Change the prompt or the model's settings."


def map_stream_error(
    model: Model, error: Json, headers: Mapping[str, str], redact: RedactFunction, *, has_output: bool
) -> ModelError:
    """Return the error for an error event. An event that precedes all output is mapped as an HTTP error."""
    body = json.dumps(error, default=str)
    if has_output:
        return ModelError(f"{model} failed mid-stream: {extract_error_detail(body, redact)} Ask again.", retryable=True)
    return map_http_error(model, infer_status(body), headers, body, redact)


def infer_status(body: str) -> int:
    """Return the HTTP status that is equivalent to an error event. An unknown event is a server error."""
    codes = _extract_error_codes(body)
    if match := re.search(r"^[45]\d\d$", codes, re.M):
        return int(match[0])
    for pattern, status in _STATUS_BY_CODE_PATTERN.items():
        if re.search(pattern, codes, re.I):
            return status
    # Some self-hosted servers report an overflow with no code at all, and a chat must then be compacted.
    return 400 if not codes and _CONTEXT_OVERFLOW_PATTERN.search(body) else 500


def _extract_error_codes(body: str) -> str:
    """Return the identifiers in the structured fields of `body`, one per line."""
    try:
        return "\n".join(_iter_error_codes(json.loads(body)))
    except (ValueError, RecursionError):
        return ""


def _iter_error_codes(error: object) -> Iterator[str]:
    if isinstance(error, list):
        for item in error:
            yield from _iter_error_codes(item)
    elif isinstance(error, dict):
        values = (str(error[field_name]) for field_name in _CODE_FIELDS if error.get(field_name))
        yield from filter(_CODE_PATTERN.fullmatch, values)
        for field_name in _CODE_PARENT_FIELDS:
            yield from _iter_error_codes(error.get(field_name))


def extract_error_detail(body: str, redact: RedactFunction) -> str:
    """Return the provider's error messages in `body` as one redacted line that ends with a period."""
    try:
        sentences = [message.rstrip(".") + "." for message in _iter_error_messages(json.loads(body))]
        detail = " ".join(dict.fromkeys(sentences))
    except (ValueError, RecursionError):
        detail = ""
    if not detail:  # A proxy's error page states the cause near its start.
        detail = to_single_line(redact(body), 300)
    if not detail:
        return "no details."
    return to_single_line(redact(detail), _MAX_DETAIL_CHARACTERS).rstrip(".") + "."


def _iter_error_messages(error: object) -> Iterator[str]:
    """Yield the strings under `_ERROR_FIELDS`, recursing into lists, objects and strings that hold JSON."""
    if isinstance(error, list):
        for item in error:
            yield from _iter_error_messages(item)
    elif isinstance(error, dict):
        for field_name in _ERROR_FIELDS:
            yield from _iter_error_messages(error.get(field_name))
    elif isinstance(error, str) and error.strip():
        try:
            yield from _iter_error_messages(json.loads(error)) if error.startswith("{") else [error]
        except ValueError:
            yield error


def parse_retry_after(headers: Mapping[str, str], body: str) -> float | None:
    """Return the retry delay in seconds that the response requests, or None if it requests none."""
    headers = {name.lower(): value for name, value in headers.items()}
    if _NUMBER_PATTERN.fullmatch(milliseconds := headers.get("retry-after-ms", "")):
        return float(milliseconds) / 1000
    value = headers.get("retry-after", "")
    if not value and (match := re.search(r'"retryDelay":\s*"([\d.]+)s"', body)):  # Gemini sends no header.
        value = match[1]
    if _NUMBER_PATTERN.fullmatch(value):
        return float(value)
    if (date := email.utils.parsedate_tz(value)) is None:
        return None
    try:
        return max(email.utils.mktime_tz((min(date[0], datetime.MAXYEAR), *date[1:])) - time.time(), 0)
    except (ValueError, OverflowError):
        return None


def check_stream_complete(model: Model, finish_reason: str | None) -> None:
    """Raise a retryable `ModelError` if the stream ended without a finish reason."""
    if finish_reason is None:
        raise ModelError(f"The stream from {model} ended before the answer was complete. Ask again.", retryable=True)


def check_finish_reason(model: Model, finish_reason: str, message: Message, *, allow_truncated: bool) -> None:
    """Raise `ModelError` if the reply is empty, stopped abnormally, or is truncated without `allow_truncated`."""
    if finish_reason == "length" and not (allow_truncated and message.text.strip()):
        raise ModelError(
            f"{model} stopped at its length limit. "
            "Ask for less, or raise --max-tokens in `%agent use` (max_tokens= in Python)."
        )
    if finish_reason not in ("stop", "length"):
        is_filtered = re.search("safety|filter|block|prohibit|refus|spii|recit", finish_reason, re.I)
        cause = "was stopped by a safety filter" if is_filtered else "stopped early"
        raise ModelError(f"{model} {cause} ({to_single_line(finish_reason, 400)}). Rephrase the prompt.")
    if not (message.text.strip() or message.tool_calls or message.media):
        raise ModelError(f"{model} sent an empty reply. Ask again, or use another model.")
