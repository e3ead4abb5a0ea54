"""The random sample that decides whether a job continues after consecutive failed rows."""

import pytest

from agsdk_notebook import ModelError
from agsdk_notebook.tables.task_queue import TaskQueue
from tests.support.provider import MockError, MockReply
from tests.support.tools import Sum


def drain_queue(queue, is_bad):
    """Run tasks one at a time until none is left or a sample fails. Return them in the order in which they ran."""
    tasks = []
    while queue.has_ready_task and not queue.has_failed_sample:
        tasks.append(queue.pop_task())
        queue.record_result(tasks[-1], is_failure=is_bad(tasks[-1]))
    return tasks


def test_sample_fails_after_20_consecutive_and_9_random_failures():
    tasks = drain_queue(TaskQueue(range(1000)), lambda task: True)
    assert tasks[:20] == list(range(20))
    assert len(tasks) == 29
    assert max(tasks) > 100


@pytest.mark.parametrize("cluster", [range(25), range(1000, 2000), range(5000)], ids=str)
def test_cluster_of_failures_lets_every_task_run_once(cluster):
    tasks = drain_queue(TaskQueue(range(10_000)), lambda task: task in cluster)
    assert sorted(tasks) == list(range(10_000))


async def test_job_whose_answers_fail_the_schema_is_aborted_early_on_each_run(chat, provider):
    provider.default_reply = lambda request: (
        '{"total": 2}' if "Row 0." in request.texts[0] else MockReply("prose", delay_seconds=0.02)
    )
    for _ in range(2):
        provider.requests.clear()
        with pytest.raises(ModelError, match=r"9 of 10 random rows.*no valid answer"):
            await chat.each(list(range(300)), "Row {{row}}.", schema=Sum)
        assert len(provider.requests) <= 1 + 3 * (20 + 20 + 10)


async def test_job_that_starts_with_bad_rows_completes_on_each_run(chat, provider):
    provider.default_reply = lambda request: MockError(400) if int(request.last_text) < 50 else "ok"
    for _ in range(2):
        result = await chat.each(list(range(150)), "{{row}}")
        assert result.error.notna().tolist() == [True] * 50 + [False] * 100


async def test_job_with_no_answer_and_too_few_rows_for_a_sample_raises(chat, provider):
    provider.default_reply = MockError(400)
    with pytest.raises(ModelError, match=r"All rows failed.*HTTP 400"):
        await chat.each(list(range(25)), "{{row}}")
