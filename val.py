"""Score a model on the validation split of each dataset."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

from utils.cli import add_inference_flags, make_output_folder, open_detector, run_command


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", required=True, help="a yaml of tasks, one dataset, or NAME=DATASET ...")
    add_inference_flags(parser, score=0.001, iou=0.5)
    parser.add_argument("--save-json", action="store_true", help="write COCO results, with the dataset's own ids")
    return parser.parse_args(argv)


def validate(arguments: argparse.Namespace) -> None:
    from utils.datasets.catalogue import Catalogue
    from utils.datasets.summary import summarise
    from utils.evaluation.plots import plot_scores, score_plot_names
    from utils.evaluation.scoring import coco_results_name, evaluate, write_coco_results, write_scores
    from utils.evaluation.sheets import draw_predictions
    from utils.evaluation.validation import format_scores

    catalogue = Catalogue(arguments.data, training=False)
    data = catalogue.checked()
    print(summarise(catalogue))
    tasks = [task.name for task in data.tasks]
    detector = open_detector(arguments, frames=1)
    files = ["metrics.csv", "predictions.jpg", *score_plot_names(tasks), *map(coco_results_name, tasks)]
    folder = make_output_folder(arguments.out, "val", files)

    scores, predictions = evaluate(detector, data, detector.thresholds)
    print(format_scores(scores))
    write_scores(scores, folder / "metrics.csv")
    plot_scores(scores, folder)
    draw_predictions(data, predictions, folder / "predictions.jpg")
    if arguments.save_json:
        write_coco_results(data, predictions, folder)
    print(f"\nResults are in {folder}")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(partial(validate, parse(argv)))


if __name__ == "__main__":
    sys.exit(main())
