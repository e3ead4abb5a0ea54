"""A chat's budget, and the usage that counts against it."""

from agsdk_notebook.budget import Budget, SpendingLimit
from agsdk_notebook.chat.transcript import Transcript
from agsdk_notebook.errors import ChatBudgetError
from agsdk_notebook.store import batches
from agsdk_notebook.store.database import Store
from agsdk_notebook.usage import Usage


class ChatBudget:
    def __init__(self, chat_name: str, transcript: Transcript, store: Store) -> None:
        self._chat_name = chat_name
        self._transcript = transcript
        self._store = store
        #: None if the chat has no limit.
        self.budget: Budget | None = None
        #: The usage of triggers that this chat defined but that run in chats of their own.
        self.trigger_usage = Usage()

    @property
    def usages(self) -> list[Usage]:
        return [self.trigger_usage, *(turn.usage for turn in self._transcript.billed_turns)]

    def set_limit(self, limit: SpendingLimit | None) -> None:
        """Enforce `limit` from now on, and recount the usage, which a resume or a fork may have changed."""
        if limit is None:
            self.budget = None
            return
        if self.budget is None or self.budget.limit.unit != limit.unit:
            self.budget = Budget(limit, self._create_error, get_batch_usage=self._get_batch_usage)
        self.budget.limit = limit
        self.budget.spent = limit.sum_spent(self.usages)
        self.budget.refresh_batch_reservation()

    def _get_batch_usage(self) -> Usage:
        """Return the reservation of the open batches that this chat's turns submitted."""
        turns = self._transcript.billed_turns
        if not turns:  # Setting a budget must not create the store.
            return Usage()
        return batches.sum_reserved(self._store, lambda batch: any(turn.id == batch.turn_id for turn in turns))

    def _create_error(self, budget: Budget) -> ChatBudgetError:
        return ChatBudgetError(
            f"Chat {self._chat_name!r} has spent {budget.format_spent()} of its budget of {budget.limit}. "
            "Raise it with `%agent budget AMOUNT` or `chat.budget = AMOUNT`, or remove it with `%agent budget off`."
        )
