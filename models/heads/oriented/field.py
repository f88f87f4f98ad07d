"""The `corners` field of `Instances`: the four corners of an oriented box. Its box is the upright one around them."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from models.heads.masks.outlines import read_outline
from models.structures.fields import MIN_VISIBLE, Field, built_in_field
from models.structures.instances import Detection, Instances
from models.structures.polygons import (
    box_corners,
    boxes_around,
    fit_rectangles,
    polygon_areas,
    rectangle_around,
    rectangle_corners,
)
from models.structures.shapes import MAX_OVERHANG, to_floats, turn_upright

CORNERS = "corners"
# In pixels. A box is grown by it before it cuts a polygon, so that the corners that it touches are inside.
SLACK = 0.01


@built_in_field(CORNERS)
class Corners(Field):
    """(n, 4, 2) x and y of each corner, in order around the box. NaN for an object that has only an upright box.

    They may lie outside the image, since clipping them would change the shape.
    """

    flag = "oriented"
    is_polygon = True
    source_hint = "They come from DOTA, YOLO's OBB rows, roLabelImg, CVAT's rotated boxes, or polygons."

    # ---- Reading ----

    def read(self, written: Any, frame: tuple[float, float], orientation: int, metadata: None) -> np.ndarray:
        """Read four corners as x, y, x, y, ..."""
        corners = to_floats(written).reshape(4, 2) / frame
        if not (abs(corners - 0.5) <= MAX_OVERHANG + 0.5).all():
            raise ValueError("one is not a number, or lies far outside the image")
        # Some tools list them row by row. Of the three orders, only the one around the box has no crossing edges.
        orders = corners[[[0, 1, 2, 3], [0, 1, 3, 2], [0, 2, 1, 3]]]
        is_crossed = polygon_areas(orders[:1])[0] < 0.5 * polygon_areas(orders).max()
        corners = orders[polygon_areas(orders).argmax()] if is_crossed else corners
        return turn_upright(corners, orientation).astype(np.float32)

    def derive(
        self, written: Mapping[str, Any], frame: tuple[float, float], orientation: int, size: tuple[int, int]
    ) -> np.ndarray | None:
        """Return the smallest rectangle around the object's polygons or mask."""
        if not (outline := written.get("masks") and read_outline(written["masks"], frame, orientation)):
            return None
        rectangle = cv2.minAreaRect((outline.points() * size).astype(np.float32))
        return (cv2.boxPoints(rectangle) / size).astype(np.float32)

    # ---- Warping ----

    def warp(self, values: np.ndarray, matrix: np.ndarray, boxes: np.ndarray, new_boxes: np.ndarray) -> np.ndarray:
        return np.asarray(values @ matrix[:, :2].T + matrix[:, 2])

    def clip(self, values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Make rectangles again of the parallelograms that stretching leaves."""
        return rectangle_corners(fit_rectangles(values))

    def tighten(self, objects: Instances, rows: np.ndarray) -> Instances:
        """Shorten each rectangle to its part within its box. Its angle stays. One with little left is ignored."""
        boxes, corners, ignore = objects.boxes.copy(), objects.corners.copy(), objects.ignored.copy()
        rows = rows[self.present(corners[rows])]
        windows = box_corners(boxes[rows] + [-SLACK, -SLACK, SLACK, SLACK]).astype(np.float32)
        for row, window, (*_, width, height, angle) in zip(rows, windows, fit_rectangles(corners[rows]), strict=True):
            area, part = cv2.intersectConvexConvex(corners[row].astype(np.float32), window)
            if area <= 0:
                boxes[row, 2:] = boxes[row, :2]
                continue
            corners[row] = rectangle_around(part[:, 0], angle)
            boxes[row] = boxes_around(part[None, :, 0])[0].clip(np.tile(boxes[row, :2], 2), np.tile(boxes[row, 2:], 2))
            ignore[row] |= area < MIN_VISIBLE * width * height
        return objects.replace(boxes=boxes, corners=corners, ignore=ignore)

    def merge(self, pieces: Instances, box: np.ndarray) -> np.ndarray:
        """Return the rectangle around all pieces, at the angle of the longest."""
        rectangles = fit_rectangles(pieces.corners)
        return rectangle_around(pieces.corners.reshape(-1, 2), rectangles[rectangles[:, 2:4].max(1).argmax(), 4])

    # ---- Collating ----

    def collate(self, values: np.ndarray, metadata: None) -> np.ndarray:
        return values.astype(np.float32)

    def from_torchvision(self, given: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        if given.size != 8 * len(boxes):
            raise ValueError(f"({len(boxes)}, 4, 2)")
        return given.reshape(-1, 4, 2).astype(np.float32)

    # ---- Drawing and writing ----

    def draw(self, image: np.ndarray, detection: Detection, colour: tuple[int, ...], line: int, metadata: None) -> None:
        sixteenths = np.rint((detection.corners - 0.5) * 16).astype(np.int32)
        cv2.polylines(image, [sixteenths], True, colour, line, cv2.LINE_AA, shift=4)

    def to_json(self, value: np.ndarray) -> list[list[float]]:
        return value.astype(float).round(2).tolist()

    def cell_names(self, metadata: None) -> list[str]:
        return [f"corner{number}_{axis}" for number in range(1, 5) for axis in "xy"]

    def to_cells(self, value: np.ndarray) -> dict[str, object]:
        return dict(zip(self.cell_names(None), np.ravel(self.to_json(value)).tolist(), strict=True))

    def to_coco(self, row: np.ndarray, box: tuple[float, ...], size: tuple[int, int]) -> dict[str, Any]:
        return {} if np.isnan(row).any() else {"corners": [round(value, 3) for value in row.ravel().tolist()]}

    def to_yolo(self, objects: Instances, size: tuple[int, int]) -> list[str]:
        """Return Ultralytics' oriented rows, in which an upright box has four corners too."""
        return [
            " ".join([str(label), *(f"{value:.6f}" for value in corners.flat)])
            for label, corners in zip(objects.classes, np.asarray(objects.polygons), strict=True)
        ]

    def to_supervision(self, objects: Instances, size: tuple[int, int]) -> dict[str, Any]:
        return {"data": {"xyxyxyxy": objects.polygons}}
