"""The `BatchApi` of Anthropic. Its batches have no name and no input file, and a batch is its own result file."""

import contextlib
import json
from collections.abc import Sequence
from datetime import datetime

from agsdk_notebook.errors import ModelError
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
from agsdk_notebook.providers.protocols import anthropic

_PATH = "/messages/batches"
#: A batch is identified from this many lines of its results, because a line may be malformed.
_IDENTIFYING_LINE_COUNT = 10


class AnthropicBatchApi(BatchApi):
    wire_format = anthropic
    _batches_path = _PATH
    _files_path = _PATH
    _download_suffix = "/results"  # The batch's `results_url` would bypass a gateway.

    async def create_batch(self, name: str, input_file: str, entries: Sequence[bytes]) -> BatchStatus:
        chunks = [b'{"requests":[', *join_entries(entries, b","), b"]}"]
        return self._parse_status(await self._send_chunks("POST", self._get_url(_PATH), chunks))

    async def find_batch(self, name: str, created_at: float, request_count: int) -> BatchStatus | list[str]:
        unidentified_ids = []
        async for batch in self._iter_batches("after_id"):
            if datetime.fromisoformat(batch["created_at"]).timestamp() < created_at - CLOCK_SKEW_SECONDS:
                break
            if sum(batch["request_counts"].values()) != request_count or batch.get("archived_at"):
                continue
            status = self._parse_status(batch)
            if not status.has_ended:
                unidentified_ids.append(status.remote_id)
            elif await self._has_result_of(status, name):
                return status
        return unidentified_ids

    def _parse_result(self, line: Json) -> BatchResult:
        result = line["result"]
        if result["type"] != "errored":
            return BatchResult(line["custom_id"], result.get("message"))
        error = result["error"]
        is_not_found = (error.get("error") or {}).get("type") == "not_found_error"
        http_status = 404 if is_not_found else error_mapping.infer_status(json.dumps(error))
        return BatchResult(line["custom_id"], error, http_status)

    def _build_entry(self, custom_id: str, body: Json) -> Json:
        return {"custom_id": custom_id, "params": body}

    async def _has_result_of(self, status: BatchStatus, name: str) -> bool:
        """Return whether a leading result of an ended batch has an id that starts with `name`."""
        try:
            async with contextlib.aclosing(self.iter_results(status)) as results:
                for _ in range(_IDENTIFYING_LINE_COUNT):
                    if (await anext(results, BatchResult(""))).custom_id.startswith(name):
                        return True
        except ModelError as error:
            if error.status != 404:  # Its owner may have just deleted it.
                raise
        return False

    def _parse_status(self, batch: Json) -> BatchStatus:
        counts = batch["request_counts"]
        is_cancelled = batch.get("cancel_initiated_at") or counts["canceled"]
        state: BatchState = "cancelling" if is_cancelled else "running"
        if has_ended := batch["processing_status"] == "ended":
            state = "cancelled" if is_cancelled else "expired" if counts["expired"] else "completed"
        return BatchStatus(
            remote_id=batch["id"],
            state=state,
            succeeded_count=counts["succeeded"],
            failed_count=counts["errored"],
            result_files=(batch["id"],) if has_ended else (),
        )
