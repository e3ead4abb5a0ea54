"""The batch APIs of OpenAI, Anthropic and Gemini, as routes of `MockProvider`.

Each request of a batch is validated and answered like an online request. Results are in reverse order.
"""

import itertools
import json
import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

from tests.support import request_rules
from tests.support.protocols import create_codec
from tests.support.provider import MockError, MockProvider, MockReply, RecordedRequest

BATCH_MODELS = {
    "chat": "openai/gpt-4o",
    "responses": "openai/gpt-6-luna",
    "messages": "anthropic/claude-sonnet-5",
    "gemini": "gemini/gemini-3.8-flash",
}
#: A reply that leaves its request out of the results.
NO_RESULT = object()
_GRPC_CODES = {400: 3, 403: 7, 404: 5, 429: 8, 500: 13}
_ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error", 429: "rate_limit_error"}


@dataclass
class MockBatch:
    id: str
    #: "openai", "anthropic" or "gemini".
    service: str
    #: The path of the equivalent online request.
    path: str
    #: The body of each request by its custom id. Emptied when the batch ends.
    bodies: dict
    request_count: int
    name: str | None = None
    input_file: str | None = None
    created_at: float = field(default_factory=time.time)
    #: "running", "cancelling", "completed", "expired", "cancelled" or "failed".
    state: str = "running"
    error_code: str | None = None
    succeeded_count: int = 0
    failed_count: int = 0
    output_file: str | None = None
    error_file: str | None = None
    is_deleted: bool = False

    @property
    def has_ended(self):
        return self.state not in ("running", "cancelling")

    @property
    def skipped_count(self):
        return self.request_count - self.succeeded_count - self.failed_count


