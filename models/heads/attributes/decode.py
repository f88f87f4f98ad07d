"""Turning detections' logits into their attributes, without torch."""

import numpy as np

from models.heads.attributes.schema import ObjectAttributes, Schema


def decode_attributes(logits: np.ndarray, classes: np.ndarray, schema: Schema) -> np.ndarray:
    """Return `Instances.attributes` from (n, columns) logits. An object gets the attributes that its class has."""
    starts, counts = [span.start for span in schema.spans], [span.stop - span.start for span in schema.spans]
    weights = np.exp(logits - np.maximum.reduceat(logits, starts, axis=1).repeat(counts, axis=1))
    probabilities = weights / np.add.reduceat(weights, starts, axis=1).repeat(counts, axis=1)
    rows = np.empty(len(logits), object)
    for label in set(classes.tolist()):
        has = [ids is None or label in ids for *_, ids in schema.attributes]
        for row in np.flatnonzero(classes == label).tolist() if any(has) else ():
            rows[row] = ObjectAttributes(schema, probabilities[row])
        if not all(has):
            probabilities[np.ix_(classes == label, ~np.repeat(has, counts))] = np.nan
    return rows
