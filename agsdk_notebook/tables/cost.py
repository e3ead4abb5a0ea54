"""A table job's limits and its cost estimate."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.budget import SpendingLimit
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.providers import prices, tokens
from agsdk_notebook.providers.batches.selection import get_batch_api_class, supports_batches
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.rate_limit.quotas import ASSUMED_OUTPUT_TOKENS
from agsdk_notebook.providers.structured_output import OutputSchema
from agsdk_notebook.table_options import JobOptions
from agsdk_notebook.text import format_dollars, pluralize
from agsdk_notebook.usage import Usage

#: No request has so few tokens, so a smaller `--max-cost` is a dollar amount that lacks its sign.
_MIN_TOKEN_LIMIT = 100
_ASSUMED_STRING_TOKENS = 30
_ASSUMED_ARRAY_LENGTH = 3
#: Bounds the estimate for a recursive schema.
_MAX_SCHEMA_DEPTH = 6
#: The `--pack` whose cost an estimate shows.
SUGGESTED_PACK_SIZE = 20
#: The tokens of the id and the JSON syntax around each row of a pack, and around each answer.
_PACK_ITEM_TOKENS = 12
#: The rest of the context window is a margin for the error of the estimates.
_MAX_PACK_WINDOW_FRACTION = 0.75


@dataclass(frozen=True, kw_only=True)
class PackLayout:
    """The sizes from which the rows of a job are grouped into packs of up to `max_row_count`."""

    max_row_count: int
    #: The prompt tokens of a pack without rows, and of an ordinary request without its row's values.
    empty_pack_tokens: int
    empty_row_tokens: int
    answer_tokens: int
    context_window: int | None
    max_output_tokens: int | None

    def group_rows(self, prompt_token_counts: Sequence[int]) -> list[list[int]]:
        """Return the row indices of each request, given each row's prompt tokens as an ordinary request."""
        capacity = (self.context_window or math.inf) * _MAX_PACK_WINDOW_FRACTION - self.empty_pack_tokens
        item_tokens = self.answer_tokens + _PACK_ITEM_TOKENS
        max_row_count = min(self.max_row_count, (self.max_output_tokens or math.inf) / item_tokens)
        groups: list[list[int]] = []
        oversized_groups = []
        free_tokens = 0.0
        for index, prompt_tokens in enumerate(prompt_token_counts):
            row_tokens = self._estimate_line_tokens(prompt_tokens) + item_tokens
            if row_tokens > capacity / 2:
                oversized_groups.append([index])
                continue
            if row_tokens > free_tokens or len(groups[-1]) + 1 > max_row_count:
                groups.append([])
                free_tokens = capacity
            groups[-1].append(index)
            free_tokens -= row_tokens
        return groups + oversized_groups

    def estimate_reply_tokens(self, row_counts: Sequence[int]) -> int:
        """Return the mean size of the replies to requests with `row_counts` rows."""
        total = sum(count * (self.answer_tokens + (_PACK_ITEM_TOKENS if count > 1 else 0)) for count in row_counts)
        return total // max(len(row_counts), 1)

    def estimate_requests(self, token_counts_by_vote: Iterable[Sequence[int]]) -> tuple[list[int], int]:
        """Return the prompt tokens of each request after packing, and the mean size of their replies."""
        groups = [
            [token_counts[index] for index in indices]
            for token_counts in token_counts_by_vote
            for indices in self.group_rows(token_counts)
        ]
        packed_counts = [
            self.empty_pack_tokens + sum(map(self._estimate_line_tokens, group)) if len(group) > 1 else group[0]
            for group in groups
        ]
        return packed_counts, self.estimate_reply_tokens(list(map(len, groups)))

    def _estimate_line_tokens(self, prompt_tokens: int) -> int:
        return max(prompt_tokens - self.empty_row_tokens, 0) + _PACK_ITEM_TOKENS


@dataclass(frozen=True)
class JobLimits:
    """The `--concurrency`, `--max-cost` and `--batch` of a table job."""

    concurrency: int | None = None
    max_cost: SpendingLimit | None = None
    is_batch: bool = False
    #: A job with more new requests asks for confirmation, unless `--limit` or `--sample` gave its size.
    max_unconfirmed_requests: int = 1000
    #: Whether the operator takes `--limit`. If not, that confirmation suggests `--max-cost`.
    has_limit_option: bool = True
    #: Whether the operator takes `--batch`, and the layout of the `--pack` that it could use. Estimates price both.
    has_batch_option: bool = False
    suggested_layout: PackLayout | None = None

    @classmethod
    def from_options(cls, model: Model, options: JobOptions) -> "JobLimits":
        """Validate the options, and raise `InputError` for an invalid one. A local model has a concurrency of 1."""
        max_cost = options.get("max_cost")
        cost_limit = None if max_cost is None else SpendingLimit.parse(max_cost)
        if cost_limit and not cost_limit.amount:
            raise InputError(
                "--max-cost (max_cost=) must be a positive amount of dollars or tokens, such as $5 or 8m, "
                f"got {max_cost!r}."
            )
        if cost_limit and not cost_limit.is_dollars and cost_limit.amount < _MIN_TOKEN_LIMIT:
            raise InputError(
                f"--max-cost {max_cost} means {cost_limit}, which is less than one request. "
                f"For dollars, write --max-cost ${max_cost} (max_cost='${max_cost}')."
            )
        if cost_limit and cost_limit.is_dollars:
            prices.require_price(model)
        if is_batch := bool(options.get("batch")):
            get_batch_api_class(model)
        return cls(1 if model.is_local else options.get("concurrency"), cost_limit, is_batch)

    def apply_consent(self, spec: TurnSpec) -> TurnSpec:
        """Return `spec` without the confirmation of spending, if `max_cost` replaces that."""
        return replace(spec, confirms_spending=False) if self.max_cost else spec


