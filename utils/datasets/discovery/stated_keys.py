"""Refusing the keys of a task's yaml that its labels give no meaning to."""

from collections.abc import Collection

from models.errors import UserError
from models.structures.fields import FIELDS
from utils.datasets.discovery.task_spec import TaskSpec

# The keys that only some of the built-in formats read.
_FORMATS_BY_KEY = {
    "column": ("csv", "attributes"),
    "kpt_shape": ("yolo", "ndjson"),
    "masks_dir": ("masks",),
    "label_mapping": ("masks",),
}


def refuse_unused_keys(task: TaskSpec, formats: Collection[str], described_fields: Collection[str]) -> None:
    """Raise an error at the first of a task's `stated_keys` that has no effect on its labels.

    Args:
        formats: the built-in formats that its labels were read in.
        described_fields: the fields that those labels have metadata for, such as a skeleton.
    """
    for key, where in task.stated_keys.items():
        if key in _FORMATS_BY_KEY and not set(formats) & set(_FORMATS_BY_KEY[key]):
            raise UserError(
                f"{where}: `{key}` has no effect on labels in the format {' or '.join(formats)}. "
                f"It is for {' and '.join(_FORMATS_BY_KEY[key])}. Remove it."
            )
        for name, kind in FIELDS.items():
            if key in kind.yaml_keys and name not in (*described_fields, *FIELDS.added):
                raise UserError(f"{where}: `{key}` has no effect, since the labels have no {name}. {kind.source_hint}")
