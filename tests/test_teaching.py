"""Fusing, adding classes, keeping a head while the trunk learns, and compressing, as users run them."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import heads
import multiyolo
import train
from models import UserError, load_model, save_checkpoint
from models.surgery.costs import count_export_flops, count_flops
from models.surgery.extracting import extract_tasks, rename_tasks, retile
from tests.helpers import BRANCHES, EXAMPLES, TRAINED, TRUNK, build, call, same_weights, saved, write, write_clip
from tests.scenarios import confident, skip_plots
from tests.wedges import write_rich
from utils.datasets.generated import write_datasets
from utils.datasets.image_hashes import image_hash
from utils.training.builders import build_sampler
from utils.training.run.state import start_run
from utils.training.settings import Settings
from utils.training.setup.choice import ModelChoice

WEDGES = (
    "[net]\nwidth=96\nheight=96\nletter_box=1\nlicense=Wedge-1.0\n"
    + TRUNK.partition("height=64\n")[2].removesuffix("[dropout]\n")
    + "[anchor_free]\nlayers=middle,top\nclasses=auto\ntowers=16x3\n[masks]\n[keypoints]\npoints=auto\n"
)


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    skip_plots(monkeypatch)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two datasets, whose images show the shapes of both."""
    return write_datasets(tmp_path_factory.mktemp("data"), train=64, val=24, side=64).parent


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A trained model of each dataset, by its task."""
    folder = tmp_path_factory.mktemp("models")
    for task in ("round", "angular"):
        save_checkpoint(folder / f"{task}.pt", extract_tasks(load_model(TRAINED), [task]))
    return {task: folder / f"{task}.pt" for task in ("round", "angular")}


def ap50(model, data, task):
    return multiyolo.validate(model, {task: data / task}, device="cpu", backend="torch")[task]["AP50"]


def start(weights, data=(), **options):
    settings = Settings(**{name: options.pop(name) for name in list(options) if hasattr(Settings, name)})
    return start_run(ModelChoice(weights=str(weights), **options), list(map(str, data)), settings, None)


def stop_at(step):
    def on_step(trainer, _):
        if trainer.progress.step == step:
            os.kill(os.getpid(), signal.SIGINT)

    return on_step


# ---- Fusing ----


def test_fusing_a_checkpoint_and_an_export_keeps_both_scores_and_learns_from_no_scored_image(data, models, capsys):
    multiyolo.export_onnx(load_model(models["angular"]), "angular.onnx")
    datasets = [f"{task}={data / task}" for task in models]
    flags = ["--unlabelled", data, "--data", *datasets, "--steps", 150, "--hyp", write(Path("a.yaml"), "lr: 0.01")]
    assert call(heads, "fuse", models["round"], "angular.onnx", *flags, "--out", "both.pt") == 0
    fused, printed = load_model("both.pt"), capsys.readouterr().out
    assert fused.class_names == load_model(TRAINED).class_names and Path("both.cfg").exists()
    for task, teacher in models.items():
        before, after = ap50(teacher, data, task), ap50(fused, data, task)
        assert after > before - 10 > 50
        assert [f"{before:.1f}", f"{after:.1f}"] in [line.split()[-2:] for line in printed.splitlines()]
    assert "48 validation images are left out" in printed
    assert fused.trained_on.isdisjoint(image_hash(str(path)) for path in data.glob("*/images/val/*"))
    assert len(fused.trained_on) == 128 - 13
    apart = sum(count_flops(load_model(path), (64, 64)) for path in models.values())
    assert f"{count_flops(fused, (64, 64)) / apart:.2f} x the" in printed


def test_masks_keypoints_and_classes_are_taught_across_families_and_sizes(models, tmp_path):
    wedges = write_rich(tmp_path / "wedges", ["masks", "keypoints"], count=16)
    options = {"epochs": 40, "val_every": 40, "lr": 0.01, "batch_size": 8, "cache": True, "device": "cpu"}
    teacher = multiyolo.train(cfg=write(Path("w.cfg"), WEDGES), data=wedges, **options).best
    classifier = build(TRUNK + "[classify]\nclasses=2\n", {"default": ["dim", "bright"]})
    student = build(
        WEDGES.replace("=96", "=80").replace("Wedge", "Student").partition("[masks]")[0], {"default": ["a"]}
    )
    fused = multiyolo.fuse(
        {"first": student, "wedge": teacher, "light": classifier},
        tmp_path / "wedges",
        "all.pt",
        data={"wedge": wedges},
        steps=80,
        lr=0.01,
        batch_size=4,
    )
    for name in ("AP50", "mask_AP50", "keypoint_AP50"):
        assert min(fused.scores["wedge"][name], fused.agreement["wedge"][name]) > 60, name
    assert fused.agreement["light"]["accuracy"] == 100
    assert fused.model.graph.licences == ["Student-1.0", "Wedge-1.0"]
    assert fused.model.description.fields("wedge") == load_model(teacher).description.fields("wedges")
    assert fused.rare_classes["first"] == ["a"] and "of first are too rare in the images to be taught: a." in str(fused)


def test_a_stopped_fusion_goes_on_by_the_same_call_and_ends_as_an_unbroken_one(data, models, capsys):
    images = shutil.copytree(data / "round/images/train", "images")
    options = {"models": [load_model(models["round"]), models["angular"]], "unlabelled": images, "steps": 4}
    unbroken = multiyolo.fuse(out="unbroken.pt", **options)
    with pytest.raises(KeyboardInterrupt):
        multiyolo.fuse(out="a.pt", callbacks=[stop_at(2)], **options)
    assert not Path("a.pt").exists()
    with pytest.raises(UserError, match="other models, images or settings"):
        multiyolo.fuse(out="a.pt", **options | {"steps": 5})
    shutil.copytree("a-run", "copy")
    assert same_weights(multiyolo.fuse(out="a.pt", **options).path, unbroken.path)
    assert "at step 2 and saved. Go on with the same command" in capsys.readouterr().out
    assert same_weights(multiyolo.train(resume="copy").best, unbroken.path)
    with pytest.raises(UserError, match="exists"):
        multiyolo.fuse(out="a.pt", **options)


def test_two_ranks_fuse_as_one_does(data, models):
    options = {"steps": 2, "freeze": "bn", "optimizer": "sgd"}
    images = {task: data / task / "images/train" for task in models}
    one, two = (multiyolo.fuse(models, images, f"{n}.pt", device=n, **options) for n in ("cpu", "cpu,cpu"))
    torch.testing.assert_close(one.model.state_dict(), two.model.state_dict(), rtol=0, atol=1e-5)
    assert dict(two.agreement["round"]) == pytest.approx(dict(one.agreement["round"]), abs=0.5)


def test_tasks_of_one_name_are_kept_apart_and_names_say_whose_images_are_whose(data, models):
    unnamed = rename_tasks(load_model(models["round"]), {"round": "default"})
    save_checkpoint("my model.pt", unnamed)
    given = [models["round"], models["round"], "my model.pt", f"old={TRAINED}"]
    images = [data / "round/images/val", f"old={data / 'angular/images/val'}"]
    fused = multiyolo.fuse(given, images, "a.pt", steps=1)
    assert fused.model.tasks == ["round", "round-2", "my model", "old-round", "old-angular"]
    taught = {entry.split(";")[2] for entry in saved("a-run/last.pt")["training"]["image_list"].split("/")}
    assert taught == {"0,1,2,3,4", "3,4"}


def test_a_new_head_starts_from_its_teacher_only_if_their_trunks_are_related(data, models):
    stranger, options = load_model(models["angular"]), {"unlabelled": [str(data / "round/images/val")]}
    for layer in stranger.layers[:3]:
        layer.conv.reset_parameters()
    for teacher, is_copied in ((load_model(models["angular"]), True), (stranger, False)):
        model = start(models["round"], teachers=[("angular", teacher)], **options).model
        ours, theirs = (each.layers[each.graph.outputs["angular"][0] - 1].conv.weight for each in (model, teacher))
        assert torch.equal(ours, theirs) == is_copied


def test_real_models_of_two_families_fuse_with_one_names_file(shared, fastest):
    images = Path("images")
    images.mkdir()
    for path in sorted((shared / "data/voc/images").iterdir())[:20]:
        shutil.copy(path, images)
    files = [shared / "onnx/yolox_nano.onnx", fastest, f"fish={shared / 'models/fish.pt'}"]
    flags = ["--names", shared / "darknet/models/coco.names", "--steps", 1, "--batch-size", 2, "--img-size", 160]
    assert call(heads, "fuse", *files, "--unlabelled", images, *flags, "--out", "a.pt") == 0
    model = load_model("a.pt")
    assert [names[0] for names in model.class_names.values()] == ["person", "person", "fish"]
    assert model.tasks == ["yolox_nano", "yolo-fastest-1.1", "fish"]
    assert max(model.graph.trunk) == model.graph.find_layer("stride32")


def test_an_exports_flops_are_its_models():
    model = confident()
    multiyolo.export_onnx(model, "a.onnx")
    assert count_export_flops(Path("a.onnx"), (96, 64)) == pytest.approx(count_flops(model, (96, 64)), rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.pt --unlabelled images", "two or more"),
        ("x=a.pt x=a.pt --unlabelled images", "Two models are named 'x'"),
        ("a.onnx a.pt --unlabelled images", "Put another model first"),
        ("a.pt b=a.pt --unlabelled c=images", "the models are round, b"),
        ("a.pt b=a.pt --unlabelled b=images", "Add --unlabelled round="),
        ("a.pt b=a.pt --unlabelled images --out out.onnx", "export.py makes"),
        ("a.pt b=a.pt --unlabelled nowhere", "no such folder"),
        ("a.pt b=a.pt --unlabelled images --steps 0", "at least 1"),
        ("a.pt b=a.pt --unlabelled images --names c=a.txt", "no model is given as c="),
        ("a.pt numbers.pt --unlabelled images --plugins PLUGIN", "cannot teach"),
    ],
)
def test_fusing_refuses_a_mistake_and_writes_no_model(data, models, capsys, arguments, message):
    shutil.copy(models["round"], "a.pt")
    shutil.copytree(data / "round/images/val", "images")
    if "onnx" in arguments:
        multiyolo.export_onnx(load_model("a.pt"), "a.onnx")
    if "PLUGIN" in arguments:
        multiyolo.load_plugins(EXAMPLES / "regress_head.py")
        save_checkpoint("numbers.pt", build(TRUNK + "[regress]\n", {}))
    words = [EXAMPLES / "regress_head.py" if word == "PLUGIN" else word for word in arguments.split()]
    assert call(heads, "fuse", *words, *(() if "--out" in words else ("--out", "out.pt"))) == 2
    assert message in capsys.readouterr().err and not list(Path().glob("out*"))


# ---- Adding classes, and keeping a head while the trunk learns ----


def test_added_classes_follow_the_old_which_keep_their_score_though_the_new_images_show_them_unlabelled(data, models):
    options = {"epochs": 25, "val_every": 25, "lr": 0.01, "cache": True, "device": "cpu"}
    scenes = data / "round/images/train"
    run = multiyolo.train(models["round"], data / "angular", add_classes=True, unlabelled=scenes, **options)
    assert run.model.class_names == {"round": ["circle", "ring", "square", "triangle"]}
    assert ap50(run.best, data, "round") > ap50(models["round"], data, "round") - 5
    assert ap50(run.best, data, "angular") > 60
    assert run.scores["round/agreement"].counts.astype(bool).tolist() == [True, True, False, False]
    assert {"round/teacher_loss", "round/box_loss", "round/agreement/AP50"} <= set(run.history[-1])
    assert not any("teacher" in name for name in saved(run.last)["weights"])


def test_adding_classes_without_the_old_scenes_stops_and_says_what_to_give(data, models, capsys):
    assert call(train, "--weights", models["round"], "--data", data / "angular", "--add-classes") == 2
    assert "--unlabelled" in capsys.readouterr().err and not Path("runs").exists()
    save_checkpoint("blind.pt", build(TRUNK + "[anchor_free]\nclasses=2\n", {"default": ["cat", "dog"]}))
    flags = ["--data", data / "angular", "--add-classes", "--unlabelled", data / "round/images/val"]
    assert call(train, "--weights", "blind.pt", *flags) == 2
    assert "finds none of its classes" in capsys.readouterr().err and not Path("runs").exists()


def test_a_new_class_of_an_old_name_is_that_class_and_branches_keep_their_classes(data):
    dataset = shutil.copytree(data / "angular", "angular")
    write(Path(dataset, "data.yaml"), "train: images/train\nval: images/val\nnames: [kite, Ring]")
    save_checkpoint("a.pt", build(BRANCHES))
    run = start("a.pt", [f"round={dataset}"], add_classes=True, unlabelled=[str(data / "round/images/train")])
    assert run.model.class_names["round"] == ["circle", "ring", "kite"]
    assert {int(label) for sample in run.data.train for label in sample.objects.classes} == {1, 2}
    assert run.model.description.branch_classes("round", "masks") == ["circle", "ring"]
    assert not run.frozen and [teacher.task for teacher in run.teachers] == ["round", "angular", "light"]
    assert "unlabelled" not in run.model.graph.output("round").options


def test_numbered_classes_are_not_added_to_numbered_ones(data):
    dataset = shutil.copytree(data / "angular", "angular")
    write(Path(dataset, "data.yaml"), "train: images/train\nval: images/val\nnc: 2")
    save_checkpoint("a.pt", build(TRUNK + "[anchor_free]\nclasses=3\n", {}))
    with pytest.raises(UserError, match="both are only numbered"):
        start("a.pt", [dataset], add_classes=True, unlabelled=[dataset])


def test_a_kept_head_keeps_its_score_while_its_trunk_and_statistics_learn(data, models):
    options = {"epochs": 12, "val_every": 12, "lr": 0.01, "cache": True, "device": "cpu", "keep_base": "old"}
    run = multiyolo.train(
        models["round"], {"angular": data / "angular"}, unlabelled=data / "round/images/train", **options
    )
    before, after = load_model(models["round"]).state_dict(), run.model.state_dict()
    assert not any(
        torch.equal(before[name], after[name]) for name in ("layers.0.conv.weight", "layers.0.norm.running_mean")
    )
    assert ap50(run.best, data, "round") > ap50(models["round"], data, "round") - 5
    assert run.scores["angular"]["AP50"] > 60


def test_a_kept_head_without_images_of_its_own_stays_frozen(data):
    save_checkpoint("a.pt", build(BRANCHES))
    run = start("a.pt", [f"new={data / 'round'}"], unlabelled=[f"round={data / 'angular/images/train'}"])
    assert [teacher.task for teacher in run.teachers] == ["round"] and {0, 1, 2} <= run.frozen


# ---- Teachers beside labels, and their images ----


def test_a_teacher_teaches_the_dataset_that_has_its_classes_on_that_datasets_images_alone(data, models):
    save_checkpoint("big.pt", rename_tasks(load_model(models["angular"]), {"angular": "default"}))
    run = start(TRAINED, [data / "data.yaml"], teachers=[("", "big.pt")], unlabelled=[str(write_clip("a.mp4", 30))])
    assert [(teacher.task, teacher.head) for teacher in run.teachers] == [("angular", "default")]
    kinds = [(sample.labelled, sample.taught) for sample in run.data.train]
    assert [kinds.count(kind) for kind in (((0,), ()), ((1,), (0,)), ((), (0,)))] == [64, 64, 30]
    sampler = build_sampler(run)
    drawn = [kinds[index][0] for step in range(sampler.steps_per_epoch) for index in sampler.step(step)]
    assert (len(drawn), drawn.count(())) == (256, 128)


def test_the_end_of_a_video_is_held_out_and_does_not_teach(models):
    run = start(models["round"], teachers=[("", str(models["angular"]))], unlabelled=[str(write_clip("a.mp4", 30))])
    train_frames, val_frames = (
        [int(Path(s.path).stem[-6:]) for s in split] for split in (run.data.train, run.data.val)
    )
    assert (train_frames, val_frames) == (list(range(27)), [27, 28, 29])


def test_a_tiled_teachers_task_sees_tiles(data, models):
    images = [str(data / "round/images/val")]
    run = start(models["round"], teachers=[("small", retile(load_model(models["angular"]), 32))], unlabelled=images)
    assert list(run.model.graph.tilings) == ["small"] and len(run.examples.train) == 5 * len(run.data.train)


def test_resuming_finds_the_teacher_again_and_refuses_a_changed_one(data, models):
    shutil.copy(models["angular"], "big.pt")
    images = Path(shutil.copytree(data / "round/images/train", "images"))
    options = {"teachers": "big.pt", "unlabelled": images, "epochs": 1, "out": "run", "callbacks": [stop_at(1)]}
    with pytest.raises(KeyboardInterrupt):
        multiyolo.train(TRAINED, data / "data.yaml", **options)
    Path("big.pt").rename("moved.pt")
    with pytest.raises(UserError, match="teacher of task angular cannot be loaded"):
        multiyolo.train(resume="run")
    shutil.copy(models["round"], "big.pt")
    with pytest.raises(UserError, match="has changed"):
        multiyolo.train(resume="run")
    with pytest.raises(UserError, match="none of the teachers"):
        multiyolo.train(resume="run", teachers="big.pt")
    next(images.iterdir()).unlink()
    assert len(multiyolo.train(resume="run", teachers="moved.pt", unlabelled=images.rename("elsewhere")).history) == 1


def test_images_that_a_teacher_was_trained_on_are_not_scored(data, models):
    teacher, seen = load_model(models["round"]), sorted(data.glob("round/images/val/*"))[:4]
    teacher.trained_on = frozenset(image_hash(str(path)) for path in seen)
    run = start(models["round"], [data / "round"], teachers=[("", teacher)])
    assert len(run.data.val) == 20 and teacher.trained_on < run.model.trained_on


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unlabelled": ["IMAGES"]}, "nothing in this run learns from such images"),
        ({"teachers": [("round", "angular")]}, "knows no class of task round"),
        ({"teachers": [("round", "round"), ("", "round")]}, "two teachers"),
        ({"teachers": [("", "round")], "unlabelled": ["rund=IMAGES"]}, "Did you mean 'round'"),
    ],
)
def test_training_refuses_teachers_and_images_that_would_do_nothing(data, models, options, message):
    teachers = [(task, str(models[name])) for task, name in options.get("teachers", ())]
    images = [each.replace("IMAGES", str(data / "angular")) for each in options.get("unlabelled", ())]
    with pytest.raises(UserError, match=message):
        start(models["round"], [data / "round"], teachers=teachers, unlabelled=images)
