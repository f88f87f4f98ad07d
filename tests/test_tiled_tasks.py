"""Tiles belong to each task: through training, surgery and exports."""

from pathlib import Path

import numpy as np
import pytest

import export
import heads
import multiyolo
from models.cfg.section import parse_cfg
from models.graph.graph import Graph
from models.graph.tiling import Tiling
from models.surgery.extracting import extract_tasks, retile
from tests.helpers import FIXTURES, TRAINED, TRUNK, WITH_CLASSIFIER, build, call, head, write
from tests.test_tiles import write_large
from utils import int8_export
from utils.datasets.dataset import Datasets
from utils.images import read_image
from utils.training.setup.choice import ModelChoice
from utils.training.setup.model import prepare_model

LARGE = np.tile(read_image(FIXTURES / "shapes.png"), (2, 2, 1))


def rows(model, task, **options):
    return multiyolo.Detector(model, conf_thres=0.05, device="cpu", **options)(LARGE).objects(task).to_rows()


def fit(model, data, **options):
    return multiyolo.train(model, data, epochs=1, freeze="trunk", device="cpu", **options)


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    return write_large(tmp_path_factory.mktemp("squares"), 2, (96, 96))


@pytest.fixture(scope="module")
def mixed(squares, tmp_path_factory):
    """A model whose head `coco` sees whole images at 64 pixels, and whose head `small` sees tiles of 48."""
    base = extract_tasks(multiyolo.load_model(TRAINED), ["round"])
    return fit(base, {"small": squares}, keep_base="coco", tile=48, out=tmp_path_factory.mktemp("mixed") / "run").last


def test_a_kept_head_sees_the_whole_image_beside_a_tiled_one(mixed, shapes):
    expected = rows(TRAINED, "round")
    assert len(expected) and multiyolo.load_model(mixed).graph.tilings == {"small": Tiling(48, (48, 48))}
    np.testing.assert_array_equal(rows(mixed, "coco"), expected)
    tiled = rows(mixed, "small")
    assert len(tiled) > len(rows(mixed, "small", tile=0))

    assert call(export, "--weights", mixed, "--out", "a.onnx") == 0
    np.testing.assert_allclose(rows("a.onnx", "coco"), expected, atol=1e-2)
    np.testing.assert_allclose(rows("a.onnx", "small")[:, 4], tiled[:, 4], 1e-3)
    before = multiyolo.validate(TRAINED, {"round": shapes.parent / "round"})["round"]
    assert multiyolo.validate(mixed, {"coco": shapes.parent / "round"})["coco"]["AP"] == before["AP"] > 50


def test_tiles_move_with_their_head_through_extracting_merging_and_adding(mixed, squares):
    for task in ("small", "coco"):
        assert call(heads, "extract", mixed, "--tasks", f"{task}2={task}", "--out", f"{task}.pt") == 0
    assert call(heads, "merge", "small.pt", "coco.pt", "--out", "merged.pt") == 0
    assert call(heads, "add", "merged.pt", "--data", f"new={squares}", "--out", "added.pt") == 0
    assert list(multiyolo.load_model("added.pt").graph.tilings) == ["small2"]
    for task in ("small", "coco"):
        np.testing.assert_array_equal(rows("added.pt", f"{task}2"), rows(mixed, task))
    multiyolo.save_checkpoint("other.pt", retile(multiyolo.load_model("small.pt"), 96))
    assert call(heads, "merge", "small.pt", "other.pt") == 2


def test_a_kept_tiled_head_stays_as_it_is_beside_one_without_tiles_and_one_with_others(mixed, squares):
    run = fit(extract_tasks(multiyolo.load_model(mixed), ["small"]), {"plain": squares}, img_size=96)
    choice = ModelChoice(weights=run.model, tile=80)
    model = prepare_model(choice, Datasets([f"new={squares}"]), multiyolo.Settings()).model
    assert model.graph.size == (96, 96)
    assert model.graph.tilings == {"small": Tiling(48, (48, 48)), "new": Tiling(80, (80, 80))}
    np.testing.assert_array_equal(rows(model, "small"), rows(mixed, "small"))


