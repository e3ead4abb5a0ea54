"""Conversion of Jupyter outputs (streams, MIME bundles, HTML, SVG and charts) to text and images for a model.

The text is hashed into replay keys, so do not reword it.
"""

import base64
import contextlib
import html.parser
import itertools
import json
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

from agsdk_notebook.messages import Json, Media
from agsdk_notebook.output_buffer import WIDGET_MIME_TYPE, OutputBuffer, remove_overwritten_text
from agsdk_notebook.text import pluralize, strip_control_codes
from agsdk_notebook.values import media
from agsdk_notebook.values.bounded_repr import BoundedRepr
from agsdk_notebook.values.render_context import RenderContext

IMAGE_MIME_TYPES = ("image/png", "image/jpeg")
PLOTLY_MIME_TYPE = "application/vnd.plotly.v1+json"
DATA_URL_PATTERN = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]+")
#: Providers accept at most 100 images in a conversation, and some accept fewer.
MAX_IMAGES = 20
IMAGE_LIMIT_REASON = f"at most {MAX_IMAGES} are sent"
_MAX_JSON_CHARACTERS = 6000
_MAX_VERBATIM_SVG_CHARACTERS = 3000
_MAX_CHART_CHARACTERS = 6000
_MAX_CHART_ARRAY_LENGTH = 40
_DEFAULT_REPR_PATTERN = re.compile(r"(<[\w.]+( object)?( at 0x\w+)?>)?")
_CHART_STYLE_KEYS = {"template", "hovertemplate", "config", "$schema", "domain", "anchor"}
#: The keys of a Vega specification that hold the user's records, whose columns may have any name.
_CHART_DATA_KEYS = {"datasets", "values"}
#: Matches what precedes the specification in the HTML that Altair generates.
_VEGA_SPEC_START_PATTERN = re.compile(r'(?:\}\)\(|\bspec = )(?=\{\s*")')
_NOT_TEXT_REASON = "not convertible to text"
_HEADING_TAGS = {f"h{level}" for level in range(7)}
_BLOCK_TAGS = {"p", "div", "br", "tr", "li", "table", "caption", "pre", "summary", "dt", "dd"} | _HEADING_TAGS
_SKIPPED_TAGS = {"script", "style", "metadata", "defs"}


def join_lines(text: str | list[str]) -> str:
    """Return a multiline string of the notebook format, which a file stores as a list of lines, as one string."""
    return text if isinstance(text, str) else "".join(text)


def format_outputs(outputs: Iterable[Json], context: RenderContext, *, image_placeholder: str = "") -> str:
    """Return the redacted text of `outputs`, with `image_placeholder` for each image."""
    text = "".join(_format_output(output, context, image_placeholder) for output in outputs)
    return strip_control_codes(context.redact(text))


def _format_output(output: Json, context: RenderContext, image_placeholder: str) -> str:
    if output["output_type"] == "stream":
        return remove_overwritten_text(join_lines(output["text"]))
    if output["output_type"] == "error":
        return f"{output['ename']}: {output['evalue']}\n"
    bundle = output.get("data", {})
    if WIDGET_MIME_TYPE in bundle:
        context.add_omission(1, "widget", _NOT_TEXT_REASON)
        return ""
    if get_image_mime_type(bundle):
        return image_placeholder
    return f"{format_mime_bundle(bundle, context) or join_lines(bundle.get('text/plain', ''))}\n"


def merge_streams(outputs: Iterable[Json]) -> list[Json]:
    """Move stderr and errors to the end, and join the adjacent outputs of each stream.

    The order in which stdout and stderr reach the frontend is not deterministic, and a progress bar on one of them is
    spread over many outputs.
    """
    ordered = sorted(outputs, key=lambda output: (output["output_type"] == "error", output.get("name") == "stderr"))
    merged: list[Json] = []
    for (output_type, _), group in itertools.groupby(ordered, lambda item: (item["output_type"], item.get("name"))):
        if output_type == "stream":
            merged.append({"output_type": "stream", "text": "".join(join_lines(output["text"]) for output in group)})
        else:
            merged += group
    return merged


