"""Writing YOLO txt rows."""

from collections.abc import Iterable, Sequence

from models.instances import Instances


def format_yolo(rows: Iterable[tuple[int, Sequence[float]]]) -> str:
    """From classes and corners as fractions."""
    return "".join(
        f"{label} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"
        for label, (x1, y1, x2, y2) in rows
    )


def format_objects(objects: Instances) -> str:
    """From objects whose corners are fractions."""
    return format_yolo(zip(objects.classes.tolist(), objects.boxes.tolist(), strict=True))
