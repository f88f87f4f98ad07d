"""Every training setting, in one record: set by `--hyp` and flags, checked when built, saved with the run."""

import argparse
import math
from collections.abc import Mapping
from dataclasses import Field, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from models.errors import UserError, did_you_mean

TRUTH = {"on": True, "true": True, "yes": True, "1": True, "off": False, "false": False, "no": False, "0": False}
FREEZABLE = ("trunk", "detector", "bn", "none")
_CHOICES = {"freeze": FREEZABLE, "iou_loss": ("iou", "giou", "diou", "ciou")}
# What these optimizers start from in place of the defaults below, which suit AdamW.
OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {"sgd": {"lr": 0.01, "weight_decay": 5e-4}}


def _setting(default: Any, about: str, low: float = 0, high: float = math.inf, flag: bool = False) -> Any:
    return field(default=default, metadata={"about": about, "range": (low, high), "flag": flag})


@dataclass(frozen=True)
class Settings:
    epochs: int = _setting(50, "the number of passes over the training images", 1, flag=True)
    batch_size: int = _setting(16, "images in a batch, over all devices", 1, flag=True)
    accumulate: int = _setting(1, "batches in an optimizer step", 1, flag=True)
    img_size: int = _setting(0, "the input's longer side in pixels; 0 keeps the cfg's size", flag=True)
    multi_scale: bool = _setting(False, "vary the input size by up to 25% at each step", flag=True)
    seed: int = _setting(0, "the seed for new weights, image order and augmentation", 0, 2**31, flag=True)
    freeze: tuple[str, ...] = _setting(
        (),
        "what does not learn: trunk, detector (all but the instance branches) or bn (batch norm's statistics); "
        "none also unfreezes the layers under kept heads",
        flag=True,
    )
    fresh_classes: bool = _setting(False, "start every class anew, even one that the weights know", flag=True)
    cross_task: bool = _setting(True, "let each head learn from the other tasks' images", flag=True)
    patience: int = _setting(0, "stop after this many epochs with no better score; 0 is off", flag=True)
    val_every: int = _setting(1, "epochs between validations; the last is always validated", 1, flag=True)

    lr: float = _setting(2e-3, "the peak learning rate of heads and new layers", flag=True)
    trunk_lr_factor: float = _setting(0.5, "a pretrained trunk's learning rate, as a fraction of lr", flag=True)
    final_lr_factor: float = _setting(0.02, "the last step's learning rate, as a fraction of the peak", 0, 1)
    warmup: float = _setting(0.05, "the fraction of all steps in which the learning rate rises", 0, 1)
    weight_decay: float = _setting(0.01, "the optimizer's weight decay, applied to kernels only")
    ema: float = _setting(0.9995, "the highest decay of the weights' moving average; 0 is off", 0, 1)
    dropout: bool = _setting(False, "apply the cfg's [dropout] layers in training")
    balance: float = _setting(
        0.0, "how much small datasets repeat in an epoch, from 0 (not at all) to 1 (to the largest one's size)", 0, 1
    )
    box_gain: float = _setting(2.0, "weight of the box loss")
    object_gain: float = _setting(1.0, "weight of the objectness loss")
    class_gain: float = _setting(1.0, "weight of the class loss")

    mosaic: float = _setting(0.0, "probability that an input is a mosaic of four images", 0, 1)
    mosaic_end: float = _setting(0.75, "the fraction of all steps after which mosaic and mixup stop", 0, 1)
    flip: float = _setting(0.5, "probability of a left-right flip", 0, 1)
    scale: float = _setting(0.3, "zoom in or out by a factor of up to 1 + scale", 0, 10)
    translate: float = _setting(0.1, "shift by up to this fraction of the input's size", 0, 1)
    rotate: float = _setting(0.0, "rotate by up to this many degrees", 0, 180)
    hue: float = _setting(0.015, "shift the hue by up to this fraction of the colour circle", 0, 0.5)
    saturation: float = _setting(0.4, "multiply or divide the saturation by up to 1 + saturation", 0, 10)
    brightness: float = _setting(0.3, "multiply or divide the brightness by up to 1 + brightness", 0, 10)

    amp: bool = _setting(True, "use mixed precision on CUDA", flag=True)
    sync_bn: bool = _setting(False, "compute batch norm over the images of all CUDA devices", flag=True)
    cache: bool = _setting(False, "keep decoded images in memory", flag=True)
    compile: bool = _setting(False, "run the model through torch.compile", flag=True)
    workers: int = _setting(-1, "data loading processes for each device; -1 is automatic", -1, 256, flag=True)
    tensorboard: bool = _setting(False, "also write TensorBoard logs", flag=True)

    box_voting: bool = _setting(
        True, "make the trained heads average each box with those that NMS drops for it", flag=True
    )
    score_gain: float = _setting(2.0, "weight of the loss on the score, which is objectness times class")
    weigh_by_size: bool = _setting(True, "weight each task of boxes or regions by its images in an epoch")

    distance_gain: float = _setting(2.0, "weight of the loss on an [anchor_free] head's undecoded boxes")

    overfit: int = _setting(0, "train and score on this many images, without augmentation; 0 is off", flag=True)
    iou_loss: str = _setting("diou", "the kind of IoU in the box loss: iou, giou, diou or ciou", flag=True)
    focal_gamma: float = _setting(0.0, "the focal loss's exponent; 0 is off, 2 is usual", 0, 10, True)
    optimizer: str = _setting("adamw", "the optimizer: adamw, sgd or a plugin's", flag=True)
    momentum: float = _setting(0.9, "SGD's momentum, or AdamW's first beta", 0, 0.9999)
    assignment: str = _setting(
        "auto",
        "how boxes are matched to predictions: auto, anchor_shape, simota, task_aligned or a plugin's rule",
        flag=True,
    )
    loss_terms: tuple[str, ...] = _setting((), "plugins' terms to add to the loss, as NAME or NAME=GAIN", flag=True)
    augmentations: tuple[str, ...] = _setting((), "plugins' augmentations, run in order after the others", flag=True)

    rider_lr_factor: float = _setting(3.0, "the learning rate of new instance branches, as a multiple of lr")
    mask_gain: float = _setting(10.0, "weight of the mask loss")
    point_gain: float = _setting(3.0, "weight of the loss on the regressed keypoints")
    heatmap_gain: float = _setting(40.0, "weight of the loss on the keypoints' heatmaps")
    presence_gain: float = _setting(1.0, "weight of the loss on whether each keypoint is present")

    mixup: float = _setting(0.0, "probability that an input is a blend of two images", 0, 1)
    bfloat16: bool = _setting(False, "use mixed precision on a CPU that has bfloat16", flag=True)

    balancer: str = _setting(
        "fixed", "how the tasks' losses are combined: fixed, uncertainty, pcgrad or a plugin's balancer", flag=True
    )
    clip_norm: float = _setting(10.0, "clip the gradient to this norm; 0 is off")
    stretch: bool = _setting(False, "stretch images to the input instead of letterboxing them", flag=True)
    refit: bool = _setting(True, "refit a copied head to its labels, such as anchors that fit them badly", flag=True)
    forget: bool = _setting(False, "let a head lose the classes that no dataset of the run labels", flag=True)
    max_detections: int = _setting(300, "the most detections that a task keeps in a validation image", 1, flag=True)

    teacher_gain: float = _setting(1.0, "weight of the loss against a teacher's outputs")
    kept_lr_factor: float = _setting(
        0.6, "the learning rate of layers that learn from their own starting weights, as a fraction of the trunk's"
    )
    epoch_steps: int = _setting(0, "steps in an epoch; 0 is one pass over the training images", flag=True)

    attribute_gain: float = _setting(8.0, "weight of the loss on objects' attributes")
    angle_gain: float = _setting(1.0, "weight of the loss on the angles of oriented boxes")
    region_gain: float = _setting(100.0, "weight of the loss on semantic regions")
    region_lr_factor: float = _setting(10.0, "the learning rate of a new [semantic] head, as a multiple of lr")

    classify_gain: float = _setting(20.0, "weight of the loss on a whole image's class")
    keypoint_lr_factor: float = _setting(
        3.0, "the learning rate of new keypoints, as a multiple of other new branches' rate"
    )
    diagnose: bool = _setting(False, "measure each task's gradient on the trunk, and report conflicts", flag=True)

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
        for part in ("trunk", "detector"):
            if "none" in self.freeze and part in self.freeze:
                raise UserError(f"freeze takes none or {part}, not both.")

    @property
    def loss_gains(self) -> dict[str, float]:
        """`loss_terms`, as each one's gain by its name."""
        return dict(map(_name_and_gain, self.loss_terms))

    def to_yaml(self) -> str:
        """Text that `--hyp` reads back. `forget` is left out, since it was allowed for one model only."""
        about = {setting.name: setting.metadata["about"] for setting in fields(self)}
        values = {name: value for name, value in asdict(self).items() if name != "forget"}
        return "".join(f"{f'{name}: {show(value)}':<24} # {about[name]}\n" for name, value in values.items())


