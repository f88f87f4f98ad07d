"""CVAT for images: one XML file for all images, with shapes in pixels."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from models.errors import UserError
from models.files import read_start
from models.heads.masks.outlines import Pixels, decode_runs
from models.parsing import parse_number
from models.structures.shapes import around_ellipse, around_points, ellipse, from_centre, turned_corners
from utils.datasets.discovery.documents import bad_entry, has_tag, read_xml
from utils.datasets.discovery.image_paths import image_folders, locate_images
from utils.datasets.discovery.naming import split_named
from utils.datasets.discovery.split import Split
from utils.datasets.formats.cvat_labels import WITH_AREA, class_names, group_of, is_one_point, point_links, point_names
from utils.datasets.formats.drawn_shapes import HIDDEN, SEEN, NamedPoints, Point, Shape, join_shapes, split_loose
from utils.datasets.formats.object_attributes import is_yes, learnable, marks_ignored
from utils.datasets.formats.whole_task import gather
from utils.datasets.records import Listing, RawBox, Record
from utils.datasets.report import Report
from utils.folders import files_in
from utils.images import is_image

# The box around a skeleton is at least this many pixels wide and high, even if its points lie in a line.
MIN_SKELETON_SIDE = 4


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
    """Read the split's CVAT file. Boxes, polygons, ellipses, masks and skeletons are objects."""
    path, root = _parse(split)
    named_points = NamedPoints(split.task, partial(gather, split, _point_names), list(point_links(root)))
    records = []
    by_subset = defaultdict(list)
    for image in root.findall("image"):
        with split.report.gathering():
            records.append(_read_image(image, path, named_points, split.report))
            by_subset[image.get("subset", "")].append(records[-1])
    for subset, subset_records in by_subset.items():
        folders = [path.parent / "images" / subset, *image_folders(path)]
        names = [_file_name(record.image, folders, split) for record in subset_records]
        for record, image_path in zip(subset_records, locate_images(names, folders, split.finder), strict=True):
            # A CVAT project states subsets. A CVAT task may have been made from split folders.
            record.subset = split_named(subset) or split_named(record.image.partition("/")[0])
            record.image = image_path
    boxes = [box for record in records for box in record.boxes]
    listing = Listing(records, class_names(root, dict.fromkeys(str(box.label) for box in boxes)))
    if any("keypoints" in box.fields for box in boxes):
        listing.metadata["keypoints"] = named_points.skeleton
    return listing


def _parse(split: Split) -> tuple[Path, Element]:
    """Return the split's file and its root, with the keys of the images' and shapes' attributes in lower case."""
    path = split.one_file(split.whole_files(cvat_files, is_cvat), "CVAT")
    root = read_xml(path, "annotations", "CVAT")
    if root.find("track") is not None:
        raise UserError(f'{path} is "CVAT for video", which has tracks. Export "CVAT for images", with the images.')
    for element in root.iter():
        element.attrib = {key.lower(): value.strip() for key, value in element.attrib.items()}
    return path, root


def _point_names(split: Split) -> list[str]:
    return point_names(_parse(split)[1])


def _read_image(image: Element, path: Path, named_points: NamedPoints, report: Report) -> Record:
    """Return the record of one <image> element."""
    shapes = []
    points = []
    boxed_groups = {group_of(element) for element in image if element.tag in WITH_AREA} - {""}
    element = image
    try:
        frame = parse_number(image.get("width") or 0), parse_number(image.get("height") or 0)
        record = Record(image.attrib["name"], frame=frame, origin=f"{path}: {image.attrib['name']}")
        for number, element in enumerate(image):
            group = group_of(element)
            if element.tag in WITH_AREA:
                shapes.append(Shape(_with_attributes(_box(element), element), group))
            elif element.tag == "skeleton" and (pose := _pose(element)):
                if group not in boxed_groups:  # Otherwise the shape that it is grouped with is its object.
                    group = f"skeleton {number}"
                    shapes.append(Shape(_around_pose(element, pose), group))
                boxed_groups.discard(group)
                points += [point._replace(group=group) for point in pose]
            elif is_one_point(element):
                points.append(_point(element)._replace(group=group))
            else:
                report.note(f"{element.tag} skipped", record.origin)
    except (KeyError, ValueError) as error:
        raise bad_entry(f"{path}: {image.get('name')}", f"<{element.tag}> {element.attrib}", error) from error
    points, loose_points = split_loose(points, shapes)
    for _ in loose_points:
        report.note("points skipped", record.origin)
    record.boxes = join_shapes(shapes, points, named_points, record.origin)
    return record


