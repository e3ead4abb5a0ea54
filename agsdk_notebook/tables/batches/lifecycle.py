"""The phases of one batch: its submission, its recovery after a crash, its collection and its cancellation.

Each phase is on disk before the request that it announces. Only the holder of the batch's file lock changes the batch,
and the operating system releases that lock when its process dies.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import filelock

from agsdk_notebook.agent.run import MeteredRun
from agsdk_notebook.budget import BUDGET_LOCK
from agsdk_notebook.compact_json import to_compact_json
from agsdk_notebook.errors import AgentError, ModelError
from agsdk_notebook.providers.batches.base import PARSE_ERRORS, BatchStatus
from agsdk_notebook.providers.batches.selection import get_batch_api_class
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.resources import ProviderResources
from agsdk_notebook.providers.serialization import decode_model, encode_model
from agsdk_notebook.store import batches, spending
from agsdk_notebook.store.batches import StoredBatch
from agsdk_notebook.store.database import Store
from agsdk_notebook.store.key_value import make_key
from agsdk_notebook.tables.batches import results
from agsdk_notebook.usage import Usage

_RESULTS_PER_TRANSACTION = 2000
_LOCK_POLL_SECONDS = 0.05


def serialize_model(model: Model) -> str:
    """Return the value of `StoredBatch.model`."""
    return json.dumps({"model": encode_model(model), "protocol": model.protocol, "url": model.resolved_url})


def deserialize_model(batch: StoredBatch) -> tuple[Model, str]:
    """Return the model of `batch`, and the base URL to which the batch was submitted."""
    data = json.loads(batch.model)
    return replace(decode_model(data["model"]), api=data["protocol"]), data["url"]


def hash_api_key(batch_id: str, model: Model, resources: ProviderResources) -> str:
    """Return the value of `StoredBatch.key_hash`."""
    return make_key(batch_id, model.get_api_key(resources.credentials))[:8]


def format_custom_id(batch_id: str, request_index: int) -> str:
    return f"{batch_id}-{request_index}"


@contextlib.contextmanager
def try_lock(store: Store, name: str) -> Iterator[bool]:
    """Hold the cross-process lock `name` if it is free, and yield whether it was."""
    lock = store.create_lock(name)
    with store.translate_errors(), contextlib.suppress(filelock.Timeout):
        lock.acquire(blocking=False)
    try:
        yield lock.is_locked
    finally:
        lock.release()


class BatchLifecycle:
    """Advances one batch with the connection settings of `model`, and charges its results to `run`.

    `job_key` identifies the job of `run`, whose own limits are charged only for a batch that this job submitted.
    """

    def __init__(
        self, run: MeteredRun, job_key: str, model: Model, resources: ProviderResources, batch: StoredBatch
    ) -> None:
        #: The stored state, as of the latest method call.
        self.batch = batch
        #: Whether `run` was charged for the batch.
        self.is_charged = False
        #: The provider's ids of running batches that may be this one, while its creation is unconfirmed.
        self.candidate_ids: list[str] = []
        self._run = run
        self._job_key = job_key
        self._store = run.workspace.store
        self._resources = resources
        model = replace(model, api=deserialize_model(batch)[0].protocol)
        self._api = get_batch_api_class(model)(model, resources)
        self._unconfirmed_since: float | None = None

    async def submit_batch(self, entries: Sequence[bytes], store_claims: Callable[[], bool]) -> bool:
        """Upload `entries` and create the batch, unless `store_claims` returns False. Return the result of that call.

        Raises:
            ModelError: The submission failed. The batch stays open if the provider may have created it.
        """
        batch = self.batch
        with try_lock(self._store, batch.id), _translate_parse_errors(self._api.model):
            await self._store.wait_until_writable()
            if not store_claims():
                return False
            try:
                batch.input_file = await self._api.upload_entries(batch.id, entries)
                await self._store.wait_until_writable()
                batches.save_batch(self._store, replace(batch, phase="creating"))
                batch.phase = "creating"
                self._run.mark_request_sent()
                status = await self._api.create_batch(batch.id, batch.input_file, entries)
            except BaseException as error:
                if batch.phase == "uploading" or _is_rejection(error):
                    await self._release_batch()
                raise
            await self._save_status(status)
        return True

    async def refresh_batch(self) -> None:
        """Update `batch` from the provider, and collect it if it has ended, unless another run is doing so.

        Raises:
            ModelError: A request failed, or the provider refused to run the batch, which is then released.
        """
        with try_lock(self._store, self.batch.id) as is_locked, _translate_parse_errors(self._api.model):
            if self._reload_batch() and is_locked:
                await self._advance_batch()

    async def cancel_batch(self) -> None:
        """Cancel the batch, and collect it if it has ended. Release it if the provider does not have it."""
        while True:
            with try_lock(self._store, self.batch.id) as is_locked, _translate_parse_errors(self._api.model):
                if is_locked:
                    return await self._cancel_locked_batch()
            await asyncio.sleep(_LOCK_POLL_SECONDS)

    async def _cancel_locked_batch(self) -> None:
        try:
            if self._reload_batch():
                await self._advance_batch(is_cancelling=True)
        except ModelError as error:
            if error.status != 404:
                raise
            await self._discard_batch()
        if self.candidate_ids:
            raise ModelError(
                f"The creation of batch {self.batch.id} got no response, and the batch cannot be identified until it "
                f"ends. It may be {' or '.join(self.candidate_ids)}. Cancel that in the provider's console, or wait."
            )
        if self.batch.phase == "creating":
            await self._discard_batch()
        elif self.batch.is_open:
            await self._api.cancel_batch(self.batch.remote_id)
            self.batch.state = "cancelling"
            batches.queue_batch(self._store, self.batch)
            await self._advance_batch()

    def _reload_batch(self) -> bool:
        """Read `batch` from the store, and return whether it is open."""
        self.batch = batches.load_batch(self._store, self.batch.id) or replace(self.batch, phase="released")
        return self.batch.is_open

    async def _advance_batch(self, *, is_cancelling: bool = False) -> None:
        if self.batch.phase == "uploading":  # Its process died before the creation request.
            await self._release_batch()
            return
        try:
            if self.batch.phase == "creating":
                status = await self._find_batch(checks_key=not is_cancelling)
            else:
                status = await self._api.fetch_status(self.batch.remote_id)
            if status is None:
                return
            await self._save_status(status)
            error = status.error
            if error and not status.result_files and (error.status == 429 or not error.retryable):
                await self._release_batch(keep_listed=error.status != 429)
                raise error
            if status.has_ended:
                await self._collect_results(status, allow_incomplete=is_cancelling)
        except ModelError as error:
            if error.status != 404 or not self.batch.is_open:
                raise
            raise self._create_not_found_error("has no such batch or no longer has its results", 404) from None

    async def _find_batch(self, checks_key: bool) -> BatchStatus | None:
        """Return the status of a batch whose creation got no response, or None. Release it if it was not created."""
        batch = self.batch
        self._unconfirmed_since = self._unconfirmed_since or time.monotonic()
        unconfirmed_seconds = time.monotonic() - self._unconfirmed_since
        match = await self._api.find_batch(batch.id, batch.created_at, batch.request_count)
        if isinstance(match, BatchStatus):
            self.candidate_ids = []
            return match
        known_ids = {other_batch.remote_id for other_batch in batches.load_batches(self._store)}
        self.candidate_ids = [remote_id for remote_id in match if remote_id not in known_ids]
        if checks_key and batch.key_hash != hash_api_key(batch.id, self._api.model, self._resources):
            raise self._create_not_found_error("does not list it for this API key", None)
        if not self.candidate_ids and unconfirmed_seconds >= self._resources.batch_limits.creation_timeout_seconds:
            await self._release_batch()
        return None

    def _create_not_found_error(self, cause: str, status: int | None) -> ModelError:
        batch_id = self.batch.display_id
        return ModelError(
            f"Batch {batch_id} was not submitted again, because it may be paid for, but {self._api.model} {cause}. "
            f"Use the API key that submitted it, or discard it with `%agent batches cancel {batch_id}`.",
            status=status,
            is_systemic=True,
        )

    async def _save_status(self, status: BatchStatus) -> None:
        state = status.state
        if self.batch.state in batches.CANCELLED_STATES:  # A provider may be slow to report a cancellation.
            state = "cancelled" if status.has_ended else "cancelling"
        self.batch = replace(
            self.batch,
            phase="submitted",
            remote_id=status.remote_id,
            state=state,
            succeeded_count=status.succeeded_count,
            failed_count=status.failed_count,
        )
        batches.queue_batch(self._store, self.batch)
        await self._store.wait_until_flushed()

    async def _collect_results(self, status: BatchStatus, *, allow_incomplete: bool) -> None:
        """Store every result, replace the reservation with the actual cost, and delete the provider's files.

        Raises:
            ModelError: The download failed, or it lacks several results and `allow_incomplete` is False.
        """
        batch = self.batch
        store = self._store
        indexes_by_id = {format_custom_id(batch.id, index): index for index in range(batch.request_count)}
        unsaved_results: list[tuple[int, str]] = []
        total_usage = Usage()
        succeeded_count = 0
        for _ in range(2):  # A line that is malformed or absent in two downloads was not truncated in transit.
            line_count = 0
            async for result in self._api.iter_results(status):
                line_count += 1
                if result.body is None or (index := indexes_by_id.pop(result.custom_id, None)) is None:
                    continue
                encoded_result, usage = results.encode_result(self._api, batch, result.status, result.body)
                unsaved_results.append((index, store.redact_json(to_compact_json(encoded_result))))
                succeeded_count += result.status == 200
                if usage:
                    total_usage += usage
                if len(unsaved_results) == _RESULTS_PER_TRANSACTION:
                    await self._save_results(unsaved_results)
            if succeeded_count >= status.succeeded_count:
                break
        else:
            if not allow_incomplete:
                _check_download_complete(status, line_count, succeeded_count)
        await self._save_results(unsaved_results)
        if status.succeeded_count > succeeded_count:  # Gemini may return no results for a cancelled batch.
            total_usage += results.estimate_usage(self._api, batch, status.succeeded_count - succeeded_count)
        self.batch = replace(batch, phase="collected", cost_usd=total_usage.cost_usd if total_usage.spent_tokens else 0)
        with BUDGET_LOCK, store.lock_connection():  # No flush may separate the charge from the phase.
            batches.queue_batch(store, self.batch)
            self._charge_usage(total_usage)
        await store.wait_until_flushed()
        batches.save_batch(store, self.batch)  # Sync the phase to disk before the results become unavailable.
        await self._delete_files(status.result_files)

    async def _save_results(self, unsaved_results: list[tuple[int, str]]) -> None:
        await asyncio.sleep(0)
        await self._store.wait_until_writable()
        batches.save_results(self._store, self.batch.id, unsaved_results)
        unsaved_results.clear()

    def _charge_usage(self, usage: Usage) -> None:
        """Add `usage` to the run's turn and to the job that submitted the batch, which may be another."""
        run = self._run
        self.is_charged = True
        run.mark_request_sent()
        run.turn.usage += usage
        spending.add_spending(self._store, usage, self.batch.job_key)
        run.save_turn()
        for budget in run.get_budgets() if self.batch.job_key == self._job_key else run.owner.get_budgets():
            budget.charge(usage)
            budget.refresh_batch_reservation()

    async def _release_batch(self, *, keep_listed: bool = False) -> None:
        await self._store.wait_until_writable()
        batches.release_batch(self._store, self.batch, keep_listed=keep_listed)
        await self._delete_files(())

    async def _discard_batch(self) -> None:
        """Release a batch that the provider does not have, as cancelled, so that no waiting job resubmits it."""
        self.batch.state = "cancelled"
        await self._release_batch(keep_listed=True)

    async def _delete_files(self, result_files: Sequence[str]) -> None:
        for file_id in filter(None, [self.batch.input_file, *result_files]):
            with contextlib.suppress(ModelError):  # The provider deletes a file when its retention ends.
                await self._api.delete_file(file_id)


