"""The `BatchApi` of Gemini."""

import json
from collections.abc import Sequence
from urllib.parse import quote, urlsplit

from agsdk_notebook.messages import Json
from agsdk_notebook.providers.batches.base import (
    PAGE_SIZE,
    BatchApi,
    BatchResult,
    BatchState,
    BatchStatus,
    join_entries,
)
from agsdk_notebook.providers.protocols import gemini

_UPLOAD_PATH = "/upload/v1beta/files"
_MIME_TYPE = "application/jsonl"
#: By the last word of `BATCH_STATE_*`. Every other state means that the batch is running.
_STATES: dict[str, BatchState] = {
    "SUCCEEDED": "completed",
    "EXPIRED": "expired",
    "CANCELLED": "cancelled",
    "FAILED": "failed",
}
_GRPC_CANCELLED = 1
#: The HTTP status of each gRPC code that is not a server error.
_STATUS_BY_GRPC_CODE = {3: 400, 5: 404, 6: 409, 7: 403, 8: 429, 9: 400, 11: 400, 16: 401}


class GeminiBatchApi(BatchApi):
    wire_format = gemini
    _batches_path = "/v1beta/batches"
    _files_path = "/v1beta/files"
    _download_suffix = ":download?alt=media"
    _cancel_suffix = ":cancel"

    async def upload_entries(self, name: str, entries: Sequence[bytes]) -> str:
        chunks = join_entries(entries, b"\n")
        headers = {
            "X-Goog-Upload-Protocol": "resumable",
            "X-Goog-Upload-Command": "start",
            "X-Goog-Upload-Header-Content-Length": str(sum(map(len, chunks))),
            "X-Goog-Upload-Header-Content-Type": _MIME_TYPE,
        }
        description = json.dumps({"file": {"displayName": name, "mimeType": _MIME_TYPE}}).encode()
        async with self._open_response("POST", self._get_url(_UPLOAD_PATH), [description], headers) as response:
            upload_url = response.headers["X-Goog-Upload-URL"]
        if not self._has_base_origin(upload_url):  # A gateway forwards Google's own URL, which would bypass it.
            upload_url = self._get_url(f"{_UPLOAD_PATH}?{urlsplit(upload_url).query}")
        headers = {"Content-Type": _MIME_TYPE, "X-Goog-Upload-Command": "upload, finalize", "X-Goog-Upload-Offset": "0"}
        return str((await self._send_chunks("POST", upload_url, chunks, headers))["file"]["name"])

    async def create_batch(self, name: str, input_file: str, entries: Sequence[bytes]) -> BatchStatus:
        path = f"/v1beta/models/{quote(self.model.name.removeprefix('models/'))}:batchGenerateContent"
        body = {"batch": {"displayName": name, "inputConfig": {"fileName": input_file}}}
        return self._parse_status(await self._fetch_json("POST", path, body))

    async def find_batch(self, name: str, created_at: float, request_count: int) -> BatchStatus | list[str]:
        cursor = ""
        while True:  # The order of the list is not documented, so every page is read.
            page = await self._fetch_json("GET", f"{self._batches_path}?pageSize={PAGE_SIZE}{cursor}")
            for operation in page.get("operations", []):
                if operation["metadata"].get("displayName") == name:
                    return self._parse_status(operation)
            if not page.get("nextPageToken"):
                return []
            cursor = f"&pageToken={quote(page['nextPageToken'], '')}"

    def _parse_result(self, line: Json) -> BatchResult:
        if "response" in line:
            return BatchResult(line["key"], line["response"])
        error = line.get("error") or line["status"]
        return BatchResult(
            line["key"], None if error.get("code") == _GRPC_CANCELLED else error, _get_http_status(error)
        )

    def _build_entry(self, custom_id: str, body: Json) -> Json:
        return {"key": custom_id, "request": body}

    def _parse_status(self, operation: Json) -> BatchStatus:
        batch = operation["metadata"]
        counts = batch.get("batchStats", {})
        state = _STATES.get(batch["state"].rpartition("_")[2], "running")
        error = operation.get("error", {})
        result_file = (operation.get("response") or batch.get("output") or {}).get("responsesFile")
        return BatchStatus(
            remote_id=operation["name"],
            state=state,
            succeeded_count=int(counts.get("successfulRequestCount", 0)),
            failed_count=int(counts.get("failedRequestCount", 0)),
            result_files=(result_file,) if result_file else (),
            error=self._map_batch_error(_get_http_status(error), error) if state == "failed" else None,
        )


def _get_http_status(error: Json) -> int:
    code = error.get("code", 0)
    return code if code >= 400 else _STATUS_BY_GRPC_CODE.get(code, 500)
