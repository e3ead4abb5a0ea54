"""The budget that asks the user before a turn or a table job spends more than $5."""

import math
from dataclasses import replace

from agsdk_notebook.agent.workspace import Question, UserPrompter
from agsdk_notebook.budget import Budget, SpendingLimit
from agsdk_notebook.errors import BudgetError, StoppedError
from agsdk_notebook.providers import prices
from agsdk_notebook.providers.model import Model
from agsdk_notebook.turn import Turn
from agsdk_notebook.usage import Usage

UNCONFIRMED_USD = SpendingLimit(5, "usd")
#: Applies instead if the model's price is unknown.
UNCONFIRMED_TOKENS = SpendingLimit(5_000_000, "tokens")
#: The user is asked again when spending is projected to exceed the confirmed amount by this factor.
_CONFIRMED_MARGIN = 1.5


class ConfirmationBudget(Budget):
    """A budget that asks the user to extend it."""

    def __init__(self, limit: SpendingLimit, turn: Turn, prompter: UserPrompter | None) -> None:
        super().__init__(limit, lambda _: BudgetError())
        self._turn = turn
        self._prompter = prompter

    async def extend(self) -> None:
        suggestion = self.format_suggested_limit(self.spent)
        await self.confirm(
            f"This turn has spent {self.format_spent()}.",
            self.spent,
            f"To allow more, run `%agent budget {suggestion}` (chat.budget = {suggestion!r}).",
        )

    async def confirm(self, description: str, amount: float, remedy: str) -> None:
        """Show `description`, and raise the limit to 1.5 times `amount` if the user continues.

        Raises:
            StoppedError: The user cancelled. The message ends with `remedy`.
            BudgetError: No user is available to confirm. The message ends with `remedy`.
        """
        options = ["Continue" if self.spent else "Run", "Cancel"]
        answer = await self._prompter(self._turn, Question(description, options)) if self._prompter else None
        if answer != options[:1]:
            error_class = BudgetError if answer is None else StoppedError
            raise error_class(f"{'' if self.spent else 'Nothing was sent. '}{description} {remedy}")
        self.limit = replace(self.limit, amount=max(self.limit.amount, amount * _CONFIRMED_MARGIN))

    def format_suggested_limit(self, amount: float) -> str:
        """Return a round limit that leaves a margin above `amount`, as the user would type it."""
        amount *= _CONFIRMED_MARGIN
        return f"${math.ceil(amount)}" if self.limit.is_dollars else f"{math.ceil(amount / 1e6)}m"


def create_confirmation_budget(model: Model, turn: Turn, prompter: UserPrompter | None) -> ConfirmationBudget | None:
    """Return the budget for a run that the user has not set a limit for, or None if `model` is free."""
    usd = prices.calculate_cost(model, Usage(1000, output_tokens=1000))
    if not (model.service.is_hosted or usd):
        return None
    return ConfirmationBudget(UNCONFIRMED_TOKENS if usd is None else UNCONFIRMED_USD, turn, prompter)
