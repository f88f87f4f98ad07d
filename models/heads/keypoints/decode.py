"""Decoding regressed keypoints and refining them with heatmaps, without torch.

Each object reads the heatmaps on a sampling grid around its box: at every cell if the box is small, and at every
second or third if it is large. A keypoint moves to the peak of its heatmap times a Gaussian around its regression.
"""

import numpy as np

from models.heads.detection.decode import sigmoid

# The sampling grid's nodes along each axis, and its least extent as a multiple of the box's.
NODES, REACH = 20, 1.15
# The Gaussian's standard deviation, as a share of the box's side.
SPREAD = 0.25

_NODES = np.arange(NODES, dtype=np.float32)
# A node and its eight neighbours: as (x, y), and as index offsets in the flattened grid.
_NEAR = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)], np.float32)
_NEAR_OFFSETS = (_NEAR @ (1, NODES)).astype(np.intp)


def decode_keypoints(
    boxes: np.ndarray, regressed: np.ndarray, heatmaps: np.ndarray | None, stride: float | None, offsets: str
) -> np.ndarray:
    """Return (n, points, 3) x, y and score, from (n, 4) boxes and (n, 3 x points) regressed keypoints."""
    points = regressed.reshape(len(regressed), regressed.shape[1] // 3, 3).astype(np.float32)
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, np.maximum(boxes[:, 2:] - boxes[:, :2], 1)
    if offsets == "box":
        points[..., :2] = centres[:, None] + points[..., :2] * sides[:, None]
    if heatmaps is not None and stride and len(boxes):
        points[..., :2] = _refine(points[..., :2] / stride, centres / stride, sides / stride, heatmaps) * stride
    points[..., 2] = sigmoid(points[..., 2])
    return points


def _refine(regressed: np.ndarray, centres: np.ndarray, sides: np.ndarray, heatmaps: np.ndarray) -> np.ndarray:
    """Return (n, points, 2) refined keypoints: the soft-argmax of the 3 x 3 nodes at each peak. All is in cells."""
    count, points, _ = regressed.shape
    _, rows, columns = heatmaps.shape
    steps = np.ceil(sides * (REACH / NODES))
    starts = np.floor(centres - steps * (NODES / 2 - 0.5))
    cells = starts[..., None] + steps[..., None] * _NODES  # (n, 2, nodes)
    x, y = np.fmin(np.fmax(cells, 0), [[columns - 1], [rows - 1]]).astype(np.intp).swapaxes(0, 1)
    logits = heatmaps.reshape(points, -1).take(y[:, :, None] * columns + x[:, None], axis=1)  # (points, n, y, x)
    penalties = np.square((cells + 0.5 - regressed.swapaxes(0, 1)[..., None]) / (2**0.5 * SPREAD * sides[..., None]))
    logits -= penalties[:, :, 0, None]
    logits -= penalties[:, :, 1, :, None]

    best = np.divmod(logits.reshape(points * count, -1).argmax(1), NODES)
    nodes = np.minimum(np.maximum(best[::-1], 1), NODES - 2).T
    near = logits.take((nodes @ (1, NODES) + np.arange(len(nodes)) * NODES**2)[:, None] + _NEAR_OFFSETS)
    weights = np.exp(near - near.max(1, keepdims=True))
    nodes = nodes + weights @ _NEAR / weights.sum(1, keepdims=True)
    return (starts + 0.5 + steps * nodes.reshape(points, count, 2)).swapaxes(0, 1)
