"""Registering extensions, and what the project then does for them by itself."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import box_convert, box_iou

import detect
import export
import heads
import multiyolo
import train
import val
from models.weights.darknet_weights import write_darknet_weights
from multiyolo import Convolution, HeadKind, Instances, Labels, LayerKind, Layout, LossTerm, UserError
from tests.helpers import FIXTURES, TRAINED, TRUNK, TWO_HEADS, build, call, head, pictures, python, saved, write
from utils.datasets.generated import write_datasets

PICTURE = FIXTURES / "shapes.png"


def with_layer(name, module):
    """TWO_HEADS, with this module as layer 3."""
    multiyolo.register_layer(name)(type("Kind", (LayerKind,), {"module": module}))
    return TWO_HEADS.replace("name=top", "").replace("[dropout]", f"[{name}]\nname=top")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (train, ["--data", "a"]),
        (val, ["--weights", TRAINED, "--data", "a"]),
        (detect, ["--weights", TRAINED, "--source", PICTURE]),
        (export, ["--weights", TRAINED]),
        *(
            (heads, [*verb.split(), "--weights", TRAINED])
            for verb in ("list", "merge", "add --data a", "extract --tasks a")
        ),
    ],
)
def test_every_command_loads_plugins_and_names_the_line_that_fails(tmp_path, capsys, command, flags):
    assert call(command, *flags, "--plugins", write(tmp_path / "mine.py", "\n1 / 0\n")) == 2
    assert "mine.py:2: the plugin cannot be loaded. ZeroDivisionError" in capsys.readouterr().err


def test_a_plugin_is_a_module_or_a_file_of_any_name_and_runs_again_only_once_edited(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path / "an_idea.py", "print('module')")
    for text in ("print('first')", "print('first')", "print('second')"):
        multiyolo.load_plugins(["an_idea", write(tmp_path / "my ideas/random.py", text)])
    assert capsys.readouterr().out.split() == ["module", "first", "second"]
    for missing in ("nowhere.py", "no_such_module"):
        with pytest.raises(UserError, match=missing):
            multiyolo.load_plugins(missing)


def test_a_name_cannot_be_taken_from_the_project_or_from_another_plugin(tmp_path):
    with pytest.raises(UserError, match="'leaky' is built in"):
        multiyolo.register_activation("Leaky")(nn.ReLU)
    with pytest.raises(UserError, match="'yolo' is built in"):
        with_layer("yolo", nn.Identity)
    text = "import multiyolo, torch; multiyolo.register_activation('mine')(torch.nn.ReLU)"
    with pytest.raises(UserError, match=r"also registered by .*a\.py"):
        multiyolo.load_plugins([write(tmp_path / name, text) for name in ("a.py", "b.py")])


def test_an_unfinished_head_is_told_all_that_it_lacks():
    with pytest.raises(UserError, match="`layout`, `loss_terms`, `decode`, `score`, `ranked_by`"):
        multiyolo.register_head("mine")(type("Kind", (HeadKind,), {"labels": Labels.NUMBERS, "module": nn.Identity}))


@pytest.mark.parametrize("setting", ["optimizer", "assignment", "loss_terms", "augmentations"])
def test_an_unknown_name_is_refused_before_the_data_is_read(cfg, setting):
    with pytest.raises(UserError, match=r"There is no .* 'mine'.*--plugins"):
        multiyolo.train(cfg=cfg, data="missing", **{setting: "mine"})


def test_a_checkpoint_names_all_that_is_missing_and_runs_no_code(tmp_path):
    plugin = """import multiyolo, torch, pathlib
