"""The `masks` field of `Instances`: how masks are read, warped, collated, scored, drawn and written."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from models.heads.masks.mask import EDGE, Mask
from models.heads.masks.outlines import Outline, read_outline
from models.structures.boxes import yolo_rows
from models.structures.fields import Field, Overlaps, built_in_field
from models.structures.instances import Detection, Instances
from models.structures.rle import coco_masks

# The loss samples a mask at this many points along each side of its box.
TARGET_SIDE = 28
# The sides, in pixels, that a label's mask is rasterised at, and the largest of one that is merged from tiles.
MIN_SIDE, MAX_SIDE, MAX_MERGED_SIDE = 32, 256, 512
OPACITY = 0.45


@built_in_field("masks")
class Masks(Field):
    """An (n,) object array. A row is None, or a (rows, columns) uint8 array that is stretched over the object's box.

    Values from EDGE up are the object's. A dataset holds each label's `Outline` in that place until `load`, so that
    it stays small and is scored exactly.
    """

    attribute = metric = "mask"
    blank = None
    relative_to_box = True
    stored_types = ("Outline",)
    source_hint = "They come as polygons or RLE in COCO json, YOLO txt, LabelMe or CVAT files."

    # ---- Reading ----

    def read(self, written: Any, frame: tuple[float, float], orientation: int, metadata: None) -> Outline | None:
        return read_outline(written, frame, orientation)

    def stack(self, rows: Sequence[Any]) -> np.ndarray:
        return np.fromiter(rows, object, len(rows))

    def present(self, values: np.ndarray) -> np.ndarray:
        return np.array([mask is not None for mask in values], bool)

    def load(self, values: np.ndarray, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Rasterise the outlines, twice as finely as the image shows them."""
        sides = ((boxes[:, 2:] - boxes[:, :2]) * size * 2).clip(MIN_SIDE, MAX_SIDE).round().astype(int)
        masks = values.copy()
        for row, outline in enumerate(values):
            if isinstance(outline, Outline):
                masks[row] = outline.drawn(boxes[row].astype(float), tuple(sides[row].tolist()))
        return masks

    def to_bytes(self, values: np.ndarray) -> bytes:
        parts = []
        for outline in filter(None, values):
            parts += [polygon.tobytes() for polygon in outline.polygons]
            parts += [rle["counts"] for rle, _ in outline.patches]
        return b"".join(parts)

    # ---- Warping ----

    def warp(self, values: np.ndarray, matrix: np.ndarray, boxes: np.ndarray, new_boxes: np.ndarray) -> np.ndarray:
        masks = values.copy()
        is_moved = (new_boxes != boxes).any(1) | (matrix != np.eye(2, 3)).any()
        # Only a rotation brings in anything from outside the old box.
        border = cv2.BORDER_CONSTANT if matrix[0, 1] or matrix[1, 0] else cv2.BORDER_REPLICATE
        for row in np.flatnonzero(is_moved & (new_boxes[:, 2:] > new_boxes[:, :2]).all(1)):
            if (mask := masks[row]) is not None:
                from_image = np.linalg.inv(_to_image(mask, new_boxes[row]))
                steps = from_image @ np.vstack([matrix, (0, 0, 1)]) @ _to_image(mask, boxes[row])
                masks[row] = cv2.warpAffine(mask, steps[:2], mask.shape[::-1], borderMode=border)
        return masks

    def coverage(self, values: np.ndarray) -> np.ndarray:
        return np.array([1 if mask is None else cv2.mean(mask)[0] / 255 for mask in values])

    def tighten(self, objects: Instances, rows: np.ndarray) -> Instances:
        boxes, masks = objects.boxes.copy(), objects.masks.copy()
        for row in rows:
            if (mask := masks[row]) is not None:
                left, top, width, height = cv2.boundingRect((mask >= EDGE).view(np.uint8))
                start, sides = boxes[row, :2], boxes[row, 2:] - boxes[row, :2]
                boxes[row] = (start + sides * [[left, top], [left + width, top + height]] / mask.shape[::-1]).ravel()
                masks[row] = mask[top : top + height, left : left + width]
        return objects.replace(boxes=boxes, masks=masks)

    def merge(self, pieces: Instances, box: np.ndarray) -> np.ndarray | None:
        """Return the union of the pieces' masks."""
        if pieces.masks[0] is None:
            return None
        sides = box[2:] - box[:2]
        width, height = np.ceil(sides).clip(1, MAX_MERGED_SIDE).astype(int).tolist()
        pieces = pieces.scaled((width, height) / sides, -box[:2] * (width, height) / sides)
        union = np.zeros((height, width), np.uint8)
        for values, corners in zip(pieces.masks, pieces.boxes.tolist(), strict=True):
            union[np.asarray(Mask(values, tuple(corners), (width, height)))] = 255
        return union

    # ---- Collating ----

    def collate(self, values: np.ndarray, metadata: None) -> np.ndarray:
        """Return (n, TARGET_SIDE, TARGET_SIDE) uint8."""
        return np.array([cv2.resize(mask, (TARGET_SIDE, TARGET_SIDE)) for mask in values], np.uint8)

    def from_torchvision(self, given: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        if given.ndim != 3 or len(given) != len(boxes):
            raise ValueError(f"({len(boxes)}, height, width)")
        return self.stack(
            [_crop(mask > 0.5, box) if mask.any() else None for mask, box in zip(given, boxes, strict=True)]
        )

    # ---- Scoring ----

    def overlaps(self, labels: Instances, detections: Instances, size: tuple[int, int], metadata: None) -> Overlaps:
        """Compare by mask IoU. A label with only a box is ignored within that box, as a crowd is."""
        crowds, detections = ~labels.has("masks"), detections[detections.has("masks")]
        outlines = [None] * len(labels) if labels.masks is None else labels.masks
        whole_box = np.full((1, 1), 255, np.uint8)
        true_rles = [
            row.to_rle(size)
            if isinstance(row, Outline)
            else Mask(whole_box if row is None else row, box, size).to_rle()
            for row, box in zip(outlines, map(tuple, labels.boxes.tolist()), strict=True)
        ]

        def iou(rows: np.ndarray) -> np.ndarray:
            rles = [Mask(detections.masks[row], tuple(detections.boxes[row].tolist()), size).to_rle() for row in rows]
            return coco_masks().iou(rles, true_rles, crowds.astype(int).tolist())

        return Overlaps(labels.replace(ignore=crowds), detections, iou)

    # ---- Drawing and writing ----

    def to_detection(self, row: np.ndarray, box: tuple[float, ...], size: tuple[int, int]) -> Mask:
        return Mask(row, box, size)

    def to_row(self, value: Mask) -> np.ndarray:
        return value.values

    def draw(self, image: np.ndarray, detection: Detection, colour: tuple[int, ...], line: int, metadata: None) -> None:
        pixels, (left, top) = Mask(detection.mask.values, detection.box, image.shape[1::-1]).crop()
        if pixels.size:
            region = image[top : top + pixels.shape[0], left : left + pixels.shape[1]]
            tinted = cv2.addWeighted(region, 1 - OPACITY, np.full_like(region, colour), OPACITY, 0)
            np.copyto(region, tinted, where=pixels[..., None])
            inside = pixels.view(np.uint8)
            contours, _ = cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))
            cv2.drawContours(image, contours, -1, colour)

    def to_json(self, value: Mask) -> dict[str, Any]:
        return value.to_rle()

    def to_coco(self, row: Any, box: tuple[float, ...], size: tuple[int, int]) -> dict[str, Any]:
        if isinstance(row, Outline):
            return {"segmentation": row.to_segmentation(size)}
        return {} if row is None else {"segmentation": Mask(row, box, size).to_rle()}

    def to_yolo(self, objects: Instances, size: tuple[int, int]) -> list[str]:
        """Return polygon rows. An object whose mask is missing or empty gets a box row."""
        rows = yolo_rows(objects.classes, objects.boxes)
        for index in np.flatnonzero(self.present(objects.masks)):
            box = tuple((objects.boxes[index] * (size * 2)).tolist())
            if len(polygon := Mask(objects.masks[index], box, size).to_polygon()) > 2:
                rows[index] = " ".join(
                    [str(objects.classes[index]), *(f"{value:.6f}" for value in (polygon / size).flat)]
                )
        return rows

    def to_supervision(self, objects: Instances, size: tuple[int, int]) -> dict[str, Any]:
        masks = np.zeros((len(objects), size[1], size[0]), bool)
        for row in np.flatnonzero(self.present(objects.masks)):
            masks[row] = np.asarray(Mask(objects.masks[row], tuple(objects.boxes[row].tolist()), size))
        return {"mask": masks}


def _to_image(mask: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the (3, 3) map from a mask's columns and rows to the image."""
    width, height = (box[2:] - box[:2]) / mask.shape[::-1]
    return np.array([[width, 0, box[0] + width / 2], [0, height, box[1] + height / 2], [0, 0, 1]])


def _crop(pixels: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Sample a whole image's bools at TARGET_SIDE x TARGET_SIDE points of a box."""
    across, down = (box[2:] - box[:2]) / TARGET_SIDE
    matrix = np.array([[across, 0, box[0] + (across - 1) / 2], [0, down, box[1] + (down - 1) / 2]])
    flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (TARGET_SIDE, TARGET_SIDE)
    return cv2.warpAffine(pixels * np.uint8(255), matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
