"""What a run is given to keep, or has no labels for, keeps its score."""

import shutil
from pathlib import Path

import pytest
import torch

import heads
import multiyolo
import train
from models import UserError, load_model, save_checkpoint
from models.surgery.costs import describe_parts
from tests.helpers import (
    BRANCHES,
    TRAINED,
    TRUNK,
    TWO_HEADS,
    build,
    call,
    head,
    pictures,
    same_outputs,
    same_weights,
    saved,
    write,
)
from utils.training.run.state import start_run
from utils.training.settings import Settings
from utils.training.setup.choice import ModelChoice


def fit(weights, data, **options):
    return multiyolo.train(weights, data, **{"epochs": 1, "device": "cpu"} | options)


def start(weights, data, keep_base=None, **settings):
    return start_run(ModelChoice(weights=str(weights), keep_base=keep_base), [str(data)], Settings(**settings), None)


@pytest.fixture
def renamed(shapes, tmp_path):
    """Makes a copy of the round shapes with these class names. Its labels have only the ids 0 and 1."""

    def renamed(*names):
        folder = shutil.copytree(shapes.parent / "round", tmp_path / "-".join(names[:3]))
        return write(Path(folder, "data.yaml"), f"train: images/train\nval: images/val\nnames: [{', '.join(names)}]")

    return renamed


def test_keep_base_alone_keeps_coco_exactly_and_forks_at_stride_8(shared, shapes, capsys):
    nano, names = shared / "onnx/yolox_nano.onnx", shared / "darknet/models/coco.names"
    base = load_model(nano, names=names)
    run = fit(base, {"round": shapes.parent / "round"}, keep_base="coco", img_size=64)
    assert same_outputs(run.model, base, "coco", "default")
    assert max(run.model.graph.trunk) == base.graph.find_layer("stride8")
    trunk, coco, new = (part.flops for part in describe_parts(run.model))
    assert 60 < 100 * new / (trunk + coco) < 70
    assert f"round branches at layer stride8, and adds {100 * new / (trunk + coco):.0f}% to" in capsys.readouterr().out


def test_the_early_fork_is_only_for_new_detection_heads_on_a_frozen_trunk(fastest, shapes):
    images = sorted(shapes.parent.glob("round/images/train/*"))
    table = write(Path("sky.csv"), "image,sky\n" + "".join(f"{path},{n % 2}\n" for n, path in enumerate(images)))
    base, data = load_model(fastest).graph, shapes.parent / "round"
    early, explicit = (start(fastest, data, "coco", freeze=freeze).model.graph for freeze in ((), "trunk"))
    assert early.trunk == explicit.trunk < base.trunk
    assert [early.nodes[max(early.trunk) + step].layout.shape.stride for step in (0, 1)] == [8, 16]
    assert start(fastest, data, "coco", freeze="none").model.graph.trunk == base.trunk
    assert start(fastest, table, "coco").model.graph.trunk == base.trunk


@pytest.mark.parametrize("freeze", [(), "bn", "trunk", "none"])
@pytest.mark.parametrize("task", ["round", "new"])
def test_heads_without_a_dataset_stay_exact_through_a_resume(shapes, task, freeze):
    first = fit(TRAINED, {task: shapes.parent / "round"}, freeze=freeze)
    model, old = load_model(multiyolo.train(resume=first.folder, epochs=2, device="cpu").last), load_model(TRAINED)
    assert same_outputs(model, old, "angular") == (freeze != "none")
    assert not same_outputs(model, old, task, "round")


def test_a_classifier_and_branches_without_labels_stay_exact(shapes):
    old = build(BRANCHES).eval()
    new = load_model(fit(old, shapes).last)
    with torch.no_grad():
        before, after = old(pictures()), new(pictures())
    for name in ("light", "round/masks", "angular/keypoints"):
        torch.testing.assert_close(after[name], before[name], rtol=0, atol=0)
    assert not same_outputs(new, old, "round")


def test_layers_that_no_kept_head_reads_go_on_learning(shapes):
    text = TRUNK + head("old", "middle") + head("round") + head("angular")
    run = start_run(ModelChoice(weights=build(text, {})), [str(shapes)], Settings(forget=True), None)
    assert run.frozen == {0, 1} < run.model.graph.trunk


def test_a_dataset_that_names_a_heads_classes_without_labelling_them_is_refused(fastest, renamed):
    coco = load_model(fastest).class_names["default"]
    data = renamed("circle", "ring", *coco)
    with pytest.raises(UserError, match=r"forget 80 of .*: person, bicycle.*--keep-base NAME.*--forget"):
        fit(fastest, data, out="run")
    assert not Path("run").exists()
    assert start(fastest, data, "coco").model.class_names["coco"] == coco
    assert len(start(fastest, data, forget=True).data.tasks[0].names) == 82


def test_ordinary_fine_tuning_replaces_the_classes_of_an_unnamed_head(fastest, renamed):
    run = start(fastest, renamed("person", "ring", "unicorn"))
    assert (run.frozen, list(run.model.class_names.values())) == (set(), [["person", "ring", "unicorn"]])


@pytest.mark.parametrize("freeze", [(), "trunk", "none"])
@pytest.mark.parametrize("names", [("ring", "ring"), ("ring", "disc"), ("ring", "disc", "circle"), ("a", "b")])
def test_a_named_head_keeps_all_its_classes(renamed, names, freeze):
    data = f"round={renamed(*names)}"
    with pytest.raises(UserError, match=r"Task round would forget . of .*: circle.*NEW_NAME=DATASET.*--forget"):
        start(TRAINED, data, freeze=freeze)
    assert start(TRAINED, data, freeze=freeze, forget=True).model.tasks == ["round", "angular"]