class MockBatchProvider(MockProvider):
    """A provider that also has batch APIs. A batch ends at its first status request, unless `is_paused`."""

    def __init__(self, *, strict=True):
        self.batches = []
        #: The content of each file that has not been deleted, by id.
        self.files = {}
        #: Each request that a batch has processed. `requests` has only the online ones.
        self.batch_requests = []
        self.is_paused = False
        #: How many requests a batch has processed when its cancellation takes effect.
        self.processed_before_cancel = 0
        #: The most requests that the running batches may have in total.
        self.queue_capacity = float("inf")
        self.page_size = 100
        #: Called with the name of each operation and "before" or "after". It may return a `MockError`, or "drop".
        self.intercept = lambda operation, timing: None
        self._ids = itertools.count(1)
        super().__init__(strict=strict, extra_routes=self._build_routes())

    def _build_routes(self):
        handlers = {
            ("POST", "/v1/files"): ("upload", self._upload_openai_file),
            ("GET", "/v1/files/{id}/content"): ("download", self._download_file),
            ("DELETE", "/v1/files/{id}"): ("delete", self._delete_file),
            ("POST", "/v1/batches"): ("create", self._create_openai_batch),
            ("GET", "/v1/batches"): ("list", self._list_batches),
            ("GET", "/v1/batches/{id}"): ("status", self._get_batch),
            ("POST", "/v1/batches/{id}/cancel"): ("cancel", self._cancel_batch),
            ("POST", "/v1/messages/batches"): ("create", self._create_anthropic_batch),
            ("GET", "/v1/messages/batches"): ("list", self._list_batches),
            ("GET", "/v1/messages/batches/{id}"): ("status", self._get_batch),
            ("GET", "/v1/messages/batches/{id}/results"): ("download", self._download_file),
            ("POST", "/v1/messages/batches/{id}/cancel"): ("cancel", self._cancel_batch),
            ("DELETE", "/v1/messages/batches/{id}"): ("delete", self._delete_anthropic_batch),
            ("POST", "/upload/v1beta/files"): ("upload", self._upload_gemini_file),
            ("GET", "/v1beta/files/{id}:download"): ("download", self._redirect_download),
            ("GET", "/download/v1beta/files/{id}:download"): ("download", self._download_file),
            ("DELETE", "/v1beta/files/{id}"): ("delete", self._delete_file),
            ("POST", "/v1beta/models/{model}:batchGenerateContent"): ("create", self._create_gemini_batch),
            ("GET", "/v1beta/batches"): ("list", self._list_batches),
            ("GET", "/v1beta/batches/{id}"): ("status", self._get_batch),
            ("POST", "/v1beta/batches/{id}:cancel"): ("cancel", self._cancel_batch),
        }
        return [web.route(*route, self._add_interception(*handler)) for route, handler in handlers.items()]

    def add_batch(self, service, path, bodies, **fields):
        """Enqueue and return a batch. Raise HTTP 429 if the queue is full, except on OpenAI, where the batch fails."""
        batch = MockBatch(f"batch{next(self._ids)}", service, path, bodies, len(bodies), **fields)
        if sum(other.request_count for other in [*self.batches, batch] if not other.has_ended) > self.queue_capacity:
            if service != "openai":
                raise _create_http_error(web.HTTPTooManyRequests, "The queue is full.")
            batch.state = "failed"
            batch.error_code = "token_limit_exceeded"
        self.batches.append(batch)
        return batch

    def end_batch(self, batch, state="completed", processed_count=None):
        """Process the first `processed_count` requests of `batch` (default: all), and write its result files."""
        if batch.service == "gemini" and state == "expired":
            processed_count = 0
        lines_by_file = {"output": [], "error": []}
        for index, (custom_id, body) in enumerate(batch.bodies.items()):
            is_processed = processed_count is None or index < processed_count
            status, response = self._answer_request(batch, body) if is_processed else (None, state)
            batch.succeeded_count += status == 200
            batch.failed_count += status not in (200, None)
            if response is not NO_RESULT and (line := _RESULT_BUILDERS[batch.service](custom_id, status, response)):
                is_error_file = batch.service == "openai" and status != 200
                lines_by_file["error" if is_error_file else "output"].append(f"{json.dumps(line)}\n".encode())
        batch.output_file = self._write_results(
            batch.id, lines_by_file["output"], is_required=batch.service == "anthropic"
        )
        batch.error_file = self._write_results(f"{batch.id}-errors", lines_by_file["error"])
        batch.bodies = {}
        batch.state = state

    def _write_results(self, file_id, lines, *, is_required=False):
        if not (lines or is_required):
            return None
        self.files[file_id] = b"".join(reversed(lines))
        return file_id

    def _answer_request(self, batch, body):
        """Return the status and the body of the response to one request."""
        codec = create_codec(batch.path, body)
        recorded = RecordedRequest(batch.path, {"anthropic-version": "2023-06-01"}, body, time.time(), codec)
        self.batch_requests.append(recorded)
        validation_error = "A batch cannot stream." if "stream" in body or "stream_options" in body else None
        if validation_error := self._is_strict and (validation_error or request_rules.find_validation_error(recorded)):
            self.validation_errors.append(validation_error)
            return 400, validation_error
        reply = self.reply_queue.pop(0) if self.reply_queue else self.default_reply
        reply = reply(recorded) if callable(reply) else reply
        if reply is NO_RESULT:
            return None, NO_RESULT
        if isinstance(reply, MockError):
            return reply.status, reply.message
        return 200, _build_response_body(codec, reply if isinstance(reply, MockReply) else MockReply(reply))

    def _add_interception(self, operation, handler):
        async def handle(request):
            if request.content_type != "multipart/form-data":
                await request.read()
            fault = self.intercept(operation, "before")
            if not fault:
                response = await handler(request)
                fault = self.intercept(operation, "after")
            if isinstance(fault, MockError):
                error = {"error": {"message": fault.message}}
                return web.json_response(error, status=fault.status, headers=fault.headers)
            if fault:
                request.transport.abort()
                return web.Response()
            return response

        return handle

    # Files

    def _add_file(self, content):
        file_id = f"file{next(self._ids)}"
        self.files[file_id] = content
        return file_id

    async def _upload_openai_file(self, request):
        form = await request.post()
        if form["purpose"] != "batch" or not form["file"].filename.endswith(".jsonl"):
            raise _create_http_error(web.HTTPBadRequest, "Invalid file format for the Batch API.")
        with form["file"].file as file:
            file_id = self._add_file(file.read())
        fields = {"object": "file", "purpose": "batch", "filename": form["file"].filename, "status": "processed"}
        return web.json_response(fields | {"id": file_id, "bytes": len(self.files[file_id]), "created_at": 1})

    async def _upload_gemini_file(self, request):
        command = request.headers["X-Goog-Upload-Command"]
        if command == "start":
            size = request.headers["X-Goog-Upload-Header-Content-Length"]
            upload_url = f"{self.url}{request.path}?upload_id={size}"
            return web.Response(headers={"X-Goog-Upload-Status": "active", "X-Goog-Upload-URL": upload_url})
        content = await request.read()
        if command != "upload, finalize" or str(len(content)) != request.query["upload_id"]:
            raise _create_http_error(web.HTTPBadRequest, "The upload is incomplete.")
        file = {"name": f"files/{self._add_file(content)}", "state": "ACTIVE"}
        return web.json_response({"file": file}, headers={"X-Goog-Upload-Status": "final"})

    async def _redirect_download(self, request):
        raise web.HTTPFound(f"/download{request.path_qs}")

    async def _download_file(self, request):
        return web.Response(body=self._get_file(request.match_info["id"]), content_type="application/octet-stream")

    async def _delete_file(self, request):
        file_id = request.match_info["id"]
        self._get_file(file_id)
        del self.files[file_id]
        return web.json_response({"id": file_id, "object": "file", "deleted": True})

    def _get_file(self, file_id):
        if file_id not in self.files:
            raise _create_http_error(web.HTTPNotFound, f"No file {file_id}.")
        return self.files[file_id]

    def _read_lines(self, file_id):
        return list(map(json.loads, self._get_file(file_id).splitlines()))

    # Batches

    async def _create_openai_batch(self, request):
        options = await request.json()
        lines = self._read_lines(options["input_file_id"])
        if options["completion_window"] != "24h" or {line["url"] for line in lines} != {options["endpoint"]}:
            raise _create_http_error(web.HTTPBadRequest, "Each url must be the batch's endpoint.")
        bodies = {line["custom_id"]: line["body"] for line in lines}
        batch = self.add_batch(
            "openai", options["endpoint"], bodies, name=options.get("metadata"), input_file=options["input_file_id"]
        )
        # The input is validated after this response.
        return web.json_response(self._describe_batch(batch) | {"status": "validating", "errors": None})

    async def _create_anthropic_batch(self, request):
        bodies = {entry["custom_id"]: entry["params"] for entry in (await request.json())["requests"]}
        if not all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", custom_id) for custom_id in bodies):
            raise _create_http_error(web.HTTPBadRequest, "A custom_id is invalid.")
        return web.json_response(self._describe_batch(self.add_batch("anthropic", "/v1/messages", bodies)))

    async def _create_gemini_batch(self, request):
        options = (await request.json())["batch"]
        input_file = options["inputConfig"]["fileName"].removeprefix("files/")
        bodies = {line["key"]: line["request"] for line in self._read_lines(input_file)}
        path = f"/v1beta/models/{request.match_info['model']}:generateContent"
        batch = self.add_batch("gemini", path, bodies, name=options["displayName"], input_file=input_file)
        return web.json_response(self._describe_batch(batch))

    async def _get_batch(self, request):
        batch = self._find_batch(request)
        self._advance_batch(batch)
        return web.json_response(self._describe_batch(batch))

    async def _list_batches(self, request):
        service = {"/v1/batches": "openai", "/v1/messages/batches": "anthropic"}.get(request.path, "gemini")
        batches = [batch for batch in reversed(self.batches) if batch.service == service and not batch.is_deleted]
        cursor = request.query.get({"openai": "after", "anthropic": "after_id", "gemini": "pageToken"}[service])
        start = [batch.id for batch in batches].index(cursor) + 1 if cursor else 0
        page = batches[start : start + self.page_size]
        has_more = start + self.page_size < len(batches)
        for batch in page:
            self._advance_batch(batch)
        descriptions = list(map(self._describe_batch, page))
        if service == "gemini":
            fields = {"operations": descriptions, "nextPageToken": has_more and page[-1].id}
            return web.json_response({name: value for name, value in fields.items() if value})
        return web.json_response({"data": descriptions, "has_more": has_more, "last_id": page[-1].id if page else None})

    async def _cancel_batch(self, request):
        batch = self._find_batch(request)
        if not batch.has_ended:
            batch.state = "cancelling"
        return web.json_response({} if batch.service == "gemini" else self._describe_batch(batch))

    async def _delete_anthropic_batch(self, request):
        batch = self._find_batch(request)
        if not batch.has_ended:
            raise _create_http_error(web.HTTPBadRequest, "The batch has not ended.")
        batch.is_deleted = True
        self.files.pop(batch.id, None)
        return web.json_response({"id": batch.id, "message_batch_id": batch.id, "type": "message_batch_deleted"})

    def _find_batch(self, request):
        for batch in self.batches:
            if batch.id == request.match_info["id"] and not batch.is_deleted:
                return batch
        raise _create_http_error(web.HTTPNotFound, "No such batch.")

    def _advance_batch(self, batch):
        if batch.state == "cancelling":
            self.end_batch(batch, "cancelled", self.processed_before_cancel)
        elif batch.state == "running" and not self.is_paused:
            self.end_batch(batch)

    def _describe_batch(self, batch):
        if batch.service == "anthropic":
            return _describe_anthropic_batch(batch, self.url)
        return _describe_openai_batch(batch) if batch.service == "openai" else _describe_gemini_batch(batch)


