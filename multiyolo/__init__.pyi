# The public names. __init__.py reads this list, and imports each name on first use.

from models.cfg.section import Section as Section
from models.cfg.shapes import Layout as Layout, Shape as Shape
from models.darknet import Darknet as Darknet
from models.errors import UserError as UserError
from models.heads.attributes.schema import ObjectAttributes as ObjectAttributes
from models.heads.detection.assignment import (
    Matches as Matches,
    Pairs as Pairs,
    register_assignment as register_assignment,
)
from models.heads.detection.decode import suppress as suppress
from models.heads.grid import GridLayer as GridLayer
from models.heads.keypoints.skeleton import Skeleton as Skeleton
from models.heads.kind import HeadKind as HeadKind, register_head as register_head
from models.heads.masks.mask import Mask as Mask
from models.heads.predictions import Thresholds as Thresholds
from models.heads.targets import HeadTargets as HeadTargets, Labels as Labels, LossTerm as LossTerm
from models.layers.activations import register_activation as register_activation
from models.layers.kind import LayerKind as LayerKind, register_layer as register_layer
from models.layers.layer import Convolution as Convolution
from models.layers.unfolding import restore_batch_norm as restore_batch_norm
from models.plugins import load_plugins as load_plugins
from models.structures.fields import Field as Field, Overlaps as Overlaps, register_field as register_field
from models.structures.instances import Detection as Detection, Instances as Instances
from models.structures.regions import Regions as Regions
from models.weights.checkpoint import save_checkpoint as save_checkpoint
from models.weights.darknet_weights import load_darknet_weights as load_darknet_weights
from models.weights.loading import load_model as load_model
from models.weights.onnx_export import export_onnx as export_onnx
from utils.ablation.api import ablate as ablate
from utils.ablation.measuring import ArmResult as ArmResult
from utils.datasets.discovery.split import Split as Split
from utils.datasets.formats.readers import register_reader as register_reader
from utils.datasets.loading.augmentation import register_augmentation as register_augmentation
from utils.datasets.loading.targets import Targets as Targets
from utils.datasets.records import Listing as Listing, RawBox as RawBox, Record as Record
from utils.evaluation.api import compare as compare, validate as validate
from utils.evaluation.comparison import Difference as Difference
from utils.geometry import Fit as Fit
from utils.inference.detector import Detector as Detector
from utils.inference.results import Result as Result
from utils.inference.tracking.counting import Counter as Counter
from utils.inference.tracking.tracker import Tracker as Tracker
from utils.labels.label_type import (
    Annotation as Annotation,
    Attribute as Attribute,
    LabelType as LabelType,
    Task as Task,
    register_label_type as register_label_type,
)
from utils.metrics.scores import Scores as Scores
from utils.training.api import train as train
from utils.training.balancers.balancer import Balancer as Balancer, register_balancer as register_balancer
from utils.training.callbacks import Callback as Callback
from utils.training.criterion import register_loss_term as register_loss_term
from utils.training.fusing.api import fuse as fuse
from utils.training.fusing.results import FusedModel as FusedModel
from utils.training.matching import build_targets as build_targets
from utils.training.optimizer import register_optimizer as register_optimizer
from utils.training.request import TrainedRun as TrainedRun
from utils.training.settings import Settings as Settings

__version__: str
