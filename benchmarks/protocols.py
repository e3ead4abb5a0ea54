"""The overhead of each protocol relative to Chat Completions, and the savings of Claude's prompt cache."""

import statistics
from dataclasses import replace

from benchmarks.measure import RESULT_HEADER, map_concurrently, start_benchmark
from benchmarks.peers import AGSDK
from benchmarks.streaming import measure_startup, measure_stream
from tests.support.provider import MockReply

MODELS_BY_PROTOCOL = {
    "Chat Completions": "openai/gpt-6-luna",
    "Responses": "openai/gpt-6-luna --api responses",
    "Messages": "anthropic/claude-sonnet-5",
    "Gemini": "gemini/gemini-3.8-flash",
}
#: Sets `costs` to the chat's cost in dollars with and without the prompt cache.
_COMPUTE_COSTS_CODE = """
from agsdk_notebook import current
from agsdk_notebook.usage import Usage
from agsdk_notebook.providers import prices
usages = [turn.usage for turn in current().transcript.billed_turns]
uncached_usages = [
    Usage(prompt_tokens=usage.prompt_tokens, output_tokens=usage.output_tokens, thought_tokens=usage.thought_tokens)
    for usage in usages
]
uncached_cost = sum(prices.calculate_cost(current().model, usage) for usage in uncached_usages)
costs = (Usage.aggregate(usages).cost_usd, uncached_cost)
"""


def create_toolkit(protocol):
    """Return the agsdk-notebook toolkit, set up to use a model of `protocol`."""
    return replace(AGSDK, setup_code=f"{AGSDK.setup_code}\n%agent use {MODELS_BY_PROTOCOL[protocol]}")


def measure_prompt_cache():
    toolkit = create_toolkit("Messages")
    cells = [f"%%agent\nQuestion {index}. " + "word " * 800 for index in range(40)]
    with start_benchmark(toolkit, warm_up=False) as benchmark:
        # With None for the prompt tokens, the mock provider counts them and simulates the prompt cache.
        benchmark.provider.default_reply = MockReply("word " * 240, "Hmm.", usage=(None, 300))
        benchmark.run_cells(toolkit.setup_code, *cells)
        benchmark.kernel.run(_COMPUTE_COSTS_CODE)
        cached_cost, uncached_cost = benchmark.kernel.evaluate("costs")
        hit_count = sum(bool(request.codec.cache_token_counts[0]) for request in benchmark.provider.requests[1:])
    return (
        "cost of a Claude chat of 40 turns, 1,300 tokens each",
        f"${cached_cost:.2f}; ${uncached_cost:.2f} without the prompt cache, "
        f"which {hit_count} of 39 later requests hit",
    )


def compare_protocols(label, measure_seconds, repeat_count, map_toolkits=map):
    """Return a result row for each protocol but Chat Completions, with the median of `measure_seconds(toolkit)`."""
    samples = {protocol: [] for protocol in MODELS_BY_PROTOCOL}
    for _ in range(repeat_count):  # The protocols alternate, so that a change in machine load affects them all.
        results = map_toolkits(measure_seconds, list(map(create_toolkit, samples)))
        for durations, seconds in zip(samples.values(), results, strict=True):
            durations.append(seconds)
    medians = {protocol: statistics.median(durations) for protocol, durations in samples.items()}
    baseline = medians.pop("Chat Completions")
    return [
        (f"{label}, {protocol}", f"{seconds:.2f} s, {seconds / baseline:.2f} × Chat Completions")
        for protocol, seconds in medians.items()
    ]


def generate_tables():
    rows = compare_protocols(
        "4,000 deltas at 400 per second: CPU time",
        lambda toolkit: measure_stream(toolkit, 4000, 400).cpu_seconds,
        3,
        map_concurrently,
    )
    rows += compare_protocols("load to first answer", lambda toolkit: measure_startup(toolkit).seconds, 5)
    rows.append(measure_prompt_cache())
    yield "Protocols", RESULT_HEADER, rows
