"""HOTA of detect.py --track, and what tracking costs, beside the `trackers` package at its own defaults."""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import trackers
from trackers.eval import box_iou, compute_hota_metrics, compute_identity_metrics

from benchmarks.common import PEAK_MEMORY, describe_machine, run
from models.structures.instances import Detection
from utils.inference.detector import Detector
from utils.inference.pipeline import warm_up
from utils.inference.results import Result
from utils.inference.sources import find_sources
from utils.inference.tracking.counting import Counter
from utils.tables import format_table

PEERS = {"ByteTrack": trackers.ByteTrackTracker, "OC-SORT": trackers.OCSORTTracker}


def score(truth: np.ndarray, tracked: np.ndarray) -> tuple[float, float]:
    """HOTA and IDF1 from MOTChallenge's rows of frame, id, left, top, width and height, which count from 1."""
    frames = range(1, int(truth[:, 0].max()) + 1)
    pairs = [(truth[truth[:, 0] == frame], tracked[tracked[:, 0] == frame]) for frame in frames]
    ids = [[pair[side][:, 1].astype(int) for pair in pairs] for side in (0, 1)]
    overlaps = [box_iou(labels[:, 2:6], boxes[:, 2:6], box_format="xywh") for labels, boxes in pairs]
    hota, identity = (measure(ids[0], ids[1], overlaps) for measure in (compute_hota_metrics, compute_identity_metrics))
    return 100 * float(hota["HOTA"]), 100 * float(identity["IDF1"])


def middle_counter(video: Path) -> Counter:
    """Make a counter for the picture's upright middle line and its right half."""
    height, width = next(find_sources([str(video)])[0].frames()).bgr.shape[:2]
    line = [width / 2, 0, width / 2, height]
    return Counter([line], [[*line, width, height, width, 0]])


def count(results: Iterable[Result], video: Path) -> list[float]:
    """Return the crossings, the visits and their seconds, as `middle_counter` counts them."""
    counter = middle_counter(video)
    for result in results:
        counter.update(result)
    counter.finish()
    return [counter.crossings.total(), counter.visits.total(), round(sum(counter.dwell.values()))]


def labelled_results(rows: np.ndarray, video: Path) -> Iterator[Result]:
    """Turn a video's MOTChallenge rows into a tracked result for each frame."""
    (source,) = find_sources([str(video)])
    height, width = next(source.frames()).bgr.shape[:2]
    for frame in np.unique(rows[:, 0]):
        detections = [
            Detection("", "", 1, (left - 1, top - 1, left - 1 + across, top - 1 + down), 0, track=track)
            for _, track, left, top, across, down in rows[rows[:, 0] == frame, :6].tolist()
        ]
        yield Result(width, height, detections, {}, time=frame / source.fps)


def peer_tracks(detector: Detector, video: Path) -> Iterator[tuple[str, np.ndarray]]:
    (source,), frames = find_sources([str(video)]), [result.to_supervision() for result in detector.stream(video)]
    for name, kind in PEERS.items():
        tracker, rows = kind(frame_rate=source.fps), []
        for frame, detections in enumerate(map(tracker.update, frames), start=1):
            for (x1, y1, x2, y2), track in zip(detections.xyxy, np.asarray(detections.tracker_id), strict=True):
                if track >= 0:
                    rows.append((frame, track, x1 + 1, y1 + 1, x2 - x1, y2 - y1))
        yield name, np.array(rows)


def accuracy(arguments: argparse.Namespace) -> str:
    sequences, scores = sorted((arguments.data / "tracking").iterdir()), defaultdict(list)
    counts = defaultdict(list)
    options = {"names": arguments.names, "classes": "person", "backend": arguments.backend, "frames": 10_000}
    detector = Detector(arguments.weights, track=True, **options)
    low = Detector(arguments.weights, conf_thres=0.1, **options)
    for sequence in sequences:
        truth = np.loadtxt(sequence / "gt.txt", delimiter=",")
        with TemporaryDirectory() as out:
            (file,) = detector.save(sequence / "video.mp4", out, save_mot=True, no_draw=True).glob("mot/*/*.txt")
            tracks = {"--track": np.loadtxt(file, delimiter=",")} | dict(peer_tracks(low, sequence / "video.mp4"))
        labelled = labelled_results(truth[truth[:, 6] != 0], sequence / "video.mp4")
        for name, results in (("labels", labelled), ("--track", detector.stream(sequence / "video.mp4"))):
            counts[name].append(" / ".join(map(str, count(results, sequence / "video.mp4"))))
        for name, tracked in tracks.items():
            scores[name].append(score(truth[truth[:, 6] != 0], tracked))
    rows = [
        [name, *(f"{hota:.1f} / {idf1:.1f}" for hota, idf1 in values), statistics.mean(hota for hota, _ in values)]
        for name, values in scores.items()
    ]
    names, counted = [sequence.name for sequence in sequences], [[name, *values] for name, values in counts.items()]
    tables = (["HOTA / IDF1", *names, "mean HOTA"], rows), (["crossings / visits / seconds", *names], counted)
    return "\n\n".join(format_table(*table) for table in tables)


def cost(arguments: argparse.Namespace) -> str:
    def seconds(video: Path, track: bool) -> float:
        detector.track, started = track, time.perf_counter()
        frames = sum(bool(json.dumps(result.to_json())) for result in detector.stream(video))
        return (time.perf_counter() - started) / frames

    detector, rows = Detector(arguments.weights, names=arguments.names, backend=arguments.backend, frames=10_000), []
    videos = sorted(arguments.data.glob("tracking/*/video.mp4"))
    warm_up(detector)
    for video in videos:
        turns = np.array([[seconds(video, track) for track in (False, True)] for _ in range(arguments.rounds)])
        # Neighbouring turns share the machine's load, so their ratio is steadier than either.
        lost = 1 - np.median(turns[:, 0] / turns[:, 1])
        rows.append([video.parent.name, *(1 / np.median(turns, axis=0)).tolist(), f"{lost:.0%}"])
    return format_table(["frames/s", "plain", "--track", "lost"], rows)


def memory(arguments: argparse.Namespace) -> str:
    """The peak so far, as one video plays again and again into one tracker and counter."""
    code = f"""import sys, multiyolo
detector = multiyolo.Detector(sys.argv[1], names=sys.argv[2] or None, backend="{arguments.backend}", img_size=256)
tracker, counter = multiyolo.Tracker(detector), multiyolo.Counter(["400,0,400,600"], ["0,0,400,0,400,600"])
from multiyolo.utils.inference.sources import find_sources
for _ in range(5):
    for frame in find_sources([sys.argv[3]])[0].frames():
        counter.update(result := tracker(frame.bgr, bgr=True))
    print(f"After {{result.frame + 1}} frames: {{{PEAK_MEMORY.replace('"', "'")}:.0f}} MB")"""
    return run(
        ["-c", code, arguments.weights, arguments.names or "", arguments.data / "tracking/PETS09-S2L1/video.mp4"]
    ).output


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, cost, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve(), help="see docs/benchmarks.md")
    parser.add_argument("--weights", default="yolox-nano")
    parser.add_argument("--names")
    parser.add_argument("--backend", default="openvino")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    print(describe_machine())
    for part in given.parts:
        print(parts[part](given), end="\n\n", flush=True)
