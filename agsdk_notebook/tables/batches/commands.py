"""`%agent batches`: listing, collecting and cancelling the store's batches without running their jobs."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from agsdk_notebook.agent.run import MeteredRun, RunOwner
from agsdk_notebook.errors import InputError, ModelError, suggest_name
from agsdk_notebook.providers.client import Client
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.resources import ProviderResources
from agsdk_notebook.store import batches
from agsdk_notebook.store.batches import StoredBatch
from agsdk_notebook.tables.batches.lifecycle import BatchLifecycle, deserialize_model
from agsdk_notebook.turn import Turn

#: The columns of the rows of `list_batches`, with the dtypes of `build_frame`.
BATCH_DTYPES = {
    "id": "string",
    "created": "time",
    "model": "category",
    "status": "category",
    "requests": "Int64",
    "succeeded": "Int64",
    "failed": "Int64",
    "reserved_usd": "Float64",
    "cost_usd": "Float64",
    "error": "string",
}


class BatchCommands:
    """Contacts the provider of each batch on behalf of `owner`, whose model `get_current_model` returns."""

    def __init__(self, owner: RunOwner, get_current_model: Callable[[], Model], resources: ProviderResources) -> None:
        self._owner = owner
        self._store = owner.workspace.store
        self._get_current_model = get_current_model
        self._resources = resources

    async def list_batches(self) -> list[tuple[object, ...]]:
        """Update each open batch, collect it if it has ended, and return a row of `BATCH_DTYPES` for every batch."""
        errors_by_id = {}
        for batch in batches.load_batches(self._store):
            try:
                if batch.is_open:
                    await self._run_operation(batch, BatchLifecycle.refresh_batch)
            except (ModelError, InputError) as error:
                errors_by_id[batch.id] = str(error)
        return [
            (
                batch.display_id,
                batch.created_at,
                str(deserialize_model(batch)[0]),
                batch.state,
                batch.request_count,
                batch.succeeded_count,
                batch.failed_count,
                batch.reserved_usd if batch.is_open else 0,
                batch.cost_usd,
                errors_by_id.get(batch.id),
            )
            for batch in batches.load_batches(self._store)
        ]

    async def cancel_batch(self, batch_id: str) -> str:
        """Cancel the batch with the provider's id or the local id `batch_id`, and return a message for the user.

        Raises:
            InputError: The store has no such batch, or its provider cannot be contacted with the current settings.
            ModelError: A request failed.
        """
        stored_batches = batches.load_batches(self._store)
        batch = next((batch for batch in stored_batches if batch_id in (batch.id, batch.display_id)), None)
        if batch is None:
            suggestion = suggest_name(batch_id, [batch.display_id for batch in stored_batches])
            raise InputError(f"This store has no batch {batch_id!r}.{suggestion} `%agent batches` lists the ids.")
        if batch.is_open:
            batch = await self._run_operation(batch, BatchLifecycle.cancel_batch)
        if batch.phase == "released":
            return f"The provider is not running batch {batch_id}, so its reservation is released."
        outcome = f"is {batch.state}" if batch.state in batches.CANCELLED_STATES else "has already ended"
        return (
            f"Batch {batch_id} {outcome}. Its finished rows are kept, and a rerun of its cell pays only for the rest."
        )

    async def _run_operation(
        self, batch: StoredBatch, operation: Callable[[BatchLifecycle], Awaitable[None]]
    ) -> StoredBatch:
        """Apply `operation` to `batch`, and return the updated batch."""
        run = _BatchOperationRun(self._owner, self._resolve_model(batch), self._resources, batch, operation)
        await run
        return run.lifecycle.batch

    def _resolve_model(self, batch: StoredBatch) -> Model:
        """Return a model that reaches the provider of `batch`, or raise `InputError`.

        An unsigned model may come from a copied store, and must not choose the server that gets an API key.
        """
        stored_model, url = deserialize_model(batch)
        is_signed = self._store.signer.verify(batch.signature, "batch", batch.id, batch.model)
        if is_signed and stored_model.resolved_url == url:
            return stored_model
        model = self._get_current_model()
        if model.provider_name == stored_model.provider_name and model.resolved_url == url:
            return replace(model, name=stored_model.name)
        raise InputError(
            f"Batch {batch.display_id} was submitted to {url}, with settings that this kernel does not have. "
            f"If you trust that server, select it with `%agent use {stored_model}`."
        )


class _BatchOperationRun(MeteredRun):
    """One operation on a batch. Its turn is recorded only if it collects the batch, and so is charged for it."""

    def __init__(
        self,
        owner: RunOwner,
        model: Model,
        resources: ProviderResources,
        batch: StoredBatch,
        operation: Callable[[BatchLifecycle], Awaitable[None]],
    ) -> None:
        super().__init__(Turn(f"Collect batch {batch.display_id}", str(model), is_in_conversation=False), owner, None)
        self.lifecycle = BatchLifecycle(self, "", model, resources, batch)
        self._operation = operation
        self._client = Client(model, resources, self)

    async def execute(self) -> None:
        if offline_reason := self._client.offline_reason:
            raise InputError(offline_reason)
        await self._operation(self.lifecycle)

    def save_turn(self) -> None:
        if self.turn.usage.spent_tokens and not self.has_started:
            self.mark_started()
        super().save_turn()
