"""The text of `--preview` for a turn."""

import json

from agsdk_notebook.agent.context_window import ConversationContext, format_message_preview
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.providers import capabilities, prices, tokens
from agsdk_notebook.providers.request_pruning import prune_messages
from agsdk_notebook.redaction import redact_preview
from agsdk_notebook.text import format_dollars, pluralize
from agsdk_notebook.usage import Usage
from agsdk_notebook.values.omissions import format_notes


def format_preview(spec: TurnSpec, context: ConversationContext) -> str:
    """Return the redacted request for `spec`, with its estimated size and cost. Earlier turns are only counted."""
    messages = prune_messages(
        [*context.to_messages(), spec.prompt.to_message()], capabilities.get_default_capabilities(spec.model)
    )
    request = spec.build_request(list(messages))
    token_count = tokens.estimate_request_tokens(request)
    cost = prices.calculate_cost(spec.model, Usage(token_count))
    price = "at an unknown price" if cost is None else f"{format_dollars(cost)} for the input, before cache discounts"
    sections = [
        f"Nothing was sent. This would go to {spec.model}: about {token_count:,} tokens, {price}.",
        f"--- system ---\n{request.system_prompt}",
    ]
    tool_lines = [f"{tool.name}: {tool.description} {json.dumps(tool.parameters)}" for tool in request.tools]
    tool_lines += sorted(spec.permissions.builtin_names)
    if tool_lines:
        sections.append("--- tools ---\n" + "\n".join(tool_lines))
    if len(messages) > 1:
        context_label = pluralize(len(context.turns), "earlier turn")
        if context.summary:
            context_label += " and a summary"
        context_tokens = tokens.estimate_message_tokens(messages[:-1])
        sections.append(f"--- {context_label}, about {context_tokens:,} tokens: see `%agent history` ---")
    sections.append(format_message_preview(messages[-1]))
    notes = [*format_notes(spec.prompt.omissions), *spec.prompt.notes]
    return redact_preview("\n\n".join(sections), spec.resources.credentials.get_redactor(), notes)
