"""Detectors that other projects build from random weights and export, as the truth for imports.

`python -m tests.oracles FOLDER NAME[+VARIANT] ...` writes FOLDER/NAME[+VARIANT].onnx. It is a process of its own, since
importing Ultralytics changes torch and OpenCV.
"""

import os
import sys
from pathlib import Path

import torch

SIDE = 96
ULTRALYTICS_VARIANTS = {
    "": {"simplify": False},
    "simplified": {"simplify": True},
    "opset11": {"opset": 11, "simplify": False},
    "opset19": {"opset": 19, "simplify": False},
    "dynamic": {"dynamic": True, "simplify": False},
    "batch": {"batch": 2, "simplify": False},
    "half": {"half": True},
    "nms": {"nms": True},
    "end2end": {"nms": False},
}


def calibrate(model, forward, scale=1):
    """Give a random network real batch norm statistics.

    With the default ones it barely depends on its input, and any import would match it.
    """
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.uniform_(0.3, 0.6)
            module.bias.data.normal_(0, 0.3)
        elif isinstance(module, torch.nn.Conv2d) and module.bias is not None:
            module.bias.data.normal_(0, 0.5)
    model.train()
    with torch.no_grad():
        forward(torch.rand(24, 3, SIDE, SIDE) * scale)
    model.eval()


def export_ultralytics(name, variant, path):
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel, PoseModel

    yolo = YOLO(f"{name}.yaml")
    if variant.startswith("classes"):
        model = DetectionModel(f"{name}.yaml", nc=int(variant.removeprefix("classes")), verbose=False)
        model.args, model.task, yolo.model = yolo.model.args, yolo.model.task, model
    if variant == "flat":  # Five points without a visibility.
        model = PoseModel(f"{name}.yaml", nc=2, data_kpt_shape=(5, 2), verbose=False)
        model.args, model.task, yolo.model = yolo.model.args, yolo.model.task, model
    yolo.model.names = {index: f"thing {index}" for index in range(len(yolo.model.names))}
    calibrate(yolo.model, yolo.model)
    options = ULTRALYTICS_VARIANTS.get(variant, {"simplify": False})
    Path(yolo.export(format="onnx", imgsz=SIDE, verbose=False, **options)).rename(path)


def export_yolox(name, variant, path):
    from yolox.config import YoloxConfig

    config = YoloxConfig.get_named_config(name)
    config.num_classes = int(variant.removeprefix("classes")) if variant.startswith("classes") else 80
    model = config.get_model()
    head = model.head

    def forward(images):
        head.training = False  # In training it would ask for labels. Its batch norms still learn.
        return head(model.backbone(images))

    calibrate(model, forward, 255)
    head.decode_in_inference = variant == "decoded"
    options = {"training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": False} if variant == "norms" else {}
    torch.onnx.export(model, (torch.zeros(1, 3, SIDE, SIDE),), path, opset_version=11, dynamo=False, **options)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder))
    (folder / "scratch").mkdir()
    os.chdir(folder / "scratch")  # Ultralytics writes each variant there, under the plain name.
    for model in sys.argv[2:]:
        torch.manual_seed(0)
        name, _, variant = model.partition("+")
        (export_yolox if name.startswith("yolox") else export_ultralytics)(name, variant, folder / f"{model}.onnx")
