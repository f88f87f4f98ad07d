"""Pascal VOC XML: a file for each image, with corners in pixels."""

import os
import re
from collections.abc import Iterable
from xml.etree import ElementTree

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from models.errors import UserError
from models.files import decode_text, read_bytes
from utils.datasets.formats.yolo import find_label_file
from utils.datasets.paths import Finder
from utils.datasets.records import Listing, RawBox, Record, parse_number
from utils.datasets.report import Report

MAX_ENTITIES = 100
MAX_ENTITY_LENGTH = 200

_NO = ("", "0", "0.0", "false", "no", "n", "none", "unspecified", "easy")


def find_xml(image: str, finder: Finder) -> str | None:
    return find_label_file(image, finder, ".xml", "Annotations") or find_label_file(image, finder, ".xml")


def read_voc(images: Iterable[str], finder: Finder, report: Report) -> Listing:
    """Images and XML files are paired by their own names: `<filename>` is so often wrong that it comes second."""
    pairs = {image: find_xml(image, finder) for image in images}
    by_filename = _unpaired_files(pairs) if None in pairs.values() else {}
    records = []
    for image, xml in pairs.items():
        xml = xml or by_filename.get(os.path.basename(image).casefold())
        with report.gathering():
            records.append(read_annotation(xml, image) if xml else Record(image))
            if not records[-1].boxes:
                report.note(f"{'empty' if xml else 'missing'} label file, taken as background", image)
    return Listing(records)


def read_annotation(xml: str, image: str) -> Record:
    root = parse_xml(xml)
    boxes = []
    for number, element in enumerate(root.findall("object"), start=1):  # Not `iter`: a <part> is no object.
        name = element.findtext("name", "").strip()
        try:
            x1, y1, x2, y2 = (
                parse_number(element.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")
            )
        except ValueError:
            raise UserError(f"{xml}: object {number} needs numbers in <bndbox>: xmin, ymin, xmax and ymax.") from None
        if not name:
            raise UserError(f"{xml}: object {number} has no <name>.")
        difficult = element.findtext("difficult", "").strip().lower() not in _NO
        boxes.append(RawBox(name, (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)), difficult))
    try:
        frame = parse_number(root.findtext("size/width")), parse_number(root.findtext("size/height"))
    except ValueError:
        frame = (0, 0)
    return Record(image, boxes, frame, origin=xml)


def parse_xml(path: str) -> ElementTree.Element:
    """The <annotation> element, with tags in lower case and without namespaces."""
    data = read_bytes(path)
    text = decode_text(data, path, _declared_encoding(data)).strip() or "<annotation/>"
    try:
        root = ElementTree.fromstring(re.sub(r"&(?![#\w]+;)", "&amp;", text), _Parser(path))
    except (ElementTree.ParseError, DefusedXmlException) as error:
        raise UserError(f"{path}: not valid XML: {error}.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise UserError(f"{path}: VOC XML starts with <annotation>, not <{root.tag}>.")
    return root


def _declared_encoding(data: bytes) -> list[str]:
    """Editors re-save as UTF-8 and keep the old declaration, so one that would decode anything comes after UTF-8."""
    declared = re.match(rb"\s*<\?xml[^>]*encoding=[\"']([\w-]+)", data)
    if not declared or re.match(rb"(?i)utf", declared[1]):
        return []
    return ["utf-8"] * bool(re.match(rb"(?i)iso-8859|latin|windows|cp12", declared[1])) + [declared[1].decode()]


class _Parser(DefusedXMLParser):
    """defusedxml refuses every entity. A few short, plain ones are harmless, and label files have them."""

    def __init__(self, path: str) -> None:
        super().__init__(target=ElementTree.TreeBuilder())
        self._path, self._entities = path, 0

    def defused_entity_decl(self, name: str, is_parameter: bool, value: str | None, *_: object) -> None:
        self._entities += 1
        is_plain = value is not None and not is_parameter and "&" not in value and len(value) <= MAX_ENTITY_LENGTH
        if not is_plain or self._entities > MAX_ENTITIES:
            raise UserError(
                f"{self._path}: entity '{name}' is past the limit: at most {MAX_ENTITIES} XML entities, "
                f"each plain text of up to {MAX_ENTITY_LENGTH} characters."
            )


def _unpaired_files(pairs: dict[str, str | None]) -> dict[str, str]:
    """XML files that no image is named like, by the image that their <filename> names."""
    taken = {os.path.abspath(xml) for xml in pairs.values() if xml}
    found = {}
    for folder in sorted({os.path.dirname(xml) for xml in taken}):
        for xml in sorted(entry.path for entry in os.scandir(folder) if entry.name.lower().endswith(".xml")):
            if xml not in taken:
                try:
                    found[re.split(r"[/\\]", parse_xml(xml).findtext("filename", "").strip())[-1].casefold()] = xml
                except UserError:
                    continue  # It may belong to another split, which reports it.
    return found
