"""`agsdk check`: tests an API key and a model's capabilities with a few small requests."""

import base64
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.budget import PERIODS
from agsdk_notebook.chat.chat import Chat
from agsdk_notebook.errors import AgentError, InputError
from agsdk_notebook.messages import Media
from agsdk_notebook.providers.model import Model
from agsdk_notebook.text import format_dollars, to_single_line
from agsdk_notebook.usage import Usage

#: A red PNG image of 32 by 32 pixels.
_RED_SQUARE_BASE64 = (
    "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQMAAABJtOi3AAAAA1BMVEX/AAAZ4gk3AAAADElEQVR42mNgGNwAAACgAAGO+7G0AAAAAElFTkSuQmCC"
)
#: A number that the model can know only by calling the tool.
_STOCK_COUNT = 4217
CheckStatus = Literal["ok", "no", "failed"]


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check. Its string form is a row of the printed table."""

    name: str
    #: "no" means that the model lacks the capability, and "failed" that the request ended in an error.
    status: CheckStatus
    detail: str
    usage: Usage

    def __str__(self) -> str:
        tokens = "?" if self.usage.total_tokens is None else f"{self.usage.total_tokens:,}"
        cost = "?" if self.usage.cost_usd is None else format_dollars(self.usage.cost_usd)
        return format_row(self.name, self.status, tokens, cost, self.detail)


def format_row(name: str, status: str, tokens: str, cost: str, detail: str) -> str:
    return f"{name:<9} {status:<7} {tokens:>7} {cost:>13}  {detail}".rstrip()


async def check_model(model: Model) -> AsyncIterator[CheckResult]:
    """Yield the result of each check on `model`. Stop early if the basic text check fails.

    The checks use a temporary store, so nothing is replayed or saved. They ignore the project config's instructions
    and budget.
    """
    with tempfile.TemporaryDirectory() as store_directory:
        workspace = Workspace(Path.cwd(), store_directory=Path(store_directory))
        try:
            for name, run_check in _CHECKS.items():
                chat = Chat(model, workspace=workspace)
                chat.system = ""
                chat.budget = None
                chat.workspace.calendar_budgets.overrides = dict.fromkeys(PERIODS)
                try:
                    is_supported, detail = await run_check(chat)
                    status: CheckStatus = "ok" if is_supported else "no"
                except AgentError as error:
                    status = "no" if isinstance(error, InputError) and name != "text" else "failed"
                    detail = str(error)
                usages = [turn.usage for turn in chat.transcript.billed_turns if turn.usage.spent_tokens]
                yield CheckResult(name, status, detail, Usage.aggregate(usages))
                if name == "text" and status == "failed":
                    return
        finally:
            await workspace.close()


async def _check_text(chat: Chat) -> tuple[bool, str]:
    turn = await chat.ask("Say hello, in one word.")
    return True, to_single_line(turn.text, 60)


async def _check_thoughts(chat: Chat) -> tuple[bool, str]:
    model = chat.model
    if model.thinking is None and "low" in model.traits.thinking_levels and model.protocol != "chat":
        chat.use(replace(model, thinking="low"))
    turn = await chat.ask("Is 221 a prime? Think it through, then answer in one word.")
    return bool(turn.thoughts), to_single_line(turn.thoughts, 60) or "The model returned no thoughts."


async def _check_tool_call(chat: Chat) -> tuple[bool, str]:
    def stock(product: str) -> int:  # The model reads this name and docstring.
        """How many units of a product are in stock."""
        return _STOCK_COUNT

    chat.tools.add(stock)
    turn = await chat.ask("How many lamps are in stock?")
    return str(_STOCK_COUNT) in turn.text.replace(",", ""), to_single_line(turn.text, 60)


async def _check_image(chat: Chat) -> tuple[bool, str]:
    image = Media("square.png", "image/png", base64.b64decode(_RED_SQUARE_BASE64))
    turn = await chat.ask("What colour is this square? Answer in one word.", attach=image)
    return "red" in turn.text.lower(), to_single_line(turn.text, 60)


async def _check_schema(chat: Chat) -> tuple[bool, str]:
    schema = {"properties": {"city": {"type": "string", "maxLength": 40}}, "required": ["city"]}
    turn = await chat.ask("What is the capital of France?", schema=schema)
    return True, to_single_line(str(turn.value), 60)


#: Each check returns whether the model has the capability, and the text for the table's last column.
_CHECKS: dict[str, Callable[[Chat], Awaitable[tuple[bool, str]]]] = {
    "text": _check_text,
    "thoughts": _check_thoughts,
    "tool": _check_tool_call,
    "image": _check_image,
    "schema": _check_schema,
}
