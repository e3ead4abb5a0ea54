"""How rerunning a cell changes a chat's context when the notebook's cell order is unknown."""

import random
import threading
from typing import NamedTuple

import pytest

from agsdk_notebook import ModelError
from tests.support.cells import ask_in_cell, enter_cell
from tests.support.provider import MockError, MockReply
from tests.support.waiting import wait_until_async


@pytest.fixture(autouse=True)
def use_numbered_replies(provider):
    provider.default_reply = lambda request: f"answer {len(provider.requests)}"


def list_prompts(chat):
    return chat.history.query("source == 'USER'").content.tolist()


async def run_cells(chat, cell_ids):
    """Run each cell with its id as the prompt."""
    for cell_id in cell_ids:
        await ask_in_cell(chat, cell_id, cell_id)


async def fail_cell(chat, provider, cell_id):
    """Run a cell whose request gets HTTP 400, and return the failed turn."""
    provider.enqueue(MockError(400))
    with pytest.raises(ModelError) as exception_info:
        await ask_in_cell(chat, cell_id, "fails")
    return exception_info.value.turn


async def start_unfinished_turn(chat, provider, cell_id, prompt):
    """Start a background turn whose stream stalls after the text "part", and return its run."""
    provider.enqueue(MockReply(["part", threading.Event()]))
    with enter_cell(cell_id):
        turn_run = chat.start(prompt)
    await wait_until_async(lambda: turn_run.turn.text)
    return turn_run


async def test_failed_rerun_replaces_turn_and_removes_later_turns_from_context(chat, provider):
    await run_cells(chat, "abc")
    turn = await fail_cell(chat, provider, "b")
    assert list_prompts(chat) == ["a", "fails"]
    assert "1 later turn is out of the context" in turn.notes[0]


async def test_rerun_replaces_turn_and_keeps_replaced_turns_in_history_and_usage(chat, provider):
    await run_cells(chat, "abc")
    await fail_cell(chat, provider, "b")
    await ask_in_cell(chat, "b", "edited")
    assert provider.requests[-1].texts == ["a", "answer 1", "edited"]
    assert list_prompts(chat) == ["a", "edited"]
    assert chat.history_frame(all=True).query("source == 'USER'").set_aside.tolist() == [False, True, True, True, False]
    assert chat.usage.total_tokens.sum() == 480


async def test_rerun_with_append_or_without_cell_id_adds_turn(chat, provider):
    await run_cells(chat, "abc")
    await ask_in_cell(chat, "b", "edited")
    await ask_in_cell(chat, "b", "appended", append=True)
    await ask_in_cell(chat, None, "no id")
    await ask_in_cell(chat, None, "no id")
    assert provider.requests[-1].texts[::2] == ["a", "edited", "appended", "no id", "no id"]


async def test_rerun_replaces_all_turns_of_a_loop(chat, provider):
    for version in ("old", "new"):
        with enter_cell("loop"):
            for index in range(2):
                await chat.ask(f"{version} {index}")
    assert provider.requests[-1].texts[::2] == ["new 0", "new 1"]


async def test_rerun_stops_background_turn_of_same_cell(chat, provider):
    turn_run = await start_unfinished_turn(chat, provider, "a", "old")
    await ask_in_cell(chat, "a", "new")
    assert turn_run.turn.status == "stopped"
    assert provider.requests[-1].texts == ["new"]


async def test_stopped_rerun_does_not_restore_replaced_turns(chat, provider):
    await run_cells(chat, "ab")
    await start_unfinished_turn(chat, provider, "a", "edited")
    await chat.stop()
    await ask_in_cell(chat, "c", "c")
    assert provider.requests[-1].texts == ["edited", "part", "c"]


async def test_repeated_run_all_with_reset_cell_replays_every_turn(chat, provider):
    for _ in range(3):
        await ask_in_cell(chat, "a", "above")
        await ask_in_cell(chat, "b", "also above")
        with enter_cell("reset"):
            await chat.reset()
        await ask_in_cell(chat, "c", "below")
    assert len(provider.requests) == 3


async def test_cell_inserted_below_reset_stays_in_context(chat, provider):
    for cell_ids in ("b", "ab"):
        with enter_cell("reset"):
            await chat.reset()
        await run_cells(chat, cell_ids)
    assert provider.requests[-1].texts[::2] == ["a", "b"]


class ExpectedTurn(NamedTuple):
    cell_id: str
    #: The messages that this turn adds to later requests.
    texts: tuple[str, ...]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
async def test_random_actions_match_reference_model_of_context_and_cache(open_session, provider, seed):
    rng = random.Random(seed)
    session = open_session()
    prompts = {cell_id: cell_id for cell_id in "abcd"}
    expected_turns = []
    cached_answers = {}
    execution_order = []  # An undo does not remove its cell from this list.
    has_stored_turn = False
    actions = ["run"] * 6 + ["edit", "fail", "truncate", "append", "undo", "restart", "resume"]

    for step in range(70):
        action = rng.choice(actions)
        cell_id = rng.choice("abcd")
        chat = session.current_chat
        is_replacing = action in ("run", "edit", "fail", "truncate")
        if is_replacing:
            if cell_id in execution_order:
                del execution_order[execution_order.index(cell_id) :]
            expected_turns = [turn for turn in expected_turns if turn.cell_id in execution_order]
        if (is_replacing or action == "append") and cell_id not in execution_order:
            execution_order.append(cell_id)

        if action == "undo" and expected_turns:
            await chat.undo()
            expected_turns.pop()
        elif action in ("restart", "resume") and has_stored_turn:
            await session.close()
            session = open_session()
            if action == "resume":
                await session.resume()
            else:
                expected_turns = []
                has_stored_turn = False
            execution_order = list(dict.fromkeys(turn.cell_id for turn in expected_turns))
        elif action in ("fail", "truncate"):
            provider.enqueue(MockError(400) if action == "fail" else MockReply("part", finish_reason=None))
            with pytest.raises(ModelError):
                await ask_in_cell(chat, cell_id, f"failing {step}")
            texts = () if action == "fail" else (f"failing {step}", "part\n\n(cut short)")
            expected_turns.append(ExpectedTurn(cell_id, texts))
            has_stored_turn = True
        elif action in ("run", "edit", "append"):
            if action == "edit":
                prompts[cell_id] += "+"
            prompt = prompts[cell_id]
            expected_texts = (*(text for turn in expected_turns for text in turn.texts), prompt)
            request_count = len(provider.requests)
            with enter_cell(cell_id):
                if action == "append":
                    response = await chat.conversation.chat(prompt)
                    answer = await response.text()
                else:
                    answer = (await chat.ask(prompt)).text
            sent_texts = [tuple(request.texts) for request in provider.requests[request_count:]]
            assert sent_texts == ([] if expected_texts in cached_answers else [expected_texts])
            assert answer == cached_answers.setdefault(expected_texts, answer)
            expected_turns.append(ExpectedTurn(execution_order[-1], (prompt, answer)))
            has_stored_turn = True

        assert session.current_chat.conversation.turn_count == len(expected_turns)
