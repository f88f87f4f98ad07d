"""Writing YOLO txt rows."""

from collections.abc import Iterable, Sequence

from models.heads.masks.mask import Mask
from models.structures.instances import Instances


def format_yolo(rows: Iterable[tuple[int, Sequence[float]]]) -> str:
    """From classes and corners as fractions."""
    return "".join(
        f"{label} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"
        for label, (x1, y1, x2, y2) in rows
    )


def format_objects(objects: Instances, size: tuple[int, int] | None = None, scores: bool = False) -> str:
    """From objects whose corners are fractions. With keypoints, the rows are poses.

    Otherwise, given the image's (width, height), an object with a mask is a polygon. `scores` adds one to each row.
    """
    rows = format_yolo(zip(objects.classes.tolist(), objects.boxes.tolist(), strict=True)).splitlines()
    for index in range(len(rows)):
        if objects.keypoints is not None:
            rows[index] += "".join(f" {x:.6f} {y:.6f} {seen:.6g}" for x, y, seen in objects.keypoints[index].tolist())
        elif size and objects.masks is not None and objects.masks[index] is not None:
            box = tuple((objects.boxes[index] * (size * 2)).tolist())
            if len(polygon := Mask(objects.masks[index], box, size).to_polygon()) > 2:
                rows[index] = " ".join(
                    [str(objects.classes[index]), *(f"{value:.6f}" for value in (polygon / size).flat)]
                )
    if scores and objects.scores is not None:
        rows = [f"{row} {score:.5f}" for row, score in zip(rows, objects.scores.tolist(), strict=True)]
    return "".join(f"{row}\n" for row in rows)
