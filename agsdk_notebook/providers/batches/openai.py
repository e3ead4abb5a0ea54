"""The `BatchApi` of OpenAI, for Responses and Chat Completions."""

import json
import uuid
from collections.abc import Sequence
from typing import get_args

from agsdk_notebook.messages import Json
from agsdk_notebook.providers import error_mapping
from agsdk_notebook.providers.batches.base import (
    CLOCK_SKEW_SECONDS,
    BatchApi,
    BatchResult,
    BatchState,
    BatchStatus,
    join_entries,
)
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.protocols import openai_chat, openai_responses
from agsdk_notebook.providers.resources import ProviderResources

#: The key in a batch's `metadata` that holds its name. A later release must find the batches of this one.
_NAME_KEY = "agsdk_batch"
_MAX_REPORTED_ERRORS = 3


class OpenAiBatchApi(BatchApi):
    _batches_path = "/batches"
    _files_path = "/files"
    _download_suffix = "/content"

    def __init__(self, model: Model, resources: ProviderResources) -> None:
        super().__init__(model, resources)
        self.wire_format = openai_responses if model.protocol == "responses" else openai_chat
        self._endpoint = f"/v1{self.wire_format.get_path(model)}"

    async def upload_entries(self, name: str, entries: Sequence[bytes]) -> str:
        boundary = uuid.uuid4().hex
        preamble = (
            f'--{boundary}\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
            f'--{boundary}\r\nContent-Disposition: form-data; name="file"; filename="{name}.jsonl"\r\n'
            "Content-Type: application/octet-stream\r\n\r\n"
        )
        chunks = [preamble.encode(), *join_entries(entries, b"\n"), f"\r\n--{boundary}--\r\n".encode()]
        headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        return str((await self._send_chunks("POST", self._get_url(self._files_path), chunks, headers))["id"])

    async def create_batch(self, name: str, input_file: str, entries: Sequence[bytes]) -> BatchStatus:
        body = {
            "input_file_id": input_file,
            "endpoint": self._endpoint,
            "completion_window": "24h",
            "metadata": {_NAME_KEY: name},
        }
        return self._parse_status(await self._fetch_json("POST", self._batches_path, body))

    async def find_batch(self, name: str, created_at: float, request_count: int) -> BatchStatus | list[str]:
        async for batch in self._iter_batches("after"):
            if (batch.get("metadata") or {}).get(_NAME_KEY) == name:
                return self._parse_status(batch)
            if batch["created_at"] < created_at - CLOCK_SKEW_SECONDS:
                break
        return []

    def _parse_result(self, line: Json) -> BatchResult:
        if response := line.get("response"):
            return BatchResult(line["custom_id"], response["body"], response["status_code"])
        error = line["error"]
        if error.get("code") in ("batch_expired", "batch_cancelled"):
            return BatchResult(line["custom_id"])
        return BatchResult(line["custom_id"], error, error_mapping.infer_status(json.dumps(error)))

    def _build_entry(self, custom_id: str, body: Json) -> Json:
        return {"custom_id": custom_id, "method": "POST", "url": self._endpoint, "body": body}

    def _parse_status(self, batch: Json) -> BatchStatus:
        counts = batch.get("request_counts") or {}
        error = None
        if batch["status"] == "failed":
            causes = (batch.get("errors") or {}).get("data") or []
            is_queue_full = any(cause.get("code") == "token_limit_exceeded" for cause in causes)
            error = self._map_batch_error(429 if is_queue_full else 400, causes[:_MAX_REPORTED_ERRORS])
        return BatchStatus(
            remote_id=batch["id"],
            state=batch["status"] if batch["status"] in get_args(BatchState) else "running",
            succeeded_count=counts.get("completed") or 0,
            failed_count=counts.get("failed") or 0,
            result_files=tuple(filter(None, [batch.get("output_file_id"), batch.get("error_file_id")])),
            error=error,
        )
