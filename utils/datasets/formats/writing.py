"""The label files of a completed dataset: YOLO txt, or COCO json for what YOLO's rows cannot hold."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from models.files import format_names, write_text
from models.heads.keypoints.field import label_areas
from models.heads.keypoints.skeleton import Skeleton
from models.heads.masks.mask import Mask
from models.heads.masks.outlines import Outline
from models.structures.boxes import box_areas
from models.structures.fields import FIELDS
from models.structures.instances import Instances
from models.structures.polygons import box_corners
from models.structures.rle import coco_masks
from utils.datasets.formats.yolo import MAX_FRACTION
from utils.datasets.records import ANY_CLASS
from utils.tables import format_csv
from utils.yolo_text import format_objects


class Completed(NamedTuple):
    """One image of a completed dataset. Its objects are fractions of its `size`, with the dataset's class ids.

    Attributes:
        added: for each object, what the model gave: any of `box`, `mask` and `keypoints`.
        image_labels: its whole-image labels, by task.
    """

    name: str
    size: tuple[int, int]
    objects: Instances
    added: list[list[str]]
    image_labels: dict[str, str]


Splits = Mapping[str, Sequence[Completed]]


def write_labels(splits: Splits, names: Sequence[str], metadata: Mapping[str, Mapping[int, Any]], folder: Path) -> None:
    """Write the objects' label files, data.yaml and classes.txt. `metadata` is by field and class id."""
    skeletons = metadata.get("keypoints", {})
    forms: set[object] = {form for images in splits.values() for image in images for form in _row_forms(image)}
    distinct = {skeleton.filled().names: skeleton for skeleton in skeletons.values()}
    is_coco = None in forms or len(forms) + len(distinct) > 1
    skeleton = next(iter(distinct.values())) if len(distinct) == 1 else None
    for split, images in splits.items():
        if is_coco:
            write_text(folder / "annotations" / f"{split}.json", json.dumps(_as_coco(split, images, names, skeletons)))
            continue
        for image in images:
            text = _as_turned(image) if "turned" in forms else _as_yolo(image, skeleton)
            write_text(folder / "labels" / split / f"{os.path.splitext(image.name)[0]}.txt", text)

    description: dict[str, Any] = {"names": list(names)}
    if skeleton:
        description["flip_idx"] = FIELDS["keypoints"].flip_order(skeleton)
    if skeleton and not is_coco:
        description |= {"kpt_shape": [skeleton.points, 3], "kpt_names": skeleton.names}
        description |= {"skeleton": skeleton.links, "kpt_oks_sigmas": skeleton.sigmas}
    lines = [f"{split}: annotations/{split}.json" if is_coco else f"{split}: images/{split}" for split in splits]
    lines += [f"{key}: {_as_yaml(value)}" for key, value in description.items() if value]
    write_text(folder / "data.yaml", "\n".join(lines) + "\n")
    write_text(folder / "classes.txt", format_names(names))


def write_image_labels(splits: Splits, classes: Mapping[str, Sequence[str]], folder: Path) -> None:
    """Write the whole-image labels as a CSV for each split, and a tasks.yaml of their tasks and the objects' task.

    `classes` has the class names of each task that labels whole images.
    """
    paths: dict[str, dict[str, str]] = {task: {} for task in classes}
    for split, images in splits.items():
        path = f"image_labels/{split}.csv"
        tasks = [task for task in classes if any(task in image.image_labels for image in images)]
        rows = [
            [f"images/{split}/{image.name}", *(image.image_labels.get(task, "") for task in tasks)]
            for image in images
            if image.image_labels
        ]
        if rows:
            write_text(folder / path, format_csv([["file_name", *tasks], *rows]))
        for task in tasks:
            paths[task][split] = path
    objects_task = "objects"
    while objects_task in classes:
        objects_task += "_"
    lines = ["tasks:", f"  {objects_task}: data.yaml"]
    for task, names in classes.items():
        lines.append(f"  {_as_yaml(task)}: {_as_yaml(paths[task] | {'format': 'attributes', 'names': names})}")
    write_text(folder / "tasks.yaml", "\n".join(lines) + "\n")


def _as_yaml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _row_forms(image: Completed) -> set[str | None]:
    """Return the forms of YOLO row, other than boxes and poses, that an image's objects need. None if none will do."""
    objects = image.objects
    if objects.ignored.any() or any(objects.has(name).any() for name in (*FIELDS.added, "attributes")):
        return {None}
    forms: set[str | None] = set()
    is_turned = objects.has("corners")
    for row in np.flatnonzero(is_turned | objects.has("masks")):
        mask = None if objects.masks is None else objects.masks[row]
        if is_turned[row]:
            corners = objects.corners[row]
            is_same = mask is None or np.array_equal(corners, np.float32(_one_polygon(mask)))
            forms.add("turned" if is_same and _fits_a_row(corners, objects.boxes[row], image.size) else None)
        elif isinstance(mask, Outline):
            forms.add("polygon" if _fits_a_row(_one_polygon(mask), objects.boxes[row], image.size) else None)
        else:  # The model's mask would replace a labelled box.
            forms.add("polygon" if "box" in image.added[row] else None)
    return forms


