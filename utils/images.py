"""Reading image files as upright 8-bit RGB arrays, the same way in training, validation and detection."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps

from models.errors import UserError
from utils.deep_images import has_deep_colour, read_deep_colour, to_eight_bits

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k", ".jpf", ".jpx", ".heic", ".heif", ".hif", ".avif"),
    *(".png", ".apng", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
)
MAX_PIXELS = 150_000_000
# Converting makes several copies, so a larger image is converted in strips.
STRIP_PIXELS = 4_000_000

# Pillow goes by content, and would hand a mislabelled PostScript file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF", "AVIF", "JPEG2000", "TGA")
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_ORIENTATION_TAG = 0x0112


class UnreadableImageError(UserError):
    """An image or a video cannot be read. Commands that work through many files name it and go on."""


class ImageInfo(NamedTuple):
    """An image's upright (width, height), and the EXIF orientation (1 to 8) of its stored pixels."""

    size: tuple[int, int]
    orientation: int


def is_image(path: str | Path) -> bool:
    """Whether a file's name is that of an image, and not of one of macOS's `._` companions."""
    name = os.path.basename(path)
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith("._")


def read_image(source: str | Path | bytes) -> np.ndarray:
    """Read an image file, or its bytes, as an upright (height, width, 3) uint8 RGB array: the first of any frames."""
    with open_image(source) as image:
        return decode_image(image)


def decode_image(image: Image.Image) -> np.ndarray:
    """Decode the current frame of a file from `open_image` as an upright (height, width, 3) uint8 RGB array."""
    if has_deep_colour(image):
        colours = read_deep_colour(image)
        if image.mode == "RGBA":
            colours.putalpha(ImageOps.exif_transpose(image).getchannel("A"))
        return to_rgb(colours)
    image.load()
    if not getattr(image, "is_animated", False):  # A later frame may be drawn over this one as it is stored.
        ImageOps.exif_transpose(image, in_place=True)  # So that only the upright copy is held.
    return to_rgb(image)


def probe_image(path: str | Path) -> ImageInfo:
    """Check a file cheaply and return its size. It is decoded only if it does not end the way its format should."""
    with open_image(path) as image:
        with open(path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - 8, 0))
            if not file.read().endswith(_ENDINGS.get(image.format or "", b"no known ending")):
                image.load()
        orientation = image.getexif().get(_ORIENTATION_TAG, 1) if "exif" in image.info else 1
        orientation = orientation if orientation in range(1, 9) else 1
        return ImageInfo((image.height, image.width) if orientation > 4 else image.size, orientation)


def to_rgb(image: Image.Image) -> np.ndarray:
    """Convert a PIL image of any mode to an upright (height, width, 3) uint8 RGB array, on white if transparent."""
    image.load()
    if image.getexif().get(_ORIENTATION_TAG, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return np.repeat(to_eight_bits(np.asarray(image))[..., None], 3, axis=2)
    if image.width * image.height <= STRIP_PIXELS:
        return _converted(image)
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    rows = max(STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        pixels[top : top + rows] = _converted(image.crop((0, top, image.width, min(top + rows, image.height))))
    return pixels


def _converted(image: Image.Image) -> np.ndarray:
    if image.has_transparency_data:
        # Colours under transparent pixels are arbitrary; show what a viewer would.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def swap_channels(image: np.ndarray) -> np.ndarray:
    """Swap RGB and BGR in place, and return the image. It goes by strips, since OpenCV copies what it is given."""
    rows = max(STRIP_PIXELS // image.shape[1], 1)
    for top in range(0, len(image), rows):
        strip = image[top : top + rows]
        strip[:] = cv2.cvtColor(strip, cv2.COLOR_RGB2BGR)
    return image


@contextmanager
def open_image(source: str | Path | bytes) -> Iterator[Image.Image]:
    """Open an image with Pillow, and turn any failure within the block into an UnreadableImageError."""
    path = f"A file of {len(source):,} bytes" if isinstance(source, bytes) else source
    too_large = f"{path}: the image is past the limit of {MAX_PIXELS:,} pixels."
    try:
        # From a file object, since given a path Pillow maps a rotated TIFF into memory with the wrong shape.
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file, _identify(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImageError(too_large)
            yield image
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(f"{path}: not an image, or damaged.") from error
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise UnreadableImageError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _identify(file: BinaryIO) -> Image.Image:
    """Open a file by its content. The HEIF plugin is loaded only for one that Pillow itself does not know."""
    try:
        return Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        from pillow_heif import register_heif_opener

        register_heif_opener()
        return Image.open(file, formats=["HEIF"])