def _create_http_error(error_class, message):
    return error_class(text=json.dumps({"error": {"message": message}}), content_type="application/json")


def _format_time(timestamp):
    return datetime.fromtimestamp(timestamp, UTC).isoformat()


def _describe_openai_batch(batch):
    errors = {"object": "list", "data": [{"code": batch.error_code, "message": f"Refused: {batch.error_code}."}]}
    counts = {"total": batch.request_count, "completed": batch.succeeded_count, "failed": batch.failed_count}
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.path,
        "completion_window": "24h",
        "created_at": int(batch.created_at),
        "status": "in_progress" if batch.state == "running" else batch.state,
        "errors": errors if batch.error_code else None,
        "metadata": batch.name,
        "request_counts": counts,
        "input_file_id": batch.input_file,
        "output_file_id": batch.output_file,
        "error_file_id": batch.error_file,
    }


def _describe_anthropic_batch(batch, server_url):
    counts = {"processing": 0, "canceled": 0, "expired": 0}
    counts[{"cancelled": "canceled"}.get(batch.state, "expired" if batch.has_ended else "processing")] = (
        batch.skipped_count
    )
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": {"running": "in_progress", "cancelling": "canceling"}.get(batch.state, "ended"),
        "request_counts": counts | {"succeeded": batch.succeeded_count, "errored": batch.failed_count},
        "created_at": _format_time(batch.created_at),
        "expires_at": _format_time(batch.created_at + 86_400),
        "cancel_initiated_at": _format_time(time.time()) if batch.state.startswith("cancel") else None,
        "results_url": f"{server_url}/v1/messages/batches/{batch.id}/results" if batch.has_ended else None,
    }


