"""The time of each table feature through the magics, the Python API and `agsdk run`, on a small and a large table."""

import contextlib
import json
import os
import tempfile
import time
from pathlib import Path

import nbformat

from benchmarks.measure import build_environment, start_benchmark
from tests.support.batches import MockBatchProvider
from tests.support.judges import create_match_judge, create_rank_judge
from tests.support.kernels import run_cli
from tests.support.packs import make_constant_reply
from tests.support.provider import make_tool_call

_ROW_COUNTS = (10, 1000)
#: The `%` operator fills in the row count.
_SETUP_TEMPLATE = """
import pathlib, random, typing, agsdk_notebook, pandas as pd, pydantic
class Label(pydantic.BaseModel):
    mood: typing.Literal["glad", "sad"]
def get_stock(product: str) -> int:
    return 12
rng = random.Random(2)
texts = [" ".join(rng.randbytes(4).hex() for _ in range(8)) for _ in range(%d)]
rows = pd.DataFrame({"text": texts, "checked": [rng.choice(["glad", "sad"]) for _ in texts]})
documents = pathlib.Path("documents")
documents.mkdir(exist_ok=True)
for index, text in enumerate(texts):
    _ = (documents / f"{index}.txt").write_text(text * 100)
chat = agsdk_notebook.current()
"""
_make_label_reply = make_constant_reply(json.dumps({"mood": "glad"}))
_make_match_reply = create_match_judge(lambda row, candidate: row == candidate)


def _make_tool_reply(request):
    has_result = any(message["role"] == "tool" for message in request.body["messages"])
    return _make_label_reply(request) if has_result else make_tool_call("get_stock", product="lamp")


def _make_each_case(flags, keywords, make_reply=_make_label_reply):
    return (
        f"--each {flags}".strip(),
        f"%%agent --each rows --schema Label {flags} --again --max-cost $500 -o result\n{{{{row.text}}}}",
        f"result = await chat.each(rows, '{{{{row.text}}}}', schema=Label, again=True, max_cost='$500', {keywords})",
        make_reply,
    )


#: Each case is a label, the magic, the equivalent Python code, and the provider's reply function.
_CASES = [
    _make_each_case("", ""),
    _make_each_case("--pack 20", "pack=20"),
    _make_each_case("--batch", "batch=True"),
    _make_each_case("--tool get_stock", "tools=[get_stock]", _make_tool_reply),
    _make_each_case("--truth checked", "truth='checked'"),
    _make_each_case("--votes 3", "votes=3"),
    (
        "--each documents/",
        "%%agent --each documents/ --schema Label --again --max-cost $500 -o result\n{{row}}",
        "result = await chat.each(documents, '{{row}}', schema=Label, again=True, max_cost='$500')",
        _make_label_reply,
    ),
    (
        "--match",
        "%%agent --match rows rows --again --max-cost $500 -o result\nThe same.",
        "result = await chat.match(rows, rows, 'The same.', again=True, max_cost='$500')",
        _make_match_reply,
    ),
    (
        "--dedupe",
        "%%agent --dedupe rows --again --max-cost $500 -o result\nThe same.",
        "result = await chat.dedupe(rows, 'The same.', again=True, max_cost='$500')",
        _make_match_reply,
    ),
    (
        "--rank",
        "%%agent --rank rows --again --max-cost $500 -o result\nThe best.",
        "result = await chat.rank(rows, 'The best.', again=True, max_cost='$500')",
        create_rank_judge(lambda row: int(row["text"][:8], 16)),
    ),
]


def _measure_notebook_run(benchmark, *cells):
    """Return the seconds of `agsdk run` on a notebook of `cells`, including the kernel's startup."""
    path = benchmark.directory / "work.ipynb"
    sources = ("%load_ext agsdk_notebook", *cells)
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), path)
    started_at = time.perf_counter()
    result = run_cli("run", path, env=os.environ | build_environment(benchmark.provider, replay=True))
    assert result.returncode == 0, result.stderr
    return time.perf_counter() - started_at


def _measure_features(row_count):
    """Return the seconds of each case through the magic, Python and the command line."""
    setup_code = _SETUP_TEMPLATE % row_count
    timings = []
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(MockBatchProvider(strict=False)) as provider,
    ):
        provider.default_reply = "Yes."
        with start_benchmark(replay=True, workspace=(provider, Path(directory))) as benchmark:
            benchmark.run_cells(setup_code, "import sklearn.feature_extraction.text")
            for _, magic_code, python_code, make_reply in _CASES:
                provider.default_reply = make_reply
                durations = []
                for code in (magic_code, python_code):
                    durations.append(benchmark.run_cells(code).seconds)
                    assert not benchmark.kernel.evaluate("'error' in result and bool(result.error.count())")
                timings.append([*durations, _measure_notebook_run(benchmark, setup_code, magic_code)])
                provider.requests.clear()  # Recorded requests would accumulate in memory.
    return timings


def generate_tables():
    small_timings, large_timings = map(_measure_features, _ROW_COUNTS)
    rows = [
        (f"`{label}`", *(f"{small:.2f} / {large:.2f}" for small, large in zip(*timings, strict=True)))
        for (label, *_), *timings in zip(_CASES, small_timings, large_timings, strict=True)
    ]
    header = ("feature", "magic", "Python", "`agsdk run`, with its kernel's startup")
    yield "Table features by interface, in seconds (10 / 1,000 rows)", header, rows
