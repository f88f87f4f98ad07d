"""Several heads against separate models, merged datasets and full labels.

Every arm is a train.py run with the same settings, and is scored with its last weights, so the validation images
choose nothing. Learning rates are train.py's defaults, or those in --hyp. Finished runs in --out are reused.
"""

import argparse
import json
import math
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import describe_machine, median_seconds, run
from models.charts import save
from models.errors import UserError
from models.surgery.costs import describe_parts
from models.weights.loading import load_model
from utils.cli import run_command
from utils.datasets.formats.attribute_table import read_table
from utils.hardware import cpu_count
from utils.images import read_image
from utils.inference.detector import Detector
from utils.metrics.scores import score_classes
from utils.tables import format_table
from utils.training.settings import Settings, read_hyp

# Each arm's models, each model's tasks, and each task's training and validation files.
FIRST, LAST = ("first10_train.json", "first10_val.json"), ("last10_train.json", "last10_val.json")
VOC_ARMS = {
    "multi-head": [{"first10": FIRST, "last10": LAST}],
    "separate": [{"first10": FIRST}, {"last10": LAST}],
    "merged": [{"merged": ("merged_train.json", "val.json")}],
    "fully labelled": [{"full": ("full_train.json", "val.json")}],
}
UNLIKE = ("aquarium", "chess", "bccd")
VOC_SEEDS, UNLIKE_SEEDS = (0, 1), (0, 1, 2)  # The unlike datasets are small, so their seeds differ more.
# Yolo-Fastest's whole trunk; before its pooling block; the end of stride 16.
FORKS = ("115", "108", "80")


class Job(NamedTuple):
    name: str
    tasks: dict[str, object]
    flags: tuple[str, ...]


class Outcome(NamedTuple):
    """(AP50, AP) by task; (accuracy, macro-F1) for a classifier. Those of any masks or keypoints follow."""

    scores: dict[str, tuple[float, float]]
    cpu_minutes: float


def claim(arguments: argparse.Namespace, job: Job) -> None:
    """Note what a run is made from, so that it is never reused for other data or settings."""
    path, hyp = arguments.out / f"{job.name}.recipe", read_hyp(arguments.hyp) if arguments.hyp else {}
    rates = {"lr": Settings.lr, "trunk_lr_factor": Settings.trunk_lr_factor}
    recipe = json.dumps([str(arguments.weights), job.tasks, job.flags, rates | hyp], sort_keys=True)
    if path.exists() and path.read_text() != recipe:
        raise UserError(f"{arguments.out} holds {job.name} with other data or settings. Choose another --out.")
    path.write_text(recipe)


