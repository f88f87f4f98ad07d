"""Ultralytics' side of race.py. It is a process of its own, since importing that package changes torch and OpenCV."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from itertools import chain, count, islice, repeat, takewhile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import cv2
import torch

from benchmarks.turns import Turns
from utils.hardware import cpu_count

NETWORKS = ("yolo11n", "yolo11n-seg", "yolo11n-pose")
# By back end: a network's file, as Ultralytics names its exports.
FILES = {"torch": "{}.pt", "onnx": "{}.onnx", "openvino": "{}_openvino_model"}
CANDIDATES_PER_FRAME = 30
# From one small frame, batch norm's statistics are so narrow that any other input overflows.
LEAST_FRAMES = 23
SCORE, IOU = 0.25, 0.5


def offline_environment(folder: Path) -> dict[str, str]:
    """With no downloads, installs or usage reports, and with every core, which it would not take by itself."""
    (folder / "Ultralytics").mkdir(exist_ok=True)
    (folder / "Ultralytics/Arial.ttf").touch()
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "ORT_DISABLE_TELEMETRY": "1"}
    return offline | {"YOLO_CONFIG_DIR": str(folder), "YOLO_VERBOSE": "false", "OMP_NUM_THREADS": str(cpu_count())}


def import_offline(folder: Path) -> Any:
    os.environ.update(offline_environment(folder))
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import ultralytics.data

    ultralytics.settings.update(mlflow=False)  # It would log to any tracker that is installed.
    ultralytics.utils.torch_utils.NUM_THREADS = cpu_count()
    return ultralytics


def make(ultralytics: Any, arguments: argparse.Namespace) -> None:
    for network in arguments.networks:
        _make(ultralytics, network, arguments)


def _make(ultralytics: Any, network: str, arguments: argparse.Namespace) -> None:
    """Random weights, with statistics and class biases that give the video's frames some candidates each."""
    torch.manual_seed(0)
    yolo = ultralytics.YOLO(f"{network}.yaml")
    fit = ultralytics.data.augment.LetterBox(arguments.size)
    frames = [fit(image=image) for image in _spread_frames(arguments.source)]
    images = torch.stack([torch.from_numpy(frame) for frame in frames]).permute(0, 3, 1, 2).flip(1) / 255
    norms = [module for module in yolo.model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    outputs = [tower[-1] for tower in yolo.model.model[-1].cv3]
    with torch.no_grad():
        for norm in norms:
            norm.weight.uniform_(0.3, 0.6), norm.bias.normal_(0, 0.3)
            norm.momentum = 1.0
        yolo.model.train()(images)
        for norm in norms:
            norm.momentum = 0.03
        # One class alone, since Ultralytics keeps a box's best class and multiyolo each one that passes.
        for output in outputs:
            output.weight[0] *= 10
            output.bias[0] = 0
        rows = yolo.model.eval()(images)[0]
        rows = rows[0] if isinstance(rows, tuple) else rows  # A segmentation model adds its prototypes.
        last = rows[:, 4].flatten().topk(CANDIDATES_PER_FRAME * len(images)).values[-1]
        for output in outputs:
            output.bias[0] = torch.tensor(SCORE).logit() - last.logit()
    yolo.ckpt = {}
    yolo.save(checkpoint := FILES["torch"].format(network))
    for backend in arguments.backends:
        if backend != "torch":
            ultralytics.YOLO(checkpoint).export(format=backend, imgsz=arguments.size)


def _frames(path: str) -> Iterator[Any]:
    capture = cv2.VideoCapture(path)
    return takewhile(lambda image: image is not None, (capture.read()[1] for _ in count()))


def _spread_frames(path: str) -> Iterator[Any]:
    length = int(cv2.VideoCapture(path).get(cv2.CAP_PROP_FRAME_COUNT))
    return islice(_frames(path), 0, None, max(1, length // LEAST_FRAMES))


def _predict_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {"imgsz": arguments.size, "rect": False, "conf": SCORE, "iou": IOU, "device": arguments.device}
    return options | arguments.options


def video(ultralytics: Any, arguments: argparse.Namespace) -> None:
    """A turn is the whole video, to results in memory."""
    turns, model = Turns(), ultralytics.YOLO(FILES[arguments.backends[0]].format(NETWORKS[0]), task="detect")
    while True:
        counts = [len(result) for result in model.predict(arguments.source, stream=True, **_predict_options(arguments))]
        Path(f"found-{arguments.name}.txt").write_text(str(sum(counts)))
        turns.end(len(counts))


def tasks(ultralytics: Any, arguments: argparse.Namespace) -> None:
    """A turn is the whole video. Each frame is decoded once, and goes through the three models' predictors."""
    turns, file, models = Turns(), FILES[arguments.backends[0]], []
    for network, task in zip(NETWORKS, ("detect", "segment", "pose"), strict=True):
        models.append(model := ultralytics.YOLO(file.format(network), task=task))
        model.predict(next(_frames(arguments.source)), **_predict_options(arguments))  # It sets its predictor up.
    while True:
        counts = [sum(len(model.predictor(frame)[0]) for model in models) for frame in _frames(arguments.source)]
        Path(f"found-{arguments.name}.txt").write_text(str(sum(counts)))
        turns.end(len(counts))


def load(ultralytics: Any, arguments: argparse.Namespace) -> None:
    """A turn is some batches, as one worker makes them."""
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    turns, data = Turns(), ultralytics.data.utils.check_det_dataset(arguments.source)
    settings = ultralytics.cfg.get_cfg(overrides={"imgsz": arguments.size, **arguments.options})
    dataset = ultralytics.data.build_yolo_dataset(settings, data["train"], settings.batch, data)
    batches = chain.from_iterable(repeat(ultralytics.data.build_dataloader(dataset, settings.batch, workers=0)))
    while True:
        turns.end(sum(len(batch["img"]) for batch in islice(batches, arguments.steps)))


def train(ultralytics: Any, arguments: argparse.Namespace) -> None:
    turns, model, steps = Turns(), ultralytics.YOLO(FILES["torch"].format(NETWORKS[0])), 0

    def after_step(trainer: Any) -> None:
        nonlocal steps
        steps += 1
        if steps % arguments.steps == 0:
            if trainer.device.type == "cuda":
                torch.cuda.synchronize()
            turns.end(arguments.steps * trainer.batch_size)

    model.add_callback("on_train_batch_end", after_step)
    quiet = {"val": False, "plots": False, "save": False, "deterministic": False, "project": os.getcwd()}
    model.train(data=arguments.source, imgsz=arguments.size, device=arguments.device, **quiet | arguments.options)


def main() -> None:
    jobs = {job.__name__: job for job in (make, video, tasks, train, load)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("source", help="a video, or a data yaml")
    parser.add_argument("--backends", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS[:1], help="to make")
    parser.add_argument("--name", help="of the runner, for the file that holds its number of detections")
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=1, help="in a turn")
    parser.add_argument("--options", type=json.loads, default={}, help="more of its keywords, as json")
    arguments = parser.parse_args()
    jobs[arguments.job](import_offline(Path.cwd()), arguments)


if __name__ == "__main__":
    main()
