"""One YOLO backbone with a head for each dataset. docs/python.md describes every name that is offered here."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models.cfg.section import Section as Section
    from models.cfg.shapes import Layout as Layout, Shape as Shape
    from models.darknet import Darknet as Darknet
    from models.errors import UserError as UserError
    from models.heads.answers import Thresholds as Thresholds
    from models.heads.boxes.matching import Matches as Matches
    from models.heads.boxes.pairs import Pairs as Pairs
    from models.heads.boxes.rules import register_assignment as register_assignment
    from models.heads.grid import GridLayer as GridLayer
    from models.heads.kind import HeadKind as HeadKind, register_head as register_head
    from models.heads.labels import Labels as Labels
    from models.heads.nms import suppress as suppress
    from models.heads.supervision import HeadTargets as HeadTargets, LossTerm as LossTerm
    from models.instances import Instances as Instances
    from models.layers.activations import register_activation as register_activation
    from models.layers.convolution.layer import Convolution as Convolution
    from models.layers.convolution.unfolding import restore_batch_norm as restore_batch_norm
    from models.layers.kind import LayerKind as LayerKind, register_layer as register_layer
    from models.masks import Mask as Mask
    from models.plugins import load_plugins as load_plugins
    from models.skeleton import Skeleton as Skeleton
    from models.weights.checkpoint import save_checkpoint as save_checkpoint
    from models.weights.darknet_weights import load_darknet_weights as load_darknet_weights
    from models.weights.loading import load_model as load_model
    from models.weights.onnx_export import export_onnx as export_onnx
    from utils.datasets.augmentation import register_augmentation as register_augmentation
    from utils.datasets.formats.readers import register_reader as register_reader
    from utils.datasets.formats.split import Split as Split
    from utils.datasets.records import Listing as Listing, RawBox as RawBox, Record as Record
    from utils.datasets.targets import Targets as Targets
    from utils.evaluation.api import compare as compare, validate as validate
    from utils.evaluation.comparison import Difference as Difference
    from utils.evaluation.metrics import Scores as Scores
    from utils.inference.counting import Counter as Counter
    from utils.inference.detector import Detector as Detector
    from utils.inference.results import Attribute as Attribute, Detection as Detection, Result as Result
    from utils.inference.tracking import Tracker as Tracker
    from utils.training.api import train as train
    from utils.training.callbacks import Callback as Callback
    from utils.training.loss_terms import register_loss_term as register_loss_term
    from utils.training.matching import build_targets as build_targets
    from utils.training.optimizer import register_optimizer as register_optimizer
    from utils.training.request import TrainedRun as TrainedRun
    from utils.training.settings import Settings as Settings

if not Path(__file__).with_name("models").is_dir():  # A wheel has the code in this folder, a checkout beside it.
    import_module("._checkout", __name__).mount()

# Imported on first use, so that a command starts at once and an ONNX model runs without torch.
_NAMES = {
    "models.cfg.section": "Section",
    "models.cfg.shapes": "Layout Shape",
    "models.darknet": "Darknet",
    "models.errors": "UserError",
    "models.heads.answers": "Thresholds",
    "models.heads.boxes.matching": "Matches",
    "models.heads.boxes.pairs": "Pairs",
    "models.heads.boxes.rules": "register_assignment",
    "models.heads.grid": "GridLayer",
    "models.heads.kind": "HeadKind register_head",
    "models.heads.labels": "Labels",
    "models.heads.nms": "suppress",
    "models.heads.supervision": "HeadTargets LossTerm",
    "models.instances": "Instances",
    "models.layers.activations": "register_activation",
    "models.layers.convolution.layer": "Convolution",
    "models.layers.convolution.unfolding": "restore_batch_norm",
    "models.layers.kind": "LayerKind register_layer",
    "models.masks": "Mask",
    "models.plugins": "load_plugins",
    "models.skeleton": "Skeleton",
    "models.weights.checkpoint": "save_checkpoint",
    "models.weights.darknet_weights": "load_darknet_weights",
    "models.weights.loading": "load_model",
    "models.weights.onnx_export": "export_onnx",
    "utils.datasets.augmentation": "register_augmentation",
    "utils.datasets.formats.readers": "register_reader",
    "utils.datasets.formats.split": "Split",
    "utils.datasets.records": "Listing RawBox Record",
    "utils.datasets.targets": "Targets",
    "utils.evaluation.api": "compare validate",
    "utils.evaluation.comparison": "Difference",
    "utils.evaluation.metrics": "Scores",
    "utils.inference.counting": "Counter",
    "utils.inference.detector": "Detector",
    "utils.inference.results": "Attribute Detection Result",
    "utils.inference.tracking": "Tracker",
    "utils.training.api": "train",
    "utils.training.callbacks": "Callback",
    "utils.training.loss_terms": "register_loss_term",
    "utils.training.matching": "build_targets",
    "utils.training.optimizer": "register_optimizer",
    "utils.training.request": "TrainedRun",
    "utils.training.settings": "Settings",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}

__all__ = sorted(_HOMES)
__version__: str = import_module(".models.version", __name__).VERSION


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    thing = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    if name == "train":  # The script has this name too, so the function offers what the script has.
        script = vars(import_module(".train", __name__))
        vars(thing).update({own: script[own] for own in ("main", "parse", "run", "train", "MODEL_FLAGS")})
    globals()[name] = thing
    return thing


def __dir__() -> list[str]:
    return __all__


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        if not (name == "train" and isinstance(value, ModuleType)):  # Importing the script would hide the function.
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
