"""A table, a schema and helpers for the tests of `%agent label`."""

from pathlib import Path
from typing import Literal

import pandas as pd
import pydantic

from agsdk_notebook.tables.label_sample import LabelSample
from agsdk_notebook.views.label_editor import LabelEditor

Tone = Literal["positive", "neutral", "negative"]
LABEL_PATH = Path("labels.jsonl")


class Review(pydantic.BaseModel):
    tone: Tone
    topics: list[Literal["price", "delivery", "quality"]]
    urgent: bool


def create_table(row_count=10):
    return pd.DataFrame({"text": [f"Review {position}" for position in range(row_count)]})


def open_sample(table=None, schema=Tone, sample_size=None):
    """Return a sample on LABEL_PATH. The default table's rows are drawn in the order 3, 7, 5, 2, 8, 4, 9, 1, 6, 0."""
    return LabelSample(create_table() if table is None else table, schema, sample_size, LABEL_PATH.absolute())


def type_keys(sample, keys):
    """Type `keys` into a new editor of `sample`, and return the editor."""
    editor = LabelEditor(sample, sample.update_frame)
    editor.type_text(keys)
    return editor


def get_labels(sample, field="answer"):
    """Return the values of `field` in the sample's frame, by index label."""
    return sample.frame[field].dropna().to_dict()