def threads_per_process(cores: int, jobs: int, device: str) -> int:
    """Each job starts a process per device, and more threads than cores slow them all several times over."""
    return max(cores // (jobs * len(device.split(","))), 1)


def train(arguments: argparse.Namespace, job: Job) -> Outcome:
    claim(arguments, job)
    folder, record = arguments.out / job.name, arguments.out / f"{job.name}.json"
    if not record.exists():
        data = arguments.out / f"{job.name}.yaml"
        data.write_text(json.dumps({"tasks": job.tasks}))
        start = ["--weights", arguments.weights, "--data", data, *job.flags, "--val-every", 1000, "--cache"]
        start += ["--hyp", arguments.hyp.resolve(), "--out"] if arguments.hyp else ["--out"]
        flags = ["--resume"] if (folder / "last.pt").exists() else start
        threads = str(threads_per_process(cpu_count(), arguments.jobs, arguments.device))
        finished = run(["train.py", "--device", arguments.device, *flags, folder], OMP_NUM_THREADS=threads)
        header, *_, last = (line.split(",") for line in (folder / "metrics.csv").read_text().splitlines())
        row = dict(zip(header, last, strict=True))
        keys = ("AP50", "AP", "accuracy", "F1", "mask_AP50", "mask_AP", "keypoint_AP50", "keypoint_AP")
        scores = {task: [float(row[f"{task}/{key}"]) for key in keys if f"{task}/{key}" in row] for task in job.tasks}
        record.write_text(json.dumps([scores, finished.cpu_seconds / 60]))
        print(f"{job.name}: {scores}", flush=True)
    return Outcome(*json.loads(record.read_text()))


def voc_jobs(arguments: argparse.Namespace, seeds: Sequence[int]) -> dict[tuple[str, int], list[Job]]:
    folder = arguments.data / "voc"
    recipe = ("--img-size", str(arguments.voc_size), "--epochs", str(arguments.voc_epochs), "--fresh-classes")

    def job(tasks: dict[str, tuple[str, str]], seed: int) -> Job:
        paths = {task: {"train": str(folder / train), "val": str(folder / val)} for task, (train, val) in tasks.items()}
        return Job(f"{'+'.join(tasks)}-seed{seed}", dict(paths), (*recipe, "--seed", str(seed)))

    return {(arm, seed): [job(tasks, seed) for tasks in models] for seed in seeds for arm, models in VOC_ARMS.items()}


def over_seeds(scores: Sequence[Sequence[float]]) -> tuple[float, float, str]:
    """From each seed's (AP50, AP): their means, and the AP50s as text."""
    ap50, ap = np.mean(scores, axis=0)
    return float(ap50), float(ap), " / ".join(f"{pair[0]:.1f}" for pair in scores)


def report_voc(arguments: argparse.Namespace, pool: ThreadPoolExecutor) -> None:
    arms, seeds = [arm for arm in VOC_ARMS if arm in arguments.arms], arguments.seeds or VOC_SEEDS
    jobs = {key: models for key, models in voc_jobs(arguments, seeds).items() if key[0] in arms}
    runs = {key: [pool.submit(train, arguments, job) for job in models] for key, models in jobs.items()}
    rows, means = [], {}
    for arm in arms:
        by_seed = [[future.result() for future in runs[arm, seed]] for seed in seeds]
        # Both tasks have ten classes, so their mean is the mean over all twenty.
        pairs = [[pair for outcome in outcomes for pair in outcome.scores.values()] for outcomes in by_seed]
        scores = over_seeds([np.mean(seed_pairs, 0) for seed_pairs in pairs])
        minutes = float(np.mean([sum(outcome.cpu_minutes for outcome in outcomes) for outcomes in by_seed]))
        means[arm] = scores[0]
        rows.append([arm, *scores, minutes])
    print("\nA. VOC first10 + last10\n" + format_table(["arm", "AP50", "AP", "AP50 by seed", "CPU minutes"], rows))

    figure = Figure((6, 2.2), layout="constrained")
    axes = figure.subplots()
    colours = [{"multi-head": "C0", "fully labelled": "grey"}.get(arm, "silver") for arm in means]
    bars = axes.barh(list(means), list(means.values()), color=colours)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set(xlabel="AP50 on VOC, from two datasets of ten classes each", xlim=(0, max(means.values()) * 1.1))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    save(figure, arguments.out / "accuracy.png")


def size_and_epochs(arguments: argparse.Namespace) -> tuple[str, ...]:
    return ("--img-size", str(arguments.img_size), "--epochs", str(arguments.epochs))


def unlike_job(arguments: argparse.Namespace, tasks: Sequence[str], seed: int) -> Job:
    folders: dict[str, object] = {task: str(arguments.data / task) for task in tasks}
    return Job(f"{'+'.join(tasks)}-seed{seed}", folders, (*size_and_epochs(arguments), "--seed", str(seed)))


def report_unlike(arguments: argparse.Namespace, pool: ThreadPoolExecutor) -> None:
    seeds, groups = arguments.seeds or UNLIKE_SEEDS, [UNLIKE, *((task,) for task in UNLIKE)]
    runs = {tasks: [pool.submit(train, arguments, unlike_job(arguments, tasks, n)) for n in seeds] for tasks in groups}
    outcomes = {tasks: [future.result() for future in futures] for tasks, futures in runs.items()}
    rows = []
    for task in UNLIKE:
        for arm, tasks in (("multi-head", UNLIKE), ("separate", (task,))):
            rows.append([task, arm, *over_seeds([outcome.scores[task] for outcome in outcomes[tasks]])])
    print("\nB. Unlike datasets\n" + format_table(["task", "arm", "AP50", "AP", "AP50 by seed"], rows))
    together, *apart = (np.mean([outcome.cpu_minutes for outcome in group]) for group in outcomes.values())
    print(f"CPU minutes: {together:.1f} against {sum(apart):.1f}")

    jobs = [unlike_job(arguments, tasks, seeds[0]) for tasks in groups]
    image = min((arguments.data / "aquarium/valid/images").iterdir())
    for backend in ("torch", "onnx"):
        detectors = [Detector(arguments.out / job.name / "last.pt", backend=backend, device="cpu") for job in jobs]
        pixels = read_image(image)
        times = median_seconds({str(n): partial(detector, pixels) for n, detector in enumerate(detectors)})
        shared, separate = times.pop("0") * 1000, sum(times.values()) * 1000
        print(f"Inference, {backend}: {shared:.1f} ms against {separate:.1f} ms = {shared / separate:.2f} x")


def report_added_head(arguments: argparse.Namespace, pool: ThreadPoolExecutor) -> None:
    tasks: dict[str, object] = {"aquarium": str(arguments.data / "aquarium")}
    frozen = (*size_and_epochs(arguments), "--keep-base", "coco", "--freeze", "trunk", "--branch-at")
    jobs = [Job(f"branch-at-{fork}", tasks, (*frozen, fork)) for fork in arguments.forks]
    jobs.append(unlike_job(arguments, ["aquarium"], 0))
    outcomes = list(pool.map(partial(train, arguments), jobs))

    images = [read_image(path) for path in sorted((arguments.data / "voc/images").iterdir())[:20]]
    files = {"base": arguments.weights} | {job.name: arguments.out / job.name / "last.pt" for job in jobs}
    options: dict[str, Any] = {"device": "cpu", "img_size": arguments.img_size}
    detectors = {name: Detector(file, backend="onnx", **options) for name, file in files.items()}
    times = median_seconds({name: partial(detector, images[0]) for name, detector in detectors.items()})

    def coco(name: str, task: str) -> list[object]:
        results = Detector(files[name], tasks=[task], conf_thres=0.01, backend="torch", **options)(list(images))
        return [tuple(detection)[1:] for result in results for detection in result.detections]

    def flops(name: str) -> float:
        model = load_model(files[name])
        return sum(part.flops for part in describe_parts(model)) / math.prod(model.graph.size)

    rows = []
    for job, outcome in zip(jobs, outcomes, strict=True):
        is_added = job is not jobs[-1]  # The last is a second model, which runs beside the first.
        kept = ("identical" if coco(job.name, "coco") == coco("base", "default") else "CHANGED") if is_added else "-"
        ratios = (flops(job.name) / flops("base"), times[job.name] / times["base"])
        costs = (f"{ratio + (not is_added):.2f} x" for ratio in ratios)
        rows.append([job.name, *outcome.scores["aquarium"], *costs, kept, outcome.cpu_minutes])
    header = ["run", "AP50", "AP", "FLOPs", "latency", "COCO detections", "CPU minutes"]
    print("\nC. An aquarium head on COCO's trunk\n" + format_table(header, rows))


def report_attributes(arguments: argparse.Namespace, pool: ThreadPoolExecutor) -> None:
    (detection,) = voc_jobs(arguments, [0])["multi-head", 0]
    paths = {split: arguments.data / f"voc/attributes_{split}.csv" for split in ("train", "val")}
    train_table, val_table = map(read_table, paths.values())
    tasks = {column: {split: str(path) for split, path in paths.items()} for column in train_table.columns}
    scores = train(
        arguments, Job("attributes", {**detection.tasks, **tasks}, (*detection.flags, "--epochs", "4"))
    ).scores
    guessing = []
    for column in tasks:
        trained, truths = ([row[t.header.index(column)] for _, row in t.rows] for t in (train_table, val_table))
        names = [name for name, _ in Counter(filter(None, trained + truths)).most_common()]
        guesses = [names.index(Counter(filter(None, trained)).most_common(1)[0][0])] * len(truths)
        guessing.append(list(score_classes(list(map(names.index, truths)), guesses, names).overall.values()))
    rows = [
        ["[classify] heads", *np.mean([scores[task] for task in tasks], axis=0)],
        ["commonest value", *np.mean(guessing, axis=0)],
    ]
    print(f"\nD. {len(tasks)} attributes\n" + format_table(["", "accuracy", "macro-F1"], rows))
    print(f"Detection beside them: AP50 {np.mean([scores[task][0] for task in detection.tasks]):.1f}")


PARTS = {"A": report_voc, "B": report_unlike, "C": report_added_head, "D": report_attributes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with voc, aquarium, chess and bccd")
    parser.add_argument(
        "--weights", help="default: the Darknet pair in ../darknet/models beside the data, or the zoo's"
    )
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=["A", "B"], help="C adds a head; D trains attributes"
    )
    parser.add_argument("--hyp", type=Path, help="settings to try in place of the defaults")
    parser.add_argument("--arms", nargs="+", choices=VOC_ARMS, default=list(VOC_ARMS), help="for A")
    parser.add_argument("--seeds", nargs="+", type=int, help="default: 0 1 for A, and 0 1 2 for B")
    parser.add_argument("--voc-size", type=int, default=224, help="for A and D")
    parser.add_argument("--voc-epochs", type=int, default=8, help="for A")
    parser.add_argument("--forks", nargs="+", default=FORKS, help="for C: values of --branch-at")
    parser.add_argument("--img-size", type=int, default=320, help="for B and C")
    parser.add_argument("--epochs", type=int, default=12, help="for B and C")
    parser.add_argument("--jobs", type=int, default=min(cpu_count(), 4), help="runs at a time")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    arguments = parser.parse_args()
    arguments.data, arguments.out = arguments.data.resolve(), arguments.out.resolve()
    weights = Path(arguments.weights or arguments.data.parent / "darknet/models/yolo-fastest-1.1.weights")
    arguments.weights = weights.resolve() if weights.exists() else arguments.weights or "yolo-fastest-1.1"
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for part in arguments.parts:
            PARTS[part](arguments, pool)


if __name__ == "__main__":
    sys.exit(run_command(main))
