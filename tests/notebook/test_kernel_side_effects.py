"""The extension leaks no references or processes in the kernel."""

import pytest


@pytest.mark.compatibility
def test_reset_magic_frees_cell_results_and_table_results(kernel, provider):
    kernel.run(
        "import sys, weakref\nclass Result: pass\nsys.weak_references = []\n"
        "def track(value): return sys.weak_references.append(weakref.ref(value)) or value"
    )
    for _ in range(3):
        kernel.run("track(Result())")
    kernel.run("%%agent --each sys.argv --limit 1 -o labels\n{{row}}")
    kernel.run("track(labels);")
    kernel.run("%reset -f")
    kernel.run("import gc, sys; gc.collect();")
    assert kernel.evaluate("[reference() is None for reference in sys.weak_references]") == [True] * 4


def test_chats_with_default_tools_start_no_subprocess(kernel):
    for index in range(3):
        kernel.run(f"%%agent -c chat{index}\nHi")
    assert kernel.process.children() == []
