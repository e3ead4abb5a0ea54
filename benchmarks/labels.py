"""The time that `%agent label` takes to open its form, and to save a label."""

from benchmarks.measure import RESULT_HEADER, start_benchmark

_SETUP_CELL = """\
import pandas, typing
messages = pandas.DataFrame({{"text": [f"Message {{number}} about a card" for number in range({row_count})]}})
Intent = typing.Literal[tuple(f"intent_{{number}}" for number in range(77))]
%agent label messages --schema bool -o warm_up --sample 1"""
_SAVE_CELL = """\
form = list(__import__("agsdk_notebook").session()._label_forms._cells_by_form)[-1]
for _ in range({label_count}):
    form._input.value = "intent 5\\n"
await __import__("asyncio").sleep(0)"""


def measure_form(row_count, options, label_count):
    """Yield the result rows for opening a form with 77 choices, and for saving `label_count` labels."""
    name = f"{row_count:,} rows, {options or 'no --sample'}"
    with start_benchmark() as benchmark:
        benchmark.run_cells(_SETUP_CELL.format(row_count=row_count))
        opening = benchmark.run_cells(f"%agent label messages --schema Intent -o checked {options}")
        saving = benchmark.run_cells(_SAVE_CELL.format(label_count=label_count))
        assert benchmark.kernel.evaluate("int(checked.answer.count())") == label_count
    yield f"{name}: open the form", f"{opening.cpu_seconds:.2f} s of CPU time"
    yield f"{name}: save one label", f"{saving.cpu_seconds / label_count * 1000:.0f} ms of CPU time"


def generate_tables():
    cases = [(10, "", 10), (10**6, "--sample 300", 100), (10**6, "", 100)]
    yield "Labelling form", RESULT_HEADER, [row for case in cases for row in measure_form(*case)]
