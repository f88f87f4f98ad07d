"""Adding, freezing, extracting and merging heads."""

import pytest
import torch

import heads
import train
from models import load_checkpoint, load_model, save_checkpoint
from models.surgery.costs import describe_parts
from models.surgery.extracting import extract_tasks
from models.surgery.merging import merge_models
from models.surgery.transfer import transfer_weights
from tests.helpers import ONE_HEAD, TRAINED, TRUNK, TWO_HEADS, build, call, conv, head, pictures, same_outputs, write
from utils.training.freezing import prepare_for_training
from utils.training.settings import Settings


def fit(*arguments, out="run"):
    return call(train, *arguments, "--epochs", 2, "--device", "cpu", "--out", out)


def test_keep_base_adds_a_head_and_leaves_coco_bit_identical(fastest, shapes, tmp_path):
    flags = ["--weights", fastest, "--keep-base", "coco", "--freeze", "trunk", "--img-size", 64, "--branch-at", 108]
    assert fit(*flags, "--data", shapes.parent / "round") == 0
    base = load_model(fastest)
    for file in ("best.pt", "last.pt"):
        model = load_model(tmp_path / "run" / file)
        assert same_outputs(model, base, "coco", "default")
        assert (model.class_names["coco"], model.graph.trunk) == (base.class_names["default"], set(range(109)))


@pytest.mark.parametrize("frozen", [True, False])
def test_a_head_written_into_a_runs_cfg_shifts_the_others_and_forgets_nothing(shapes, tmp_path, capsys, frozen):
    old = load_model(TRAINED)
    trunk, marker, rest = old.graph.to_text().partition("[route]")
    cfg = write(tmp_path / "edited.cfg", trunk + head("new", "middle", "auto", "auto") + marker + rest)
    data = f"new={shapes.parent / 'round'}"
    assert fit("--cfg", cfg, "--weights", TRAINED, "--data", data, *["--freeze", "none"] * (not frozen)) == 0
    new, (output, warnings) = load_model(tmp_path / "run"), capsys.readouterr()
    assert "Loaded 7 layers with weights. New layers by number: 5-6" in output
    assert (same_outputs(new, old, "round"), same_outputs(new, old, "angular")) == (frozen, frozen)
    assert ("round, angular: no labels in this run, so the outputs will drift" in warnings) != frozen
    torch.testing.assert_close(new.layers[9].state_dict(), old.layers[5].state_dict(), rtol=0, atol=0)


def test_frozen_layers_cost_no_backward_pass():
    model, tracked = build(), {}
    prepare_for_training(model, ["round"], Settings(freeze=("trunk",)))
    for index, layer in enumerate(model.layers):
        layer.register_forward_hook(lambda _, __, output, index=index: tracked.update({index: output.requires_grad}))
    model(pictures())
    assert [index for index in tracked if tracked[index]] == [5, 6, 7]


