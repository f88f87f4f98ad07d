"""On a CUDA machine: run the CUDA tests, then race plain PyTorch and Ultralytics on generated data."""

import argparse
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch

from benchmarks.common import describe_machine, run
from benchmarks.race import Race
from models import Darknet
from models.heads.detection.decode_torch import select_batch
from models.heads.predictions import Thresholds
from utils.datasets.generated import TASKS, write_datasets
from utils.devices import parse_devices
from utils.folders import walk_files
from utils.images import is_image, read_image
from utils.inference.backends.torch import TorchBackend
from utils.inference.video.encoding import H264Writer
from utils.tables import format_table
from utils.timing import median_seconds

CFG = "three-scale"


def time_training(arguments: argparse.Namespace) -> None:
    with TemporaryDirectory() as scratch:
        folder = write_datasets(Path(scratch), train=arguments.batch_size * 8, val=2, side=320).parent
        data = [f"{name}={folder / task}" for name, task in zip(("first", "second"), TASKS, strict=True)]
        common = ["--cfg", CFG, "--data", *data, "--device", str(parse_devices(arguments.device)[0])]
        common += ["--batch-size", arguments.batch_size, "--steps", arguments.steps]
        arms = {"plain PyTorch": ["plain"], "multiyolo": ["multiyolo"], "multiyolo --cache": ["multiyolo", "--cache"]}
        outputs = {name: run(["benchmarks/training_speed.py", *arm, *common]).output for name, arm in arms.items()}
    _print_rates("training", {name: float(output.split()[-2]) for name, output in outputs.items()})


def time_inference(arguments: argparse.Namespace) -> None:
    """From uint8 images on the host to detections on the host."""
    (device,), thresholds = parse_devices(arguments.device), Thresholds()
    model = Darknet(CFG, dict(zip(("first", "second"), TASKS.values(), strict=True))).eval()
    backends = {
        "multiyolo": TorchBackend(model, [device]),
        "multiyolo --half": TorchBackend(model, [device], half=True),
    }
    if device.type == "cuda":
        backends["multiyolo --half --compile"] = TorchBackend(model, [device], half=True, compile=True)
    model.to(device)

    @torch.no_grad()
    def plain(images: np.ndarray) -> None:
        for layers in model(torch.from_numpy(images).to(device).permute(0, 3, 1, 2).contiguous() / 255).values():
            for image in torch.cat([layer.flatten(1, 3) for layer in layers], dim=1):
                select_batch(image[None], thresholds)

    for batch in (1, arguments.batch_size):
        images = np.random.default_rng(0).integers(0, 256, (batch, 320, 320, 3), np.uint8)
        jobs = {name: partial(backend.predict, images, model.tasks, thresholds) for name, backend in backends.items()}
        times = median_seconds({"plain PyTorch": partial(plain, images), **jobs}, arguments.steps)
        _print_rates(f"inference, batch {batch}", {name: batch / seconds for name, seconds in times.items()})


def race_ultralytics(arguments: argparse.Namespace) -> None:
    """YOLO11n with each tool's default mixed precision and workers in training, and in float16 on video."""
    with TemporaryDirectory() as scratch:
        folder, batch = Path(scratch), arguments.batch_size
        data = write_datasets(folder / "shapes", train=batch * arguments.steps, val=2, side=arguments.size).parent
        clip = _as_video(data / next(iter(TASKS)), folder / "clip.mp4", arguments.size)
        race = Race(folder, clip, arguments.size, arguments.device, ["torch"])
        half = arguments.device != "cpu"
        race.video(3, {"half": half}, {"quantize": 16 if half else 32, "batch": 16})
        # Long turns, since workers fill their queues while the other tool runs.
        race.training(data / next(iter(TASKS)), batch, 2, 4 * arguments.steps, warm_up=1)


def _as_video(images: Path, path: Path, side: int) -> Path:
    with closing(H264Writer(path, np.zeros((side, side, 3), np.uint8), 25)) as video:
        for number, file in enumerate(filter(is_image, walk_files(images))):
            video.write(read_image(file), number / 25)
    return path


def _print_rates(title: str, rates: dict[str, float]) -> None:
    rows = [[name, rate, f"{rate / rates['plain PyTorch']:.2f}"] for name, rate in rates.items()]
    print("\n" + format_table([title, "images/s", "x plain"], rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="0", help="cpu tries out the timing code and skips the tests")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--size", type=int, default=640, help="of the input in the race with Ultralytics")
    arguments = parser.parse_args()
    if arguments.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device, and PyTorch sees none.")
    print(describe_machine())
    if arguments.device != "cpu":
        print(torch.cuda.get_device_name(parse_devices(arguments.device)[0]))
        print(run(["-m", "pytest", "-q", "tests/test_cuda.py"]).output, flush=True)
    time_training(arguments)
    time_inference(arguments)
    race_ultralytics(arguments)


if __name__ == "__main__":
    main()
