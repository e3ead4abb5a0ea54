"""Random sequences of faults in real kernels, which must lose no accepted event and no notification."""

import random
import re
from pathlib import Path

import pytest

from tests.support.provider import MockError, make_echo_reply
from tests.support.trigger_events import post_json
from tests.support.trigger_timing import SHORT_TIMING_CODE
from tests.support.waiting import wait_until

SHORT_BACKOFF_CODE = f"""from agsdk_notebook import current
from agsdk_notebook.providers.rate_limit.limits import RetryLimits
from agsdk_notebook.retry import Backoff
from dataclasses import replace
workspace = current().workspace
workspace.resources = replace(workspace.resources, retry_limits=RetryLimits(Backoff((0.05,) * 3)))
{SHORT_TIMING_CODE}"""
DEFINITION_CODE = '%trigger webhook hook /hook "Event {{body.n}}" --open --port 0 --notify TEAM'
FAILING_PROMPT = "Event 4"


def make_reply(request):
    return MockError(400) if request.last_text == FAILING_PROMPT else make_echo_reply(request)


class FaultInjector:
    """Runs a webhook trigger in a kernel, and applies events and faults to it."""

    def __init__(self, provider, start_kernel, receiver, rng):
        self.provider = provider
        self.receiver = receiver
        self.rng = rng
        self.accepted_prompts = []
        self.kill_count = 0
        self.notebook_path = Path("0.ipynb")
        self.notebook_path.touch()
        self._start_kernel = start_kernel
        self.start_kernel()

    def run_random_steps(self):
        """Run every step in random order, then six more random steps."""
        steps = [
            *[self.post_events] * 4,
            self.set_random_provider_state,
            self.toggle_receiver,
            self.set_random_pause_state,
            self.define_trigger,
            self.rename_notebook,
            self.restart_busy_kernel,
            self.kill_kernel,
        ]
        for run_step in self.rng.sample(steps, len(steps)) + self.rng.choices(steps, k=6):
            run_step()

    def start_kernel(self):
        base_url = f"{self.provider.url.replace('127.0.0.1', 'localhost')}/v1"
        self.kernel = self._start_kernel(
            notebook=self.notebook_path.name, OPENAI_BASE_URL=base_url, TEAM=self.receiver.target_url
        )
        self.kernel.run(SHORT_BACKOFF_CODE)
        self.define_trigger()

    def post_events(self):
        for _ in range(3):
            index = len(self.accepted_prompts)
            assert post_json(self.webhook_url, {"n": index}) == 202
            self.accepted_prompts.append(f"Event {index}")

    def set_random_provider_state(self):
        self.provider.default_reply = self.rng.choice([make_reply, MockError(503), MockError(402), MockError(401)])

    def toggle_receiver(self):
        self.receiver.is_down = not self.receiver.is_down

    def set_random_pause_state(self):
        self.kernel.run(f"%trigger {self.rng.choice(['pause', 'resume'])} hook")

    def define_trigger(self):
        self.webhook_url = re.search(r"POST (\S+)", self.kernel.run(DEFINITION_CODE, "cell").text)[1]

    def rename_notebook(self):
        self.notebook_path = self.notebook_path.rename(f"{int(self.notebook_path.stem) + 1}.ipynb")

    def restart_busy_kernel(self):
        """Restart the kernel during a blocking cell, with events in the queue."""
        execution = self.kernel.submit("import time\nprint('blocking', flush=True)\ntime.sleep(600)")
        self.kernel.wait_until(lambda: execution.stream_text)
        self.post_events()
        self.kernel.close()
        self.start_kernel()

    def kill_kernel(self):
        self.post_events()
        self.kernel.kill()
        self.kill_count += 1
        self.start_kernel()

    def fetch_runs(self):
        """Return the status, reply and event of each run, as dicts."""
        self.kernel.run("runs = %trigger runs")
        return self.kernel.evaluate(
            "runs.astype(object).where(runs.notna(), None)[['status', 'reply', 'event']].to_dict('records')"
        )


@pytest.mark.parametrize("seed", range(3))
def test_random_faults_lose_no_accepted_event_or_notification(provider, start_kernel, receiver, seed):
    provider.default_reply = make_reply
    injector = FaultInjector(provider, start_kernel, receiver, random.Random(seed))
    injector.run_random_steps()

    provider.default_reply = make_reply
    receiver.is_down = False
    injector.kernel.run("%trigger resume hook")
    wait_until(lambda: {run["status"] for run in injector.fetch_runs()} <= {"done", "failed"})
    runs = injector.fetch_runs()
    replies = [run["reply"] for run in runs if run["status"] == "done"]
    assert replies == [f"re: {prompt}" for prompt in injector.accepted_prompts if prompt != FAILING_PROMPT]
    assert [run["event"]["body"] for run in runs if run["status"] == "failed"] == [{"n": 4}]
    wait_until(lambda: set(replies) <= {notification["message"] for notification in receiver.notifications})
    # Each kill can duplicate the one notification that was being sent.
    assert receiver.titles.count("hook") <= len(replies) + injector.kill_count
