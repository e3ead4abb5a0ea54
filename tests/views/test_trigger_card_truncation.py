"""Truncation of a long reply on a trigger's card."""

from agsdk_notebook.views import trigger_card


async def test_reply_truncated_inside_code_block_does_not_render_comment_as_heading(session, provider):
    provider.enqueue("Words here. " * 140 + "\n\n```python\n" + "x = 1\n" * 80 + "# drop the rest\n```\n\nDone.")
    trigger = await session.triggers.every("t", "1h", "Go")
    await trigger.test()

    html = trigger_card._render_body(trigger, is_live=True)

    assert "<h1>" not in html
    assert "left out" in html
