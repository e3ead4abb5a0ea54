"""A value whose `repr` lacks some of its content is reported in a turn, and is rejected in a table job."""

import io
from types import SimpleNamespace

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import pytest
import scipy.sparse
from PIL import Image

from agsdk_notebook import InputError
from agsdk_notebook.values.describe import describe_value

CODEBOOK = pd.DataFrame({"code": [f"code-{index}" for index in range(77)]})


class Codebook:
    def __init__(self):
        self.codes = ["a", "b"]


class Record(pydantic.BaseModel, extra="allow"):
    name: str


def create_two_page_scan():
    buffer = io.BytesIO()
    Image.new("L", (4, 4)).save(buffer, "tiff", save_all=True, append_images=[Image.new("L", (4, 4), 255)])
    return Image.open(buffer)


VALUE_FACTORIES = {
    "default repr": Codebook,
    "default repr in a list": lambda: [Codebook()],
    "Arrow table": lambda: pa.Table.from_pandas(CODEBOOK),
    "Arrow array": lambda: pa.array(range(77)),
    "sparse matrix": lambda: scipy.sparse.eye(5).tocsr(),
    "frame in a custom repr": lambda: SimpleNamespace(frame=CODEBOOK),
    "lazy table": lambda: duckdb.sql("select * from range(77)"),
    "extra field": lambda: Record(name="a", note="b"),
    "second page": create_two_page_scan,
}
parametrize_values = pytest.mark.parametrize("create_value", VALUE_FACTORIES.values(), ids=VALUE_FACTORIES)


@parametrize_values
async def test_incomplete_repr_is_reported(chat, create_value):
    turn = await chat.ask("Check {{book}}", variables={"book": create_value()})
    assert [omission.source for omission in turn.omissions] == ["book"]


@parametrize_values
async def test_shared_value_with_incomplete_repr_is_rejected(chat, provider, create_value):
    with pytest.raises(InputError, match="sends each value whole"):
        await chat.each(["a"], "{{book}} {{row}}", variables={"book": create_value()})
    assert not provider.requests


@pytest.mark.parametrize(
    "value",
    [pa.table({"n": [1, 2]}), SimpleNamespace(text="Wait...", score=np.float64(1)), Record(name="a"), object()],
    ids=["small Arrow table", "ellipsis in a text", "no extra field", "sentinel"],
)
def test_complete_repr_has_no_omission(value):
    assert describe_value("value", value, str).omissions == ()


async def test_row_is_sent_with_its_extra_fields(chat, provider):
    await chat.each([Record(name="a", note="b")], "{{row}}")
    assert provider.requests[0].last_text == '{"name": "a", "note": "b"}'
