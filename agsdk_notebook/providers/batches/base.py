"""`BatchApi`: the operations of a provider's batch API, and the HTTP requests that all providers share."""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote, urljoin, urlsplit

import aiohttp

from agsdk_notebook.compact_json import to_compact_json
from agsdk_notebook.errors import ModelError
from agsdk_notebook.messages import Json, Request
from agsdk_notebook.providers import error_mapping, http, prices, request_params, tls, transport, urls
from agsdk_notebook.providers.base import ModelCapabilities, ResponseBuilder, StreamListener
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.resources import ProviderResources

#: These values are stored, and `%agent batches` shows them.
BatchState = Literal["validating", "running", "cancelling", "completed", "expired", "cancelled", "failed"]
PAGE_SIZE = 100
#: A search for a batch allows the local clock to be this far ahead of the provider's.
CLOCK_SKEW_SECONDS = 86_400
#: What the code that reads a response raises if its JSON is invalid or has an unexpected shape.
PARSE_ERRORS = (ValueError, TypeError, AttributeError, LookupError)
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=600)
_CHUNKS_PER_WRITE = 256
_ONLINE_FIELDS = ("stream", "stream_options", *request_params.SERVICE_TIER_FIELDS)


@dataclass(frozen=True, kw_only=True)
class BatchStatus:
    """A provider's description of one batch."""

    remote_id: str
    state: BatchState
    succeeded_count: int = 0
    failed_count: int = 0
    #: The provider's ids of the files that hold the results.
    result_files: tuple[str, ...] = ()
    #: Why the batch as a whole failed. Its `status` is 429 if the provider's queue was full.
    error: ModelError | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in ("completed", "expired", "cancelled", "failed")


@dataclass(frozen=True, slots=True)
class BatchResult:
    """One line of a batch's result file."""

    #: Empty if the line is malformed.
    custom_id: str
    #: None if the request was cancelled or has expired.
    body: Json | None = None
    #: The equivalent HTTP status. Unless it is 200, `body` describes an error.
    status: int = 200


