"""Downscaling of images that exceed Claude's limits in pixels."""

import contextlib
import io
import weakref
from collections.abc import Sequence
from dataclasses import replace

from agsdk_notebook.messages import Media, Message, Part, ToolResult

_MAX_SIDE_PIXELS = 8000
#: A request with more images than this has the lower limit.
_MANY_IMAGES_THRESHOLD = 20
_MANY_IMAGES_MAX_SIDE_PIXELS = 2000
#: By image and limit, the downscaled data, or None if the image is unchanged. Every later request resends an image.
_SCALED_DATA: weakref.WeakKeyDictionary[Media, dict[int, bytes | None]] = weakref.WeakKeyDictionary()


def downscale_images(messages: Sequence[Message]) -> tuple[tuple[Message, ...], str]:
    """Return `messages` with every image within the limit, and a note for the user, or "" if none changed."""
    images = [media for message in messages for media in message.media if media.mime_type.startswith("image/")]
    max_side = _MANY_IMAGES_MAX_SIDE_PIXELS if len(images) > _MANY_IMAGES_THRESHOLD else _MAX_SIDE_PIXELS
    scaled_images = {}
    for image in images:
        data_by_limit = _SCALED_DATA.setdefault(image, {})
        if max_side not in data_by_limit:
            data_by_limit[max_side] = _downscale_image(image.data, max_side)
        if data := data_by_limit[max_side]:
            scaled_images[image] = replace(image, data=data)
    if not scaled_images:
        return tuple(messages), ""

    def replace_images(part: Part) -> Part:
        if isinstance(part, ToolResult):
            return replace(part, media=tuple(scaled_images.get(media, media) for media in part.media))
        return scaled_images.get(part, part) if isinstance(part, Media) else part

    scaled_messages = tuple(Message(message.role, tuple(map(replace_images, message.parts))) for message in messages)
    return scaled_messages, f"Images larger than the model's limit of {max_side:,} pixels per side were scaled down."


def _downscale_image(data: bytes, max_side: int) -> bytes | None:
    """Return the image within `max_side` pixels in its own format, or None if it already fits or is unreadable."""
    from PIL import Image, ImageOps

    with contextlib.suppress(OSError, Image.DecompressionBombError), Image.open(io.BytesIO(data)) as image:
        if max(image.size) > max_side:
            scaled = ImageOps.exif_transpose(image).convert("RGBA" if image.has_transparency_data else "RGB")
            scaled.thumbnail((max_side, max_side))
            buffer = io.BytesIO()
            scaled.save(buffer, image.format, quality=90)
            return buffer.getvalue()
    return None
