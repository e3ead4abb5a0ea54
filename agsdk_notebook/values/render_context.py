"""The state that the functions which render one value share."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from agsdk_notebook.redaction import RedactFunction
from agsdk_notebook.text import truncate
from agsdk_notebook.turn import Omission

SIZE_LIMIT_REASON = "over the size limit"


@dataclass
class RenderContext:
    """Holds the redaction function and the size limit for rendering `source`, and collects its omissions."""

    source: str
    redact: RedactFunction
    #: Raises each default size limit that is lower.
    max_characters: int = 0
    omissions: list[Omission] = field(default_factory=list)

    def get_limit(self, default: int) -> int:
        return max(default, self.max_characters)

    def add_omission(
        self,
        count: int | None,
        unit: str,
        reason: str = SIZE_LIMIT_REASON,
        total: int | None = None,
        remedy: str = "",
        *,
        is_minor: bool = False,
    ) -> None:
        """Record an omission, unless `count` is 0. Those with the same source, unit and reason are summed."""
        if count == 0:
            return
        for index, omission in enumerate(self.omissions):
            if (omission.source, omission.unit, omission.reason) == (self.source, unit, reason):
                summed_count = omission.count + count if omission.count and count else None
                self.omissions[index] = replace(omission, count=summed_count, total=None)
                return
        self.omissions.append(Omission(self.source, count, unit, reason, total, remedy, is_minor))

    def merge_omissions(self, omissions: Iterable[Omission]) -> None:
        """Record `omissions` as those of `source`."""
        for item in omissions:
            self.add_omission(item.count, item.unit, item.reason, item.total, item.remedy, is_minor=item.is_minor)

    def truncate(self, text: str, max_characters: int, reason: str = SIZE_LIMIT_REASON) -> str:
        """Return the start and end of `text` within `max_characters`, and record the rest as omitted."""
        self.add_omission(max(len(text) - max_characters, 0), "character", reason, len(text))
        return truncate(text, max_characters)

    def without_omissions(self) -> "RenderContext":
        """Return a copy with its own empty `omissions`, for text that may be discarded."""
        return replace(self, omissions=[])
