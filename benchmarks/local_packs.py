"""The agreement of the real local model with Banking77's labels, on single rows and on packs."""

import pandas as pd

from benchmarks.measure import start_benchmark

_ROWS_PER_LABEL = 15
_LABELS = ("change_pin", "exchange_rate", "lost_or_stolen_card", "request_refund")
_JOB_TEMPLATE = """%%%%agent --each messages --schema Label --truth intent=checked --again %s -o labels
What does this bank customer's message ask about? {{row.text}}"""


def generate_tables(data_directory):
    if data_directory is None:
        return
    table = pd.read_csv(data_directory / "banking77_test.csv", header=0, names=["text", "checked"])
    messages = table[table.checked.isin(_LABELS)].groupby("checked").sample(_ROWS_PER_LABEL, random_state=0)
    rows = []
    with start_benchmark(replay=True) as benchmark:
        messages.sample(frac=1, random_state=0).to_csv(benchmark.directory / "messages.csv", index=False)
        benchmark.run_cells(
            "%agent use local",
            "import pandas, pydantic, typing\nmessages = pandas.read_csv('messages.csv')",
            f"class Label(pydantic.BaseModel):\n    intent: typing.Literal[{_LABELS}]",
        )
        for flags in ("", "--pack 5", "--pack 20"):
            benchmark.run_cells(_JOB_TEMPLATE % flags)
            score = benchmark.kernel.evaluate("dict(labels.attrs['score'])")
            token_count = benchmark.kernel.evaluate("labels.attrs['total_tokens']")
            interval = "{:.0%} to {:.0%}".format(*score["interval"])
            agreement = f"{score['agreed']} of {score['scored']}"
            rows.append((f"`{flags}`" if flags else "single rows", agreement, interval, f"{token_count:,}"))
    header = ("requests", "agreement", "95% interval", "tokens")
    yield f"Packs on the local model: {len(messages)} messages with {len(_LABELS)} labels", header, rows
