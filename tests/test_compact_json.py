"""`to_compact_json` has the result of `json.dumps`, also for values that its faster encoder rejects."""

import json

import pytest

from agsdk_notebook.compact_json import to_compact_json


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize(
    "value",
    [{"text": 'é 😀 "\n', "numbers": [10**30, 0.25, None]}, ["\ud83d"], json.loads("[" * 300 + "]" * 300)],
    ids=["plain data", "lone surrogate", "deep nesting"],
)
def test_result_equals_that_of_json_dumps(value, ensure_ascii):
    expected = json.dumps(value, ensure_ascii=ensure_ascii, separators=(",", ":"))
    assert to_compact_json(value, ensure_ascii=ensure_ascii) == expected
