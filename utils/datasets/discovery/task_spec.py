"""Where one task's labels are."""

from dataclasses import dataclass, field
from pathlib import Path

from utils.plain_yaml import YamlMap


@dataclass
class TaskSpec:
    """A task's splits, and what is known about them before any is read.

    Attributes:
        id_names: what the class ids of YOLO txt files mean.
        names: the classes that the user picked, in order.
        column: the CSV column, if it is not named like the task.
        format: the name of its reader, if it is stated rather than detected.
        test_problem: why a stated test split was not found. It matters only if that split is asked for.
        keypoint_shape: how many points follow the box in a YOLO pose row, and how many values each has.
        takes_first_format: if there are labels in several formats, the first is read rather than all refused.
        unused_val: a file that is named as a validation split, to point out if images are held out instead.
        other_layouts: the other ways in which its folder can be divided into splits.
        descriptions: the yamls that may describe its keypoints, each outranking the next.
    """

    name: str
    train: list[Path] = field(default_factory=list)
    val: list[Path] = field(default_factory=list)
    id_names: list[str] | None = None
    names: list[str] | None = None
    weight: float = 1.0
    column: str | None = None
    format: str | None = None
    test: list[Path] = field(default_factory=list)
    test_problem: str = ""
    keypoint_shape: tuple[int, int] | None = None
    takes_first_format: bool = False
    unused_val: Path | None = None
    other_layouts: list["TaskSpec"] = field(default_factory=list)
    descriptions: list[YamlMap] = field(default_factory=list)

    @property
    def first_split(self) -> Path:
        """The first path of the training, validation and test splits."""
        return (self.train + self.val + self.test)[0]