class CostEstimate:
    """The estimated tokens and cost of a job's uncached requests.

    `prompt_token_counts` has one item per request, and `output_tokens` is the assumed size of each answer.
    `limits` selects the price of the batch API, and has the options whose cost is shown for comparison.
    """

    def __init__(
        self,
        model: Model,
        row_count: int,
        prompt_token_counts: Sequence[int],
        output_tokens: int = ASSUMED_OUTPUT_TOKENS,
        limits: JobLimits | None = None,
    ) -> None:
        self._limits = limits or JobLimits()
        self._model = model
        self._row_count = row_count
        self._output_tokens = output_tokens
        self._prompt_token_counts = prompt_token_counts
        self._request_count = len(prompt_token_counts)
        self._prompt_tokens = sum(prompt_token_counts)
        mean_usage = Usage(self._prompt_tokens // max(self._request_count, 1), output_tokens=output_tokens)
        price_context = prices.BATCH_CONTEXT if self._limits.is_batch else None
        usd_per_request = prices.calculate_cost(model, mean_usage, price_context)
        self._total_usd = None if usd_per_request is None else usd_per_request * self._request_count
        self._total_tokens = self._prompt_tokens + output_tokens * self._request_count

    def __str__(self) -> str:
        cost = "at an unknown price" if self._total_usd is None else f"about {format_dollars(self._total_usd)}"
        destination = f"the batch API of {self._model}" if self._limits.is_batch else self._model
        return (
            f"{pluralize(self._row_count, 'row')}, {pluralize(self._request_count, 'new request')} to {destination}: "
            f"about {self._prompt_tokens:,} prompt tokens, {cost} if each answer takes {self._output_tokens} tokens."
            f"{self._format_alternatives()}"
        )

    def _format_alternatives(self) -> str:
        """Return a sentence with the cost of each unused option that applies to the job, or ""."""
        limits = self._limits
        unpacked_sizes = (self._prompt_token_counts, self._output_tokens)
        alternatives: dict[str, tuple[tuple[Sequence[int], int], bool]] = {}
        can_batch = bool(self._total_usd) and limits.has_batch_option and supports_batches(self._model)
        if can_batch and not limits.is_batch:
            alternatives["--batch"] = (unpacked_sizes, True)
        if limits.suggested_layout and self._request_count > 1:
            flag = f"--pack {SUGGESTED_PACK_SIZE}"
            packed_sizes = limits.suggested_layout.estimate_requests([self._prompt_token_counts])
            alternatives = {flag: (packed_sizes, limits.is_batch)} | alternatives
            if "--batch" in alternatives:
                alternatives[f"{flag} --batch"] = (packed_sizes, True)
        costs = []
        for flags, (sizes, is_batch) in alternatives.items():
            usage = CostEstimate(self._model, self._row_count, *sizes, JobLimits(is_batch=is_batch)).usage
            cost = format_dollars(usage.cost_usd) if usage.cost_usd else f"{usage.total_tokens:,} tokens"
            costs.append(f"{flags}: about {cost}")
        return f" With {'; with '.join(costs)}." if costs else ""

    @property
    def usage(self) -> Usage:
        return Usage(total_tokens=self._total_tokens, cost_usd=self._total_usd)


def get_requests_per_row(spec: TurnSpec) -> int:
    """Return the assumed number of requests for a row. With tools, one calls them and one gives the answer."""
    return 2 if spec.permissions.functions else 1


def estimate_answer_tokens(schema: OutputSchema | None) -> int:
    """Return the assumed size of one answer."""
    if schema is None:
        return ASSUMED_OUTPUT_TOKENS
    return _estimate_value_tokens(schema.json_schema, schema.json_schema.get("$defs", {}), 0)


def _estimate_value_tokens(schema: Json | bool, definitions: Json, depth: int) -> int:
    if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
        return _ASSUMED_STRING_TOKENS

    def estimate(subschema: Json) -> int:
        return _estimate_value_tokens(subschema, definitions, depth + 1)

    if "$ref" in schema:
        return estimate(definitions.get(str(schema["$ref"]).rpartition("/")[2], {}))
    if values := schema.get("enum"):
        return sum(tokens.estimate_text_tokens(str(value)) for value in values) // len(values) + 2
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        return max(map(estimate, alternatives))
    if properties := schema.get("properties"):
        return sum(tokens.estimate_text_tokens(name) + 3 + estimate(field) for name, field in properties.items())
    if schema.get("type") == "array":
        return _ASSUMED_ARRAY_LENGTH * estimate(schema.get("items", {}))
    return 2 if schema.get("type") in ("boolean", "integer", "number", "null") else _ASSUMED_STRING_TOKENS
