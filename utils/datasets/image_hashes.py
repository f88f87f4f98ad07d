"""Knowing an image file again under any name, so that a model is never scored on what it was trained on."""

import hashlib
import io
import os
from typing import BinaryIO

from models.graph.description import IMAGE_HASH_BYTES

# Reading a large dataset whole would delay its run. In these formats, other pixels give another size or middle.
COMPRESSED_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".jp2")
COMPRESSED_SAMPLE_BYTES = 16 * 2**10
RAW_SAMPLE_BYTES = 4 * 2**20


def image_hash(path: str) -> bytes:
    """Return a hash of a file's size and of the bytes in its middle. It is empty if the file cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return _hash(path, file)
    except OSError:  # Reported where the image is opened.
        return b""


def contents_hash(name: str, contents: bytes) -> bytes:
    """Return the `image_hash` that a file of this name would have, with these contents."""
    return _hash(name, io.BytesIO(contents))


def _hash(name: str, file: BinaryIO) -> bytes:
    count = COMPRESSED_SAMPLE_BYTES if name.lower().endswith(COMPRESSED_SUFFIXES) else RAW_SAMPLE_BYTES
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - count, 0) // 2)
    return hashlib.sha256(size.to_bytes(8) + file.read(count)).digest()[:IMAGE_HASH_BYTES]
