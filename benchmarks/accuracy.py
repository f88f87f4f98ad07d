"""Several heads against separate models, merged datasets and full labels. Each part is an ablation."""

import argparse
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from benchmarks.common import absolute, add_study_flags, describe_machine, run_study, tasks_yaml
from utils.cli import run_command
from utils.datasets.formats.attribute_table import read_table
from utils.inference.detector import Detector
from utils.metrics.scores import score_classes
from utils.tables import format_table

# Each arm's tasks, and the stems of each task's training and validation files.
HALVES = {"first10": ("first10_train", "first10_val"), "last10": ("last10_train", "last10_val")}
VOC_ARMS = {
    "separate": HALVES,
    "multi-head": HALVES,
    "merged": {"voc": ("merged_train", "val")},
    "fully labelled": {"voc": ("full_train", "val")},
}
UNLIKE = ("aquarium", "chess", "bccd")


def voc_tasks(arguments: argparse.Namespace, stems: dict[str, tuple[str, str]]) -> dict[str, object]:
    folder = arguments.data / "voc"
    return {
        task: {"train": folder / f"{train}.json", "val": folder / f"{val}.json"} for task, (train, val) in stems.items()
    }


def compare_voc(arguments: argparse.Namespace) -> None:
    """Both halves have ten classes, so every arm's mean is over all twenty."""
    arms = {
        arm: {
            "data": tasks_yaml(arguments.out / f"{arm}.yaml", voc_tasks(arguments, VOC_ARMS[arm])),
            "each_task_alone": arm == "separate",
        }
        for arm in arguments.arms
    }
    recipe = {"img_size": arguments.voc_size, "epochs": arguments.voc_epochs, "fresh_classes": True}
    run_study(arguments, "voc", **recipe, branch_at=arguments.branch_at, seeds=[0, 1], arms=arms)


def compare_unlike(arguments: argparse.Namespace) -> None:
    """These datasets are small, so their seeds differ more."""
    data = {task: arguments.data / task for task in UNLIKE}
    arms = {"separate": {"each_task_alone": True}, "multi-head": {}}
    recipe = {"img_size": arguments.img_size, "epochs": arguments.epochs}
    run_study(arguments, "unlike", **recipe, data=data, seeds=[0, 1, 2], arms=arms)


def compare_forks(arguments: argparse.Namespace) -> None:
    """An aquarium head on COCO's frozen trunk, against a second model that would run beside COCO's."""
    added = {
        f"branch at {fork}": {"keep_base": "coco", "freeze": "trunk", "branch_at": fork} for fork in arguments.forks
    }
    recipe = {"img_size": arguments.img_size, "epochs": arguments.epochs, "data": arguments.data / "aquarium"}
    results = run_study(arguments, "forks", **recipe, arms={"second model": {}} | added)
    images: list[Any] = sorted((arguments.data / "voc/images").iterdir())[:20]

    def coco(weights: str | Path, **options: Any) -> list[object]:
        detector = Detector(weights, conf_thres=0.01, backend="torch", img_size=arguments.img_size, **options)
        return [tuple(detection)[1:] for result in detector(images) for detection in result.detections]

    before = coco(arguments.weights, names=arguments.names)
    for arm in added:
        is_same = coco(results[arm].checkpoints[0][0], tasks="coco") == before
        print(f"{arm}: COCO's detections are {'identical' if is_same else 'CHANGED'}")


def compare_attributes(arguments: argparse.Namespace) -> None:
    """VOC's two detection heads with and without a classifier for each of 20 attributes, and against guessing."""
    paths = {split: arguments.data / f"voc/attributes_{split}.csv" for split in ("train", "val")}
    train_table, val_table = map(read_table, paths.values())
    detection, classifiers = voc_tasks(arguments, HALVES), dict.fromkeys(train_table.columns, paths)
    tasks = {"detection": detection, "with classifiers": detection | classifiers}
    arms = {arm: {"data": tasks_yaml(arguments.out / f"{arm}.yaml", of_arm)} for arm, of_arm in tasks.items()}
    recipe = {"img_size": arguments.voc_size, "epochs": 4, "fresh_classes": True}
    results = run_study(arguments, "attributes", **recipe, scores=[f"{task}/AP50" for task in HALVES], arms=arms)
    guessing = []
    for column in classifiers:
        trained, truths = ([row[t.header.index(column)] for _, row in t.rows] for t in (train_table, val_table))
        names = [name for name, _ in Counter(filter(None, trained + truths)).most_common()]
        guesses = [names.index(Counter(filter(None, trained)).most_common(1)[0][0])] * len(truths)
        guessing.append(list(score_classes(list(map(names.index, truths)), guesses, names).overall.values()))
    scores = results["with classifiers"].scores
    learnt = [np.mean([scores[f"{task}/{name}"] for task in classifiers]) for name in ("accuracy", "F1")]
    rows = [["[classify] heads", *learnt], ["commonest value", *np.mean(guessing, axis=0)]]
    print(format_table([f"{len(classifiers)} attributes", "accuracy", "macro-F1"], rows))


PARTS = {"A": compare_voc, "B": compare_unlike, "C": compare_forks, "D": compare_attributes}


def benchmark(arguments: argparse.Namespace) -> None:
    print(describe_machine())
    for part in arguments.parts:
        PARTS[part](arguments)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=absolute, help="a folder with voc, aquarium, chess and bccd")
    about = "A is VOC; B is three unlike datasets; C adds a head; D trains classifiers"
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["A", "B"], help=about)
    parser.add_argument("--arms", nargs="+", choices=VOC_ARMS, default=list(VOC_ARMS), help="for A")
    parser.add_argument("--branch-at", metavar="LAYER", help="for A")
    parser.add_argument("--voc-size", type=int, default=224, help="for A and D")
    parser.add_argument("--voc-epochs", type=int, default=8, help="for A")
    parser.add_argument(
        "--forks", nargs="+", default=["p5", "stride32", "stride8"], help="for C: values of --branch-at"
    )
    parser.add_argument("--img-size", type=int, default=320, help="for B and C")
    parser.add_argument("--epochs", type=int, default=12, help="for B and C")
    add_study_flags(parser, "runs/accuracy")
    return run_command(partial(benchmark, parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