def add_buffer_omissions(buffer: OutputBuffer, context: RenderContext) -> None:
    """Record in `context` what `buffer` did not retain."""
    context.add_omission(buffer.omitted_character_count, "character")
    context.add_omission(buffer.evicted_output_count, "output")


def format_mime_bundle(bundle: Json, context: RenderContext) -> str | None:
    """Return the text of a rich representation in `bundle`, or None if `text/plain` should be used."""
    if PLOTLY_MIME_TYPE in bundle:
        return describe_chart("Plotly", bundle[PLOTLY_MIME_TYPE], context)
    if vega_type := next((mime_type for mime_type in bundle if mime_type.startswith("application/vnd.vega")), None):
        return describe_chart("Vega", bundle[vega_type], context)
    if "image/svg+xml" in bundle:
        return describe_svg(join_lines(bundle["image/svg+xml"]), context)
    if vega_spec := _find_vega_spec(join_lines(bundle.get("text/html", ""))):
        return describe_chart("Vega", vega_spec, context)
    if not is_default_repr(join_lines(bundle.get("text/plain", ""))):
        return None
    if "text/markdown" in bundle:
        markdown = join_lines(bundle["text/markdown"])
        context.add_omission(len(DATA_URL_PATTERN.findall(markdown)), "embedded file", _NOT_TEXT_REASON)
        return strip_data_urls(markdown)
    if "text/html" in bundle:
        return extract_html_text(join_lines(bundle["text/html"]), context)
    if "application/json" in bundle:
        return BoundedRepr(context.get_limit(_MAX_JSON_CHARACTERS), context).format_value(bundle["application/json"])
    if "text/latex" in bundle:
        return join_lines(bundle["text/latex"])
    if bundle.keys() - {"text/plain"}:
        context.add_omission(1, "output", _NOT_TEXT_REASON)
    return None


def _find_vega_spec(markup: str) -> Json | None:
    """Return the specification that `markup` passes to vega-embed, or None if it has none."""
    if "vegaEmbed" in markup and (match := _VEGA_SPEC_START_PATTERN.search(markup)):
        with contextlib.suppress(ValueError):
            return dict(json.JSONDecoder().raw_decode(markup, match.end())[0])
    return None


def is_default_repr(text: str) -> bool:
    """Return whether `text` is empty, or is a `repr` with only a type name and a memory address."""
    return bool(_DEFAULT_REPR_PATTERN.fullmatch(text.strip()))


def extract_images(outputs: Iterable[Json], name: str) -> list[Media]:
    bundles = (output.get("data", {}) for output in outputs)
    return [
        media.decode_base64_image(name, join_lines(bundle[mime_type]))
        for bundle in bundles
        if (mime_type := get_image_mime_type(bundle)) and bundle[mime_type]
    ]


def limit_images(images: Sequence[Media], context: RenderContext) -> tuple[tuple[Media, ...], str]:
    """Return the first `MAX_IMAGES` images, and a marker that counts the omitted ones, or ""."""
    omitted_count = len(images[MAX_IMAGES:])
    context.add_omission(omitted_count, "image", IMAGE_LIMIT_REASON, len(images))
    marker = f"\n[{pluralize(omitted_count, 'more plot')}, left out]" if omitted_count else ""
    return tuple(images[:MAX_IMAGES]), marker


def get_image_mime_type(bundle: Json) -> str | None:
    if PLOTLY_MIME_TYPE in bundle:  # The frontend adds a PNG some time after rendering, so it is not deterministic.
        return None
    return next((mime_type for mime_type in IMAGE_MIME_TYPES if mime_type in bundle), None)


