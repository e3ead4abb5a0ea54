"""The prompt tokens and the bill of typed rows, alone and with `--pack` and `--batch`, beside those of chatlas."""

import contextlib
import json
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.measure import RESULT_HEADER, start_benchmark
from benchmarks.peers import AGSDK, CHATLAS
from benchmarks.tables import LABEL_REPLY, REVIEWS_TEMPLATE
from tests.support.batches import MockBatchProvider
from tests.support.billing import USD_PER_OUTPUT_TOKEN, USD_PER_PROMPT_TOKEN
from tests.support.packs import make_constant_reply

_SAMPLE_ROW_COUNT = 200
#: The `%` operator fills in the path of Banking77 and the row count. The schema has all labels at any row count.
_BANKING_TEMPLATE = """
import pandas as pd, pydantic, typing
messages = pd.read_csv(%r)
class Label(pydantic.BaseModel):
    intent: typing.Literal[tuple(sorted(set(messages.iloc[:, 1])))]
reviews = messages.sample(frac=1, random_state=0).head(%d)
"""
_CHATLAS_CODE = (
    "labels = await chatlas.parallel_chat_structured(chat, ['Label: ' + t for t in reviews.text], Label, rpm=10**9)"
)


def _count_tokens(toolkit, setup_code, answer_json, flags=""):
    """Return the prompt and output tokens of labelling `reviews`, at four characters for each token."""
    make_reply = make_constant_reply(answer_json)
    code = f"%%agent --each reviews --schema Label --max-cost $500 {flags} -o labels\nLabel: {{{{row.text}}}}"
    provider = MockBatchProvider(strict=False)
    provider.default_reply = make_reply
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(provider),
        start_benchmark(toolkit, replay=True, workspace=(provider, Path(directory))) as benchmark,
    ):
        provider.requests.clear()
        benchmark.run_cells(setup_code, code if toolkit is AGSDK else _CHATLAS_CODE)
        requests = [*provider.requests, *provider.batch_requests]
    prompt_characters = sum(map(_count_prompt_characters, requests))
    return prompt_characters / 4, sum(len(make_reply(request)) for request in requests) / 4


def _count_prompt_characters(request):
    """Return the length of the schema and of each message's role and text."""
    character_count = len(json.dumps(request.schema))
    for message in request.body["messages"]:
        content = message["content"]
        text = content if isinstance(content, str) else "".join(block["text"] for block in content)
        character_count += len(message["role"]) + len(text)
    return character_count


def _compute_usd(prompt_tokens, output_tokens):
    return prompt_tokens * USD_PER_PROMPT_TOKEN + output_tokens * USD_PER_OUTPUT_TOKEN


def _compare_prompt_tokens(setup_code, answer_json, flags=""):
    token_count = _count_tokens(AGSDK, setup_code, answer_json, flags)[0] / _SAMPLE_ROW_COUNT
    peer_count = _count_tokens(CHATLAS, setup_code, answer_json)[0] / _SAMPLE_ROW_COUNT
    return f"{token_count:.0f}, {token_count / peer_count:.3f} × chatlas's {peer_count:.0f}"


def measure_row_cost(data_directory):
    """Yield the result rows. Those for Banking77 require `data_directory`."""
    small_setup_code = REVIEWS_TEMPLATE % _SAMPLE_ROW_COUNT
    yield "prompt tokens of a row, small schema", _compare_prompt_tokens(small_setup_code, LABEL_REPLY)
    if data_directory is None:
        return
    path = str(data_directory / "banking77_test.csv")
    labels = pd.read_csv(path).iloc[:, 1]
    answer_json = json.dumps({"intent": sorted(labels, key=len)[len(labels) // 2]})
    setup_code = _BANKING_TEMPLATE % (path, _SAMPLE_ROW_COUNT)
    yield "prompt tokens of a row, 77 labels", _compare_prompt_tokens(setup_code, answer_json)
    yield "the same with `--pack 20`", _compare_prompt_tokens(setup_code, answer_json, "--pack 20")
    setup_code = _BANKING_TEMPLATE % (path, len(labels))
    usd = _compute_usd(*_count_tokens(AGSDK, setup_code, answer_json, "--pack 20 --batch")) / 2
    peer_usd = _compute_usd(*_count_tokens(CHATLAS, setup_code, answer_json))
    yield (
        f"bill for {len(labels):,} messages on gpt-4o with `--pack 20 --batch`",
        f"${usd:.2f}, 1/{peer_usd / usd:.1f} of chatlas's ${peer_usd:.2f} online, "
        f"and 1/{peer_usd / 2 / usd:.1f} of that at the batch price",
    )


def generate_tables(data_directory):
    yield "The cost of a row", RESULT_HEADER, list(measure_row_cost(data_directory))