def test_a_cfgs_tiles_do_not_reach_a_kept_head(mixed, squares):
    untiled = multiyolo.load_model(mixed).graph.tiled({}).to_text()
    cfg = write(Path("a.cfg"), untiled.replace("[net]", "[net]\ntile=72"))
    choice = ModelChoice(cfg=str(cfg), weights=str(mixed))
    model = prepare_model(choice, Datasets([f"small={squares}"]), multiyolo.Settings()).model
    assert model.graph.tilings == {"small": Tiling(72, (64, 64))}


def test_heads_that_train_together_each_see_their_objects_at_their_own_scale(mixed, shapes, squares):
    cells = {}

    def on_epoch(trainer, row):
        cells.update(
            {(sample.labelled, sample.cell and sample.cell.tiling): 1 for sample in trainer.run.examples.train}
        )

    run = fit(mixed, {"coco": shapes.parent / "round", "small": squares}, callbacks=[on_epoch])
    assert set(cells) == {((0,), None), ((1,), None), ((1,), Tiling(64, (64, 64)))}
    assert run.model.description.preprocessing == multiyolo.load_model(mixed).description.preprocessing


def test_int8_is_calibrated_on_the_tiles_of_tiled_heads_only(mixed, shapes, squares, monkeypatch, capsys):
    inputs, quantise = [], int8_export.quantise

    def recording(source, target, images):
        inputs[:] = images
        quantise(source, target, iter(inputs))

    monkeypatch.setattr(int8_export, "quantise", recording)
    monkeypatch.setattr(int8_export, "CALIBRATION_IMAGES", 20)
    flags = ["--weights", mixed, "--int8", "--out", "a.onnx", "--data", f"coco={shapes.parent / 'round'}"]
    assert call(export, *flags) == 2 and "calibrates small on tiles" in capsys.readouterr().err
    assert call(export, *flags, f"renamed={squares}") == 0
    tiles = [image for image in inputs if image.shape[2:] == (48, 48)]
    assert (len(tiles), len(inputs)) == (8, 20)
    assert {int(tile[0, 0].sum()) for tile in tiles} == {20 * 20}  # One white square, at the image's resolution.
    assert list(multiyolo.Detector("a.onnx").preprocessing.tilings) == ["small"]


@pytest.mark.parametrize("form", [["--nms", "--out", "a.onnx"], ["--out", "a.cfg"]], ids=["nms", "darknet"])
def test_an_export_that_cannot_tile_refuses_only_the_tiled_head(mixed, capsys, form):
    assert call(export, "--weights", mixed, "--tasks", "small", *form) == 2
    assert "needs tiles of 48" in capsys.readouterr().err and not list(Path().glob("a.*"))
    assert call(export, "--weights", mixed, "--tasks", "coco", *form) == 0
    form = [flag.replace("a.", "b.") for flag in form]
    assert call(export, "--weights", mixed, "--tasks", "small", "--tile", 0, "--img-size", 48, *form) == 0
    plain = multiyolo.Detector(form[-1].replace(".cfg", ".weights")).preprocessing
    assert (plain.size, plain.tilings) == ((48, 48), {})


def test_the_tile_of_net_is_the_default_of_every_head_with_boxes():
    text = WITH_CLASSIFIER.replace("[net]", "[net]\ntile=100")
    assert build(text).graph.tilings == dict.fromkeys(["round", "angular"], Tiling(100, (64, 64)))
    graph = build(text.replace("task=round", "task=round\ntile=0")).graph
    assert Graph(parse_cfg(graph.to_text())).tilings == graph.tilings == {"angular": Tiling(100, (64, 64))}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (head("a\ntile=64") + head("a\ntile=96"), "this task has tile=64 at line"),
        (head("a\ntile=8"), "tile=8 must be a whole number from 32"),
        (head("a\ntile_input=64,64"), "needs `tile=`"),
        (head("a\ntile=64\ntile_input=64"), "a width and a height"),
        (head("a\ntile=64\ntile_input=64,60"), "multiples of 8"),
        ("[classify]\ntile=64\n", "has no key 'tile'"),
    ],
)
def test_bad_tile_keys_are_refused(text, message):
    with pytest.raises(multiyolo.UserError, match=message):
        Graph(parse_cfg(TRUNK + text))
