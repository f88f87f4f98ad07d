from .darknet import Darknet as Darknet, unwrap as unwrap
from .errors import UserError as UserError
from .heads.detection.anchor.layer import YOLOLayer as YOLOLayer
from .weights.checkpoint import load_checkpoint as load_checkpoint, save_checkpoint as save_checkpoint
from .weights.darknet_weights import load_darknet_weights as load_darknet_weights
from .weights.loading import load_model as load_model
