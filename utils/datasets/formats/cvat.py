"""CVAT for images: one XML file for all images, with shapes in pixels."""

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from models.errors import UserError
from models.files import read_start
from models.heads.masks.outlines import Pixels, decode_runs
from models.parsing import parse_number
from models.structures.shapes import Corners, around_points, around_turned, ellipse
from utils.datasets.discovery.documents import bad_entry, has_tag, read_xml
from utils.datasets.discovery.image_paths import image_folders, locate_images
from utils.datasets.discovery.naming import split_named
from utils.datasets.discovery.split import Split
from utils.datasets.formats.per_image import joined_parts
from utils.datasets.records import Listing, Record
from utils.datasets.report import Report
from utils.folders import files_in
from utils.images import is_image

_WITH_AREA = ("box", "polygon", "ellipse", "mask")
_TYPES_WITH_AREA = ("", "any", "rectangle", *_WITH_AREA)


def is_cvat(file: Path) -> bool:
    """Whether a file starts like CVAT's XML."""
    return file.suffix.lower() == ".xml" and has_tag(read_start(file, 4096), "annotations")


def cvat_files(folder: Path) -> list[Path]:
    """The CVAT files in a folder."""
    return list(filter(is_cvat, files_in(folder, ".xml")))


def claim(split: Split) -> str | None:
    """The split's first CVAT file, or None."""
    return next(map(str, split.whole_files(cvat_files, is_cvat)), None)


def read(split: Split) -> Listing:
    """Read the split's CVAT file. Boxes, polygons, ellipses and masks are objects, and other shapes are skipped."""
    path = split.one_file(split.whole_files(cvat_files, is_cvat), "CVAT")
    root = read_xml(path, "annotations", "CVAT")
    if root.find("track") is not None:
        raise UserError(f'{path} is "CVAT for video", which has tracks. Export "CVAT for images", with the images.')
    records = []
    by_subset = defaultdict(list)
    for image in root.findall("image"):
        for element in image.iter():
            element.attrib = {key.lower(): value.strip() for key, value in element.attrib.items()}
        with split.report.gathering():
            records.append(_read_image(image, path, split.report))
            by_subset[image.get("subset", "")].append(records[-1])
    for subset, subset_records in by_subset.items():
        folders = [path.parent / "images" / subset, *image_folders(path)]
        names = [_file_name(record.image, folders, split) for record in subset_records]
        for record, image_path in zip(subset_records, locate_images(names, folders, split.finder), strict=True):
            # A CVAT project states subsets. A CVAT task may have been made from split folders.
            record.subset = split_named(subset) or split_named(record.image.partition("/")[0])
            record.image = image_path
    return Listing(records, _class_names(root, records))


def _read_image(image: Element, path: Path, report: Report) -> Record:
    """The record of one <image> element."""
    parts: dict[tuple[str, object], list[tuple[Corners, object]]] = defaultdict(list)
    element = image
    try:
        frame = parse_number(image.get("width") or 0), parse_number(image.get("height") or 0)
        record = Record(image.attrib["name"], frame=frame, origin=f"{path}: {image.attrib['name']}")
        for number, element in enumerate(image):
            if element.tag not in _WITH_AREA:
                report.note(f"{element.tag} skipped", record.origin)
            elif not element.attrib["label"]:
                raise KeyError("label")
            else:  # Polygons and masks of one class and group are the visible parts of one object.
                is_part = element.tag in ("polygon", "mask") and element.get("group_id", "") not in ("", "0")
                parts[element.attrib["label"], element.get("group_id") if is_part else number].append(_shape(element))
    except (KeyError, ValueError) as error:
        raise bad_entry(f"{path}: {image.get('name')}", f"<{element.tag}> {element.attrib}", error) from error
    record.boxes = [joined_parts(label, shapes, record.origin) for (label, _), shapes in parts.items()]
    return record


def _shape(shape: Element) -> tuple[Corners, object]:
    """A shape's corners, and its piece of the object's mask, which is None for a box."""

    def numbers(*keys: str) -> list[float]:
        return [parse_number(shape.attrib[key]) for key in keys]

    if shape.tag == "polygon":
        points = (point.split(",") for point in shape.attrib["points"].strip(";").split(";"))
        values = [parse_number(value) for x, y in points for value in (x, y)]
        return around_points(values), values
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        corners = left, top, left + width, top + height
        # CVAT's runs go along the rows.
        return corners, Pixels(lambda: decode_runs(shape.attrib["rle"].split(","), int(width), int(height)).T, corners)
    rotation = parse_number(shape.get("rotation") or 0)
    if shape.tag == "ellipse":
        x, y, rx, ry = numbers("cx", "cy", "rx", "ry")
        box = around_turned((x - rx, y - ry, x + rx, y + ry), rotation, is_ellipse=True)
        return box, ellipse((x, y), (rx, ry), rotation)
    return around_turned(around_points(numbers("xtl", "ytl", "xbr", "ybr")), rotation), None


def _file_name(name: str, folders: list[Path], split: Split) -> str:
    """The file name of an image. CVAT names a video's frames without their suffix, so that is looked up."""
    images = () if is_image(name) else (split.finder.image_by_stem(str(folder), name) for folder in folders)
    return next((Path(image).name for image in images if image), name)


def _class_names(root: Element, records: list[Record]) -> list[str]:
    """The declared classes in order, then any others in use. Those only for points, lines or tags are left out."""
    used = dict.fromkeys(str(box.label) for record in records for box in record.boxes)
    skipped = {shape.get("label") for shape in root.iterfind("image/*") if shape.tag not in _WITH_AREA}
    declared = [
        name
        for label in root.iterfind("meta//labels/label")
        if (name := label.findtext("name", "").strip())
        if name in used or (name not in skipped and label.findtext("type", "").strip().lower() in _TYPES_WITH_AREA)
    ]
    return list(dict.fromkeys([*declared, *used]))
