"""Knowing an image file again under any name, so that a model is never scored on what it was trained on."""

import hashlib
import os

from models.graph.description import IMAGE_HASH_BYTES

# Reading a large dataset whole would delay its run. In these formats, other pixels give another size or middle.
COMPRESSED_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".jp2")
COMPRESSED_SAMPLE_BYTES = 16 * 2**10
RAW_SAMPLE_BYTES = 4 * 2**20


def image_hash(path: str) -> bytes:
    """Return a hash of a file's size and of the bytes in its middle. It is empty if the file cannot be read."""
    count = COMPRESSED_SAMPLE_BYTES if path.lower().endswith(COMPRESSED_SUFFIXES) else RAW_SAMPLE_BYTES
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(size - count, 0) // 2)
            return hashlib.sha256(size.to_bytes(8) + file.read(count)).digest()[:IMAGE_HASH_BYTES]
    except OSError:  # Reported where the image is opened.
        return b""