def test_a_classifier_keeps_its_classes(shapes):
    images = sorted(shapes.parent.glob("round/images/train/*"))
    rows = "".join(f"{path},{['dim', 'fair'][n % 2]}\n" for n, path in enumerate(images))
    save_checkpoint(Path("model.pt"), build(BRANCHES))
    with pytest.raises(UserError, match="Task light would forget 1 of .*: bright"):
        start("model.pt", f"light={write(Path('light.csv'), 'image,light' + chr(10) + rows)}")


@pytest.mark.parametrize("forget", [False, True])
def test_the_head_that_keep_base_names_is_never_replaced(fastest, shapes, forget):
    with pytest.raises(
        UserError, match=r"Task coco would forget 80 of .*NEW_NAME=DATASET\. .*--add-classes.* images of them\.$"
    ):
        start(fastest, f"coco={shapes.parent / 'round'}", "coco", forget=forget)


def test_a_class_that_never_had_a_label_need_not_be_kept(renamed):
    data = {"round": renamed("circle", "ring", "rare")}
    first = multiyolo.train(cfg=write(Path("one.cfg"), TRUNK + head("")), data=data, epochs=1, device="cpu")
    assert call(heads, "extract", first.best, "--tasks", "round", "--out", "moved.pt") == 0
    assert start("moved.pt", f"round={data['round']}").model.class_names["round"] == ["circle", "ring", "rare"]


def test_a_class_that_another_dataset_labels_is_kept_by_it(shapes, renamed):
    choice, data = (
        ModelChoice(weights=str(TRAINED)),
        [f"round={renamed('ring', 'ring')}", f"x={shapes.parent / 'round'}"],
    )
    assert start_run(choice, data, Settings(), None).model.class_names["round"] == ["circle", "ring"]
    with pytest.raises(UserError, match="forget 1 of"):
        start_run(choice, data, Settings(cross_task=False), None)


@pytest.mark.parametrize("key", ["channel_order=bgr", "letter_box=1"])
def test_a_cfg_cannot_change_the_pixels_of_a_kept_head(shapes, key):
    cfg = write(Path("edited.cfg"), load_model(TRAINED).graph.to_text().replace("[net]", f"[net]\n{key}"))
    with pytest.raises(UserError, match="would change the input of angular"):
        fit(TRAINED, {"round": shapes.parent / "round"}, cfg=cfg)


def test_freezing_nothing_and_the_trunk_is_refused(shapes, capsys):
    assert call(train, "--weights", TRAINED, "--data", shapes, "--freeze", "none", "trunk") == 2
    assert "none or trunk" in capsys.readouterr().err


@pytest.mark.parametrize(("side", "size"), [(64, (64, 64)), (96, (96, 32)), (128, (128, 128))])
def test_models_of_different_sizes_merge_only_at_a_stated_size(capsys, side, size):
    save_checkpoint(Path("a.pt"), build(TRUNK + head("a")))
    save_checkpoint(Path("b.pt"), build(TRUNK.replace("width=64\nheight=64", "width=96\nheight=32") + head("b")))
    assert call(heads, "merge", "a.pt", "b.pt", "--out", "both.pt") == 2
    assert "inputs of 64 x 64 and 96 x 32" in capsys.readouterr().err
    assert call(heads, "merge", "a.pt", "b.pt", "--img-size", side, "--out", "both.pt") == 0
    assert load_model("both.pt").graph.size == size


def test_a_cfg_that_says_nothing_of_pixels_takes_the_weights(shapes):
    weights = build(TWO_HEADS.replace("[net]", "[net]\nchannel_order=bgr\npixel_max=255"))
    choice = ModelChoice(cfg=str(write(Path("plain.cfg"), TWO_HEADS)), weights=weights)
    model = start_run(choice, [f"round={shapes.parent / 'round'}"], Settings(), None).model
    assert same_outputs(model, weights, "angular")


def test_layers_that_the_caller_froze_are_not_trained_unasked(shapes):
    model = load_model(TRAINED)
    model.layers[0].requires_grad_(False)
    with pytest.raises(UserError, match="requires_grad flags are not used"):
        fit(model, shapes)
    assert torch.equal(fit(model, shapes, freeze="trunk").model.layers[0].conv.weight, model.layers[0].conv.weight)


def test_a_run_of_an_earlier_format_goes_on_training_the_layers_that_it_trained(shapes):
    run = fit(TRAINED, {"round": shapes.parent / "round"}, freeze="none")
    contents = saved(run.last) | {"format_version": 2}
    del contents["training"]["frozen"]
    contents["training"]["settings"]["freeze"] = ()
    torch.save(contents, write(Path("old/last.pt"), ""))
    resumed = [multiyolo.train(resume=folder, epochs=2, device="cpu").last for folder in (run.folder, "old")]
    assert same_weights(*resumed)


def test_leave_to_forget_does_not_pass_to_a_run_that_reuses_the_settings(renamed):
    data = {"round": renamed("disc", "hoop")}
    first = fit(TRAINED, data, forget=True)
    with pytest.raises(UserError, match="--forget"):
        fit(TRAINED, data, hyp=first.folder / "settings.yaml")


def test_a_head_of_the_weights_that_the_cfg_lacks_is_named(shapes, capsys):
    assert call(heads, "extract", TRAINED, "--tasks", "round", "--out", "one.pt") == 0
    fit(TRAINED, {"round": shapes.parent / "round"}, cfg="one.cfg")
    assert "This model has no angular." in capsys.readouterr().out
