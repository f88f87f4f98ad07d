"""The attributes that labelling tools attach to an object: yes-or-no flags, and CVAT's rotation."""

from collections.abc import Mapping

from models.class_names import class_key
from models.parsing import parse_number

_YES = ("1", "1.0", "1,0", "true", "yes", "y")
_IGNORING = ("difficult", "iscrowd", "crowd", "ignore")


def is_yes(value: object) -> bool:
    """Whether a json value, a cell or an XML text means yes."""
    return str(value).strip().lower() in _YES


def marks_ignored(attributes: Mapping[str, object]) -> bool:
    """Whether an object's attributes make it neither object nor background, as `difficult: true` does."""
    return any(is_yes(value) and class_key(name) in _IGNORING for name, value in attributes.items())


def cvat_rotation(attributes: Mapping[str, object]) -> float:
    """Return a box's rotation in degrees clockwise, from the attributes in CVAT's COCO and VOC exports. 0 for none."""
    try:
        return parse_number(attributes.get("rotation", 0))
    except ValueError:  # A user's own attribute of that name may be a word.
        return 0
