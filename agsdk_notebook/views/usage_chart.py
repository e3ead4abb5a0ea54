"""The panel's Usage tab: a chat's totals, and an SVG chart with one stacked bar of tokens per turn."""

from agsdk_notebook.text import format_dollars, pluralize
from agsdk_notebook.turn import Turn
from agsdk_notebook.usage import Usage

#: The label and colour of each charted attribute of `Usage`.
_SERIES = {
    "prompt_tokens": ("prompt", "var(--jp-brand-color2, #64b5f6)"),
    "output_tokens": ("output", "var(--jp-brand-color0, #0d47a1)"),
    "thought_tokens": ("thoughts", "var(--jp-warn-color2, #ffb74d)"),
    "replayed_tokens": ("replayed", "var(--jp-layout-color3, #bdbdbd)"),
}
_MAX_BARS = 60
_CHART_WIDTH = 720
_PLOT_HEIGHT = 130
_LEFT_MARGIN = 56
_TOP_MARGIN = 8
_BASELINE_Y = _TOP_MARGIN + _PLOT_HEIGHT


def format_usage_totals(turns: list[Turn]) -> dict[str, str]:
    """Return the formatted totals by label, omitting token counts that are zero or unknown."""
    usage = Usage.aggregate(turn.usage for turn in turns)
    token_counts = {"tokens": usage.total_tokens}
    token_counts |= {label: getattr(usage, attribute) for attribute, (label, _) in _SERIES.items()}
    token_counts["cached prompt"] = usage.cached_tokens
    cost = "unknown" if usage.cost_usd is None else format_dollars(usage.cost_usd)
    totals = {"turns": f"{len(_exclude_aggregates(turns)):,}", "cost": cost}
    return totals | {label: f"{count:,}" for label, count in token_counts.items() if count}


def describe_uncounted_usage(turns: list[Turn], trigger_usage: Usage) -> str:
    """Return sentences on the usage that `format_usage_totals` omits, or an empty string if there is none."""
    caveats = []
    if uncounted_count := sum(turn.usage.has_uncounted_requests for turn in turns):
        caveats.append(f"The provider reported incomplete token counts for {pluralize(uncounted_count, 'turn')}.")
    if unpriced_count := sum(turn.usage.has_unpriced_requests for turn in turns):
        caveats.append(
            f"The cost of {pluralize(unpriced_count, 'turn')} is incomplete: "
            "it excludes the tokens whose count or price is unknown."
        )
    if len(_exclude_aggregates(turns)) < len(turns):
        caveats.append("A trigger's older runs are included in the cost and tokens, but not in the turn count.")
    if trigger_usage.spent_tokens:
        cost = "" if trigger_usage.has_unpriced_requests else f", {format_dollars(trigger_usage.spent_usd)},"
        caveats.append(
            f"This chat's triggers have spent {pluralize(trigger_usage.spent_tokens, 'more token')}{cost} "
            "in their own chats."
        )
    return " ".join(caveats)


def _exclude_aggregates(turns: list[Turn]) -> list[Turn]:
    """Return `turns` without the synthetic turn that sums a trigger's older runs."""
    return [turn for turn in turns if turn.origin == "cell" or turn.is_in_conversation]


def render_usage_html(turns: list[Turn], trigger_usage: Usage) -> str:
    caveats_html = f"<div class=ag-muted>{describe_uncounted_usage(turns, trigger_usage)}</div>"
    charted_turns = _exclude_aggregates(turns)[-_MAX_BARS:]
    if not charted_turns:
        return f"<div class=ag-muted>No turns yet.</div>{caveats_html}"
    swatches = {label: f"<span class=ag-dot style='background:{color}'></span>" for label, color in _SERIES.values()}
    totals_html = "".join(
        f"<div><b>{value}</b><span class=ag-muted>{swatches.get(label, '')}{label}</span></div>"
        for label, value in format_usage_totals(turns).items()
    )
    return f"<div class=ag-totals>{totals_html}</div>{caveats_html}{_render_bar_chart(charted_turns)}"


def _render_bar_chart(turns: list[Turn]) -> str:
    stacks = [[getattr(turn.usage, attribute) or 0 for attribute in _SERIES] for turn in turns]
    max_tokens = max(max(map(sum, stacks)), 1)
    band_width = min((_CHART_WIDTH - _LEFT_MARGIN) / len(turns), 44)
    label_interval = len(turns) // 20 + 1
    elements = [
        f"<text x={_LEFT_MARGIN - 8} y={tick_y + 4} text-anchor=end>{tick_value:,}</text>"
        for tick_value, tick_y in ((max_tokens, _TOP_MARGIN), (0, _BASELINE_Y))
    ]
    for index, (turn, stack) in enumerate(zip(turns, stacks, strict=True)):
        x = _LEFT_MARGIN + index * band_width
        y = float(_BASELINE_Y)
        bar_label = turn.number or "rows"  # A table job has no turn number.
        for token_count, (label, color) in zip(stack, _SERIES.values(), strict=True):
            if not token_count:
                continue
            height = token_count / max_tokens * _PLOT_HEIGHT
            y -= height
            geometry = f"x={x:.1f} y={y:.1f} width={band_width * 0.75:.1f} height={height:.1f}"
            tooltip = f"{bar_label}: {token_count:,} {label}"
            elements.append(f"<rect {geometry} style='fill:{color}'><title>{tooltip}</title></rect>")
        if index % label_interval == 0:
            center_x = x + band_width * 0.375
            elements.append(f"<text x={center_x:.1f} y={_BASELINE_Y + 14} text-anchor=middle>{bar_label}</text>")
    size_attributes = f"viewBox='0 0 {_CHART_WIDTH} {_BASELINE_Y + 20}' style='max-width:{_CHART_WIDTH}px'"
    return f"<svg class=ag-chart role=img aria-label='Tokens per turn' {size_attributes}>{''.join(elements)}</svg>"
