"""What int8 and bfloat16 cost in AP on VOC, and what they gain on video."""

import argparse
import logging
import statistics
import sys
import time
from collections import deque
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.common import describe_machine
from benchmarks.turns import paired_ratio
from models import load_model
from models.weights.onnx_export import export_onnx
from models.weights.quantisation import quantise
from utils.datasets.dataset import Datasets
from utils.evaluation.class_matching import score_detector
from utils.inference.backends.onnx import openvino_has_bfloat16
from utils.inference.detector import Detector
from utils.inference.pipeline import warm_up
from utils.int8_export import calibration_inputs
from utils.tables import format_table

FRAMES = 120


def frames_per_second(detector: Detector, video: Path) -> float:
    started = time.perf_counter()
    deque(islice(detector.stream(video), FRAMES), maxlen=0)
    return FRAMES / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with video/people.mp4 and voc")
    parser.add_argument("--weights", default="yolox-nano")
    parser.add_argument("--names", help="COCO's, with VOC's spelling of its classes")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    model, voc = load_model(arguments.weights, names=arguments.names), arguments.data / "voc"
    training, data = Datasets([voc / "merged_train.json"]), Datasets([voc / "val.json"], training=False).checked()
    with TemporaryDirectory() as scratch:
        exact, quantised = Path(scratch, "float32.onnx"), Path(scratch, "int8.onnx")
        export_onnx(model, exact)
        quantise(exact, quantised, calibration_inputs(training.checked().train, model.description.preprocessing))
        arms = {"float32": (exact, False), "int8": (quantised, False)}
        if openvino_has_bfloat16():
            arms["bfloat16"] = (exact, True)
        scores = {
            name: score_detector(Detector(file, backend="openvino", bfloat16=on), data)[0][data.tasks[0].name]
            for name, (file, on) in arms.items()
        }
        detectors = [Detector(file, backend="openvino", bfloat16=on, frames=10_000) for file, on in arms.values()]
    for detector in detectors:
        warm_up(detector)
    video = arguments.data / "video/people.mp4"
    turns = [[frames_per_second(detector, video) for detector in detectors] for _ in range(arguments.rounds)]
    speeds = list(zip(*turns, strict=True))
    rows = []
    for name, rates in zip(arms, speeds, strict=True):
        precisions = (f"{value:.2f}" for value in scores[name].values())
        rows.append([name, *precisions, statistics.median(rates), paired_ratio(rates, speeds[0])])
    print(describe_machine())
    print(format_table(["OpenVINO", "AP50", "AP", "frames/s", "ratio"], rows))


if __name__ == "__main__":
    main()
