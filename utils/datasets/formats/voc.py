"""Pascal VOC XML, and roLabelImg's with turned boxes: a file for each image, with corners in pixels."""

import math
from collections.abc import Sequence
from xml.etree import ElementTree

from models.errors import UserError
from models.parsing import parse_number
from models.structures.shapes import MAX_RADIANS, around_points, from_centre, turned_corners
from utils.datasets.discovery.documents import has_tag, lower_keys, read_xml
from utils.datasets.discovery.split import Split
from utils.datasets.formats.object_attributes import cvat_rotation, learnable, marks_ignored
from utils.datasets.formats.per_image import read_each, with_renamed
from utils.datasets.records import Listing, RawBox, Record

_NO = ("", "0", "0.0", "false", "no", "n", "none", "unspecified", "easy")


def claim(split: Split) -> str | None:
    """The first of the images' XML files that has an <annotation>, or None."""
    return next((file for file, text in split.sniffed(".xml") if has_tag(text, "annotation")), None)


def read(split: Split) -> Listing:
    """Read each image's XML file."""
    images = split.images()
    files = with_renamed(images, split.label_files.paired(".xml"), lambda xml: parse_xml(xml).findtext("filename", ""))
    return read_each(images, files, read_annotation, split.report)


def read_annotation(xml: str, image: str) -> Record:
    """Read one image's XML file. Corners are pixels, and a `difficult` object has the ignore flag."""
    root = parse_xml(xml)
    objects = root.findall("object")  # Not `iter`: a <part> is no object.
    boxes = [_read_object(element, f"{xml}: object {number}") for number, element in enumerate(objects, start=1)]
    try:
        frame = parse_number(root.findtext("size/width")), parse_number(root.findtext("size/height"))
    except ValueError:
        frame = (0, 0)
    return Record(image, boxes, frame, origin=xml)


def parse_xml(path: str) -> ElementTree.Element:
    """Parse a VOC file into its <annotation> element, with tags in lower case and without namespaces."""
    return read_xml(path, "annotation", "VOC")


def _read_object(element: ElementTree.Element, where: str) -> RawBox:
    if not (name := element.findtext("name", "").strip()):
        raise UserError(f"{where} has no <name>.")
    listed = element.findall("attributes/attribute")
    attributes = {entry.findtext("name", "").strip(): entry.findtext("value") for entry in listed}
    is_ignored = element.findtext("difficult", "").strip().lower() not in _NO or marks_ignored(attributes)
    tags = {tag: text for tag in ("pose", "truncated") if (text := element.findtext(tag))}
    box = _read_box(element, name, cvat_rotation(lower_keys(attributes)), where)
    return box._replace(ignore=is_ignored).with_fields(attributes=tags | learnable(attributes, from_cvat=True))


def _read_box(element: ElementTree.Element, name: str, degrees: float, where: str) -> RawBox:
    """Read an <object>'s box, which roLabelImg's <robndbox> or CVAT's `degrees` may turn."""
    if element.find("robndbox") is not None:
        x, y, width, height, angle = _numbers(element, "robndbox", ("cx", "cy", "w", "h", "angle"), where)
        if abs(angle) > MAX_RADIANS:
            raise UserError(f"{where} has the angle {angle:g}, which looks like degrees. roLabelImg's are radians.")
        return RawBox.turned(name, turned_corners(from_centre(x, y, width, height), math.degrees(angle)))
    corners = around_points(_numbers(element, "bndbox", ("xmin", "ymin", "xmax", "ymax"), where))
    return RawBox.turned(name, turned_corners(corners, degrees)) if degrees else RawBox(name, corners)


def _numbers(element: ElementTree.Element, tag: str, keys: Sequence[str], where: str) -> list[float]:
    try:
        return [parse_number(element.findtext(f"{tag}/{key}")) for key in keys]
    except ValueError:
        raise UserError(f"{where} needs numbers in <{tag}>: {', '.join(keys[:-1])} and {keys[-1]}.") from None
