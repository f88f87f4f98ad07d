"""Decoding every image for `train.py --check`, to find damaged ones, and validation images that are also trained on."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

from utils.datasets.records import Data, Sample
from utils.datasets.report import Report, progress
from utils.hardware import cpu_count
from utils.images import UnreadableImageError, decode_image, open_image

# A JPEG is decoded at down to an eighth of its size, but no smaller than this. That still reads all of its data.
DRAFT_SIZE = (32, 32)
IMAGES_PER_JOB = 64


class Pixels(NamedTuple):
    """A hash of an image's upright pixels, and whether they were decoded at a reduced size."""

    digest: bytes
    is_reduced: bool


def inspect_images(data: Data, report: Report) -> None:
    """Decode every image, and compare pixels so that copies in another encoding are found too."""
    samples, split = data.train + data.val, len(data.train)
    decoded = _decode(samples, "Decoding images", reduce=True)
    for error in decoded:
        if isinstance(error, UnreadableImageError):
            report.note("unreadable image, which training will skip", str(error))
    hashes = {index: [pixels] for index, pixels in enumerate(decoded) if isinstance(pixels, Pixels)}

    # A reduced image is decoded again if the other split has a whole one of its size to compare it with.
    whole = {(index < split, samples[index].size) for index, (pixels,) in hashes.items() if not pixels.is_reduced}
    reduced = [index for index, (pixels,) in hashes.items() if pixels.is_reduced]
    again = [index for index in reduced if (index >= split, samples[index].size) in whole]
    for index, pixels in zip(again, _decode([samples[index] for index in again], "Comparing images"), strict=True):
        hashes[index] += [pixels] if isinstance(pixels, Pixels) else []

    in_train = {pixels: samples[index].path for index in hashes if index < split for pixels in hashes[index]}
    for index in (index for index in hashes if index >= split):
        if twin := next(filter(None, map(in_train.get, hashes[index])), None):
            path = samples[index].path
            example = path if twin == path else f"{path} = {twin}"
            report.note("image shared by train and val, which flatters the scores", example)


def _decode(samples: Sequence[Sample], title: str, reduce: bool = False) -> list[Pixels | UnreadableImageError]:
    def job(start: int) -> list[Pixels | UnreadableImageError]:
        return [_hash_pixels(sample.path, reduce) for sample in samples[start : start + IMAGES_PER_JOB]]

    with ThreadPoolExecutor(cpu_count()) as pool:
        results = chain.from_iterable(pool.map(job, range(0, len(samples), IMAGES_PER_JOB)))
        return list(progress(results, title, len(samples)))


def _hash_pixels(path: str, reduce: bool) -> Pixels | UnreadableImageError:
    try:
        with open_image(path) as image:
            size = image.size
            if reduce:
                image.draft(None, DRAFT_SIZE)
            is_reduced = image.size != size
            return Pixels(
                hashlib.sha256(str(sorted(size)).encode() + decode_image(image).tobytes()).digest(), is_reduced
            )
    except UnreadableImageError as error:
        return error
