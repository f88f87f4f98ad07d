"""COCO json: one file for all images of a split, with boxes, masks and keypoints in pixels."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from models.errors import UserError
from models.files import read_start, read_text
from models.parsing import parse_number
from utils.datasets.discovery.documents import has_key, lower_keys
from utils.datasets.discovery.image_paths import image_folders, locate_images
from utils.datasets.discovery.split import Split
from utils.datasets.formats.coco_annotations import read_annotations
from utils.datasets.formats.coco_document import ENTRY_ERRORS, CocoDocument, Entry, Key, id_key
from utils.datasets.formats.coco_keypoints import CocoKeypoints
from utils.datasets.records import Listing, Record
from utils.datasets.report import Report
from utils.folders import files_in


def coco_files(folder: Path) -> list[Path]:
    """The json files in a folder that list `annotations` of `images`.

    COCO's captions are left out. So are its person keypoints, which repeat other files' boxes, unless they are alone.
    """
    files = [file for file in files_in(folder, ".json") if not file.name.lower().startswith("captions_")]
    poses = [file for file in files if file.name.lower().startswith("person_keypoints_")]
    return _with_annotations(sorted(set(files) - set(poses))) or _with_annotations(poses)


def _with_annotations(files: Iterable[Path]) -> list[Path]:
    texts = ((file, read_text(file)) for file in files if read_start(file).lstrip().startswith("{"))
    return [file for file, text in texts if has_key(text, "annotations") and has_key(text, "images|categories")]


def claim(split: Split) -> str | None:
    """The split's first COCO file, or None."""
    return next(map(str, split.whole_files(coco_files, _is_coco)), None)


def read(split: Split) -> Listing:
    """Read the split's COCO file. The records' boxes are `ColumnBoxes`, which are built only if they are read."""
    document = CocoDocument(split.one_file(split.whole_files(coco_files, _is_coco), "COCO"))
    if not all(isinstance(document.get(key), list) for key in ("images", "annotations", "categories")):
        raise UserError(f"{document.path}: COCO json needs the lists `images`, `annotations` and `categories`.")
    categories = _read_categories(document)
    records = _read_images(document, split)
    keypoints = CocoKeypoints(document.path, categories.values(), split)
    used_names = read_annotations(document, records, categories, keypoints, split.report)
    category_ids = _category_ids(categories, used_names, split.report)
    listing = Listing(list(records.values()), list(category_ids), category_ids)
    if keypoints:
        listing.metadata["keypoints"] = keypoints.skeleton
    return listing


def _is_coco(file: Path) -> bool:
    """Whether a file starts like COCO json. It may be large, so what else it lacks is left for `read` to say."""
    start = read_start(file).lstrip() if file.suffix.lower() == ".json" else ""
    return start.startswith("{") and has_key(start, "images|annotations|categories|licenses|info")


def _read_categories(document: CocoDocument) -> dict[Key, Entry]:
    """The categories by id. One without a name is named by its id."""
    categories = {}
    for entry in map(lower_keys, document["categories"]):
        try:
            categories[id_key(entry["id"])] = entry
            entry["name"] = str(entry["id"] if entry["name"] in (None, "") else entry["name"]).strip()
        except ENTRY_ERRORS as error:
            raise document.bad_entry(entry, error) from error
    return categories


def _read_images(document: CocoDocument, split: Split) -> dict[Key, Record]:
    """A record without boxes for each image, by id."""
    origin = str(document.path)
    records: dict[Key, Record] = {}
    entry: Entry = {}
    try:
        for entry in map(lower_keys, document["images"]):
            key = id_key(entry["id"])
            if key in records:
                message = f"{origin}: image id {entry['id']} stands twice, so its boxes cannot be placed."
                split.report.errors.append(message)
            file_name = entry["file_name"].strip()
            frame = parse_number(entry.get("width") or 0), parse_number(entry.get("height") or 0)
            records[key] = Record(file_name, frame=frame, image_id=entry["id"], origin=origin)
        file_names = [record.image for record in records.values()]
        paths = locate_images(file_names, image_folders(document.path), split.finder)
        split.finder.expect(paths)
    except ENTRY_ERRORS as error:
        raise document.bad_entry(entry, error) from error
    for record, path in zip(records.values(), paths, strict=True):
        record.image = path
    return records


def _category_ids(categories: Mapping[Key, Entry], used_names: set[str], report: Report) -> dict[str, int | str]:
    """The classes' ids by name, in order of id. A supercategory of others that has no box is left out."""
    unused_parents = {str(category.get("supercategory")) for category in categories.values()} - used_names
    ids = {}
    for key in sorted(categories, key=lambda key: (isinstance(key, str), key)):
        name = categories[key]["name"]
        if name in unused_parents:
            report.note("unused parent category left out", name)
        else:
            ids[name] = categories[key]["id"]
    return ids
