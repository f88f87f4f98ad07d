"""The original, anchor-based YOLOv5: each scale ends in one convolution, with a box and its scores for each anchor.

Its anchors are constants of the decoding, written in a different way by each release. So they are not looked for in
the graph, but worked out from the sizes that the file gives for the probe image.
"""

from collections.abc import Sequence

import numpy as np

from models.cfg.section import Section
from models.errors import UserError
from models.heads.detection.decode import SHARED_FIELDS, sigmoid
from models.onnx_import.decoding import starts_with
from models.onnx_import.families.family import Family, Head, Weights
from models.onnx_import.layers import Layer
from models.onnx_import.trace import Trace, Values
from models.surgery.cfg_builder import CfgBuilder


class Yolov5(Family):
    preprocessing = "ultralytics"
    head_description = "The original YOLOv5 has one for all anchors."

    def fits(self, groups: Sequence[list[Layer]]) -> bool:
        last = [layer for group in groups for layer in group]
        is_pointwise = all(layer.options["size"] == layer.options["groups"] == 1 for layer in last)
        return len(last) == len(groups) and is_pointwise and len({len(layer.weight) for layer in last}) == 1

    def read_head(self, trace: Trace, groups: Sequence[list[Layer]], tail: Values, maps: Sequence[Layer]) -> Head:
        last = [layer for (layer,) in groups]
        size, filters = sum(tail[layer.tensor][0].size for layer in last), len(last[0].weight)
        for rows in (values[0] for values in tail.values() if values.ndim == 3 and values[0].size == size):
            if rows.shape[1] > SHARED_FIELDS and filters % rows.shape[1] == 0:
                head = Anchored(trace, last, tail, rows)
                (_, boxes), (_, logits) = head.expected.values()
                if starts_with(rows, boxes) and starts_with(rows[:, 4:], sigmoid(logits)):
                    return head
        raise UserError(
            f"{trace.path} cannot be imported: each scale ends in one convolution, as in the original YOLOv5, but the "
            "file does not decode them as YOLOv5 does, so its anchors are unknown. Export it again with its decoding."
        )


class Anchored(Head):
    """The `last` convolutions, with the anchors that give the sizes in the file's (predictions, fields) `rows`."""

    def __init__(self, trace: Trace, last: Sequence[Layer], tail: Values, rows: np.ndarray) -> None:
        self.last, self.sources, self.path = last, [layer.inputs[0] for layer in last], str(trace.path)
        self.classes, self.anchors, decoded = rows.shape[1] - SHARED_FIELDS, [], []
        for layer in last:
            height, width = trace.shapes[layer.tensor][2:]
            raw = tail[layer.tensor][0].reshape(-1, rows.shape[1], height * width).transpose(0, 2, 1)
            given, rows = np.split(rows, [len(raw) * height * width])
            growth = (2 * sigmoid(raw[..., 2:4])) ** 2
            anchors = (given[:, 2:4].reshape(growth.shape).sum(1, np.float64) / growth.sum(1, np.float64)).round(3)
            cells = np.indices((height, width)).reshape(2, -1).T[:, ::-1]
            centres = (2 * sigmoid(raw[..., :2]) - 0.5 + cells) * trace.shapes[trace.image][3] / width
            decoded.append(np.dstack([centres, growth * anchors[:, None], raw[..., 4:]]).reshape(given.shape))
            self.anchors.append(anchors)
        boxes, logits = np.hsplit(np.concatenate(decoded), [4])
        self.expected = {"boxes": (range(4), boxes), "logits": (range(4, 4 + logits.shape[1]), logits)}

    def append(self, builder: CfgBuilder, sources: Sequence[int]) -> Weights:
        anchors, weights = np.concatenate(self.anchors), {}
        masks = np.arange(len(anchors)).reshape(len(self.last), -1)
        for layer, source, mask in zip(self.last, sources, masks, strict=True):
            output = Section("convolutional", source=self.path)
            index = builder.append(output.edited(filters=len(layer.weight), size=1, activation="logistic"), source)
            weights[f"{index}.conv"] = layer
            section = Section("yolo", source=self.path).edited(
                mask=",".join(map(str, mask)),
                anchors=", ".join(f"{width:g},{height:g}" for width, height in anchors),
                classes=self.classes,
                num=len(anchors),
                scale_x_y=2,
                new_coords=1,
            )
            builder.append(section, index)
        return weights