def _one_polygon(mask: object) -> np.ndarray:
    """Return the (corners, 2) fractions of a labelled mask that is one polygon. Empty for any other mask."""
    if isinstance(mask, Outline) and len(mask.polygons) == 1 and not mask.patches:
        return np.asarray(mask.polygons[0] / mask.frame)
    return np.zeros((0, 2))


def _fits_a_row(polygon: np.ndarray, box: np.ndarray, size: tuple[int, int]) -> bool:
    """Whether a row of this polygon can be read again, and gives this box to within a pixel. Both are fractions."""
    if not len(polygon) or abs(polygon - 0.5).max() > MAX_FRACTION - 0.5:
        return False
    around = np.concatenate([polygon.min(0), polygon.max(0)]).clip(0, 1)
    return bool((abs(around - box) * (size * 2) < 1).all())


def _polygon_row(label: int, polygon: np.ndarray) -> str:
    return " ".join([str(label), *(f"{value:.6f}" for value in polygon.flat)]) + "\n"


def _as_turned(image: Completed) -> str:
    objects = image.objects.shapes_only()
    objects = objects.replace(corners=box_corners(objects.boxes)) if objects.corners is None else objects
    return format_objects(objects, image.size)["corners"]


def _as_yolo(image: Completed, skeleton: Skeleton | None) -> str:
    """Return rows of poses if there is a skeleton, and else of polygons and boxes. Labelled polygons stay exact."""
    objects = image.objects
    if skeleton:
        points = np.zeros((len(objects), skeleton.points, 3))
        if objects.keypoints is not None:
            points[:, : objects.keypoints.shape[1]] = objects.keypoints[:, : skeleton.points]
        return format_objects(objects.replace(keypoints=points), image.size)["keypoints"]
    rows = []
    for row, mask in enumerate([None] * len(objects) if objects.masks is None else objects.masks):
        if isinstance(mask, Outline):
            rows.append(_polygon_row(objects.classes[row], _one_polygon(mask)))
        else:
            rows += format_objects(objects[row].replace(keypoints=None, corners=None), image.size).values()
    return "".join(rows)


def _as_coco(
    split: str, images: Sequence[Completed], names: Sequence[str], skeletons: Mapping[int, Skeleton]
) -> dict[str, Any]:
    categories: list[dict[str, Any]] = [{"id": label + 1, "name": name} for label, name in enumerate(names)]
    for label, stated in skeletons.items():
        skeleton = stated.filled()
        links = [[first + 1, second + 1] for first, second in skeleton.links]
        categories[label] |= {"keypoints": skeleton.names, "skeleton": links, "sigmas": skeleton.sigmas}
    entries = []
    annotations: list[dict[str, Any]] = []
    for number, image in enumerate(images, start=1):
        width, height = image.size
        entries.append({"id": number, "file_name": f"images/{split}/{image.name}", "width": width, "height": height})
        objects = image.objects.scaled(image.size)
        for row in range(len(objects)):
            annotation = _annotation(objects[row], image.size, skeletons.get(int(objects.classes[row])))
            annotations.append(
                {"id": len(annotations) + 1, "image_id": number, **annotation, "model_labelled": image.added[row]}
            )
    return {"images": entries, "annotations": annotations, "categories": categories}


def _area(instance: Instances, size: tuple[int, int], has_keypoints: bool) -> float:
    """Return an object's area in pixels: as its label stated it, or that of its mask, or else what scoring takes."""
    box = tuple(instance.boxes[0].tolist())
    is_stated = instance.areas is not None and instance.areas[0] > 0
    mask = None if instance.masks is None else instance.masks[0]
    if not is_stated and mask is not None:
        return float(coco_masks().area(mask.to_rle(size)) if isinstance(mask, Outline) else Mask(mask, box, size).area)
    return float((label_areas(instance, size) if is_stated or has_keypoints else box_areas(instance.boxes))[0])


def _annotation(instance: Instances, size: tuple[int, int], skeleton: Skeleton | None) -> dict[str, Any]:
    """Return one object, in pixels, as a COCO annotation without its ids."""
    x1, y1, x2, y2 = box = tuple(instance.boxes[0].tolist())
    annotation: dict[str, Any] = {"category_id": int(instance.classes[0]) + 1, "iscrowd": int(instance.ignored[0])}
    if instance.classes[0] == ANY_CLASS:  # Every annotation needs a category, so other tools see a crowd of the first.
        annotation |= {"category_id": 1, "any_class": True}
    annotation["bbox"] = [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]
    annotation |= {"segmentation": [], "num_keypoints": 0}
    annotation["area"] = round(_area(instance, size, bool(skeleton)), 3)
    for name, values in instance.replace(keypoints=None).registered().items():
        field = FIELDS[name]
        if field.present(values)[0]:
            annotation |= field.to_coco(values[0], box, size)
            if name in FIELDS.added:
                annotation[field.attribute] = field.to_json(field.to_detection(values[0], box, size))
    if skeleton:
        points = np.zeros((skeleton.points, 3))
        if instance.keypoints is not None:
            points[: instance.keypoints.shape[1]] = instance.keypoints[0, : skeleton.points]
        annotation |= {"keypoints": points.round(3).ravel().tolist(), "num_keypoints": int((points[:, 2] > 0).sum())}
    return annotation
