"""The replay cache: recorded replies in the store and, if the notebook has one, in its record file.

A key is a request's digest and a suffix: a sample number, "summary" or "window". The suffixes, and the keys in a
reply's `provider_data`, are stored and must not change.
"""

import asyncio
import contextlib
import time
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Literal

from agsdk_notebook.credentials import Credentials
from agsdk_notebook.errors import InputError, StoreError, suggest_name
from agsdk_notebook.messages import Message, Reply, Request, ToolCall
from agsdk_notebook.providers.local import manager
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.replay import keys
from agsdk_notebook.providers.replay.miss_diagnosis import RequestSummary, compute_fingerprint, diagnose_miss
from agsdk_notebook.providers.replay.shared_cache import (
    RecordFileCache,
    format_model_label,
    serialize_instance_settings,
)
from agsdk_notebook.store import format1, replies
from agsdk_notebook.store.database import Store
from agsdk_notebook.store.record_schema import RequestFingerprint
from agsdk_notebook.store.replies import ReplyRecord

ReplayMode = Literal["on", "off", "only"]
_MODES: dict[str, ReplayMode] = {
    "": "on",
    "on": "on",
    "1": "on",
    "true": "on",
    "yes": "on",
    "off": "off",
    "0": "off",
    "false": "off",
    "no": "off",
    "only": "only",
}
#: How long a reply waits for another process's write lock. After that, the store retries in the background.
COMMIT_TIMEOUT_SECONDS = 2


def get_replay_mode(credentials: Credentials) -> ReplayMode:
    """Return the mode that `AGSDK_REPLAY` sets. Raise `InputError` for an unknown value."""
    value = (credentials.get_variable("AGSDK_REPLAY") or "").lower()
    if value not in _MODES:  # With a default, a misspelled "only" would send billed requests.
        raise InputError(f"AGSDK_REPLAY is {value!r}.{suggest_name(value, _MODES)} Set it to on, off or only.")
    return _MODES[value]


