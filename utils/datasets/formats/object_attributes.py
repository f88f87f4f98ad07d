"""The attributes that labelling tools attach to an object: those to learn, those that mark it, and CVAT's rotation."""

from collections.abc import Mapping

from models.class_names import class_key
from models.parsing import parse_number

_YES = ("1", "1.0", "1,0", "true", "yes", "y")
_IGNORING = ("difficult", "iscrowd", "crowd", "ignore")
# What tools note about a label, and not about its object. CVAT's COCO and VOC exports give every object `occluded`.
_BOOKKEEPING = """id annotationid objectid trackid track keyframe groupid zorder outside rotation score confidence conf
    source frame time timestamp annotator labeler labeller labeledby labelledby createdby user createdat updatedat
    leadtime area modellabelled""".split()  # noqa: SIM905


def is_yes(value: object) -> bool:
    """Whether a json value, a cell or an XML text means yes."""
    return str(value).strip().lower() in _YES


def marks_ignored(attributes: Mapping[str, object]) -> bool:
    """Whether an object's attributes make it neither object nor background, as `difficult: true` does."""
    return any(is_yes(value) and class_key(name) in _IGNORING for name, value in attributes.items())


def learnable(attributes: object, from_cvat: bool = False) -> dict[str, object]:
    """Return an object's attributes without the bookkeeping. Anything but a map has none."""
    skipped = {*_IGNORING, *_BOOKKEEPING, *(["occluded"] if from_cvat else [])}
    items = attributes.items() if isinstance(attributes, Mapping) else ()
    return {name: value for name, value in items if class_key(name) not in skipped}


def cvat_rotation(attributes: Mapping[str, object]) -> float:
    """Return a box's rotation in degrees clockwise, from the attributes in CVAT's COCO and VOC exports. 0 for none."""
    try:
        return parse_number(attributes.get("rotation", 0))
    except ValueError:  # A user's own attribute of that name may be a word.
        return 0
