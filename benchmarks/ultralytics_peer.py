"""Ultralytics' side of race.py. It is a process of its own, since importing that package changes torch and OpenCV."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import cv2
import torch

from benchmarks.turns import Turns
from utils.hardware import cpu_count

NETWORK = "yolo11n"
# By back end: the model's file, as Ultralytics names its exports.
FILES = {"torch": f"{NETWORK}.pt", "onnx": f"{NETWORK}.onnx", "openvino": f"{NETWORK}_openvino_model"}
CANDIDATES_PER_FRAME = 30
# From one small frame, batch norm's statistics are so narrow that any other input overflows.
LEAST_FRAMES = 23
SCORE, IOU = 0.25, 0.5


def import_offline(folder: Path) -> Any:
    """With no downloads, installs or usage reports, and with every core, which it would not take by itself."""
    (folder / "Ultralytics").mkdir(exist_ok=True)
    (folder / "Ultralytics/Arial.ttf").touch()
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder), YOLO_VERBOSE="false")
    os.environ.update(OMP_NUM_THREADS=str(cpu_count()), ORT_DISABLE_TELEMETRY="1")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import ultralytics

    ultralytics.utils.torch_utils.NUM_THREADS = cpu_count()
    return ultralytics


def make(ultralytics: Any, arguments: argparse.Namespace) -> None:
    """Random weights, with statistics and class biases that give the video's frames some candidates each."""
    torch.manual_seed(0)
    yolo = ultralytics.YOLO(f"{NETWORK}.yaml")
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
        last = yolo.model.eval()(images)[0][:, 4].flatten().topk(CANDIDATES_PER_FRAME * len(images)).values[-1]
        for output in outputs:
            output.bias[0] = torch.tensor(SCORE).logit() - last.logit()
    yolo.ckpt = {}
    yolo.save(FILES["torch"])
    for backend in arguments.backends:
        if backend != "torch":
            ultralytics.YOLO(FILES["torch"]).export(format=backend, imgsz=arguments.size)


def _spread_frames(path: str) -> Iterator[Any]:
    capture = cv2.VideoCapture(path)
    frames = takewhile(lambda image: image is not None, (capture.read()[1] for _ in count()))
    return islice(frames, 0, None, max(1, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)) // LEAST_FRAMES))


def video(ultralytics: Any, arguments: argparse.Namespace) -> None:
    """A turn is the whole video, to results in memory."""
    turns, model = Turns(), ultralytics.YOLO(FILES[arguments.backends[0]], task="detect")
    options = {"imgsz": arguments.size, "rect": False, "conf": SCORE, "iou": IOU, "device": arguments.device}
    while True:
        counts = [len(result) for result in model.predict(arguments.source, stream=True, **options | arguments.options)]
        Path(f"found-{arguments.backends[0]}.txt").write_text(str(sum(counts)))
        turns.end(len(counts))


def train(ultralytics: Any, arguments: argparse.Namespace) -> None:
    turns, model, steps = Turns(), ultralytics.YOLO(FILES["torch"]), 0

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
    jobs = {job.__name__: job for job in (make, video, train)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("source", help="a video, or a data yaml")
    parser.add_argument("--backends", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=1, help="in a turn")
    parser.add_argument("--options", type=json.loads, default={}, help="more of its keywords, as json")
    arguments = parser.parse_args()
    jobs[arguments.job](import_offline(Path.cwd()), arguments)


if __name__ == "__main__":
    main()
