"""Refusing an export whose format would lose a task's instance branches or tiles."""

from collections.abc import Iterable

from models.errors import UserError
from models.graph.description import Description


def require_boxes_of_whole_images(description: Description, tasks: Iterable[str], form: str) -> None:
    """Refuse a task with instance branches or tiles, and name the flag that gives them up. `form` names the format."""
    for task in tasks:
        if fields := " and ".join(description.branches.get(task, ())):
            raise UserError(
                f"{form} gives only boxes, so task {task} would lose its {fields}. "
                "A plain ONNX export keeps them, and --boxes-only leaves them out."
            )
        if tiling := description.preprocessing.tilings.get(task):
            raise UserError(
                f"{form} cuts no tiles, and task {task} needs tiles of {tiling.tile} pixels. A plain ONNX export keeps "
                f"them. For a caller that cuts its own, give --tile 0 --img-size {max(tiling.size)}."
            )