def _describe_gemini_batch(batch):
    state = {"completed": "succeeded", "cancelling": "running"}.get(batch.state, batch.state)
    counts = {
        "requestCount": batch.request_count,
        "successfulRequestCount": batch.succeeded_count,
        "failedRequestCount": batch.failed_count,
    }
    metadata = {
        "displayName": batch.name,
        "state": f"BATCH_STATE_{state.upper()}",
        "createTime": _format_time(batch.created_at),
        "batchStats": {name: str(count) for name, count in counts.items() if count},
    }
    operation = {"name": f"batches/{batch.id}", "metadata": metadata} | ({"done": True} if batch.has_ended else {})
    if batch.output_file:
        operation["response"] = metadata["output"] = {"responsesFile": f"files/{batch.output_file}"}
    if state in ("cancelled", "failed"):
        operation["error"] = {"code": batch.error_code or _GRPC_CODES[500], "message": "The batch did not finish."}
    return operation


# Each builder takes a status and a body or an error message. A skipped request has None and the batch's state.


def _build_openai_result(custom_id, status, response):
    if status is None:
        return {"custom_id": custom_id, "response": None, "error": {"code": f"batch_{response}", "message": "Skipped."}}
    body = response if status == 200 else {"error": {"message": response, "type": _ERROR_TYPES.get(status)}}
    return {"custom_id": custom_id, "response": {"status_code": status, "body": body}, "error": None}


def _build_anthropic_result(custom_id, status, response):
    if status is None:
        result = {"type": "canceled" if response == "cancelled" else "expired"}
    elif status == 200:
        result = {"type": "succeeded", "message": response}
    else:
        error = {"type": _ERROR_TYPES.get(status, "api_error"), "message": response}
        result = {"type": "errored", "error": {"type": "error", "error": error}}
    return {"custom_id": custom_id, "result": result}


def _build_gemini_result(custom_id, status, response):
    if status == 200:
        return {"response": response, "key": custom_id}
    return status and {"error": {"code": _GRPC_CODES[status], "message": response}, "key": custom_id}


_RESULT_BUILDERS = {
    "openai": _build_openai_result,
    "anthropic": _build_anthropic_result,
    "gemini": _build_gemini_result,
}


def _build_response_body(codec, reply):
    """Return `reply` as the body of a response that is not streamed."""
    start_events = codec.build_start_events(reply)
    codec.build_text_events(reply.text)
    end_events = codec.build_end_events(reply)
    if codec.name == "responses":
        return end_events[-1]["response"] | {"service_tier": "default"}
    if codec.name == "messages":
        message = start_events[0]["message"] | end_events[-2]["delta"]
        usage = message["usage"] | end_events[-2]["usage"] | {"service_tier": "batch"}
        return message | {"content": [{"type": "text", "text": reply.text}], "usage": usage}
    if codec.name == "gemini":
        (response,) = end_events
        response["candidates"][0]["content"]["parts"] = [{"text": reply.text}]
        response["usageMetadata"]["serviceTier"] = "SERVICE_TIER_STANDARD"
        return response
    response = codec.build_non_streaming_response(reply)
    response["choices"][0]["finish_reason"] = end_events[0]["choices"][0]["finish_reason"]
    return response
