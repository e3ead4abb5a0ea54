"""`Quote`, the type of a schema field whose value must occur in the text of its row."""

from collections.abc import Iterable
from typing import Annotated

import pydantic

from agsdk_notebook.text import to_single_line

#: The key in pydantic's validation context of the row's texts, each in the form that `normalize_texts` returns.
ROW_TEXTS_KEY = "normalized_row_texts"


def normalize_texts(texts: Iterable[str]) -> list[str]:
    """Return each of `texts` in lower case, with one space for each run of white space."""
    return [" ".join(text.split()).casefold() for text in texts]


def validate_quote(quote: str, info: pydantic.ValidationInfo) -> str:
    """Return `quote`, or raise `ValueError` if the row lacks it. Outside a job, any text is valid."""
    if not info.context or ROW_TEXTS_KEY not in info.context:
        return quote
    (normalized_quote,) = normalize_texts([quote])
    if not normalized_quote or not any(normalized_quote in text for text in info.context[ROW_TEXTS_KEY]):
        raise ValueError(f"{to_single_line(quote, 60)!r} is not in the given text, so copy one passage exactly")
    return quote


# The title and the description are hashed into replay keys. The title remains if a field has its own description.
Quote = Annotated[
    str,
    pydantic.AfterValidator(validate_quote),
    pydantic.Field(
        title="Verbatim quote",
        description="One contiguous passage of the given text, copied exactly, with no ellipsis.",
    ),
]
