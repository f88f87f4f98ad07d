"""Giving the objects that a head found what its riders say of them, without torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from models.heads.riders.spec import rider_kind, rider_name
from models.instances import Instances


def output_names(task: str, field: str, options: Mapping[str, Any]) -> list[str]:
    """Of a rider's values and any maps, in an ONNX file."""
    return [rider_name(task, field), *[f"{rider_name(task, field)}/maps"] * bool(options["stride"])]


def with_field(found: Instances, field: str, options: Mapping[str, Any], outputs: Sequence[np.ndarray]) -> Instances:
    """`outputs` are the (objects, values) of the predictions that found them, and any maps of their image."""
    values, maps, *_ = *outputs, None
    return found.replace(**{field: rider_kind(field).decode(found, values, maps, options)})