def _check_download_complete(status: BatchStatus, line_count: int, succeeded_count: int) -> None:
    """Raise a retryable `ModelError` unless malformed lines explain why a download lacks some successful results."""
    expected_count = status.succeeded_count
    if status.state == "completed":
        expected_count += status.failed_count
    elif not status.result_files:
        return
    is_truncated = line_count < expected_count - 1  # A lost newline joins two lines.
    if is_truncated or (not succeeded_count and status.succeeded_count > min(line_count, 1)):
        raise ModelError(
            f"The results of batch {status.remote_id} are incomplete: {succeeded_count:,} of "
            f"{status.succeeded_count:,} answers were readable. Try again later, or keep only those with "
            f"`%agent batches cancel {status.remote_id}`.",
            retryable=True,
        )


def _is_rejection(error: BaseException) -> bool:
    """Return whether `error` shows that a creation request had no effect: it was refused, or was never sent."""
    if not isinstance(error, ModelError):
        return False
    return error.is_systemic if error.status is None else 400 <= error.status < 500 and error.status != 408


@contextlib.contextmanager
def _translate_parse_errors(model: Model) -> Iterator[None]:
    try:
        yield
    except AgentError:
        raise
    except PARSE_ERRORS as error:
        raise ModelError(
            f"The batch API of {model} sent an invalid response ({type(error).__name__}). Check the base URL."
        ) from error
