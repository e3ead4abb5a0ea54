"""A bounded buffer for the output that running code prints and displays. Another thread may read it."""

import base64
import re

from agsdk_notebook.messages import Json

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
_MAX_WRITTEN_CHARACTERS = 5_000_000
_MAX_OUTPUTS = 2000
#: Above this many outputs, alternating writes to stdout and stderr extend one output for each stream.
_MAX_SEPARATE_STREAMS = 100
_TAIL_CHARACTERS = 2000
_OVERWRITTEN_TEXT_PATTERN = re.compile(r"(?m)^.*\r(?=[^\r\n])")
#: Without `raise_on_overflow`, the oldest outputs are evicted above this size.
MAX_RETAINED_BYTES = 20 * 10**6


# A model reads this class's name and messages, and the truncation marker below. Changing them changes replay keys.
class EndlessOutput(BaseException):
    """The code exceeded an output limit. An `except Exception` in the loop that prints does not catch this."""

    # Tracebacks print the module and the class name, and replay keys hash those tracebacks.
    __module__ = "agsdk_notebook.output"


def remove_overwritten_text(text: str) -> str:
    """Keep only the last state of each line that a carriage return rewrites, such as a progress bar.

    The last carriage return remains, since the line may have started in an earlier output.
    """
    return _OVERWRITTEN_TEXT_PATTERN.sub("\r", text) if "\r" in text else text


class _StreamBuffer:
    """Keeps the head and the tail of the text written to one stream."""

    def __init__(self, name: str, max_head_characters: int) -> None:
        self.name = name
        self._max_head_characters = max_head_characters
        self._head_chunks: list[str] = []
        self._tail = ""
        #: The number of characters that were moved to the head or the tail.
        self._committed_count = 0
        #: The unfinished last line, which a carriage return may still overwrite.
        self._open_line = ""

    @property
    def omitted_character_count(self) -> int:
        return max(self._committed_count + len(self._open_line) - self._max_head_characters - _TAIL_CHARACTERS, 0)

    def write(self, text: str) -> None:
        text = remove_overwritten_text(self._open_line + text)
        line_start = text.rfind("\n") + 1
        if len(text) - line_start > _TAIL_CHARACTERS:
            line_start = len(text)
        self._open_line = text[line_start:]
        head_length = min(max(self._max_head_characters - self._committed_count, 0), line_start)
        if head_length:
            self._head_chunks.append(text[:head_length])
        self._tail = (self._tail + text[head_length:line_start])[-_TAIL_CHARACTERS:]
        self._committed_count += line_start

    def to_output(self) -> Json:
        text = "".join(self._head_chunks) + self._tail + self._open_line
        if omitted_count := self.omitted_character_count:
            marker = f"\n[… {omitted_count:,} characters left out …]\n"
            text = text[: self._max_head_characters] + marker + text[-_TAIL_CHARACTERS:]
        return {"output_type": "stream", "name": self.name, "text": text}