def test_fixed_batch_norm_folded_for_training_is_the_same_function():
    model = build().double()
    expected = model(pictures().double())
    prepare_for_training(model, model.tasks, Settings(freeze=("bn",)))
    torch.testing.assert_close(model(pictures().double()), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("fresh", [False, True])
def test_classes_start_from_the_output_of_their_name(fresh):
    old, new = (
        build(ONE_HEAD, {"default": ["cat", "dog"]}),
        build(TRUNK + head("t", classes=3), {"t": ["Dog", "a", "b"]}, 1),
    )
    transfer_weights(old, new, fresh_classes=["t"] * fresh)
    before, after = old(pictures())["default"][0], new(pictures())["t"][0]
    torch.testing.assert_close(after[..., :5], before[..., :5])
    assert torch.allclose(after[..., 5], before[..., 6], atol=1e-6) != fresh


def test_an_edited_stock_cfg_starts_from_the_original_weights(fastest, shapes, tmp_path, capsys):
    text = fastest.with_suffix(".cfg").read_text().replace("classes=80", "classes=2\ntask=round").replace("=255", "=21")
    cfg = write(tmp_path / "mine.cfg", text + head("angular", 80))
    assert fit("--cfg", cfg, "--weights", fastest, "--data", shapes, "--img-size", 64) == 0
    assert "Loaded 84 layers with weights. New layers by number: 132-133" in capsys.readouterr().out


def test_a_dataset_with_fewer_classes_in_another_order_keeps_the_heads_own(shapes, tmp_path):
    data = write(tmp_path / "d.yaml", f"tasks:\n  round:\n    path: {shapes.parent / 'round'}\n    names: [ring]")
    assert fit("--weights", TRAINED, "--data", data, "--freeze", "trunk", "--lr", 0, "--forget") == 0
    run = load_checkpoint(tmp_path / "run/last.pt")
    assert run.model.class_names["round"] == ["circle", "ring"]
    assert run.training["progress"]["history"][0]["round/AP50"] > 80
    assert call(train, "--resume", "run", "--epochs", 3, "--device", "cpu") == 0


@pytest.mark.parametrize(("dataset", "tasks"), [("round", ["old"]), ("angular", ["old", "angular"])])
def test_an_unnamed_dataset_trains_an_old_head_only_if_they_share_a_class(shapes, dataset, tasks):
    assert call(heads, "extract", TRAINED, "--tasks", "old=round", "--out", "one.pt") == 0
    assert fit("--weights", "one.pt", "--data", shapes.parent / dataset) == 0
    assert load_model("run").tasks == tasks


def test_heads_trained_apart_on_a_frozen_trunk_merge_and_extract_exactly(shapes, tmp_path, capsys):
    assert call(heads, "add", TRAINED, "--data", f"x={shapes.parent / 'round'}", "--branch-at", 1, "--out", "x.pt") == 0
    assert fit("--weights", "x.pt", "--data", f"x={shapes.parent / 'round'}", "--freeze", "trunk", out="x") == 0
    assert fit("--weights", TRAINED, "--data", f"y={shapes.parent / 'angular'}", "--freeze", "trunk", out="y") == 0
    assert call(heads, "merge", "x", "y", "--out", "all.pt") == 0
    assert "y first differs at layer 12, a [convolutional]" in capsys.readouterr().out
    merged = load_model("all.pt")
    for task, source in (("round", TRAINED), ("angular", TRAINED), ("x", "x"), ("y", "y")):
        assert same_outputs(merged, load_model(source), task)
    assert len(merged.layers) == len(load_model("x").layers) + 4

    assert call(heads, "extract", "--weights", "all.pt", "--tasks", "z=x", "--out", "z.pt") == 0
    assert same_outputs(load_model("z.pt"), merged, "z", "x")
    assert load_model("z.pt").graph.paths["z"] == set(range(len(load_model("z.pt").layers)))
    assert build((tmp_path / "all.cfg").read_text(), {}).tasks == merged.tasks
    assert call(heads, "extract", "all.pt", "--tasks", "x", "--out", "all.pt") == 2


def test_models_that_share_nothing_still_merge():
    first, second = build(TRUNK + head("a")), build(TRUNK + head("b"), seed=1)
    merged, differences = merge_models([first, second])
    assert differences == [0]
    assert same_outputs(merged, first, "a")
    assert same_outputs(merged, second, "b")
    assert same_outputs(extract_tasks(merged, ["b"]), second, "b")


def test_different_heads_of_one_name_do_not_merge(tmp_path, capsys):
    save_checkpoint(tmp_path / "other.pt", build(TWO_HEADS))
    assert call(heads, "merge", TRAINED, "other.pt") == 2
    assert "different heads for task" in capsys.readouterr().err


def test_list_counts_parameters_and_flops(tmp_path, capsys):
    trunk, own = describe_parts(build("[net]\nwidth=32\nheight=32\n" + conv(8, 2, "top") + head("a")))
    assert (own.parameters, own.flops) == (16 * 14 + 14, 2 * 16 * 14 * 16 * 16)
    assert trunk.flops == 2 * 9 * (3 * 8 + 8 * 16) * 16 * 16
    assert call(heads, "list", TRAINED, "--draw", "graph.png") == 0
    assert "angular: square, triangle" in capsys.readouterr().out
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")


BACKBONE = "[net]\nwidth=64\nheight=64\n[backbone]\nmodel=test_resnet.r160_in1k\npretrained=0\n"


def test_a_timm_backbone_normalises_its_input_and_offers_its_stages():
    model = build(BACKBONE + "[route]\nlayers=stride8\n[classify]\ntask=light\nclasses=3\n")
    backbone, images = model.layers[0], pictures()
    mean, std = (torch.tensor(backbone.network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(model(images)["light"][0], model.layers[2](backbone.network((images - mean) / std)[2]))


def test_a_backbone_is_fetched_for_a_new_run_and_never_for_a_checkpoint(shapes, tmp_path, monkeypatch):
    fetches = []

    def fetch(network, **_):
        fetches.append(network)
        torch.nn.init.constant_(next(network.parameters()), 0.25)

    monkeypatch.setattr("timm.models._builder.load_pretrained", fetch)  # The download, and nothing of ours.
    text = BACKBONE.replace("pretrained=0", "") + head("round", "stride8") + head("angular", "stride16")
    assert fit("--cfg", write(tmp_path / "timm.cfg", text), "--data", shapes) == 0
    assert next(load_model("run").parameters()).mean().item() == pytest.approx(0.25, abs=0.02)
    assert fit("--weights", "run", "--data", shapes, out="again") == 0
    assert call(heads, "extract", "again", "--tasks", "angular", "--out", "one.pt") == 0
    assert same_outputs(load_model("one.pt"), load_model("again"), "angular")
    assert len(fetches) == 1


def test_extracting_one_task_under_two_names_is_refused(capsys):
    assert call(heads, "extract", TRAINED, "--tasks", "a=round", "b=round") == 2
    assert "'round' is named twice, as 'a' and 'b'" in capsys.readouterr().err
