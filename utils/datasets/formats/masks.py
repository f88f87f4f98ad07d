"""Mask images: a class for each pixel, as indices, a palette, colours or two values.

One mask cannot say what its values mean. 255 is the object in a two-valued dataset, and ignored in any other. So the
masks of all splits are scanned together, and one coding is chosen for the task.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from models.class_names import class_key
from models.errors import UserError, did_you_mean
from models.file_watch import note_file
from models.heads.targets import Labels
from models.structures.regions import NO_CLASS
from utils.datasets.discovery.mask_folders import pair_with_masks
from utils.datasets.discovery.split import Split
from utils.datasets.formats.mask_tables import ClassTable, find_class_table
from utils.datasets.formats.whole_task import gather
from utils.datasets.records import Listing, Record
from utils.datasets.report import Report, progress
from utils.images import UnreadableImageError
from utils.labels.mask_file import GREY, MaskFile, Scan, scan_mask

BACKGROUND, FOREGROUND = "background", "foreground"
# The highest level of 8 and of 16 bits, and the colour that VOC draws its ignored borders in.
IGNORED_LEVELS, VOC_VOID = (255, 65535), 0xE0E0C0
# Colours that no class has are ignored up to this share of a mask. Smoothed edges leave such.
MAX_STRAY_SHARE = 0.01
MAX_UNNAMED_COLOURS = 256
# A two-valued mask that JPEG or smoothing has blurred has this share of its pixels within so many levels of the two.
BLURRED_SHARE, BLUR = 0.9, 32
_LOSSY = "{} is a JPEG, whose compression blurs the classes' values. Save masks of more than two classes as PNG."


class Coding(NamedTuple):
    """What a task's masks mean.

    Attributes:
        codes: from a scan to what stands for each of its values: the value itself, its grey level or its colour.
        classes: the class of each code. An empty name means that its pixels are ignored.
    """

    codes: Callable[[Scan], Sequence[int]]
    classes: dict[int, str]
    names: list[str]


def claim(split: Split) -> str | None:
    """Return the first mask, or None. Of the images that a file lists, most must have one."""
    masks = list(filter(None, pair_with_masks(split).values()))
    return masks[0] if masks and (split.path.is_dir() or 2 * len(masks) > len(split.found_images)) else None


def read(split: Split) -> Listing:
    """Read a record for each image that has a mask."""
    if not (pairs := pair_with_masks(split)):
        raise UserError(
            f"{split.path}: no image has a mask. Put them in a folder `masks` beside `images`, named alike."
        )
    scanned = dict(gather(split, _scan_masks))
    scans = [scan for scan in scanned.values() if isinstance(scan, Scan)]
    image, mask = next((image, mask) for image, mask in pairs.items() if mask)
    if not scans:
        raise UserError(str(scanned[mask]))
    highest = max((value for scan in scans for value in scan.values if value not in IGNORED_LEVELS), default=0)
    table = find_class_table(split, image, mask, highest)
    coding = _with_picks(_choose_coding(scans, table), split.task.names)
    if len(coding.names) < 2:
        raise UserError(f"{split.path}: all masks, such as {mask}, hold one class, so there is nothing to learn.")

    lossy = next((scan.path for scan in scans if scan.path.lower().endswith((".jpg", ".jpeg"))), None)
    if lossy and len(coding.names) > 2:
        raise UserError(_LOSSY.format(lossy))

    records = []
    for image, path in pairs.items():
        if path is None:
            split.report.note("image without a mask left out", image)
        elif not isinstance(scan := scanned[path], Scan):
            split.report.note("image with an unreadable mask left out", scan)
        else:
            with split.report.gathering():
                records.append(Record(image, origin=path, label=_label(scan, coding, table, split.report)))
    return Listing(records, coding.names, label_type=Labels.REGIONS)


def _scan_masks(split: Split) -> Iterator[tuple[str, Scan | str]]:
    """Yield the path of each mask of a split, with its scan or the reason that it has none."""

    def scan(path: str) -> Scan | str:
        try:
            return scan_mask(path)
        except UnreadableImageError as error:
            return str(error)

    paths = list(filter(None, pair_with_masks(split).values()))
    for path in paths:
        note_file(path)
    with ThreadPoolExecutor() as pool:
        yield from zip(paths, progress(pool.map(scan, paths), "Reading masks", len(paths)), strict=True)


def _colours(scan: Scan) -> Sequence[int]:
    return scan.colours


def _levels(scan: Scan) -> Sequence[int]:
    return [colour // GREY for colour in scan.colours]


def _indices(scan: Scan) -> Sequence[int]:
    return scan.values


def _choose_coding(scans: Sequence[Scan], table: ClassTable) -> Coding:
    """Go by colour if the table lists them all. Else go by grey level, or by a palette that all masks share."""
    colours = {colour for scan in scans for colour in scan.colours}
    if table.by_colour and colours <= {*table.by_colour, VOC_VOID}:
        return Coding(_colours, {VOC_VOID: "", **table.by_colour}, table.names)
    if not any(colour % GREY for colour in colours):
        return _by_number(scans, _levels, table)
    palette = {pair for scan in scans for pair in zip(scan.values, scan.colours, strict=True)}
    if all(scan.is_indexed for scan in scans) and len(palette) == len(dict(palette)):
        return _by_number(scans, _indices, table)

    if table.by_colour:
        return Coding(_colours, {VOC_VOID: "", **table.by_colour}, table.names)
    if len(colours) == 2 and 0 in colours and len(table.names) <= 2:
        return Coding(_colours, dict(zip(sorted(colours), names := _two_names(table), strict=True)), names)
    if table.names or len(colours) > MAX_UNNAMED_COLOURS:
        raise UserError(
            f"The masks, such as {scans[0].path}, have {len(colours)} colours, and no table says which class each is. "
            "Save them as PNG, and put a class_dict.csv with rows of name,r,g,b in the dataset's folder."
        )
    named = {colour: f"#{colour:06x}" for colour in sorted(colours - {VOC_VOID})}
    return Coding(_colours, {VOC_VOID: ""} | named, list(named.values()))


def _by_number(scans: Sequence[Scan], codes: Callable[[Scan], Sequence[int]], table: ClassTable) -> Coding:
    counts: Counter[int] = Counter()
    for scan in scans:
        counts.update(dict(zip(codes(scan), scan.counts, strict=True)))
    is_deep = any(255 < number < 65535 for number in counts) and not table.names
    ignored = dict.fromkeys(IGNORED_LEVELS[is_deep:], "")
    if len(table.names) <= 2 and not table.is_explicit:
        names = _two_names(table)
        near = sum(count for number, count in counts.items() if min(number, abs(255 - number)) < BLUR)
        if any(255 - BLUR < number < 255 for number in counts) and near >= BLURRED_SHARE * counts.total():
            return Coding(codes, {level: names[level >= 128] for level in range(256)}, names)
        if len(counts) == 2 and 0 in counts and counts.keys() != table.by_number.keys():
            return Coding(codes, dict(zip(sorted(counts), names, strict=True)), names)
        if counts.keys() == {0, 1, 255} and not any({1, 255} <= {*codes(scan)} for scan in scans):
            return Coding(codes, {0: names[0], 1: names[1], 255: names[1]}, names)  # Saved by two tools.
        if counts.keys() - ignored.keys() == {0, 1} and len(table.by_number) < 2:
            return Coding(codes, ignored | dict(enumerate(names)), names)
    if table.names:
        return Coding(codes, ignored | table.by_number, table.names)
    named = {number: str(number) for number in sorted(counts.keys() - ignored.keys())}
    return Coding(codes, ignored | named, list(named.values()))


def _two_names(table: ClassTable) -> list[str]:
    """Return the names of a two-valued mask's background and object. A dataset may name the object alone."""
    return [BACKGROUND, FOREGROUND][: 2 - len(table.names)] + table.names


