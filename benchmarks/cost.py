"""The billable requests and prompt tokens of a 200-row table job, on the first run and after a kernel restart."""

from benchmarks.measure import create_workspace, start_benchmark
from benchmarks.peers import AGSDK, CHATLAS, LOTUS
from benchmarks.tables import LABEL_CODE_BY_TOOLKIT, LABEL_REPLY, REVIEWS_TEMPLATE


def _measure_usage(toolkit):
    """Return the table row of `toolkit`: its name, then the request and token counts of each of two runs."""
    row = [toolkit.name]
    with create_workspace() as (provider, directory):
        provider.default_reply = LABEL_REPLY
        for _ in range(2):
            with start_benchmark(toolkit, replay=True, workspace=(provider, directory)) as benchmark:
                provider.requests.clear()
                benchmark.run_cells(REVIEWS_TEMPLATE % 200, LABEL_CODE_BY_TOOLKIT[toolkit.name])
                bodies = [request.body for request in provider.requests]
            character_count = sum(len(str([body["messages"], body.get("response_format", "")])) for body in bodies)
            token_count = character_count // 4
            row += [f"{len(bodies):,}", f"{token_count:,}"]
    return row


def generate_tables():
    header = ("toolkit", "200 rows: requests", "prompt tokens", "after a restart: requests", "prompt tokens")
    yield "Requests and prompt tokens", header, [_measure_usage(toolkit) for toolkit in (AGSDK, CHATLAS, LOTUS)]
