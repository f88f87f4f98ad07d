"""Where one task's labels are."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from utils.plain_yaml import YamlMap


@dataclass
class TaskSpec:
    """A task's splits, and what is known about them before any is read.

    Attributes:
        id_names: what the class ids of YOLO rows mean. An id that means nothing has an empty name.
        names: the classes that the user picked, in order.
        listed_names: the classes in the dataset's own description, which are the task's unless `names` picks others.
        column: the CSV column, if it is not named like the task.
        format: the name of its reader, if it is stated rather than detected.
        test_problem: why a stated test split was not found. It matters only if that split is asked for.
        keypoint_shape: how many points follow the box in a YOLO pose row, and how many values each has.
        takes_first_format: if there are labels in several formats, the first is read rather than all refused.
        unused_val: a file that is named as a validation split, to point out if images are held out instead.
        other_layouts: the other ways in which its folder can be divided into splits.
        descriptions: the yamls that may describe its keypoints, each outranking the next.
        stated_keys: the file and line of each key that the user wrote for this program, and which must have an effect.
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
    listed_names: list[str] | None = None
    stated_keys: dict[str, str] = field(default_factory=dict)

    @property
    def first_split(self) -> Path:
        """The first path of the training, validation and test splits."""
        return (self.train + self.val + self.test)[0]


def parse_keypoint_shape(entries: YamlMap) -> tuple[int, int] | None:
    """A description's `kpt_shape`: the number of points, and of values for each. None if it has none."""
    if "kpt_shape" not in entries:
        return None
    numbers = re.findall(r"[\w.-]+", str(entries["kpt_shape"]))
    if len(numbers) != 2 or not re.fullmatch(r"[1-9]\d{0,5}", numbers[0]) or numbers[1] not in ("2", "3"):
        raise entries.error("kpt_shape", "`kpt_shape` is the number of points, then 2 or 3 values each: [17, 3].")
    return int(numbers[0]), int(numbers[1])
