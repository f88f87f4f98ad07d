"""Label types, fields, balancers and callbacks, each added from outside the project."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import detect
import export
import multiyolo
import train
import val
from multiyolo import Instances, Listing, RawBox, Record, UserError
from tests.helpers import (
    EXAMPLES,
    ROOT,
    TRAINED,
    TRUNK,
    call,
    exhaustive,
    head,
    metrics,
    python,
    read_jsonl,
    read_labels,
    same_outputs,
    same_weights,
    saved,
    write,
    write_image,
)
from utils.datasets.generated import write_datasets

DENSITY = EXAMPLES / "density_head.py"
COUNTING = TRUNK + head("round") + "[density]\ntask=count\nlayers=top\n"


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    folder = write_datasets(tmp_path_factory.mktemp("counted"), train=96, val=24, side=64).parent
    return {"round": folder / "round", "count": folder / "angular"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cpu,cpu", marks=exhaustive)])
def test_the_density_example_trains_and_is_scored_drawn_saved_and_exported(counted, tmp_path, capsys, device):
    data, plugin = ["--data", *(f"{task}={path}" for task, path in counted.items())], ["--plugins", DENSITY]
    flags = ["--cfg", write(tmp_path / "a.cfg", COUNTING), *data, "--epochs", 15, "--val-every", 15, "--lr", 0.01]
    finished = python("train.py", *plugin, *flags, "--device", device, "--out", tmp_path / "run")
    assert finished.returncode == 0, finished.stderr
    counts = {name: len(boxes) for name, boxes in read_labels(counted["count"]).items()}
    best_guess = np.abs(np.array([*counts.values()]) - np.median([*counts.values()])).mean()
    assert float(metrics("run")[-1]["count/MAE"]) < 0.8 * best_guess
    assert float(metrics("run")[-1]["round/AP50"]) > 30

    assert call(val, "--weights", "run/best.pt", *data) == 2
    assert "needs the section 'density'" in capsys.readouterr().err
    assert call(val, *plugin, "--weights", "run/best.pt", *data, "--out", "scored") == 0
    (scored,) = (row for row in metrics("scored") if row["task"] == "count")
    assert "count accuracy" in (tmp_path / "scored/report.html").read_text()
    assert call(export, *plugin, "--weights", "run/best.pt", "--out", "model.onnx") == 0
    photos = counted["count"] / "images/val"
    for weights, backend in (("run/best.pt", "torch"), ("model.onnx", "onnx")):
        flags = ["--weights", weights, "--backend", backend, "--source", photos, "--save-json", "--save-csv"]
        assert call(detect, *plugin, *flags, "--out", backend) == 0
        lines = read_jsonl(tmp_path / backend)
        errors = [abs(line["attributes"]["count"]["value"] - counts[line["source"].split("/")[-1]]) for line in lines]
        assert np.mean(errors) == pytest.approx(float(scored["MAE"]), abs=0.01)

    name, boxes = next(iter(read_labels(counted["count"]).items()))
    result = multiyolo.Detector("model.onnx", tasks=["count"])(photos / name)
    result.attributes.clear()  # Its caption would cover much of so small an image.
    tint = np.abs(result.draw(np.zeros((64, 64, 3), np.uint8))[..., 0].astype(int))
    assert np.mean([tint[int(y1 + y2) // 2, int(x1 + x2) // 2] for *_, x1, y1, x2, y2 in boxes]) > 2 * tint.mean()


def test_the_density_example_learns_the_same_on_one_rank_and_two(counted, tmp_path):
    options = {"cfg": write(tmp_path / "a.cfg", COUNTING), "data": counted, "plugins": DENSITY, "epochs": 1}
    options |= {"freeze": "bn", "optimizer": "sgd", "batch_size": 48}
    one, two = (multiyolo.train(**options, device=device) for device in ("cpu", "cpu,cpu"))
    torch.testing.assert_close(saved(one.last)["weights"], saved(two.last)["weights"], atol=1e-5, rtol=1e-4)
    assert one.history[0]["count/density_loss"] == pytest.approx(two.history[0]["count/density_loss"], rel=1e-4)


def test_a_label_is_warped_with_its_image(tmp_path):
    """One white square on each large, black image. Wherever augmentation puts it, the density must peak there."""
    for number, (x, y) in enumerate(np.random.default_rng(0).integers(100, 200, (12, 2))):
        pixels = np.zeros((300, 500, 3), np.uint8)
        pixels[y - 20 : y + 20, x - 20 : x + 20] = 255
        Image.fromarray(pixels).save(write(tmp_path / f"set/{number}.png", b""))
        write(tmp_path / f"set/{number}.txt", f"0 {x / 500} {y / 300} {40 / 500} {40 / 300}")
    multiyolo.register_augmentation("upside_down")(lambda image, objects, rng: (image[::-1].copy(), objects))
    gaps = []

    def on_batch(trainer, batch):
        for image, density in zip(batch.images.numpy(), batch.targets.image_labels["count"].numpy(), strict=True):
            peak = (np.array(np.unravel_index(density[0].argmax(), (16, 16))) + 0.5) * 4
            gaps.append(abs(np.argwhere(image.min(2) > 180).mean(0) + 0.5 - peak).max())
            assert density.sum() == pytest.approx(1, abs=1e-3)

    options = {"cfg": write(tmp_path / "a.cfg", TRUNK + "[density]\ntask=count\n"), "data": {"count": "set"}}
    options |= {"rotate": 30, "brightness": 0, "augmentations": "upside_down"}
    multiyolo.train(**options, plugins=DENSITY, epochs=2, callbacks=[on_batch], device="cpu")
    assert len(gaps) == 20 and max(gaps) < 3


def test_a_map_leaves_the_letterbox_behind_and_a_label_type_adds_its_own_json(tmp_path):
    plugin = DENSITY.read_text().replace(
        "    def summarise(",
        "    json_key = 'maps'\n    to_json = lambda self, prediction, names: prediction.shape\n    def summarise(",
    )
    multiyolo.load_plugins(write(tmp_path / "mine.py", plugin))
    model = multiyolo.Darknet(write(tmp_path / "a.cfg", COUNTING.replace("[net]", "[net]\nletter_box=1")))
    nn.init.zeros_(model.layers[-1].tower[-1].weight), nn.init.constant_(model.layers[-1].tower[-1].bias, 4)
    line = multiyolo.Detector(model)(np.zeros((50, 200, 3), np.uint8)).to_json()
    assert line["maps"] == {"count": (1, 4, 16)}
    assert line["attributes"]["count"]["value"] == pytest.approx(16 * np.log(2), rel=1e-4)  # 2 x 8 of its 8 x 8 cells.


def test_check_and_compare_take_a_plugins_label_type(counted, tmp_path, capsys):
    flags = ["--plugins", DENSITY, "--cfg", write(tmp_path / "a.cfg", COUNTING), "--check", "--out", "checked"]
    assert call(train, *flags, "--data", *(f"{task}={path}" for task, path in counted.items())) == 0
    assert (tmp_path / "checked/labels_count.png").exists()
    models = [multiyolo.Darknet("a.cfg") for _ in range(2)]
    rows = multiyolo.compare(models, {"count": counted["count"]})
    assert [row.metric for row in rows if row.low <= row.difference <= row.high] == ["count_accuracy", "MAE"]


class Point(multiyolo.LabelType):
    """One (x, y) point for an image, from a CSV."""

    ranked_by, json_key = ("near",), "points"

    def read(self, annotation, task):
        return np.array(annotation.text.split(), float)

    def warp(self, label, matrix, size):
        point = matrix @ (*label, 1)
        return point if ((point >= 0) & (point < size)).all() else None

    def collate(self, labels, size, names):
        return np.array([(-1, -1) if label is None else label for label in labels], np.float32).reshape(-1, 2)

    def score(self, labels, predictions, names):
        return {"near": 100 - np.abs(np.subtract(labels, predictions)).mean()}

    def summarise(self, prediction, names):
        return multiyolo.Attribute("there")

    def to_json(self, prediction, names):
        return prediction


class PointHead(multiyolo.HeadKind):
    labels = "point"

    def module(self=None):
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 2))

    def layout(self, section, inputs):
        return multiyolo.Layout(multiyolo.Shape(2, 1, 1))

    def loss_terms(self, settings):
        return {
            "l1": multiyolo.LossTerm(lambda output, targets: (output - targets.labels).abs().sum(1) * targets.labelled)
        }

    def decode(self, output, thresholds, options):
        return output


def train_points(folder, label_type=Point, **options):
    multiyolo.register_label_type("point")(label_type), multiyolo.register_head("point")(PointHead)
    for number in range(14):
        write_image(folder / f"{number}.png", seed=number)
    table = write(folder / "spot.csv", "image,spot\n" + "".join(f"{n}.png,{n * 7 + 1} 2\n" for n in range(14)))
    cfg = write(folder / "a.cfg", TRUNK + "[point]\ntask=spot\n")
    return multiyolo.train(cfg=cfg, data={"spot": table}, epochs=2, device="cpu", **options)


def test_a_label_type_without_classes_reads_a_csv_and_loses_labels_that_leave_the_input(tmp_path):
    seen = []
    run = train_points(tmp_path, callbacks=[type("Watch", (), {"on_batch": lambda _, __, batch: seen.append(batch)})()])
    labelled, points = seen[0].targets.labelled[:, 0], seen[0].targets.image_labels["spot"]
    assert torch.equal(labelled, points[:, 0] >= 0) and 0 < labelled.sum() < len(labelled)
    assert 0 < multiyolo.validate(run.best, {"spot": "spot.csv"}, save=True)["spot"]["near"] < 100
    folder = multiyolo.Detector(run.best).save("0.png", save_json=True, save_csv=True)
    assert len(read_jsonl(folder)[0]["points"]["spot"]) == 2
    assert "nan" not in (folder / "detections.csv").read_text()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"to_sorce": lambda *_: 0}, "Mine.to_sorce is never called. Rename it `to_source`"),
        ({"warp": lambda *_: None}, "Mine.warp returns None for every label"),
        ({"collate": lambda *_: []}, "must return ndarray, not list"),
        ({"score": lambda *_: 1.0}, "must return Mapping, not float"),
        ({"summarise": lambda *_: "text"}, "must return Attribute, not str"),
    ],
)
def test_a_slip_in_a_label_type_is_named(tmp_path, members, message):
    with pytest.raises(UserError, match=message):
        multiyolo.Detector(train_points(tmp_path, type("Mine", (Point,), members)).best)("0.png")


def test_a_slip_in_a_field_or_a_balancer_is_named(shapes):
    with pytest.raises(UserError, match="Rename it `warp`"):
        multiyolo.register_field("tip")(type("Mine", (multiyolo.Field,), {"wrap": lambda *_: 0}))
    multiyolo.register_field("tip")(type("Mine", (multiyolo.Field,), {"warp": lambda *_: None}))
    with pytest.raises(UserError, match="must return ndarray, not NoneType"):
        Instances(np.zeros((1, 4)), np.zeros(1, int), tip=np.zeros((1, 2))).scaled(2)
    with pytest.raises(UserError, match="needs `forward` or `combine`"):
        multiyolo.register_balancer("mine")(type("Mine", (multiyolo.Balancer,), {}))
    multiyolo.register_balancer("mine")(type("Mine", (multiyolo.Balancer,), {"forward": lambda *_: 1.0}))
    with pytest.raises(UserError, match="Mine.forward must return one loss"):
        multiyolo.train(TRAINED, shapes, epochs=1, balancer="mine", device="cpu")


def test_an_unfinished_label_type_is_told_all_that_it_lacks():
    with pytest.raises(UserError, match="`read`, `collate`, `summarise`, `score`, a tuple as `ranked_by`"):
        multiyolo.register_label_type("mine")(type("Mine", (multiyolo.LabelType,), {}))


class Tip(multiyolo.Field):
    """A point of each object."""

    def read(self, written, frame, orientation, metadata):
        return np.divide(written, frame)

    def warp(self, values, matrix, boxes, new_boxes):
        return values @ matrix[:, :2].T + matrix[:, 2]


def test_a_field_moves_with_its_object_and_reaches_the_json():
    multiyolo.register_field("tip")(Tip)
    pointed = Instances(np.float32([[0, 0, 4, 4]]), np.array([0]), np.float32([0.5]), tip=np.float32([[1, 2]]))
    plain = Instances(np.float32([[2, 2, 6, 6]]), np.array([0]), np.float32([0.25]))
    assert plain.tip is None
    joined = Instances.join([plain, pointed]).scaled(2, (1, 0)).warped([[-1, 0, 20], [0, 1, 0]])
    result = multiyolo.Result.of({"a": joined}, {"a": ["cat"]}, (20, 20), {"a": "boxes"})
    assert [detection.get("tip") for detection in result.to_json()["detections"]] == [None, [17, 4]]
    assert result.detections[0].tip is None
    np.testing.assert_array_equal(result.objects().tip, [[np.nan, np.nan], [17, 4]])
    with pytest.raises(UserError, match="no field 'tips'.*Did you mean 'tip'"):
        plain.replace(tips=np.zeros(1))
    for taken in ("boxes", "join", "label", "masks"):
        with pytest.raises(UserError, match=taken):
            multiyolo.register_field(taken)(Tip)


def test_a_field_goes_from_a_reader_through_mosaics_to_the_head(tmp_path):
    multiyolo.register_field("tip")(Tip)
    for number in range(8):
        write_image(tmp_path / f"{number}.png", seed=number)

    @multiyolo.register_reader("pointed")
    def read(split):
        boxes = [RawBox("a", (40, 20, 60, 30), fields={"tip": (50, 25)}), RawBox("b", (10, 10, 30, 40))]
        return Listing([Record(str(tmp_path / f"{number}.png"), boxes, (0, 0), origin="x") for number in range(8)])

    seen = []

    class Watching(multiyolo.HeadKind):
        labels, module = multiyolo.Labels.BOXES, lambda: nn.Conv2d(24, 1, 1)

        def layout(self, section, inputs):
            return multiyolo.Layout(inputs[0])

        def loss_terms(self, settings):
            return {"none": multiyolo.LossTerm(lambda output, targets: seen.append(targets) or output * 0)}

        def decode(self, output, thresholds, options):
            return Instances.from_rows(np.zeros((0, 6)))

    multiyolo.register_head("watching")(Watching)
    data = write(tmp_path / "a.yaml", "tasks: {t: {train: 0.png, format: pointed}}")
    cfg = write(tmp_path / "a.cfg", TRUNK + "[watching]\ntask=t\nclasses=auto\n")
    multiyolo.train(cfg=cfg, data=data, epochs=1, mosaic=0.5, mosaic_end=1, device="cpu")
    (targets,) = seen
    rows, tips = targets.fields["tip"]
    assert rows.tolist() == (targets.roles == 0).nonzero()[:, 0].tolist() and len(rows) > 7
    boxes = targets.boxes[rows]
    errors = (tips - (boxes[:, :2] + boxes[:, 2:]) / 2).abs().amax(1)
    assert errors.median() < 1e-3  # A box that a mosaic cuts has another centre.


class Uncertainty(multiyolo.Balancer):
    def __init__(self, tasks):
        super().__init__(tasks)
        self.log_variances = nn.ParameterList(torch.zeros(()) for _ in tasks)

    def forward(self, losses, share):
        learnt = dict(zip(self.tasks, self.log_variances, strict=True))
        return sum(loss * (-learnt[task]).exp() + share * learnt[task] for task, loss in losses.items())


def test_a_balancer_learns_the_same_on_any_ranks_and_resumes(shapes):
    multiyolo.register_balancer("mine")(Uncertainty)
    options = {"weights": TRAINED, "data": shapes, "balancer": "mine", "epochs": 2, "freeze": "bn", "optimizer": "sgd"}

    def on_epoch(trainer, row):
        trainer.end_early()

    whole = multiyolo.train(**options, batch_size=8, device="cpu")
    split = multiyolo.train(**options, batch_size=4, accumulate=2, device="cpu,cpu")
    broken = multiyolo.train(**options, batch_size=8, device="cpu", callbacks=[on_epoch])
    assert len(broken.history) == 1
    resumed = multiyolo.train(resume=broken.folder, device="cpu")
    learnt = [saved(run.last)["training"]["learner"]["balancer"] for run in (whole, split, resumed)]
    assert all(abs(value) > 1e-3 for value in learnt[0].values()) and len(learnt[0]) == 2
    torch.testing.assert_close(learnt[1], learnt[0], atol=1e-5, rtol=1e-4)
    assert learnt[2] == learnt[0] and same_weights(resumed.last, whole.last)


CALLBACKS = """import multiyolo, pathlib

