"""From guesses and heatmaps to points, without torch.

An object reads the heatmaps at a lattice of cells around its box: at every cell if the box is small, and at every
second or third if it is large. The heatmap and the nearness to the guess together say where on it each point is.
"""

import numpy as np

from models.heads.boxes.decode import sigmoid

# The lattice's nodes along each axis, and how many times the box it spans at least.
NODES, REACH = 20, 1.15
# How far a guess is expected to be off, as a share of the box's side.
SPREAD = 0.25

_NODES, _AROUND = np.arange(NODES), np.arange(-1, 2)


def decode_keypoints(
    boxes: np.ndarray, guesses: np.ndarray, heatmaps: np.ndarray | None, stride: float | None, offsets: str
) -> np.ndarray:
    """(n, points, 3) x, y and score, for (n, 4) boxes and (n, 3 x points) guesses."""
    points = guesses.reshape(len(guesses), guesses.shape[1] // 3, 3).astype(np.float32)
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, np.maximum(boxes[:, 2:] - boxes[:, :2], 1)
    if offsets == "box":
        points[..., :2] = centres[:, None] + points[..., :2] * sides[:, None]
    if heatmaps is not None and stride and len(boxes):
        points[..., :2] = _settle(points[..., :2] / stride, centres / stride, sides / stride, heatmaps) * stride
    points[..., 2] = sigmoid(points[..., 2])
    return points


def _settle(guesses: np.ndarray, centres: np.ndarray, sides: np.ndarray, heatmaps: np.ndarray) -> np.ndarray:
    """(n, points, 2) in cells: the mean of the nodes around the likeliest one."""
    (count, points, _), (_, rows, columns) = guesses.shape, heatmaps.shape
    steps = np.ceil(sides * (REACH / NODES))
    starts = np.floor(centres - steps * (NODES / 2 - 0.5))
    cells = starts[..., None] + steps[..., None] * _NODES  # (n, 2, nodes)
    x, y = np.nan_to_num(cells).clip(0, [[columns - 1], [rows - 1]]).astype(np.intp).swapaxes(0, 1)
    logits = heatmaps.reshape(points, -1).take(y[:, :, None] * columns + x[:, None], axis=1)  # (points, n, y, x)
    misses = (cells + 0.5 - guesses.swapaxes(0, 1)[..., None]) / (SPREAD * sides[..., None])
    penalties = (misses * misses / 2).astype(np.float32)
    logits -= penalties[:, :, 0, None] + penalties[:, :, 1, :, None]

    by_point = logits.reshape(points * count, -1)
    y, x = (place.clip(1, NODES - 2) for place in np.divmod(by_point.argmax(1), NODES))
    around = (y * NODES + x)[:, None] + (_AROUND[:, None] * NODES + _AROUND).ravel()
    near = np.take_along_axis(by_point, around, 1)
    weights = np.exp(near - near.max(1, keepdims=True))
    shifts = weights @ np.column_stack([np.tile(_AROUND, 3), _AROUND.repeat(3)]) / weights.sum(1, keepdims=True)
    nodes = (np.column_stack([x, y]) + shifts).reshape(points, count, 2)
    return (starts + 0.5 + steps * nodes).swapaxes(0, 1)
