"""The input sizes and tiles of a run's heads, from `--img-size` and `--tile`."""

from collections.abc import Collection, Sequence

from models.cfg.task_names import DEFAULT_TASK
from models.errors import UserError
from models.graph.description import Preprocessing
from models.graph.graph import MAX_SIDE, Graph
from models.graph.tiling import Tiling, check_tile
from models.surgery.adding import Head


def fit_inputs(
    graph: Graph, heads: Sequence[Head], copies: Collection[str], tile: int | None, img_size: int, source: Graph | None
) -> Graph:
    """Give the heads that a run trains their tiles and input size. A kept head has the tiles that it had in `source`.

    A new `tile` is also the input's size, unless `img_size` is given. Of the heads that are `copies`, only those of a
    model without named tasks inherit tiles: a named task's tiles suit its own images.
    """
    preprocessing, tilings, side = Preprocessing.of(graph), dict(graph.tilings), img_size
    for head in heads:
        if head.kept and source and head.task in source.tasks:
            tilings.pop(head.task, None)
            tilings |= Preprocessing.of(source).for_task(head.task).tilings
        elif head.task in copies and head.template != DEFAULT_TASK:
            tilings.pop(head.task, None)
    trained = [head.task for head in heads if not head.kept]
    with_boxes = list(filter(graph.is_detection, trained))
    if tile is not None and (tile := check_tile(tile)) and not with_boxes:
        raise UserError("--tile is for datasets with boxes, and this run has none.")
    for task in with_boxes:
        old = tilings.get(task)
        if tile == 0:
            tilings.pop(task, None)
        elif tile and not (old and old.tile == tile):
            side = img_size or min(max(round(tile / graph.stride), 1) * graph.stride, MAX_SIDE)
            tilings[task] = Tiling(tile, preprocessing.resized(side).size)
        elif old:
            tilings[task] = Tiling(old.tile, preprocessing.for_task(task).resized(img_size).size)

    # [net] has the input of all heads without tiles. Tiles are no reason to change that of a kept one.
    if any(head.kept and head.task not in tilings for head in heads):
        side = 0 if all(task in tilings for task in trained) else img_size
    width, height = preprocessing.resized(side).size
    return graph.tiled(tilings).edited({}, width=width, height=height)