def new_settings(given: Mapping[str, Any]) -> Settings:
    """Return a new run's settings: those that are given, then their optimizer's defaults, then the others."""
    return Settings(**OPTIMIZER_DEFAULTS.get(Settings(**given).optimizer, {}) | dict(given))


def show(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(value)}]"
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings (docs/reference/settings.md lists the rest, which --hyp sets)")
    for setting in (setting for setting in fields(Settings) if setting.metadata["flag"]):
        form: dict[str, Any] = {"metavar": "N" if setting.type is int else "X" if setting.type is float else "NAME"}
        if setting.type is bool:
            form = {"nargs": "?", "const": "on", "metavar": "on|off"}
        elif setting.name == "freeze":
            form = {"nargs": "+", "action": "extend", "choices": FREEZABLE}
        elif isinstance(setting.default, tuple):
            form |= {"nargs": "+", "action": "extend"}
        about = f"{setting.metadata['about']} (default: {show(setting.default)})".replace("%", "%%")
        group.add_argument(f"--{setting.name.replace('_', '-')}", help=about, **form)


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {setting.name: getattr(arguments, setting.name, None) for setting in fields(Settings)}
    return {name: value for name, value in values.items() if value is not None}


def checked_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Some settings, each in its own type."""
    known = {setting.name: setting for setting in fields(Settings)}
    for name in given:
        if name not in known:
            raise UserError(f"there is no setting '{name}'.{did_you_mean(name, known)}")
    return {name: _checked(known[name], value) for name, value in given.items()}


def read_hyp(path: Path) -> dict[str, Any]:
    from utils.plain_yaml import read_yaml

    entries, values = read_yaml(path).folded(), dict[str, Any]()
    for key, value in entries.items():
        try:
            values |= checked_settings({key.replace("-", "_"): value})
        except UserError as error:
            raise entries.error(key, str(error)) from None
    return values


def _checked(setting: Field[Any], value: Any) -> Any:
    """The value in its setting's type, from that type or from text."""
    if setting.name == "loss_terms" and isinstance(value, Mapping):
        value = [f"{name}={gain}" for name, gain in value.items()]
    if isinstance(setting.default, tuple):
        return tuple(
            _checked_name(setting.name, part) for part in (value if isinstance(value, list | tuple) else [value])
        )
    if setting.type is str:
        return _checked_name(setting.name, value)
    if setting.type is bool:
        if str(value).lower() not in TRUTH:
            raise UserError(f"{setting.name} must be on or off, not '{value}'.")
        return TRUTH[str(value).lower()]
    low, high = setting.metadata["range"]
    number = _number(value, decimal_comma=setting.type is float)
    if not (math.isfinite(number) and low <= number <= high) or (setting.type is int and number != int(number)):
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{setting.name} must be a {'whole ' * (setting.type is int)}number {limits}, not '{value}'.")
    return int(number) if setting.type is int else number


def _checked_name(setting: str, value: object) -> str:
    """Whether a plugin has registered the name is checked when a run starts."""
    if not isinstance(value, str):
        raise UserError(f"{setting} takes names, not {value!r}. Register your own under a name, and give that.")
    name = value.strip().lower()
    if setting in _CHOICES and name not in _CHOICES[setting]:
        *others, last = _CHOICES[setting]
        raise UserError(f"{setting} takes {', '.join(others)} or {last}, not {value}.")
    return "{}={}".format(*_name_and_gain(name)) if setting == "loss_terms" else name


def _name_and_gain(term: str) -> tuple[str, float]:
    name, equals, text = term.partition("=")
    gain = _number(text, decimal_comma=True) if equals else 1.0
    if not 0 <= gain < math.inf:
        raise UserError(f"loss_terms takes NAME or NAME=GAIN, with a gain of at least 0, not '{term}'.")
    return name.strip(), gain


def _number(value: object, decimal_comma: bool) -> float:
    """NaN for what is not one."""
    try:
        return float(str(value).replace(",", ".") if decimal_comma else str(value))
    except ValueError:
        return math.nan
