"""Files and images passed to `chat.ask(attach=...)`."""

import wave
from pathlib import Path

import pytest
from PIL import Image

from agsdk_notebook import InputError, OmissionWarning


async def test_text_pdf_and_audio_files_are_sent_as_matching_content_parts(chat, provider):
    Path("t.csv").write_bytes("\ufeffa;é\r\n1;2\r\n".encode())
    Path("d.PDF").write_bytes(b"%PDF")
    with wave.open("s.wav", "wb") as audio_file:
        audio_file.setparams((1, 1, 8000, 0, "NONE", ""))

    await chat.ask("Read", attach=["t.csv", "d.PDF", "s.wav"], model="openai/gpt-audio")

    text_part, document_part, audio_part = provider.requests[0].body["messages"][-1]["content"]
    assert "```\na;é\n1;2\n```" in text_part["text"]
    assert document_part["file"] == {"filename": "d.PDF", "file_data": "data:application/pdf;base64,JVBERg=="}
    assert audio_part["input_audio"]["format"] == "wav"


async def test_video_is_sent_to_gemini_as_inline_data(chat, provider):
    Path("v.mp4").write_bytes(b"video")
    await chat.ask("Watch", attach="v.mp4", model="gemini/m")
    video_part = provider.requests[0].body["contents"][-1]["parts"][1]
    assert video_part == {"inlineData": {"mimeType": "video/mp4", "data": "dmlkZW8="}}


async def test_earlier_video_is_replaced_by_text_for_model_without_video_support(chat, provider):
    Path("v.mp4").write_bytes(b"video")
    await chat.ask("Watch", attach="v.mp4", model="gemini/m")
    with pytest.warns(OmissionWarning, match="v.mp4: 1 attachment omitted"):
        await chat.ask("And now?")
    assert "v.mp4 is video/mp4, which this model cannot read" in provider.requests[1].texts[0]


async def test_pil_image_is_sent_as_png(chat, provider):
    await chat.ask("Hi", attach=Image.new("RGB", (1, 1)))
    assert "iVBORw0KGgo" in str(provider.requests[0].body)


@pytest.mark.parametrize(
    ("attach", "expected_message"),
    [
        pytest.param(["v.mp4"], "does not support v.mp4", id="unsupported type"),
        pytest.param(["v.mp3"], "Did you mean 'v.mp4'", id="missing file"),
        pytest.param("~nobody9/x", "no file", id="unknown home directory"),
        pytest.param(["big.pdf"], "limit is 20 MB", id="too large"),
        pytest.param(["data.bin"], "data.bin is not UTF-8 text", id="binary file"),
        pytest.param(".", "is a directory.*--each", id="directory"),
    ],
)
async def test_invalid_attachment_raises_before_any_request(chat, provider, attach, expected_message):
    Path("v.mp4").write_bytes(b"video")
    Path("data.bin").write_bytes(b"\0\xff")
    with Path("big.pdf").open("wb") as file:
        file.truncate(10**9)

    with pytest.raises(InputError, match=expected_message):
        await chat.ask("Read", attach=attach)

    assert provider.requests == []
