"""Downscaling of images that exceed Claude's limits in pixels."""

import base64
import io

import pytest
from PIL import Image


@pytest.mark.parametrize(
    ("image_count", "width", "expected_width"), [(1, 9000, 8000), (20, 3000, 3000), (21, 3000, 2000)]
)
async def test_image_over_limit_is_scaled_down_with_note(chat, provider, image_count, width, expected_width):
    paths = [f"{index}.png" for index in range(image_count)]
    for index, path in enumerate(paths):
        Image.new("L", (width, 9), index).save(path)
    turn = await chat.ask("Look", attach=paths, model="anthropic/claude-sonnet-5")

    blocks = provider.requests[0].body["messages"][0]["content"]
    images = [base64.b64decode(block["source"]["data"]) for block in blocks if block["type"] == "image"]
    assert [Image.open(io.BytesIO(data)).width for data in images] == [expected_width] * image_count
    assert any("scaled down" in note for note in turn.notes) == (width != expected_width)