def _box(shape: Element) -> RawBox:
    """Return a shape with an area as an object. All but boxes have a mask. A rotation is in degrees, clockwise."""

    def numbers(*keys: str) -> list[float]:
        return [parse_number(shape.attrib[key]) for key in keys]

    label = _label(shape)
    if shape.tag == "polygon":
        values = _coordinates(shape)
        return RawBox(label, around_points(values), fields={"masks": [values]})
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        corners = left, top, left + width, top + height
        pixels = Pixels(partial(_decode_mask, shape.get("rle", ""), int(width), int(height)), corners)
        return RawBox(label, corners, fields={"masks": [pixels]})
    degrees = parse_number(shape.get("rotation") or 0)
    if shape.tag == "ellipse":
        outline = numbers("cx", "cy"), numbers("rx", "ry"), degrees
        return RawBox(label, around_ellipse(*outline), fields={"masks": [ellipse(*outline)]})
    corners = around_points(numbers("xtl", "ytl", "xbr", "ybr"))
    return RawBox.turned(label, turned_corners(corners, degrees)) if degrees else RawBox(label, corners)


def _pose(skeleton: Element) -> list[Point]:
    """Return a skeleton's labelled points."""
    return [_point(point) for point in skeleton.findall("points") if not is_yes(point.get("outside"))]


def _around_pose(skeleton: Element, pose: list[Point]) -> RawBox:
    """Return a skeleton as an object, in the box around its labelled points."""
    x1, y1, x2, y2 = around_points([value for point in [*pose, pose[0]] for value in (point.x, point.y)])
    width = max(x2 - x1, MIN_SKELETON_SIDE)
    height = max(y2 - y1, MIN_SKELETON_SIDE)
    return _with_attributes(
        RawBox(_label(skeleton), from_centre((x1 + x2) / 2, (y1 + y2) / 2, width, height)), skeleton
    )


def _point(element: Element) -> Point:
    x, y = _coordinates(element)
    return Point(_label(element), x, y, HIDDEN if is_yes(element.get("occluded")) else SEEN)


def _coordinates(shape: Element) -> list[float]:
    """Return a shape's `points`, which are written `x,y;x,y`, as x, y, x, y, ..."""
    pairs = [point.split(",") for point in shape.attrib["points"].strip("; ").split(";")]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("`points` must be written as in 10.5,20;30,40.5")
    return [parse_number(value) for pair in pairs for value in pair]


def _decode_mask(runs: str, width: int, height: int) -> np.ndarray:
    """Return (height, width) pixels from CVAT's runs, which go along the rows."""
    return decode_runs(re.findall(r"[^\s,]+", runs), width, height).T


def _label(shape: Element) -> str:
    if not shape.attrib["label"]:
        raise KeyError("label")
    return shape.attrib["label"]


def _with_attributes(box: RawBox, shape: Element) -> RawBox:
    attributes = {attribute.get("name", ""): attribute.text for attribute in shape.findall("attribute")}
    return box._replace(ignore=marks_ignored(attributes)).with_fields(attributes=learnable(attributes))


def _file_name(name: str, folders: list[Path], split: Split) -> str:
    """The file name of an image. CVAT names a video's frames without their suffix, so that is looked up."""
    images = () if is_image(name) else (split.finder.image_by_stem(str(folder), name) for folder in folders)
    return next((Path(image).name for image in images if image), name)
