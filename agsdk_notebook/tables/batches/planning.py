"""The size, output limit and reservation of a batch. A running batch cannot be stopped at a spending limit."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from agsdk_notebook.budget import Budget
from agsdk_notebook.providers import prices
from agsdk_notebook.providers.base import ModelCapabilities
from agsdk_notebook.providers.budget_gate import MAX_REPLY_TOKENS, PROMPT_MARGIN
from agsdk_notebook.providers.catalog import THINKING_BUDGET_TOKENS
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.protocols import anthropic
from agsdk_notebook.usage import Usage

MIN_OUTPUT_LIMIT = 1024
MIN_THINKING_OUTPUT_LIMIT = 4096
#: Every model that can think accepts this output limit.
_MAX_THINKING_OUTPUT_LIMIT = 32_000
#: Keeps a rounding error from making a planned reservation exceed its budget.
_ROUNDING_MARGIN = 1 - 1e-9


class BatchPlan(NamedTuple):
    #: How many requests can be submitted now, which may be none.
    request_count: int
    #: The output limit to add to each request, or None if the budgets cover the longest possible replies.
    output_limit: int | None
    #: The budget that admits the fewest requests, if it does not admit all.
    limiting_budget: Budget | None = None


class BatchPlanner:
    """Divides the remainder of the budgets among requests of at most `max_prompt_tokens` each."""

    def __init__(self, model: Model, capabilities: ModelCapabilities, max_prompt_tokens: int) -> None:
        self._model = model
        traits = model.traits
        is_thinking = model.thinking != "none" and bool(traits.thinking_levels)
        self._longest_reply = int(min(capabilities.context_window or math.inf, MAX_REPLY_TOKENS))
        #: A larger limit may exceed the model's maximum, and would fail every request.
        self._max_output_limit = _MAX_THINKING_OUTPUT_LIMIT if is_thinking else traits.default_max_tokens
        if model.protocol == "messages":
            is_thinking = is_thinking and bool(model.thinking or traits.thinks_by_default)
            self._longest_reply = anthropic.get_default_max_tokens(model)
            self._max_output_limit = self._longest_reply
        self._longest_reply = capabilities.max_tokens or self._longest_reply
        self._min_output_limit = MIN_THINKING_OUTPUT_LIMIT if is_thinking else MIN_OUTPUT_LIMIT
        if traits.uses_thinking_budget and model.thinking in THINKING_BUDGET_TOKENS:
            answer_limit = THINKING_BUDGET_TOKENS[model.thinking] + MIN_OUTPUT_LIMIT
            self._min_output_limit = max(self._min_output_limit, answer_limit)
        prompt_tokens = math.ceil(max_prompt_tokens * PROMPT_MARGIN)
        self._token_prices = prices.get_token_prices(model, prompt_tokens, prices.BATCH_CONTEXT)

    def plan_batch(
        self, budgets: Sequence[Budget], prompt_token_counts: Sequence[int], min_output_tokens: int
    ) -> BatchPlan:
        """Return the plan for the requests with `prompt_token_counts`, or for as many leading ones as are affordable.

        Raises:
            InputError: A budget is in dollars, and the model has no price.
        """
        if any(budget.limit.is_dollars for budget in budgets):
            prices.require_price(self._model)
        request_count = len(prompt_token_counts)
        prompt_totals = list(itertools.accumulate(prompt_token_counts))
        share = min((self._compute_share(budget, prompt_totals[-1], request_count) for budget in budgets), default=1e9)
        min_limit = max(self._min_output_limit, min_output_tokens)
        needs_no_limit = min_limit > self._max_output_limit or min_limit >= self._longest_reply
        if share >= self._longest_reply:
            return BatchPlan(request_count, None)
        if share >= min_limit and not needs_no_limit:
            return BatchPlan(request_count, int(min(share, self._max_output_limit)))

        def count_affordable(budget: Budget) -> int:
            def is_unaffordable(index: int) -> bool:
                reply_tokens = self._longest_reply if needs_no_limit else min_limit
                return self._compute_share(budget, prompt_totals[index], index + 1) < reply_tokens

            return bisect.bisect_left(range(request_count), True, key=is_unaffordable)

        limiting_budget = min(budgets, key=count_affordable)
        return BatchPlan(count_affordable(limiting_budget), None if needs_no_limit else min_limit, limiting_budget)

    def compute_reservation(self, prompt_tokens: int, request_count: int, output_limit: int | None) -> Usage:
        """Return the most that `request_count` requests, with `prompt_tokens` estimated tokens in total, can cost."""
        return self._build_usage(prompt_tokens, request_count * (output_limit or self._longest_reply))

    def _compute_share(self, budget: Budget, prompt_tokens: int, request_count: int) -> float:
        """Return the output tokens that each request can have within the remainder of `budget`."""
        output_amount = budget.remaining * _ROUNDING_MARGIN - budget.limit.measure(self._build_usage(prompt_tokens, 0))
        amount_per_token = budget.limit.measure(self._build_usage(0, request_count))
        return output_amount / amount_per_token if amount_per_token else math.copysign(math.inf, output_amount)

    def _build_usage(self, estimated_prompt_tokens: int, output_tokens: int) -> Usage:
        prompt_tokens = math.ceil(estimated_prompt_tokens * PROMPT_MARGIN)
        usage = Usage(prompt_tokens, output_tokens=output_tokens, total_tokens=prompt_tokens + output_tokens)
        if self._token_prices:
            prompt_price, output_price = self._token_prices
            usage.cost_usd = prompt_tokens * prompt_price + output_tokens * output_price
        return usage
