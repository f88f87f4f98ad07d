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
from models.structures.fields import FIELDS, load_fields
from models.structures.instances import Instances
from utils.yolo_text import format_objects


class Completed(NamedTuple):
    """One image of a completed dataset. Its objects are fractions of its `size`, with the dataset's class ids.

    `added` says for each object what the model gave: any of `box`, `mask` and `keypoints`.
    """

    name: str
    size: tuple[int, int]
    objects: Instances
    added: list[list[str]]


def write_labels(
    splits: Mapping[str, Sequence[Completed]],
    names: Sequence[str],
    metadata: Mapping[str, Mapping[int, Any]],
    folder: Path,
) -> None:
    """Write the label files, data.yaml and classes.txt. `metadata` is by field and class id."""
    skeletons = metadata.get("keypoints", {})
    images: Sequence[Completed] = [image for split_images in splits.values() for image in split_images]
    has_masks = any(image.objects.has("masks").any() for image in images)
    # A YOLO row is a polygon or a pose, all poses are of one form, and a polygon would replace a labelled box.
    replaces_box = any("mask" in added and "box" not in added for image in images for added in image.added)
    pose_forms = {skeleton.filled().names for skeleton in skeletons.values()}
    is_coco = replaces_box or has_masks + len(pose_forms) > 1
    description: dict[str, Any] = {
        split: f"annotations/{split}.json" if is_coco else f"images/{split}" for split in splits
    }
    description["names"] = list(names)
    skeleton = None if is_coco else next(iter(skeletons.values()), None)
    if skeleton:
        description |= {"kpt_shape": [skeleton.points, 3], "flip_idx": FIELDS["keypoints"].flip_order(skeleton)}
        description |= {"kpt_names": skeleton.names, "skeleton": skeleton.links, "kpt_oks_sigmas": skeleton.sigmas}
    for split, images in splits.items():
        if is_coco:
            write_text(folder / "annotations" / f"{split}.json", json.dumps(_as_coco(split, images, names, skeletons)))
            continue
        for image in images:
            write_text(folder / "labels" / split / f"{os.path.splitext(image.name)[0]}.txt", _as_yolo(image, skeleton))
    lines = (
        f"{key}: {value if key in splits else json.dumps(value, ensure_ascii=False)}\n"
        for key, value in description.items()
        if value
    )
    write_text(folder / "data.yaml", "".join(lines))
    write_text(folder / "classes.txt", format_names(names))


def _as_yolo(image: Completed, skeleton: Skeleton | None) -> str:
    objects = load_fields(image.objects, image.size)
    points = np.zeros((len(objects), skeleton.points if skeleton else 0, 3))
    if skeleton and objects.keypoints is not None:
        points[:, : objects.keypoints.shape[1]] = objects.keypoints[:, : skeleton.points]
    files = format_objects(objects.replace(keypoints=points if skeleton else None), image.size)
    return files.get("keypoints", next(iter(files.values())))


def _as_coco(
    split: str, images: Sequence[Completed], names: Sequence[str], skeletons: Mapping[int, Skeleton]
) -> dict[str, Any]:
    categories: list[dict[str, Any]] = [{"id": label + 1, "name": name} for label, name in enumerate(names)]
    for label, stated in skeletons.items():
        skeleton = stated.filled()
        links = [[first + 1, second + 1] for first, second in skeleton.links]
        categories[label] |= {"keypoints": skeleton.names, "skeleton": links, "sigmas": skeleton.sigmas}
    entries, annotations = [], list[dict[str, Any]]()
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


def _annotation(instance: Instances, size: tuple[int, int], skeleton: Skeleton | None) -> dict[str, Any]:
    x1, y1, x2, y2 = box = instance.boxes[0].tolist()
    annotation: dict[str, Any] = {"category_id": int(instance.classes[0]) + 1, "iscrowd": int(instance.ignored[0])}
    annotation["bbox"] = [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)]
    annotation |= {"segmentation": [], "num_keypoints": 0}
    if instance.masks is not None:
        annotation |= FIELDS["masks"].to_coco(instance.masks[0], tuple(box), size)
    annotation["area"] = round(float(label_areas(instance, size)[0]), 3)
    if skeleton:
        points = np.zeros((skeleton.points, 3))
        if instance.keypoints is not None:
            points[: instance.keypoints.shape[1]] = instance.keypoints[0, : skeleton.points]
        annotation |= {"keypoints": points.round(3).ravel().tolist(), "num_keypoints": int((points[:, 2] > 0).sum())}
    return annotation
