"""The code that `%agent keep` and `freeze` generate for a failed step."""

import pytest

from agsdk_notebook.codegen import wrap_failed_code


def test_wrapped_code_suppresses_its_exception_and_raises_if_it_no_longer_fails():
    exec(wrap_failed_code("1 / 0"))
    with pytest.raises(RuntimeError, match="used to fail"):
        exec(wrap_failed_code("1 / 1"))
