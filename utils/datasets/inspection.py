"""Decoding every image for `train.py --check`, to find damaged ones, and validation images that are also trained on."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from utils.datasets.index.probing import Pixels, hash_pixels
from utils.datasets.records import Data, Sample
from utils.datasets.report import Report, progress
from utils.hardware import cpu_count
from utils.images import UnreadableImageError

IMAGES_PER_JOB = 64


def inspect_images(data: Data, report: Report, known: Mapping[str, Pixels]) -> None:
    """Decode every image but the `known` ones, and compare pixels so that copies in another encoding are found too."""
    samples, split = data.train + data.val, len(data.train)
    decoded = _decode(samples, "Decoding images", known, reduce=True)
    for error in decoded:
        if isinstance(error, UnreadableImageError):
            report.note("unreadable image, which training will skip", str(error))
    hashes = {index: [pixels] for index, pixels in enumerate(decoded) if isinstance(pixels, Pixels)}

    # A reduced image is decoded again if the other split has a whole one of its size to compare it with.
    whole = {(index < split, samples[index].size) for index, (pixels,) in hashes.items() if not pixels.is_reduced}
    reduced = [index for index, (pixels,) in hashes.items() if pixels.is_reduced]
    again = [index for index in reduced if (index >= split, samples[index].size) in whole]
    in_full = _decode([samples[index] for index in again], "Comparing images", {}, reduce=False)
    for index, pixels in zip(again, in_full, strict=True):
        hashes[index] += [pixels] if isinstance(pixels, Pixels) else []

    in_train = {pixels: samples[index].path for index in hashes if index < split for pixels in hashes[index]}
    for index in (index for index in hashes if index >= split):
        if twin := next(filter(None, map(in_train.get, hashes[index])), None):
            path = samples[index].path
            example = path if twin == path else f"{path} = {twin}"
            report.note("image shared by train and val, which flatters the scores", example)


def _decode(
    samples: Sequence[Sample], title: str, known: Mapping[str, Pixels], reduce: bool
) -> list[Pixels | UnreadableImageError]:
    def job(start: int) -> list[Pixels | UnreadableImageError]:
        paths = (sample.path for sample in samples[start : start + IMAGES_PER_JOB])
        return [known.get(path) or hash_pixels(path, reduce) for path in paths]

    with ThreadPoolExecutor(cpu_count()) as pool:
        results = chain.from_iterable(pool.map(job, range(0, len(samples), IMAGES_PER_JOB)))
        return list(progress(results, title, len(samples)))
