"""Helpers that send events to triggers."""

import json
import urllib.request

import aiohttp

from tests.support.waiting import wait_until_async

WEBHOOK_SECRET = "It's a Secret to Everybody"
SECRET_HEADERS = {"X-Sandstorm-Trigger-Secret": WEBHOOK_SECRET}


def make_sdk_trigger(*prompts):
    """Return an SDK trigger that sends each of `prompts` and exits."""

    async def send_prompts(context):
        for prompt in prompts:
            await context.send(prompt)

    return send_prompts


async def fire_and_wait(trigger, count=1):
    """Queue `count` empty events, and wait for the run of each before queueing the next."""
    for _ in range(count):
        run_count = trigger.inbox.state.run_count
        trigger.inbox.enqueue({})
        await wait_until_async(lambda run_count=run_count: trigger.inbox.state.run_count > run_count)


def post_json(url, body, headers=None):
    """POST `body` synchronously and return the response's status."""
    request = urllib.request.Request(url, json.dumps(body).encode(), headers or {})
    with urllib.request.urlopen(request) as response:
        return response.status


async def send_request(url, headers=SECRET_HEADERS, method="POST", **options):
    """Send a request to a webhook and return the response's status and JSON body."""
    async with aiohttp.ClientSession() as client, client.request(method, url, headers=headers, **options) as response:
        return response.status, await response.json()


async def fetch_status(url, headers=SECRET_HEADERS, **options):
    """Send a request to a webhook and return only the response's status."""
    status, _ = await send_request(url, headers, **options)
    return status