def _with_picks(coding: Coding, picks: Sequence[str] | None) -> Coding:
    """Keep the classes that the task's `names` picks, in that order. The others become background."""
    if not picks:
        return coding
    picked = {class_key(name): name for name in picks}
    if not picked.keys() & set(map(class_key, coding.names)):
        raise UserError(f"The masks have no class '{picks[0]}'.{did_you_mean(picks[0], coding.names)}")
    background = picked.get(BACKGROUND, BACKGROUND)
    classes = {code: name and picked.get(class_key(name), background) for code, name in coding.classes.items()}
    needs_background = background in classes.values() and background not in picks
    return coding._replace(classes=classes, names=[background] * needs_background + list(picks))


def _label(scan: Scan, coding: Coding, table: ClassTable, report: Report) -> MaskFile:
    codes, ids = coding.codes(scan), {name: index for index, name in enumerate(coding.names)}
    strays = {code: count for code, count in zip(codes, scan.counts, strict=True) if code not in coding.classes}
    if strays and coding.codes is not _colours:
        raise UserError(
            f"{scan.path} has the value {min(strays)}, which is no class of {table.source}. Name it, or map it to a "
            f"class's id or to ignore_label in the data yaml, as in `label_mapping: {{{min(strays)}: 1}}`."
        )
    if sum(strays.values()) > MAX_STRAY_SHARE * sum(scan.counts):
        colour = tuple(max(strays, key=strays.__getitem__).to_bytes(3))
        raise UserError(f"{scan.path} has the colour {colour}, which {table.source} does not list.")
    if strays:
        report.note("mask with a few pixels of unlisted colours, which are ignored", scan.path)
    classes = tuple(ids.get(coding.classes.get(code, ""), NO_CLASS) for code in codes)
    return MaskFile(scan.path, scan.size, scan.values, classes, scan.counts)