class _TextExtractor(html.parser.HTMLParser):
    """Extracts the text of HTML or SVG, with one line per block element and " | " between table cells."""

    def __init__(self, context: RenderContext, *, is_svg: bool) -> None:
        super().__init__()
        self._context = context
        self._fragments: list[str] = []
        self._is_svg = is_svg
        #: The open elements whose content is skipped or preformatted.
        self._open_tags: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _SKIPPED_TAGS or tag == "pre":
            self._open_tags.append(tag)
        if tag in _BLOCK_TAGS or tag == "text":
            self._fragments.append("\n")
        elif tag in ("img", "iframe"):
            self._fragments.append(f"[{dict(attrs).get('alt') or tag}, left out]")
            self._context.add_omission(1, "embedded file", _NOT_TEXT_REASON)

    def handle_endtag(self, tag: str) -> None:
        if self._open_tags[-1:] == [tag]:
            self._open_tags.pop()
        if tag in ("td", "th"):
            self._fragments.append(" | ")
        elif tag in _BLOCK_TAGS:
            self._fragments.append("\n")

    def handle_data(self, data: str) -> None:
        if _SKIPPED_TAGS.isdisjoint(self._open_tags):
            self._fragments.append(data if self._open_tags else re.sub(r"\s+", " ", data))

    def handle_comment(self, data: str) -> None:
        if self._is_svg:  # matplotlib draws each label as paths, and writes its text in a comment.
            self._fragments.append(f"\n{data}\n")

    def extract_text(self, markup: str) -> str:
        self.feed(markup)
        self.close()
        lines = (re.sub(r" *\| +", " | ", line).strip() for line in "".join(self._fragments).splitlines())
        return "\n".join(line.removesuffix(" |") for line in lines if line)


def extract_html_text(markup: str, context: RenderContext) -> str:
    text = _TextExtractor(context, is_svg=False).extract_text(markup)
    context.add_omission(markup.count("<script"), "script", "only the text of HTML is sent")
    return text or "[HTML with no text]"


def describe_svg(markup: str, context: RenderContext) -> str:
    """Return a short SVG without metadata verbatim, and only the labels of any other."""
    if len(markup) <= _MAX_VERBATIM_SVG_CHARACTERS and "<metadata" not in markup:
        return markup.strip()
    context.add_omission(None, "shape", "only the labels of a large SVG drawing are sent")
    labels = _TextExtractor(context, is_svg=True).extract_text(markup).splitlines()
    return f"[An SVG drawing. Its shapes are left out; its labels are: {'; '.join(labels) or 'none'}]"


def strip_data_urls(markdown: str) -> str:
    """Replace each base64 data URL with a numbered placeholder."""
    counter = itertools.count(1)
    return DATA_URL_PATTERN.sub(lambda _: f"left-out-{next(counter)}", markdown)


def describe_chart(library_name: str, chart: Any, context: RenderContext) -> str:
    """Return the data and labels of a Plotly or Vega chart specification."""
    content = BoundedRepr(context.get_limit(_MAX_CHART_CHARACTERS), context).format_value(
        _prune_chart(chart, context, _CHART_STYLE_KEYS)
    )
    return f"[A {library_name} chart] {content}"


def _prune_chart(node: Any, context: RenderContext, style_keys: Container[str]) -> Any:
    """Return `node` without `style_keys`, with binary arrays decoded and the middle of long arrays omitted."""
    if isinstance(node, dict) and "bdata" in node:
        import numpy as np  # Plotly encodes only NumPy arrays this way, so NumPy is installed.

        values = np.frombuffer(base64.b64decode(node["bdata"]), node["dtype"])
        node = values.reshape([int(size) for size in node.get("shape", "-1").split(",")])
    if isinstance(node, dict):
        return {
            key: _prune_chart(value, context, () if key in _CHART_DATA_KEYS else style_keys)
            for key, value in node.items()
            if key not in style_keys
        }
    if hasattr(node, "tolist"):
        node = node.tolist()
    if not isinstance(node, list | tuple):
        return node
    if len(node) > context.get_limit(_MAX_CHART_ARRAY_LENGTH):
        edge_length = _MAX_CHART_ARRAY_LENGTH // 2
        omitted_count = len(node) - 2 * edge_length
        context.add_omission(omitted_count, "chart value", f"only the first and last {edge_length} are sent", len(node))
        node = [*node[:edge_length], f"… {omitted_count:,} left out …", *node[-edge_length:]]
    return [_prune_chart(item, context, style_keys) for item in node]
