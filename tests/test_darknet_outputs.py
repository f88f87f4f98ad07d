"""Against Darknet's own outputs and files."""

import runpy
import struct

import numpy as np
import pytest
import torch
from PIL import Image

import val
from models import Darknet, UserError, load_darknet_weights, load_model
from models.cfg.section import read_cfg
from models.graph.graph import Graph
from tests.helpers import call, exhaustive, same_outputs, write


def darknet_rows(model, image):
    with torch.no_grad():
        rows = torch.cat([layer[0].flatten(0, 2) for layer in model.eval()(torch.from_numpy(image)[None])["default"]])
    chances = rows[:, 4:].sigmoid()
    boxes = rows[:, :4] / torch.tensor(image.shape[:0:-1] * 2)
    return torch.column_stack([boxes, chances[:, 0], chances[:, :1] * chances[:, [1, -1]]]).numpy()


def test_every_reference_output_is_matched(shared, tmp_path):
    folder, seeded = shared / "darknet", runpy.run_path(shared / "darknet/seeded.py")
    references = sorted(folder.glob("expected/*.npz"))
    assert len(references) == 11
    for reference in references:
        weights, cfg = folder / f"models/{reference.stem}.weights", folder / f"models/{reference.stem}.cfg"
        image = np.asarray(Image.open(folder / "models/input.png").convert("RGB"), np.float32).transpose(2, 0, 1) / 255
        if not weights.exists():
            weights, cfg, image = tmp_path / "seeded.weights", folder / f"cfg/{cfg.name}", seeded["network_input"]()
            seeded["write_weights"](reference, weights)
        model = Darknet(cfg)
        load_darknet_weights(model, weights)
        ours, theirs = darknet_rows(model, image), np.load(reference)["output"]
        np.testing.assert_allclose(ours[:, 2:4], theirs[:, 2:4], rtol=1e-3, err_msg=reference.stem)
        np.testing.assert_allclose(
            ours[:, [0, 1, 4, 5, 6]], theirs[:, [0, 1, 4, 5, 6]], atol=1e-3, err_msg=reference.stem
        )
    (tmp_path / "seeded.weights").unlink()


def test_every_stock_cfg_builds_and_gives_the_shapes_its_graph_says(shared):
    paths = sorted(shared.glob("darknet/cfg/*.cfg"))
    assert len(paths) == 12
    for path in paths:
        graph = Graph(read_cfg(path))
        with torch.device("meta"):
            outputs = Darknet(graph)(torch.zeros(1, 3, *graph.size[::-1]))["default"]
        assert [tuple(layer.shape[2:4]) for layer in outputs] == [
            node.layout.shape[1:3] for node in graph.output_nodes("default")
        ]


@exhaustive
def test_coco_weights_score_as_in_darknet(shared, fastest, tmp_path):
    assert (
        call(val, "--weights", fastest, "--data", shared / "data/voc/val.json", "--backend", "onnx", "--out", "v") == 0
    )
    _, _, _, ap50, ap = (tmp_path / "v/metrics.csv").read_text().splitlines()[1].split(",")
    assert float(ap50) >= 54.5 - 0.5
    assert float(ap) >= 24.0 - 0.5


def test_the_short_header_loads(fastest, tmp_path):
    old = write(tmp_path / "old.weights", struct.pack("<4i", 0, 1, 0, 7) + fastest.read_bytes()[20:])
    assert same_outputs(load_model(old, fastest.with_suffix(".cfg")), load_model(fastest), "default")


def test_a_partial_file_loads_its_layers_but_cannot_detect(fastest, tmp_path):
    first_layer = 4 * (4 * 8 + 8 * 27)
    partial = write(tmp_path / "a.conv.1", fastest.read_bytes()[: 20 + first_layer])
    model = Darknet(fastest.with_suffix(".cfg"))
    assert load_darknet_weights(model, partial) == 1
    assert torch.equal(model.layers[0].conv.weight, load_model(fastest).layers[0].conv.weight)
    with pytest.raises(UserError, match="only the first 1 of the 131 layers"):
        load_model(partial, fastest.with_suffix(".cfg"))


def test_truncated_and_foreign_weights_are_refused_and_change_nothing(fastest, tmp_path):
    model = Darknet(fastest.with_suffix(".cfg"))
    before = model.layers[0].conv.weight.clone()
    for path in (write(tmp_path / "cut.weights", fastest.read_bytes()[:-8]), fastest.with_stem("yolo-fastest-1.1-xl")):
        with pytest.raises(UserError, match="needs 1,384,268.*--weights-cfg"):
            load_darknet_weights(model, path)
    assert torch.equal(model.layers[0].conv.weight, before)


def test_names_come_from_the_file_beside_the_weights(fastest, tmp_path):
    assert load_model(fastest).class_names["default"][:2] == ["person", "bicycle"]
    with pytest.raises(UserError, match="lists 2 names.*80 classes"):
        load_model(fastest, names=write(tmp_path / "two.names", "a\nb\n"))
