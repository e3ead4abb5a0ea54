"""The display of scores, comparisons and shares, as HTML and as plain text.

The HTML has only inline styles and fixed colours, because Jupyter strips the rest from an untrusted notebook.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from agsdk_notebook.markdown import escape
from agsdk_notebook.messages import Json
from agsdk_notebook.tables.evaluation.extra import INSTALL_INSTRUCTION
from agsdk_notebook.text import format_dollars, pluralize, to_single_line

SHARE_COLUMNS = ["counted", "estimate", "low", "high"]
_MAX_MATRIX_LABELS = 30
_MAX_LABEL_ROWS = 100
_MAX_EXAMPLE_ROWS = 10
_MAX_LABEL_CHARACTERS = 60
_BAR_WIDTH_PIXELS = 240
_TEXT_STYLE = "text-align:left"
_NUMBER_STYLE = "text-align:right"
_EXCLUSION_REASONS = {
    "no_truth": "with no ground truth",
    "unanswered": "with no answer",
    "not_predicted": "with a ground truth but outside the predicted rows",
    "unpaired": "in only one run",
}


@dataclass
class Table:
    """A table whose first column has the row headers."""

    caption: str
    header: list[str]
    rows: list[list[Any]]
    #: The number of leading columns that have text and not numbers.
    text_column_count: int = 1
    #: The number of rows before any were omitted.
    total_row_count: int = 0
    #: Further CSS for a cell, by row and column.
    styles: dict[tuple[int, int], str] = field(default_factory=dict)
    #: The HTML of a last column, which plain text omits.
    bars: list[str] = field(default_factory=list)

    def format_caption(self) -> str:
        is_shortened = self.total_row_count > len(self.rows)
        return f"{self.caption} ({len(self.rows)} of {self.total_row_count:,})" if is_shortened else self.caption

    def render_html(self, format_text: Callable[[Any], str]) -> str:
        lines = []
        for row_index, row in enumerate([self.header, *self.rows], -1):
            cells = []
            for column_index, value in enumerate(row):
                tag = "th" if row_index < 0 or column_index == 0 else "td"
                alignment = _TEXT_STYLE if column_index < self.text_column_count else _NUMBER_STYLE
                style = f"{alignment};{self.styles.get((row_index, column_index), '')}"
                cells.append(f'<{tag} style="{style}">{escape(format_text(value))}</{tag}>')
            if self.bars:
                cells.append(f"<td>{self.bars[row_index]}</td>" if row_index >= 0 else "<th></th>")
            lines.append(f"<tr>{''.join(cells)}</tr>")
        caption = f'<div style="margin-top:12px"><strong>{self.format_caption()}</strong></div>'
        return (
            f'{caption}<table style="margin:4px 0"><thead>{lines[0]}</thead><tbody>{"".join(lines[1:])}</tbody></table>'
        )

    def render_text(self, format_text: Callable[[Any], str]) -> str:
        rows = [list(map(format_text, row)) for row in [self.header, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        specs = [f"{'<' if index < self.text_column_count else '>'}{width}" for index, width in enumerate(widths)]
        lines = ("  ".join(map(format, row, specs)) for row in rows)
        return "\n".join([self.format_caption(), *map(str.rstrip, lines)])


@dataclass
class Report:
    """A headline, sentences and tables. All of it is rendered as literal text."""

    headline: str
    sentences: list[str]
    tables: list[Table] = field(default_factory=list)

    def render_html(self, redact: Callable[[str], str] = str) -> str:
        """Return HTML on one line, which is also valid as Markdown."""
        headline = f'<div style="font-size:18px;margin:4px 0"><strong>{escape(redact(self.headline))}</strong></div>'
        sentences = "".join(f"<div>{escape(redact(sentence))}</div>" for sentence in self.sentences)
        tables = "".join(table.render_html(_create_formatter(redact)) for table in self.tables)
        return f'<div style="margin-bottom:8px">{headline}{sentences}{tables}</div>'

    def render_text(self, redact: Callable[[str], str] = str) -> str:
        summary = redact("\n".join([self.headline, *self.sentences]))
        return "\n\n".join([summary, *(table.render_text(_create_formatter(redact)) for table in self.tables)])


class ReportDict(dict[str, Any]):
    """A dict that displays as a report. `dict(result)` displays its items."""

    def build_report(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.build_report().render_text()

    def _repr_html_(self) -> str:
        return self.build_report().render_html()


def build_score_report(score: Json) -> Report:
    sentences = _describe_exclusions(score)
    if not score["scored"]:
        return Report(f"No row has both an answer and a value in {score['column']}, so there is no score.", sentences)
    low, high = score["interval"]
    fraction = f"{score['agreed']:,} of {pluralize(score['scored'], 'row')}"
    truth_name = "the ground truth" if score["column"] == score["field"] else score["column"]
    summary = f"{score['field']} agrees with {truth_name} in {fraction}."
    if score["kappa"] is not None:
        summary += f" Cohen's kappa is {score['kappa']:.2f}."
    if (cost := score["cost_per_1000_rows"]) is not None:
        sentences.append(f"1,000 rows cost about {format_dollars(cost)}.")
    tables = []
    if score["labels"] is None:
        sentences.append(f"For each label's precision and recall, {INSTALL_INSTRUCTION}")
    elif score["labels"]:
        tables.append(_build_label_table(score["labels"]))
    if score["confusion"]:
        tables.append(_build_confusion_table(score["confusion"]))
    headline = f"{score['agreement']:.1%} agreement (95% interval {low:.1%} to {high:.1%})"
    return Report(headline, [summary, *sentences], [table for table in tables if table.rows])


def _build_label_table(metrics_by_label: Mapping[str, Json]) -> Table:
    labels = sorted(metrics_by_label, key=lambda label: (-metrics_by_label[label]["support"], label))
    rows = []
    for label in labels[:_MAX_LABEL_ROWS]:
        metrics = metrics_by_label[label]
        ratios = (_format_share(metrics[name]) for name in ("precision", "recall", "f1"))
        rows.append([label, *ratios, f"{metrics['support']:,}"])
    return Table("By label", ["label", "precision", "recall", "F1", "support"], rows, total_row_count=len(labels))


def _build_confusion_table(confusion: Mapping[str, Mapping[str, int]]) -> Table:
    """Return the confusion matrix, or the most frequent errors if it has over `_MAX_MATRIX_LABELS` labels."""
    true_labels = sorted(confusion, key=lambda label: (-sum(confusion[label].values()), label))
    labels = true_labels + sorted(set().union(*confusion.values()) - set(confusion))
    if len(labels) > _MAX_MATRIX_LABELS:
        errors = [(truth, *cell) for truth in true_labels for cell in confusion[truth].items() if cell[0] != truth]
        rows = list(map(list, sorted(errors, key=lambda error: error[2], reverse=True)[:_MAX_EXAMPLE_ROWS]))
        return Table("Most frequent errors", ["truth", "answer", "rows"], rows, 2, len(errors))
    table = Table("Confusion: a row for each true label, a column for each answer", ["truth", *labels], [])
    for row_index, truth in enumerate(true_labels):
        counts = [confusion[truth].get(answer, 0) for answer in labels]
        table.rows.append([truth, *(f"{count:,}" for count in counts)])
        for label_index, count in enumerate(counts):
            color = "67,160,71" if label_index == row_index else "229,57,53"
            shading = f"background-color:rgba({color},{0.1 + 0.3 * count / sum(counts):.2f})"
            table.styles[row_index, label_index + 1] = shading if count else "color:#888"
    return table


def build_comparison_report(comparison: Json) -> Report:
    low, high = (f"{limit * 100:+.1f}" for limit in comparison["interval"])
    headline = f"Second minus first: {comparison['difference'] * 100:+.1f} points (95% interval {low} to {high})"
    sentences = [
        f"Of {pluralize(comparison['scored'], 'row')}, the first is right in {comparison['first']:.1%} and the second "
        f"in {comparison['second']:.1%}.",
        f"Only the first is right in {pluralize(comparison['only_first'], 'row')}, and only the second in "
        f"{comparison['only_second']:,}. McNemar's exact test gives p = {comparison['p_value']:.2g}.",
        *_describe_exclusions(comparison),
    ]
    if comparison["unanswered"]:
        sentences.append(
            f"The first has no answer for {pluralize(comparison['unanswered_first'], 'checked row')}, and the second "
            f"for {comparison['unanswered_second']:,}."
        )
    frame = comparison["rows"]
    header = ["row", *frame.columns]
    rows = list(map(list, frame.head(_MAX_EXAMPLE_ROWS).itertuples()))
    table = Table("Rows where the answers differ", header, rows, len(header), len(frame))
    return Report(headline, sentences, [table] if rows else [])


def describe_shares(shares: pd.DataFrame) -> list[str]:
    """Return the sentences about the rows behind `shares`, or none if its `attrs` were cleared."""
    counts = shares.attrs
    if "checked" not in counts:
        return []
    sentences = [
        f"The estimates and 95% intervals are for all {pluralize(counts['rows'], 'row')}. They assume that the "
        f"{counts['checked']:,} checked are a random sample."
    ]
    if counts["unanswered"]:
        sentences.append(f"No answer: {pluralize(counts['unanswered'], 'row')}, which only the counted shares omit.")
    return sentences


def build_shares_report(shares: pd.DataFrame) -> Report:
    shown = shares.head(_MAX_LABEL_ROWS)
    rows = [[label, *map(_format_share, values)] for label, *values in shown.itertuples()]
    table = Table("By label", ["label", *SHARE_COLUMNS], rows, total_row_count=len(shares))
    table.styles = {(row_index, 2): "font-weight:bold" for row_index in range(len(rows))}
    scale = _BAR_WIDTH_PIXELS / (shown["high"].max() or 1)
    table.bars = list(map(_render_interval_bar, (shown[["low", "estimate", "high"]] * scale).to_numpy()))
    headline = "Estimated shares" if shares.index.name is None else f"Estimated shares of {shares.index.name}"
    return Report(headline, describe_shares(shares), [table])


def _render_interval_bar(pixels: Iterable[float]) -> str:
    """Return a bar from the low to the high limit, with a mark at the estimate, beside an axis at zero."""
    low, estimate, high = pixels
    mark = f'<div style="margin-left:{estimate - low:.0f}px;width:3px;height:12px;background-color:#1e88e5"></div>'
    bar_style = f"margin-left:{low:.0f}px;width:{high - low + 3:.0f}px;background-color:rgba(30,136,229,0.35)"
    axis_style = f"width:{_BAR_WIDTH_PIXELS + 4}px;border-left:1px solid #888;background-color:rgba(128,128,128,0.12)"
    return f'<div style="{axis_style}"><div style="{bar_style}">{mark}</div></div>'


def _describe_exclusions(counts: Json) -> list[str]:
    exclusions = [f"{counts[key]:,} {reason}" for key, reason in _EXCLUSION_REASONS.items() if counts.get(key)]
    return [f"Not scored: {', '.join(exclusions)}."] if exclusions else []


def _format_share(share: float | None) -> str:
    return "n/a" if pd.isna(share) else f"{share:.1%}"


def _create_formatter(redact: Callable[[str], str]) -> Callable[[Any], str]:
    """Return a function that formats a cell. It redacts first, because a shortened secret no longer matches."""
    return lambda value: to_single_line(redact(str(value)), _MAX_LABEL_CHARACTERS)
