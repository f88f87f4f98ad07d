"""Pascal VOC XML: a file for each image, with corners in pixels."""

from contextlib import suppress
from xml.etree import ElementTree

from models.errors import UserError
from models.parsing import parse_number
from models.structures.shapes import around_points, around_turned
from utils.datasets.discovery.documents import has_tag, read_xml
from utils.datasets.discovery.split import Split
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
    boxes = []
    for number, element in enumerate(root.findall("object"), start=1):  # Not `iter`: a <part> is no object.
        name = element.findtext("name", "").strip()
        try:
            corners = [parse_number(element.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")]
        except ValueError:
            raise UserError(f"{xml}: object {number} needs numbers in <bndbox>: xmin, ymin, xmax and ymax.") from None
        if not name:
            raise UserError(f"{xml}: object {number} has no <name>.")
        difficult = element.findtext("difficult", "").strip().lower() not in _NO
        boxes.append(RawBox(name, around_turned(around_points(corners), _rotation(element)), difficult))
    try:
        frame = parse_number(root.findtext("size/width")), parse_number(root.findtext("size/height"))
    except ValueError:
        frame = (0, 0)
    return Record(image, boxes, frame, origin=xml)


def parse_xml(path: str) -> ElementTree.Element:
    """Parse a VOC file into its <annotation> element, with tags in lower case and without namespaces."""
    return read_xml(path, "annotation", "VOC")


def _rotation(element: ElementTree.Element) -> float:
    """An object's rotation in degrees, from the attributes that CVAT exports. 0 if it has none."""
    for attribute in element.findall("attributes/attribute"):
        with suppress(ValueError):  # A user's own attribute of that name may be a word.
            if attribute.findtext("name", "").strip().lower() == "rotation":
                return parse_number(attribute.findtext("value"))
    return 0
