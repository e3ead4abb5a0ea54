"""The garbage collector's threshold during and after table jobs."""

import gc

import pytest

from agsdk_notebook.tables.garbage_collection import JOB_THRESHOLD, reduce_garbage_collection


@pytest.fixture(autouse=True)
def restore_thresholds():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)


@pytest.mark.parametrize(("threshold", "expected"), [(700, JOB_THRESHOLD), (0, 0), (10**6, 10**6)])
async def test_job_raises_only_a_low_threshold_and_restores_it(chat, provider, threshold, expected):
    provider.default_reply = lambda request: str(gc.get_threshold()[0])
    gc.set_threshold(threshold)
    frame = await chat.each(["a"], "{{row}}")
    assert frame.answer.tolist() == [str(expected)]
    assert gc.get_threshold()[0] == threshold


def test_threshold_is_restored_when_the_last_overlapping_job_ends():
    gc.set_threshold(700)
    first_job = reduce_garbage_collection()
    first_job.__enter__()
    with reduce_garbage_collection():
        first_job.__exit__(None, None, None)
        assert gc.get_threshold()[0] == JOB_THRESHOLD
    assert gc.get_threshold()[0] == 700


def test_threshold_that_is_set_during_a_job_is_kept():
    gc.set_threshold(700)
    with reduce_garbage_collection():
        gc.set_threshold(123)
    assert gc.get_threshold()[0] == 123
