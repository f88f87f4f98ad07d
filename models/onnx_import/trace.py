"""Traces an ONNX graph in ONNX Runtime, to learn every shape and constant."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from models.errors import UserError, is_out_of_memory
from models.graph.graph import MAX_SIDE
from models.onnx_import.file import input_of
from models.onnx_runtime import import_onnxruntime

T = TypeVar("T")
# Tensors of the file for one image, by name.
Values = Mapping[str, np.ndarray]

# What layers and the decoding of boxes are made of. The graph is cut before anything else that depends on the image.
KNOWN = """Conv BatchNormalization Sigmoid Swish Relu LeakyRelu MaxPool Resize Upsample SpaceToDepth Concat Split Slice
    Add Sub Mul Div Neg Exp MatMul Softmax ReduceSum Reshape Flatten Transpose Squeeze Unsqueeze Gather Expand ScatterND
    Identity Cast ConvTranspose Pow Cos Sin"""
MAX_INPUT_VALUES = 2**27


class Trace:
    """An ONNX graph whose shapes and constants are known. Tensors go by their names in the file.

    Attributes:
        image, outputs: the file's input tensor, and its output tensors.
        producers: the node that computes each tensor.
        nodes: the nodes that depend on the image's values, each after those that it reads.
        cut: the outputs of the nodes that are not run: an unknown operation, and all that follows one.
        shapes: the shape of the image, and of each tensor that is computed from it.
    """

    def __init__(self, model: onnx.ModelProto, path: Path) -> None:
        self.path, self.model = path, model
        self.image, image_shape = input_of(model, path)
        if max(image_shape) > MAX_SIDE or np.prod(image_shape) > MAX_INPUT_VALUES:
            raise UserError(f"{path} takes an input of {image_shape}. Export it again with a smaller batch or size.")
        self.outputs = [value.name for value in model.graph.output]
        self.producers = {name: node for node in model.graph.node for name in node.output if name}
        self._initialisers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.nodes: list[NodeProto] = []
        self.cut: set[str] = set()
        self._runnable: list[NodeProto] = []
        self.shapes = {self.image: image_shape}
        self._sort_nodes()

        kept = [node for node in self.nodes if node.output[0] not in self.cut]
        varying = [name for node in kept for name in node.output if name]
        fixed = sorted({name for node in kept for name in node.input if name in self.producers} - set(varying))
        measuring = [helper.make_node("Shape", [name], [f"{name}/measured shape"]) for name in varying]
        values = self.run(
            np.zeros(image_shape, np.float32), [*fixed, *(node.output[0] for node in measuring)], measuring
        )
        self.shapes |= {node.input[0]: tuple(values.pop(node.output[0]).tolist()) for node in measuring}
        self._constants = values

    @property
    def left_out(self) -> list[str]:
        """The unknown operations, at which the graph is cut."""
        return sorted({node.op_type for node in self.nodes if node.output[0] in self.cut} - {*KNOWN.split(), "Shape"})

    def constant(self, node: NodeProto, position: int) -> np.ndarray | None:
        """The value of the node's input at this position. None if it has none there, or that depends on the image."""
        name = node.input[position] if position < len(node.input) else ""
        if name in self._initialisers:
            return numpy_helper.to_array(self._initialisers[name])
        return self._constants.get(name)

    def sources(self, node: NodeProto) -> list[str]:
        """The node's inputs that depend on the image."""
        return [name for name in node.input if name in self.shapes or name in self.cut]

    def upstream(self, tensors: Iterable[str], stops_at: Callable[[str], bool]) -> list[NodeProto]:
        """The nodes between these tensors and those that `stops_at` accepts, earliest first."""

        def sources(name: str) -> list[str]:
            return [] if name == self.image or stops_at(name) else self.sources(self.producers[name])

        return [self.producers[name] for name in post_order(tensors, sources) if sources(name)]

    def run(
        self, image: np.ndarray, tensors: Sequence[str], extra_nodes: Sequence[NodeProto] = ()
    ) -> dict[str, np.ndarray]:
        """Compute these tensors in ONNX Runtime. `image` is repeated to fill the batch."""
        shape = self.shapes[self.image]
        graph = helper.make_graph(
            [*self._runnable, *extra_nodes],
            "trace",
            [helper.make_tensor_value_info(self.image, onnx.TensorProto.FLOAT, shape)],
            list(map(helper.make_empty_tensor_value_info, tensors)),
            list(self._initialisers.values()),
        )
        opsets = [opset for opset in self.model.opset_import if _is_standard(opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=min(max(self.model.ir_version, 4), 10))
        runtime = import_onnxruntime()
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        try:
            session = runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
            values = session.run(list(tensors), {self.image: np.ascontiguousarray(np.broadcast_to(image, shape))})
        except Exception as error:  # ONNX Runtime's errors share no base class.
            problem = "is too large for this machine's memory" if is_out_of_memory(error) else "does not run"
            raise UserError(f"{self.path} {problem} in ONNX Runtime: {str(error)[:400]}") from error
        return dict(zip(tensors, values, strict=True))

    def _sort_nodes(self) -> None:
        """Sort the nodes into constants, those that are run on the image, and those that are cut."""
        known = KNOWN.split()
        varying = {self.image}
        seen: set[str] = set()
        for name in post_order(self.outputs, lambda name: self.producers[name].input if name in self.producers else ()):
            if name not in self.producers or name in seen:
                continue
            node = self.producers[name]
            seen.update(node.output)
            has_subgraph = any(attribute.HasField("g") or attribute.graphs for attribute in node.attribute)
            is_plain = _is_standard(node) and onnx.defs.has(node.op_type) and not has_subgraph
            varies = not varying.isdisjoint(node.input) and node.op_type != "Shape"
            if not is_plain or not self.cut.isdisjoint(node.input) or (varies and node.op_type not in known):
                self.cut.update(filter(None, node.output))
                self.nodes.append(node)
                continue
            self._runnable.append(node)
            if varies:
                varying.update(filter(None, node.output))
                self.nodes.append(node)
        if len(varying) == 1:
            raise refusal(self.path, [node for node in self.nodes if self.cut.isdisjoint(node.input)])


def refusal(path: Path, nodes: Sequence[NodeProto]) -> UserError:
    """The error for nodes that lie inside the network, and that no layer can compute."""
    operations = sorted({node.op_type for node in nodes})
    is_quantised = any(word in name for name in operations for word in ("Quant", "QLinear", "Integer"))
    advice = (
        "Export it again in float32 or float16, without int8."
        if is_quantised
        else "Export a YOLOX, YOLOv5, v8, 11 or 26 detector, with standard operations and no built-in preprocessing."
    )
    place = f" (first at tensor '{nodes[0].output[0]}')" if nodes else ""
    return UserError(
        f"{path} cannot be imported: no layer does what its {', '.join(operations) or 'graph'} does{place}. {advice}"
    )


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def post_order(ends: Iterable[T], sources: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Walk a graph depth first from `ends`, and yield each item after its sources.

    The graph's structure alone decides the order.
    """
    seen = set()
    pending = [(end, False) for end in reversed(list(ends))]
    while pending:
        item, is_ready = pending.pop()
        if is_ready:
            yield item
        elif item not in seen:
            seen.add(item)
            pending.append((item, True))
            pending += [(source, False) for source in reversed(list(sources(item)))]


def _is_standard(part: NodeProto | onnx.OperatorSetIdProto) -> bool:
    return part.domain in ("", "ai.onnx")
