"""The conversion of images to attachments: bit depth and EXIF orientation."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image

from agsdk_notebook import OmissionWarning
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.values import media
from agsdk_notebook.values.files import describe_file

GRADIENT = np.linspace(0, 1, 16).reshape(4, 4)
UINT16_GRADIENT = (GRADIENT * 4000 + 300).astype("uint16")
EXPECTED_GRAY_LEVELS = list(range(0, 256, 17))
EXIF_ROTATE_90_CLOCKWISE = 6


def decode_image(attachment):
    return Image.open(io.BytesIO(attachment.data))


def attach_file(file_name):
    return describe_file(file_name, Redactor()).attachments[0]


def get_gray_levels(attachment):
    return np.asarray(decode_image(attachment).convert("L")).ravel().tolist()


@pytest.mark.parametrize("pixels", [UINT16_GRADIENT, GRADIENT.astype("float32")], ids=["uint16", "float32"])
def test_high_bit_depth_image_is_scaled_to_8_bits(pixels):
    assert get_gray_levels(media.convert_to_media("image", Image.fromarray(pixels))) == EXPECTED_GRAY_LEVELS


def test_16_bit_png_file_is_scaled_to_8_bits():
    Image.fromarray(UINT16_GRADIENT).save("gradient.png")
    assert get_gray_levels(attach_file("gradient.png")) == EXPECTED_GRAY_LEVELS


def test_exif_orientation_is_applied_to_file_and_to_image_object():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_90_CLOCKWISE
    Image.new("RGB", (40, 20)).save("photo.jpg", exif=exif)
    assert decode_image(attach_file("photo.jpg")).size == (20, 40)
    assert decode_image(media.convert_to_media("image", Image.open("photo.jpg"))).size == (20, 40)


def test_jpeg_without_orientation_is_not_reencoded(tmp_path):
    Image.new("RGB", (40, 20)).save("upright.jpg")
    assert attach_file("upright.jpg").data == (tmp_path / "upright.jpg").read_bytes()


def save_large_photo():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_90_CLOCKWISE
    Image.new("RGB", (2400, 20)).save("photo.jpg", exif=exif)
    return "photo.jpg"


@pytest.mark.parametrize(
    ("create_image", "expected_text"),
    [
        pytest.param(lambda: Image.new("RGB", (2400, 20)), "scaled down to 2,000 pixels", id="large_object"),
        pytest.param(save_large_photo, "scaled down to 2,000 pixels", id="large_rotated_file"),
        pytest.param(lambda: Image.fromarray(UINT16_GRADIENT), "minimum is shown as black", id="16_bits"),
    ],
)
@pytest.mark.parametrize("usage", ["turn", "shared", "row"])
async def test_scaling_is_reported_to_model_and_user(chat, provider, create_image, expected_text, usage):
    image = create_image()
    with pytest.warns(OmissionWarning, match=expected_text):
        if usage == "turn":
            await chat.ask("Describe it", attach=[image])
        elif usage == "shared":
            await chat.each(["a"], "Describe {{row}}", attach=[image])
        else:
            await chat.each(pd.DataFrame([{"photo": image}]), "Describe it", attach="{{row.photo}}")
    assert expected_text in provider.requests[-1].last_text
