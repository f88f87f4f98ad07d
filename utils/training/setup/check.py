"""`train.py --check`: every problem in the data at once, and charts of what is there."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from models.charts import save
from models.errors import UserError
from models.files import write_text
from models.graph.description import Preprocessing
from models.graph.graph import Graph
from models.heads.detection.anchor.fitting import anchor_fit, fit_anchors
from models.heads.detection.spec import DetectionHead
from utils.datasets.dataset import Datasets
from utils.datasets.fields import describe_from_labels
from utils.datasets.index.probing import Pixels
from utils.datasets.inspection import inspect_images
from utils.datasets.loading.tiles import suggest_tiles
from utils.datasets.overlaps import warn_of_overlaps
from utils.datasets.records import Data
from utils.datasets.report import Report, stages
from utils.datasets.summary import box_sizes, summarise, task_labels, warn_of_unscored
from utils.evaluation.contact_sheets import draw_labels
from utils.folders import make_output_folder, safe_filename
from utils.labels.label_type import MAX_BARS
from utils.training.settings import Settings
from utils.training.setup.background import add_background
from utils.training.setup.branches import asked_tasks
from utils.training.setup.choice import ModelChoice, load_base
from utils.training.setup.model import prepare_model

log = logging.getLogger("multiyolo")


def check(
    choice: ModelChoice, arguments: Sequence[str], settings: Settings, out: Path | None, background: Sequence[str] = ()
) -> None:
    """Write the report and charts, then raise a UserError that lists every error, if there are any."""
    report, base, graph = Report(), None, None
    with report.gathering():
        base = load_base(choice) if choice.cfg or choice.weights else None
    read = base.read_data if base else partial(Datasets, fields=choice.branches)
    with stages("Checking the labels", 2) as bar:
        pixels: dict[str, Pixels] = {}
        datasets = read(arguments, shows_fields=True, for_scores=True, pixels=pixels)
        data = datasets.data
        with report.gathering():
            if base and not datasets.errors:
                model, data, *_ = prepare_model(choice, datasets, settings, base)
                graph = model.graph
            elif not datasets.errors:
                describe_from_labels(data)
                asked_tasks(choice.branches, data, data)
        preprocessing = Preprocessing.of(graph) if graph else _likely_input(choice, settings, data)
        with report.gathering():
            if not datasets.errors:
                add_background(data := replace(data, train=list(data.train)), background)
        bar.update()
        bar.set_description_str("Checking the images")
        inspect_images(data, report, pixels)
    errors = datasets.errors + report.errors
    text = "\n".join([summarise(datasets, examples=100), *report.lines(examples=100)])
    log.info(text)
    warn_of_overlaps(data)
    warn_of_unscored(data)
    suggest_tiles(data, preprocessing)

    charts = [f"labels_{safe_filename(task.name)}.png" for task in data.tasks]
    folder = make_output_folder(out, "check", ["report.txt", "samples.jpg", *charts])
    write_text(folder / "report.txt", "\n".join([text, *errors]) + "\n")
    draw_labels(data, folder / "samples.jpg")
    for index, chart in enumerate(charts):
        _chart(data, index, graph, preprocessing, folder / chart)
    log.info("The report and charts are in %s", folder)
    if errors:
        raise UserError(f"{len(errors)} to fix before training:\n" + "\n".join(errors))


def _likely_input(choice: ModelChoice, settings: Settings, data: Data) -> Preprocessing:
    """Return the preprocessing to assume when no model is named."""
    side = settings.img_size or choice.tile or 416
    tasks = [task.name for task in data.tasks]
    return Preprocessing((side, side), stride=1, letterbox=False, channels=3).tiled(choice.tile, tasks)


def _chart(data: Data, index: int, graph: Graph | None, preprocessing: Preprocessing, path: Path) -> None:
    task = data.tasks[index]
    figure = Figure((11, max(4, min(len(task.names), MAX_BARS) * 0.2)), layout="constrained")
    bars, scatter = figure.subplots(1, 2)
    task.label_type.plot(bars, task_labels(data, data.train, index), task.names)
    size, shown = preprocessing.for_task(task.name).size, partial(preprocessing.tile_in, task.name)
    sizes = box_sizes(data, index, size, preprocessing.letterbox, shown)
    if len(sizes):
        scatter.scatter(*sizes[:: len(sizes) // 5000 + 1].T, s=5, alpha=0.3)
        scatter.set(title="Box sizes", xlabel="width (input pixels)", ylabel="height", xscale="log", yscale="log")
        anchors: np.ndarray | None = fit_anchors(sizes, 6)
        if graph:
            kind = graph.kind(task.name)
            anchors = kind.anchors(graph, task.name) if isinstance(kind, DetectionHead) else None
        if anchors is not None:
            fit = f"mean IoU with the {'model' if graph else 'fitted'} anchors: {anchor_fit(sizes, anchors):.2f}"
            log.info("Task %s, %s", task.name, fit)
            scatter.scatter(*anchors.T, marker="x", color="red")
            scatter.set(title=f"Box sizes; {fit}")
    else:
        scatter.set_visible(False)
    save(figure, path)