pathlib.Path(__file__).with_name('ran').touch()
multiyolo.register_activation('bent')(torch.nn.PReLU)
multiyolo.register_layer('same')(type('Kind', (multiyolo.LayerKind,), {'module': torch.nn.Identity}))"""
    multiyolo.load_plugins(write(tmp_path / "mine.py", plugin))
    multiyolo.save_checkpoint("a.pt", build(TWO_HEADS.replace("[dropout]", "[same]").replace("leaky", "bent")))
    (tmp_path / "ran").unlink()
    finished = python("heads.py", "list", tmp_path / "a.pt")
    assert finished.returncode == 2
    assert "needs the section 'same', the activation 'bent'" in finished.stderr
    assert not (tmp_path / "ran").exists()


def test_batch_norm_is_folded_however_deep_it_lies():
    def nested():
        plain = nn.Sequential(nn.Conv2d(24, 24, 1), nn.BatchNorm2d(24))
        return nn.Sequential(nn.Sequential(Convolution(24, 24, 3, (1, 1), 1, 1, 1, True, "leaky")), plain)

    model = build(with_layer("nested", nested))
    fused = model.fused()
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
    torch.testing.assert_close(fused(pictures()), model(pictures()), atol=1e-4, rtol=1e-4)


def test_darknet_weights_start_a_run_with_a_layer_that_they_cannot_hold_but_do_not_detect(shapes, tmp_path, capsys):
    cfg = write(tmp_path / "a.cfg", with_layer("mix", lambda: nn.Conv2d(24, 24, 1)))
    with open("a.weights", "wb") as file:
        write_darknet_weights(build(cfg.read_text()), file)
    with pytest.raises(UserError, match=r"\[mix\] has weights, which a.weights cannot hold"):
        multiyolo.Detector("a.weights")
    multiyolo.train("a.weights", shapes, forget=True, epochs=1, device="cpu")
    assert "New layers by number: 3." in capsys.readouterr().out


def test_a_layers_own_statistics_reach_the_checkpoint_from_all_ranks_and_stay_when_frozen(shapes, tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))
            self.register_buffer("constant", torch.tensor(0.1))

        def forward(self, x):
            if self.training:
                self.total = self.total + (1 + 2 * torch.distributed.get_rank())
            return x

    cfg = write(tmp_path / "a.cfg", with_layer("counter", Counter))
    run = multiyolo.train(cfg=cfg, data=shapes, epochs=1, batch_size=6, device="cpu,cpu")
    frozen = multiyolo.train(run.last, shapes, epochs=1, freeze="trunk", device="cpu")
    for weights in (saved(run.last)["weights"], saved(frozen.last)["weights"]):
        assert weights["layers.3.total"] == 4 * (1 + 3) / 2
        assert weights["layers.3.constant"] == torch.tensor(0.1)


def test_an_assignment_rule_decides_the_matches():
    multiyolo.register_assignment("best")(lambda pairs: pairs.iou == pairs.iou.amax(1, keepdim=True))
    model, box = build(), torch.tensor([[3.0, 5.0, 25.0, 26.0]])
    targets = multiyolo.Targets.from_torchvision([{"boxes": box, "labels": [1]}], "round")
    outputs = model(pictures(1))
    (matches,) = multiyolo.build_targets(model, outputs, targets, None, multiyolo.Settings(assignment="best"))["round"]
    overlaps = box_iou(box_convert(outputs["round"][0][..., :4].reshape(-1, 4), "cxcywh", "xyxy"), box)
    assert matches.positive.flatten().nonzero().tolist() == [[overlaps.argmax()]]


def test_an_augmentation_changes_the_batch_unless_the_run_overfits(cfg, shapes):
    multiyolo.register_augmentation("empty")(lambda image, objects, rng: (image, objects[:0]))
    options = {"cfg": cfg, "data": shapes, "epochs": 1, "augmentations": "empty", "device": "cpu"}
    assert multiyolo.train(**options).history[0]["round/box_loss"] == 0
    assert multiyolo.train(**options, overfit=4).history[0]["round/box_loss"] > 0


def test_an_optimizer_gets_the_groups_and_the_schedules_rate(cfg, shapes):
    made = []
    multiyolo.register_optimizer("mine")(lambda groups, settings: made.append(torch.optim.RMSprop(groups)) or made[0])
    run = multiyolo.train(cfg=cfg, data=shapes, epochs=1, optimizer="mine", weight_decay=0.5, device="cpu")
    assert {(group["lr"], group["weight_decay"]) for group in made[0].param_groups} == {
        (run.history[0]["lr"], decay) for decay in (0, 0.5)
    }
    assert "square_avg" in saved(run.last)["training"]["learner"]["optimizer"]["state"][0]


class Cells(multiyolo.GridLayer):
    """Boxes without anchors: (batch, cells, 4 + classes) corners and logits."""

    def __init__(self, channels, classes, stride):
        super().__init__()
        self.stride = stride
        self.tower = nn.Sequential(nn.Conv2d(channels, 32, 3, 1, 1), nn.ReLU(), nn.Conv2d(32, 4 + classes, 1))

    def forward(self, x):
        raw = self.tower(x).permute(0, 2, 3, 1)
        centres, reach = (self.ensure_grid(*x.shape[2:]) + 0.5) * self.stride, (raw[..., :4] + 1) * self.stride
        return torch.cat([centres - reach[..., :2], centres + reach[..., 2:], raw[..., 4:] - 3], -1).flatten(1, 2)


class CellsHead(HeadKind):
    labels, module = Labels.BOXES, Cells

    def layout(self, section, inputs):
        return Layout(inputs[0], {"channels": inputs[0].channels, "classes": self.classes(section), "stride": 8})

    def loss_terms(self, settings):
        def loss(output, targets):
            own = targets.roles >= 0
            image, boxes = targets.image[own], targets.boxes[own]
            x, y = ((boxes[:, :2] + boxes[:, 2:]) / 16).long().clamp(0, 7).T
            wanted = torch.zeros_like(output[..., 4:])
            wanted[image, y * 8 + x, targets.roles[own]] = 1
            classes = nn.functional.binary_cross_entropy_with_logits(output[..., 4:], wanted, reduction="none")
            return classes[targets.labelled].sum() + (output[image, y * 8 + x, :4] - boxes).abs().sum() / 8

        return {"all": LossTerm(loss)}

    def decode(self, output, thresholds, options):
        scores = 1 / (1 + np.exp(-output[:, 4:]))
        return multiyolo.suppress(Instances(output[:, :4], scores.argmax(1), scores.max(1)), thresholds)


def test_a_new_head_for_boxes_learns_beside_yolo_and_scores_alike_as_an_export(tmp_path):
    multiyolo.register_head("cells")(CellsHead)
    cfg = write(tmp_path / "a.cfg", TRUNK + head("round") + "[cells]\ntask=angular\nclasses=auto\nlayers=top\n")
    data = write_datasets(tmp_path / "data", train=120, val=20, side=64)
    run = multiyolo.train(cfg=cfg, data=data, epochs=12, val_every=12, lr=0.01, batch_size=8, device="cpu")
    assert run.scores["angular"]["AP50"] > 70
    multiyolo.export_onnx(run.model, tmp_path / "a.onnx")
    assert multiyolo.validate("a.onnx", data)["angular"]["AP"] == pytest.approx(run.scores["angular"]["AP"], abs=0.1)
    model = multiyolo.load_model(run.best)
    model.prepare_grids((96, 64))
    assert model.layers[-1].grid.shape == (8, 12, 2)
    assert f"layers.{len(model.layers) - 1}.grid" in model._ddp_params_and_buffers_to_ignore


def test_a_layer_that_also_uses_a_convolution_without_its_norm_is_not_folded():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.pair = nn.Sequential(nn.Conv2d(24, 24, 1), nn.BatchNorm2d(24))

        def forward(self, x):
            return self.pair(x) + self.pair[0](x)

    model = build(with_layer("twice", Twice))
    torch.testing.assert_close(model.fused()(pictures()), model(pictures()), atol=1e-4, rtol=1e-4)


def test_a_layer_that_breaks_its_own_layout_is_refused_at_its_line():
    with pytest.raises(UserError, match=r"test.cfg:\d+: \[half\] gives a map of 24 x 4 x 4, but .* 24 x 8 x 8"):
        build(with_layer("half", lambda: nn.MaxPool2d(2)))


def test_a_checkpoint_of_an_edited_plugin_is_not_called_damaged():
    multiyolo.save_checkpoint("a.pt", build(with_layer("mine", nn.Identity)))
    with_layer("mine", nn.PReLU)
    with pytest.raises(UserError, match=r"(?s)another version of its plugins.*layers.3.weight"):
        multiyolo.load_model("a.pt")


@pytest.mark.parametrize(
    ("setting", "register", "thing", "message"),
    [
        ("loss_terms", "loss_term", lambda output, matches: 0.0, "'mine' must return a tensor"),
        ("loss_terms", "loss_term", nn.Sigmoid, r"built as Sigmoid\(classes\)"),
        ("loss_terms", "loss_term", lambda output, matches: output.log(), "look at round/mine_loss, angular/mine_loss"),
        ("assignment", "assignment", lambda pairs: None, "must give a bool table"),
        ("augmentations", "augmentation", lambda image, objects, rng: (image, objects.boxes), "'mine' must return"),
        ("optimizer", "optimizer", lambda groups, _: torch.optim.SGD(groups[0]["params"]), "built from the groups"),
    ],
)
def test_a_faulty_extension_is_named_and_leaves_the_folder_free(cfg, shapes, setting, register, thing, message):
    getattr(multiyolo, f"register_{register}")("mine")(thing)
    options = {"cfg": cfg, "data": shapes, "epochs": 1, "device": "cpu", "out": "run"}
    with pytest.raises(UserError, match=message):
        multiyolo.train(**options, **{setting: "mine"})
    assert multiyolo.train(**options).best.exists()


def test_a_fault_in_decoding_is_named_and_costs_no_training(shapes, tmp_path, capsys):
    multiyolo.register_head("cells")(type("Faulty", (CellsHead,), {"decode": lambda self, output, *_: output}))
    cfg = write(tmp_path / "a.cfg", TRUNK + head("round") + "[cells]\ntask=angular\nclasses=auto\nlayers=top\n")
    with pytest.raises(UserError, match=r"`decode` of the head \[cells\] must return `Instances`"):
        multiyolo.train(cfg=cfg, data=shapes, epochs=1, device="cpu", out="run")
    assert saved("run/last.pt")["training"]["progress"]["step"] == 2
    multiyolo.register_head("cells")(CellsHead)
    assert multiyolo.train(resume="run", device="cpu", plugins=write(tmp_path / "new.py", "")).best.exists()
    assert "without the code that is now in" in capsys.readouterr().err