class ReplayCache:
    """Looks up and records the replies of one turn or table job.

    Args:
        store: The store that holds the records.
        model: The model whose identity and settings are part of each key.
        claimed_keys: The keys that this execution of the cell has used, so that a repeated request is a new sample.
            The set is updated in place.
        force_refresh: Ignore and overwrite existing records, as for `--again`.
        record_as_drafts: Keep each new record as a draft until `finalize_drafts`.
        cell_id: The id of the requesting cell, or "".
        requester_label: Names the requesting cell in error messages.
        shared_cache: The cache in the notebook's record file, if there is one.
        can_write_file: Whether the record file may be written.
    """

    def __init__(
        self,
        store: Store,
        model: Model,
        claimed_keys: set[str],
        *,
        force_refresh: bool,
        record_as_drafts: bool,
        cell_id: str,
        requester_label: str,
        shared_cache: RecordFileCache | None,
        can_write_file: bool,
    ) -> None:
        self.requester_label = requester_label
        self._store = store
        self._claimed_keys = claimed_keys
        self._force_refresh = force_refresh
        self._record_as_drafts = record_as_drafts
        self._cell_id = cell_id
        self._shared_cache = shared_cache
        self._can_write_file = can_write_file
        self._model_label = format_model_label(model)
        self._window_suffix = f"window{model.context_window or ''}"
        location = manager.get_weights_id(model) if model.is_local else (model.resolved_url_or_empty, model.name)
        self._model_identity: tuple[object, ...] = (location, model.thinking, model.temperature, model.max_tokens)
        if settings := serialize_instance_settings(model):
            self._model_identity += (settings,)
        if model.replay_params:
            self._model_identity += (model.replay_params,)
        if model.provider_name == "anthropic":  # Format 1 keys have Anthropic's Chat Completions URL.
            chat_model = replace(model, api="chat", base_url=model.base_url or model.service.default_url)
            location = (chat_model.resolved_url, model.name)
        self._format1_identity = (location, *self._model_identity[1:])
        self._has_format1_records = format1.has_records(store.query)
        #: The names of a table job's row values. `explain_miss` reports a change in these as changed rows.
        self.row_value_names: Container[str] = ()
        #: The subset of `claimed_keys` that this instance claimed.
        self._keys_to_release: list[str] = []
        self._drafts: dict[str, ReplyRecord] = {}
        #: The records between `record_reply` and `commit`.
        self._uncommitted: dict[str, ReplyRecord] = {}
        self._commit_lock = asyncio.Lock()
        #: The requests whose fingerprints are stored with their records, to diagnose later misses.
        self._requests_to_fingerprint: dict[str, Request] = {}
        #: The latest request of `_compute_key`, and its digest.
        self._last_request = Request(messages=())
        self._last_digest = ""
        self._hasher = keys.RequestHasher(self._model_identity)

    @property
    def has_writable_record_file(self) -> bool:
        return self._shared_cache is not None and self._can_write_file

    def find_record(self, request: Request) -> ReplyRecord | None:
        """Return the record that `claim_key` would return, without claiming its key."""
        return self._lookup_record(request, self._get_next_sample(request), mark_used=False)

    def claim_key(self, request: Request) -> tuple[str, ReplyRecord | None]:
        """Claim the key of the request's next sample. Return the key, and its record or None."""
        sample = self._get_next_sample(request)
        key = self._compute_key(request, sample)
        record = self._lookup_record(request, sample, mark_used=True)
        self._claimed_keys.add(key)
        self._keys_to_release.append(key)
        return key, record

    def register_pending(self, key: str, request: Request) -> None:
        """Associate `request` with `key`. Call this before `record_reply` or `record_failure`."""
        # A table job does not use drafts, and stores only its first row's fingerprint.
        if self._record_as_drafts or not self._requests_to_fingerprint:
            self._requests_to_fingerprint[key] = request
        if self._shared_cache:
            self._shared_cache.register_pending(key, request)

    def read_stored(self, key: str) -> ReplyRecord | None:
        """Return the record that another run has stored since `claim_key`. With `force_refresh`, return None."""
        return None if self._force_refresh else replies.read_record(self._store, key)

    def use_record(self, key: str, record: ReplyRecord) -> None:
        """Make `record` this run's answer for `key`: it becomes final with the turn, and goes into the record file."""
        if record.is_draft:
            self._drafts[key] = record
        if self._shared_cache:
            self._shared_cache.queue_record(key, record)

    def record_reply(self, key: str, reply: Reply) -> None:
        """Queue `reply` for the store. Call `commit` next."""
        self._uncommitted[key] = self._write_record(key, reply, is_draft=self._record_as_drafts)

    async def commit(self, key: str) -> ReplyRecord | None:
        """Wait until the reply for `key` is on disk. If another run stored one first, return that run's record."""
        record = self._uncommitted.pop(key)
        if record.is_inserted:
            self.use_record(key, record)
            return None
        deadline = time.monotonic() + COMMIT_TIMEOUT_SECONDS
        async with self._commit_lock:  # Each attempt on a locked store blocks the event loop, so only one row polls.
            with contextlib.suppress(StoreError):  # The write stays queued, and the run reports that when it ends.
                await self._store.wait_until_flushed(deadline - time.monotonic())
        conflicting_record = None if self._force_refresh else replies.read_conflicting(self._store, key, record)
        self.use_record(key, conflicting_record or record)
        return conflicting_record

    async def commit_all(self, cache_keys: Sequence[str]) -> dict[str, ReplyRecord]:
        """Commit `cache_keys` like `commit`, and return the conflicts. Raise `StoreError` if the write fails."""
        await self._store.wait_until_flushed()
        return {key: record for key in cache_keys if (record := await self.commit(key))}

    def record_failure(self, key: str) -> None:
        """Mark a row as failed in the record file only, for users who replay the job and cannot send the request."""
        if self._shared_cache:
            self._shared_cache.queue_failure(key)

    def has_failed(self, key: str) -> bool:
        """Return whether the record file marks the row for `key` as failed."""
        return bool(self._shared_cache and self._shared_cache.has_failed(key))

    def find_summary(self, request: Request) -> tuple[ReplyRecord, int] | None:
        """Return the summary that compacted `request` and the number of trailing messages that were kept, or None.

        The key is that of the uncompacted request, because the decision to compact depends on token estimates.
        """
        record = self._lookup_record(request, "summary", mark_used=True)
        return (record, record.reply.provider_data["summary"]["kept"]) if record else None

    def expect_summary(self, request: Request) -> str:
        """Return the key for the summary of `request`, to pass to `record_summary`."""
        key = self._compute_key(request, "summary")
        self.register_pending(key, request)
        return key

    async def record_summary(self, key: str, reply: Reply, kept_message_count: int) -> tuple[Reply, int]:
        """Store a summary and its `kept_message_count`. Return them, or the pair that another run stored first."""
        self.record_reply(key, replace(reply, provider_data={"summary": {"kept": kept_message_count}}))
        if conflicting_record := await self.commit(key):
            return conflicting_record.reply, conflicting_record.reply.provider_data["summary"]["kept"]
        return reply, kept_message_count

    def find_context_window(self, request: Request) -> int | None:
        """Return the context window for which `request` was split into chunks. A replay has no server to query."""
        record = self._lookup_record(request, self._window_suffix, mark_used=False)
        return record.reply.provider_data["window"]["tokens"] if record else None

    def record_context_window(self, request: Request, context_window: int) -> None:
        reply = Reply(Message("model", ()), provider_data={"window": {"tokens": context_window}})
        key = self._compute_key(request, self._window_suffix)
        self.register_pending(key, request)
        self.use_record(key, self._write_record(key, reply, is_draft=False))

    def finalize_drafts(self) -> None:
        for key, draft in self._drafts.items():
            replies.finalize_draft(self._store, key, draft, overwrite=self._force_refresh)

    def save_to_record_file(self, denied_calls: Sequence[ToolCall] = ()) -> str:
        """Write the queued replies, and which of their calls the user denied. Return a note for the user, or ""."""
        if not (self._shared_cache and self._can_write_file):
            return ""
        try:
            return self._shared_cache.save(denied_calls, overwrite=self._force_refresh)
        except (InputError, OSError) as error:
            return f"The answer is cached, but could not be written to the record file. {error}"

    def release_keys(self, *, discard_drafts: bool) -> None:
        """Release the keys of an unfinished turn, so that its retry claims the same keys."""
        self._claimed_keys.difference_update(self._keys_to_release)
        if discard_drafts:
            for key, draft in self._drafts.items():
                replies.delete_draft(self._store, key, draft)

    def explain_miss(self, request: Request | None = None) -> str:
        """Return the reason for the cache miss of `request` (default: the last lookup), or "" if it is unknown."""
        if self._force_refresh:
            return "--again (again=True) bypasses the cache, so remove it"
        request = request or self._last_request
        if self._shared_cache and (cause := self._shared_cache.explain_miss(request, self.row_value_names)):
            return cause
        stored_summaries = (
            RequestSummary(cell_id, model_label, RequestFingerprint.model_validate(fingerprint))
            for cell_id, model_label, fingerprint in replies.load_request_summaries(self._store)
        )
        return diagnose_miss(request, self._summarize_request(request), stored_summaries, self.row_value_names)

    def _summarize_request(self, request: Request) -> RequestSummary:
        return RequestSummary(self._cell_id, self._model_label, compute_fingerprint(request))

    def _lookup_record(self, request: Request, suffix: str, *, mark_used: bool) -> ReplyRecord | None:
        """Return a record from the record file, the store, or the store's format 1 records.

        With `mark_used`, the record becomes final with the turn and is queued for the record file.
        """
        if self._force_refresh:
            return None
        key = self._compute_key(request, suffix)
        record = replies.read_record(self._store, key)
        if self._has_format1_records and (record is None or record.is_draft):
            record = replies.migrate_format1_record(self._store, key, self._format1_identity, request) or record
        if self._shared_cache:
            record = self._shared_cache.find_record(key, request, record, mark_used=mark_used)
        if mark_used and record and record.is_draft:
            self._drafts[key] = record
        if record is None and (legacy_request := keys.get_legacy_request(request)):
            record = self._lookup_record(legacy_request, suffix, mark_used=mark_used)
            self._compute_key(request, suffix)  # Restores `_last_request` for `explain_miss`.
        return record

    def _write_record(self, key: str, reply: Reply, *, is_draft: bool) -> ReplyRecord:
        summary_json = None
        if key in self._requests_to_fingerprint:
            summary = self._summarize_request(self._requests_to_fingerprint[key])
            summary_json = [summary.cell_id, summary.model_label, summary.fingerprint.to_json()]
        record = ReplyRecord(reply, time.time(), is_draft)
        return replies.write_record(self._store, key, record, summary_json, overwrite=self._force_refresh)

    def _get_next_sample(self, request: Request) -> str:
        """Return the lowest sample number of `request` whose key is unclaimed, as the suffix of that key."""
        sample = 0
        while self._compute_key(request, str(sample)) in self._claimed_keys:
            sample += 1
        return str(sample)

    def _compute_key(self, request: Request, suffix: str) -> str:
        if request is not self._last_request:
            self._last_digest = self._hasher.compute_digest(request)
            self._last_request = request
        return f"{self._last_digest}/{suffix}"