def note(trainer, event):
    with open(pathlib.Path(__file__).with_name(f"events{trainer.ranks.rank}"), "a") as file:
        file.write(event + " ")

class Base(multiyolo.Callback):
    def on_train_start(self, trainer):
        note(trainer, "start")

class Still(Base):
    def on_batch(self, trainer, batch):
        note(trainer, "batch")

    def on_gradients(self, trainer):
        note(trainer, "gradients")
        for parameter in trainer.learner.model.parameters():
            parameter.grad = None

def on_train_end(trainer):
    note(trainer, f"end:{(trainer.logbook.folder / 'curves.png').exists()}")
"""


def test_callbacks_load_from_the_command_line_and_those_that_change_a_step_run_on_every_rank(shapes, tmp_path):
    flags = ["--weights", TRAINED, "--data", shapes, "--epochs", 1, "--freeze", "bn", "--device", "cpu,cpu"]
    finished = python(
        "train.py", *flags, "--callbacks", write(tmp_path / "mine.py", CALLBACKS), "--out", tmp_path / "run"
    )
    assert finished.returncode == 0, finished.stderr
    steps = "batch gradients " * 2
    assert [(tmp_path / f"events{rank}").read_text() for rank in range(2)] == [f"start {steps}end:True ", steps]
    assert all(
        same_outputs(*map(multiyolo.load_model, ("run/last.pt", TRAINED)), task) for task in ("round", "angular")
    )
    finished = python(
        "train.py", "--resume", tmp_path / "run", "--epochs", 2, "--callbacks", f"{tmp_path}/mine.py:Base"
    )
    assert "without its callbacks Still, on_train_end" in finished.stderr
    assert (tmp_path / "events0").read_text().endswith("end:True start ")


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("x = 1", "", "defines no subclass"),
        ("def on_epoch(trainer, row): pass", ":on_epok", "no callback 'on_epok'. Did you mean 'on_epoch'"),
        ("def on_start(trainer): pass", "", "not on_start"),
        ("def on_batch(trainer, batch): return batch.images", "", "on_batch must return None or a Batch"),
        ("def on_batch(trainer, batch): return batch._replace(images=batch.images / 255)", "", "with uint8 images"),
    ],
)
def test_a_faulty_callback_file_is_named(shapes, tmp_path, capsys, text, name, message):
    file = write(tmp_path / "mine.py", text)
    assert call(train, "--weights", TRAINED, "--data", shapes, "--device", "cpu", "--callbacks", f"{file}{name}") == 2
    assert message in capsys.readouterr().err


def test_the_example_callback_prints_the_trunks_gradient(shapes, capsys):
    flags = ["--weights", TRAINED, "--data", shapes, "--epochs", 1, "--device", "cpu"]
    assert call(train, *flags, "--callbacks", EXAMPLES / "gradient_norms.py") == 0
    (norm,) = re.findall(r"Step 0: the trunk's gradient has a norm of (.+)", capsys.readouterr().out)
    assert float(norm) > 0


def test_on_batch_replaces_the_batch_and_gradients_are_clipped_after_on_gradients(shapes):
    norms = []

    def norm(trainer):
        return float(nn.utils.get_total_norm([value.grad for value in trainer.learner.model.parameters()]))

    class Watch(multiyolo.Callback):
        def on_batch(self, trainer, batch):
            return batch._replace(images=batch.images[:, :32, :32])

        def on_gradients(self, trainer):
            assert trainer.learner.model.yolo_layers("round")[0].grid.shape[:2] == (4, 4)
            norms.append(norm(trainer))

        def on_step(self, trainer, losses):
            norms.append(norm(trainer))

    multiyolo.train(
        TRAINED, shapes, epochs=1, batch_size=24, img_size=64, clip_norm=0.01, callbacks=Watch(), device="cpu"
    )
    assert norms[0] > 0.1 and norms[1] == pytest.approx(0.01, rel=1e-3)


def test_a_tasks_rates_and_input_do_not_depend_on_the_data(shapes, capsys):
    """The weights know `round` well and `other` not at all."""
    expected = multiyolo.Settings(epochs=1).to_yaml()
    for data in (
        {"round": shapes.parent / "round"},
        {"round": shapes.parent / "round", "other": shapes.parent / "angular"},
    ):
        run = multiyolo.train(TRAINED, data, epochs=1, device="cpu")
        assert (run.folder / "settings.yaml").read_text() == expected
    assert len(set(re.findall(r"Peak learning rate: .*", capsys.readouterr().out))) == 1
    assert json.loads((run.folder / "run.json").read_text())["commit"] or not (ROOT / ".git").exists()


def test_the_core_names_no_field():
    """Outside their own folders, masks and keypoints appear only in flags, file formats and public names."""
    allowed = (
        "models/heads/masks/",
        "models/heads/keypoints/",
        "models/heads/oriented/field.py",  # It fits a rectangle to a mask's outline.
        "models/heads/__init__.py",
        "models/onnx_import/families/",
        "utils/datasets/formats/",
        "utils/datasets/discovery/",
        "utils/datasets/layouts.py",
        "utils/cli.py",
        "utils/training/api.py",
        "utils/training/settings.py",
        "models/migrations.py",  # Settings' names, as they are stored.
    )
    named = {
        (name, line.strip())
        for path in (*ROOT.glob("*.py"), *ROOT.glob("models/**/*.py"), *ROOT.glob("utils/**/*.py"))
        if not (name := path.relative_to(ROOT).as_posix()).startswith(allowed)
        for line in path.read_text().splitlines()
        if re.search(r"\b[Mm]asks\b|\bMask\b|[Kk]eypoint|[Ss]keleton", line)
    }
    assert {name for name, _ in named} == {"utils/inference/results.py"}, sorted(named)
    assert len(named) == 3  # `Result.skeletons`, which the manual shows.