class BatchApi:
    """The batch API for one model. No method retries, and each raises `ModelError` if a request fails."""

    wire_format: transport.WireFormat
    #: The paths of the collections of batches and of files.
    _batches_path: str
    _files_path: str
    _download_suffix: str
    _cancel_suffix = "/cancel"

    def __init__(self, model: Model, resources: ProviderResources) -> None:
        self.model = model
        self._resources = resources

    def encode_request(self, custom_id: str, capabilities: ModelCapabilities, request: Request) -> bytes:
        """Return `request` as an entry of a batch, in JSON."""
        request = capabilities.ensure_schema_visible(self.model, request)
        body = request_params.merge_fields(
            self.model.params, self.wire_format.build_body(self.model, capabilities, request)
        )
        for name in _ONLINE_FIELDS:
            body.pop(name, None)
        return to_compact_json(self._build_entry(custom_id, body)).encode()

    def decode_response(self, body: Json) -> ResponseBuilder:
        """Return the reply in the `body` of a successful result, with the price context of a batch."""
        builder = ResponseBuilder(StreamListener())
        reader = self.wire_format.StreamReader(self.model, builder)
        reader.read_event(body)
        if reader.finish_stream():  # A batch has no continuation requests.
            builder.finish_reason = "length"
        builder.price_context.pop("service_tier", None)  # Gemini reports its standard tier.
        builder.price_context |= prices.BATCH_CONTEXT
        return builder

    async def upload_entries(self, name: str, entries: Sequence[bytes]) -> str:
        """Upload the input of the batch `name`, which is free. Return the file's id, or "" if no file is needed."""
        return ""

    async def create_batch(self, name: str, input_file: str, entries: Sequence[bytes]) -> BatchStatus:
        """Create a batch from `entries` or their `input_file`. This is billed, and is not idempotent."""
        raise NotImplementedError

    async def find_batch(self, name: str, created_at: float, request_count: int) -> BatchStatus | list[str]:
        """Search for a batch whose creation got no response. Each of its custom ids starts with `name`.

        Returns:
            Its status, or else the ids of the batches that cannot be identified until they end.
        """
        raise NotImplementedError

    async def fetch_status(self, remote_id: str) -> BatchStatus:
        return self._parse_status(await self._fetch_json("GET", get_resource_path(self._batches_path, remote_id)))

    async def iter_results(self, status: BatchStatus) -> AsyncGenerator[BatchResult]:
        """Download the results of an ended batch, and yield one for each line, in any order."""
        for file_id in status.result_files:
            url = self._get_url(get_resource_path(self._files_path, file_id) + self._download_suffix)
            async with self._open_response("GET", url) as response:
                remainder = b""
                async for data in response.content.iter_any():
                    *lines, remainder = (remainder + data).split(b"\n")
                    for line in filter(bytes.strip, lines):
                        yield self._read_line(line)
                if remainder.strip():
                    yield self._read_line(remainder)

    async def cancel_batch(self, remote_id: str) -> None:
        """Request the cancellation of a batch, which may take minutes."""
        await self._fetch_json("POST", get_resource_path(self._batches_path, remote_id) + self._cancel_suffix)

    async def delete_file(self, file_id: str) -> None:
        """Delete an input file or one of `BatchStatus.result_files` at the provider."""
        await self._fetch_json("DELETE", get_resource_path(self._files_path, file_id))

    def _build_entry(self, custom_id: str, body: Json) -> Json:
        raise NotImplementedError

    def _parse_result(self, line: Json) -> BatchResult:
        raise NotImplementedError

    def _parse_status(self, batch: Json) -> BatchStatus:
        raise NotImplementedError

    async def _iter_batches(self, cursor_name: str) -> AsyncIterator[Json]:
        """Yield the batches at OpenAI or Anthropic, newest first. `cursor_name` is the query parameter for paging."""
        cursor = ""
        while True:
            page = await self._fetch_json("GET", f"{self._batches_path}?limit={PAGE_SIZE}{cursor}")
            for batch in page["data"]:
                yield batch
            if not page.get("has_more"):
                return
            cursor = f"&{cursor_name}={quote(page['data'][-1]['id'])}"

    def _get_url(self, path: str) -> str:
        return urls.join_url(self.model.resolved_url, path)

    async def _fetch_json(self, method: str, path: str, body: Json | None = None) -> Any:
        chunks = [] if body is None else [json.dumps(body).encode()]
        return await self._send_chunks(method, self._get_url(path), chunks)

    async def _send_chunks(self, method: str, url: str, chunks: Sequence[bytes], headers: Json | None = None) -> Any:
        """Send a request whose body is the concatenation of `chunks`, and return the JSON of its response."""
        async with self._open_response(method, url, chunks, headers) as response:
            return json.loads(await response.read() or b"{}")

    def _read_line(self, line: bytes) -> BatchResult:
        try:
            result = self._parse_result(json.loads(line))
        except PARSE_ERRORS:
            return BatchResult("")
        has_valid_status = result.status == 200 or result.status in range(400, 600)
        return result if has_valid_status and isinstance(result.custom_id, str) else BatchResult("")

    @contextlib.asynccontextmanager
    async def _open_response(
        self, method: str, url: str, chunks: Sequence[bytes] = (), extra_headers: Json | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a successful response. A GET follows one redirect, within the origin of the base URL."""
        model = self.model
        credentials = self._resources.credentials
        headers = transport.build_headers(model, self.wire_format, model.get_api_key(credentials), credentials)
        headers |= extra_headers or {}
        if chunks:
            headers["Content-Length"] = str(sum(map(len, chunks)))
        session = await self._resources.http_sessions.get_session()

        async def send(target_url: str) -> aiohttp.ClientResponse:
            return await session.request(
                method,
                target_url,
                data=_iter_body(chunks) if chunks else None,
                headers=headers,
                proxy=http.get_proxy(target_url),
                ssl=tls.get_ssl_option(target_url),
                timeout=_TIMEOUT,
                allow_redirects=False,
            )

        try:
            response = await send(url)
            location = urljoin(url, response.headers.get("Location", ""))
            if method == "GET" and 300 <= response.status < 400 and self._has_base_origin(location):
                response.release()
                response = await send(location)
            async with response:
                if not 200 <= response.status < 300:
                    raise await transport.read_http_error(model, response, credentials.redact)
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError) as error:
            raise transport.map_connection_error(model, url, error, credentials.redact) from None
        except (aiohttp.ClientError, OSError):
            raise ModelError(f"The connection to the batch API of {model} was lost.", retryable=True) from None

    def _has_base_origin(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self.model.resolved_url)[:2]

    def _map_batch_error(self, status: int, error: object) -> ModelError:
        return error_mapping.map_http_error(
            self.model, status, {}, json.dumps(error), self._resources.credentials.redact
        )


def get_resource_path(collection_path: str, resource_id: str) -> str:
    """Return the path of a batch or a file. Gemini's ids start with the name of their collection, which is dropped."""
    return f"{collection_path}/{quote(resource_id.rpartition('/')[2])}"


def join_entries(entries: Sequence[bytes], separator: bytes) -> list[bytes]:
    """Return the chunks of `separator.join(entries)`, without copying the entries."""
    return [chunk for entry in entries for chunk in (separator, entry)][1:]


async def _iter_body(chunks: Sequence[bytes]) -> AsyncIterator[bytes]:
    for start in range(0, len(chunks), _CHUNKS_PER_WRITE):
        yield b"".join(chunks[start : start + _CHUNKS_PER_WRITE])
