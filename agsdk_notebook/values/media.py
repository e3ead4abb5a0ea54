"""Attachments (images, documents, audio and video) from files and from Python objects.

The error messages reach the model, in tool results and in a trigger's `{{files}}`, and are hashed into replay keys.
"""

import base64
import codecs
import contextlib
import io
import mimetypes
import sys
from pathlib import Path
from typing import Any

from agsdk_notebook.errors import InputError, suggest_name
from agsdk_notebook.messages import MAX_MEDIA_BYTES, Media
from agsdk_notebook.text import expand_user_path
from agsdk_notebook.values.render_context import RenderContext

_MAX_IMAGE_SIDE_PIXELS = 2000
_ATTACHMENT_MIME_PREFIXES = ("image/", "audio/", "video/", "application/pdf")
# Use Python's built-in table, because the Windows registry maps .csv to a spreadsheet type.
_MIME_TYPES = mimetypes.MimeTypes()
_MIME_TYPES.add_type("image/webp", ".webp")
_MIME_TYPES.add_type("audio/mp4", ".m4a")
_MIME_TYPES.add_type("audio/flac", ".flac")
_MIME_TYPES.add_type("audio/ogg", ".ogg")
_MIME_TYPES.add_type("text/xml", ".svg")


def is_library_instance(value: Any, module_name: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of one of a module's classes, without importing the module."""
    return any(isinstance(value, getattr(sys.modules.get(module_name), name, ())) for name in class_names)


def is_text(media: Media) -> bool:
    return not media.mime_type.startswith(_ATTACHMENT_MIME_PREFIXES)


def check_size(name: str, size: int, max_bytes: int = MAX_MEDIA_BYTES) -> None:
    """Raise `InputError` if `size`, in bytes, exceeds `max_bytes`."""
    if size > max_bytes:
        raise InputError(f"{name} is {size / 1e6:,.1f} MB; the limit is {max_bytes // 10**6} MB. Send a part of it.")


def load_media_file(file: str | Path, max_text_bytes: int = MAX_MEDIA_BYTES, offset: int = 0) -> Media:
    """Read `file`. Raise `InputError` if it is missing, a directory, too large or unreadable.

    `max_text_bytes` and `offset`, the first byte to read, apply only to a file that is sent as text.
    """
    path = expand_user_path(file)
    mime_type, compression = _MIME_TYPES.guess_type(path.name)
    if compression or not mime_type:
        mime_type = "text/plain"
    try:
        if path.is_dir():
            raise InputError(
                f"{path} is a directory, not a file. To send one request for each of its files, use "
                f"`--each {path}/` or `chat.each(Path({str(path)!r}), …)`."
            )
        if not path.is_file():
            sibling_names = (sibling.name for sibling in path.parent.glob("*") if sibling.name != path.name)
            remedy = suggest_name(path.name, sibling_names) or " Check the path."
            raise InputError(f"There is no file {path.absolute()}.{remedy}")
        if not mime_type.startswith(_ATTACHMENT_MIME_PREFIXES):
            check_size(path.name, path.stat().st_size - offset, max_text_bytes)
            return Media(path.name, mime_type, _read_text_bytes(path, offset))
        check_size(path.name, path.stat().st_size)
        return Media(path.name, mime_type, path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def _read_text_bytes(path: Path, offset: int) -> bytes:
    """Return the bytes of `path` from the start of the UTF-8 or UTF-16 character at `offset`, with any UTF-16 BOM."""
    if not offset:
        return path.read_bytes()
    with path.open("rb") as file:
        if (bom := file.read(2)) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            file.seek(max(offset - offset % 2, 2))
            return bom + file.read()
        for start in range(offset, max(offset - 4, -1), -1):
            file.seek(start)
            if not b"\x80" <= file.read(1) <= b"\xbf":  # These bytes continue a UTF-8 character.
                break
        file.seek(start)
        return file.read()


def decode_base64_image(name: str, encoded: str) -> Media:
    data = base64.b64decode(encoded)
    return Media(name, "image/png" if data.startswith(b"\x89PNG") else "image/jpeg", data)


def convert_to_media(name: str, value: Any) -> Media | None:
    """Return an SDK media object, a plot or an image as an attachment, or None for any other value."""
    if is_library_instance(value, "google.antigravity.types", "Image", "Document", "Audio", "Video"):
        return Media(name, value.mime_type, value.data)
    buffer = io.BytesIO()
    is_artist = is_library_instance(value, "matplotlib.artist", "Artist")
    if is_artist or is_library_instance(value, "seaborn.axisgrid", "Grid"):
        value.figure.savefig(buffer, format="png", dpi=100, bbox_inches="tight", metadata={"Software": None})
    elif is_library_instance(value, "PIL.Image", "Image"):
        _normalize_image(value).save(buffer, "png")
    else:
        return _render_image_repr(name, value)
    return Media(name, "image/png", buffer.getvalue())


def _normalize_image(image: Any) -> Any:
    """Return `image` upright, as 8-bit RGB or RGBA, and within the size limit.

    Pixels with a higher bit depth are scaled from their minimum to their maximum, as `imshow` does.
    """
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        import numpy as np

        pixels = np.ma.masked_invalid(np.asarray(image, dtype=float))
        grayscale = ((pixels - pixels.min()) * 255 / (np.ptp(pixels) or 1)).filled(0)
        image = sys.modules["PIL.Image"].fromarray(grayscale.round().astype("uint8"))
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((_MAX_IMAGE_SIDE_PIXELS, _MAX_IMAGE_SIDE_PIXELS))
    return image


def add_image_omissions(image: Any, context: RenderContext) -> None:
    """Record the frames, resolution and bit depth that `_normalize_image` removes from a PIL image."""
    if image.format != "MPO":  # The other frames of a camera's MPO file are thumbnails of the same photo.
        context.add_omission(getattr(image, "n_frames", 1) - 1, "frame", "only an image's current frame is sent")
    if max(image.size) > _MAX_IMAGE_SIDE_PIXELS:
        reason = f"an image is scaled down to {_MAX_IMAGE_SIDE_PIXELS:,} pixels a side"
        context.add_omission(None, "fine detail", reason, remedy="Crop it to keep small text legible.", is_minor=True)
    if image.mode.startswith(("I", "F")):
        reason = "an image's minimum is shown as black, and its maximum as white"
        context.add_omission(None, "absolute pixel value", reason, is_minor=True)


def normalize_image_file(attachment: Media, context: RenderContext) -> Media:
    """Re-encode an image that a model would see rotated (EXIF) or blank (16 bits). Return any other file unchanged."""
    if attachment.mime_type not in ("image/png", "image/jpeg"):
        return attachment
    from PIL import ExifTags, Image

    # A file that Pillow cannot read is sent unchanged, for the provider to accept or reject.
    with contextlib.suppress(OSError, Image.DecompressionBombError), Image.open(io.BytesIO(attachment.data)) as image:
        is_rotated = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        if is_rotated or image.mode.startswith("I"):
            buffer = io.BytesIO()
            _normalize_image(image).save(buffer, "PNG" if image.format == "PNG" else "JPEG", quality=90)
            add_image_omissions(image, context)
            return Media(attachment.name, attachment.mime_type, buffer.getvalue())
    return attachment


def call_repr_method(value: Any, method_name: str) -> Any:
    """Return the data from an IPython `_repr_*_` method without its metadata, or None if `value` lacks the method."""
    data = getattr(value, method_name)() if hasattr(type(value), method_name) else None
    return data[0] if isinstance(data, tuple) else data


def _render_image_repr(name: str, value: Any) -> Media | None:
    """Return the image from the `_repr_png_` or `_repr_jpeg_` method of `value`, or None."""
    for image_format in ("png", "jpeg"):
        if data := call_repr_method(value, f"_repr_{image_format}_"):
            return Media(name, f"image/{image_format}", base64.b64decode(data) if isinstance(data, str) else data)
    return None