class OutputBuffer:
    """Collects stream text and display data in order."""

    def __init__(self, *, raise_on_overflow: bool = False, max_head_characters: int = 8000) -> None:
        """Create an empty buffer.

        Args:
            raise_on_overflow: Raise `EndlessOutput` at an output limit, instead of evicting the oldest outputs.
            max_head_characters: The number of characters to keep from the start of each stream.
        """
        #: Plain Python that reproduces the effects so far, or None if there is no such code.
        self.equivalent_code: str | None = ""
        #: The approximate size of the retained outputs.
        self.size_bytes = 0
        self.evicted_output_count = 0
        self._raise_on_overflow = raise_on_overflow
        self._max_head_characters = max_head_characters
        #: Pairs of a display id and an output.
        self._items: list[tuple[str | None, _StreamBuffer | Json]] = []
        self._written_characters = 0
        self._is_clear_pending = False

    @property
    def outputs(self) -> list[Json]:
        """The outputs in nbformat."""
        return [item.to_output() if isinstance(item, _StreamBuffer) else item for _, item in list(self._items)]

    @property
    def text(self) -> str:
        """The stream text and the `text/plain` of each display."""
        return "".join(output.get("text") or f"{output['data'].get('text/plain', '')}\n" for output in self.outputs)

    @property
    def omitted_character_count(self) -> int:
        """The number of characters that the streams in `outputs` lack."""
        return sum(item.omitted_character_count for _, item in list(self._items) if isinstance(item, _StreamBuffer))

    @property
    def is_rich(self) -> bool:
        """Whether any display has a MIME type other than `text/plain`."""
        return any(isinstance(item, dict) and item["data"].keys() - {"text/plain"} for _, item in list(self._items))

    def write(self, text: str, stream_name: str = "stdout") -> None:
        """Append `text` to a stream. With `raise_on_overflow`, raise `EndlessOutput` above _MAX_WRITTEN_CHARACTERS."""
        if not text:
            return
        if self._is_clear_pending:
            self.clear()
        last_item = self._items[-1][1] if self._items else None
        is_other_stream = isinstance(last_item, _StreamBuffer) and last_item.name != stream_name
        if is_other_stream and len(self._items) > _MAX_SEPARATE_STREAMS:
            last_item = self._items[-2][1]
        if isinstance(last_item, _StreamBuffer) and last_item.name == stream_name:
            last_item.write(text)
        else:
            stream = _StreamBuffer(stream_name, self._max_head_characters)
            stream.write(text)
            self._items.append((None, stream))
        self.size_bytes += min(len(text), max(self._max_head_characters - self._written_characters, 0))
        self._written_characters += len(text)
        if self._raise_on_overflow and self._written_characters > _MAX_WRITTEN_CHARACTERS:
            raise EndlessOutput(f"ended after printing {_MAX_WRITTEN_CHARACTERS:,} characters")

    def display(
        self,
        data: Json,
        metadata: Json | None = None,
        *,
        display_id: str | None = None,
        is_update: bool = False,
        is_result: bool = False,
    ) -> None:
        """Append the MIME bundle `data`, or with `is_update` replace the outputs that have `display_id`.

        `is_result` marks the value of the last expression. With `raise_on_overflow`, raise `EndlessOutput` above
        _MAX_OUTPUTS.
        """
        data = {
            mime_type: base64.b64encode(value).decode() if isinstance(value, bytes) else value
            for mime_type, value in data.items()
        }
        output: Json = {"output_type": "display_data", "data": data, "metadata": metadata or {}}
        if is_result:
            output |= {"output_type": "execute_result", "execution_count": None}
        if is_update:
            self._items = [(item_id, output if item_id == display_id else item) for item_id, item in self._items]
        else:
            if self._is_clear_pending:
                self.clear()
            self._items.append((display_id, output))
            self.size_bytes += _estimate_size(output)
        if self._raise_on_overflow and len(self._items) > _MAX_OUTPUTS:
            raise EndlessOutput(f"ended after displaying {_MAX_OUTPUTS:,} things")
        while (
            not self._raise_on_overflow
            and len(self._items) > 1
            and (self.size_bytes > MAX_RETAINED_BYTES or len(self._items) > _MAX_OUTPUTS)
        ):
            self.size_bytes -= _estimate_size(self._items.pop(0)[1])
            self.evicted_output_count += 1

    def clear(self, wait: bool = False) -> None:
        """Remove all outputs. With `wait`, defer that until the next output, as IPython's `clear_output` does."""
        self._is_clear_pending = wait
        if not wait:
            self._items = []
            self.size_bytes = 0
            self.evicted_output_count = 0


def _estimate_size(item: _StreamBuffer | Json) -> int:
    """Return a display's size in bytes. JSON counts as a constant, since measuring it costs as much as sending it."""
    values = item["data"].values() if isinstance(item, dict) else ()
    return sum(len(value) if isinstance(value, str) else 100_000 for value in values)
