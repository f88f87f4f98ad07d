"""No score is measured on an image that a task trains on."""

import json
import shutil
from pathlib import Path
from tempfile import mkdtemp

import pytest
from PIL import Image

import export
import heads
import multiyolo
import train
import val
from tests.helpers import TRAINED, call, write, write_image
from utils.datasets.dataset import Datasets
from utils.datasets.image_hashes import image_hash
from utils.training.run.state import start_run
from utils.training.settings import Settings
from utils.training.setup.background import add_background
from utils.training.setup.choice import ModelChoice


@pytest.fixture
def dataset(shapes, tmp_path):
    return Path(shutil.copytree(shapes.parent / "round", tmp_path / "round"))


def names(samples):
    return sorted(Path(sample.path).name for sample in samples)


def scored(*data, **options):
    """The images that a training run scores, and those that val.py does."""
    return [names(Datasets(data, training, for_scores=True, **options).checked().val) for training in (True, False)]


def copy_into(dataset, split, image, stem):
    shutil.copy(image, dataset / f"images/{split}/{stem}{image.suffix}")
    shutil.copy(dataset / f"labels/train/{image.stem}.txt", dataset / f"labels/{split}/{stem}.txt")


@pytest.mark.parametrize("layout", ["no val key", "val is train", "a folder", "a copy of train"])
def test_without_a_validation_split_val_py_scores_what_training_held_out(dataset, layout):
    lines = {"val is train": "val: images/train", "a copy of train": "val: images/again"}
    data = write(dataset / "data.yaml", f"train: images/train\nnames: [circle, ring]\n{lines.get(layout, '')}")
    for kind in ("images", "labels"):
        shutil.copytree(dataset / kind / "train", dataset / kind / "again")
    data = f"round={dataset / 'images/train' if layout == 'a folder' else data}"
    in_training, in_val = scored(data)
    assert (in_val, len(in_val)) == (in_training, 2)
    assert len(Datasets([data], for_scores=True).data.train) == 10


def test_a_validation_folder_within_the_training_folder_is_scored_and_not_trained_on(dataset):
    data = write(dataset / "data.yaml", "train: images\nval: images/val\nnames: [circle, ring]")
    run = Datasets([data], for_scores=True).checked()
    folders = [[Path(sample.path).parent.name for sample in split] for split in (run.train, run.val)]
    assert folders == [["train"] * 12, ["val"] * 10]
    assert scored(data) == [names(run.val)] * 2


def test_val_py_gives_the_runs_own_score_and_can_score_everything(dataset):
    data = {"round": dataset / "images/train"}
    run = multiyolo.train(TRAINED, data, epochs=1, device="cpu")
    held_out, whole = (multiyolo.validate(run.best, data, split=split)["round"] for split in ("val", "train"))
    assert held_out["AP"] == pytest.approx(run.scores["round"]["AP"], abs=1e-3)
    assert whole.counts.sum() > held_out.counts.sum() == run.scores["round"].counts.sum()


@pytest.mark.parametrize(
    ("file", "count"), [("val.json", 20), ("instances_val2017.json", 20), ("test/labels.json", 20), ("a.json", 3)]
)
def test_a_file_that_is_named_as_a_validation_or_test_split_is_scored_whole(tmp_path, file, count):
    file = tmp_path / "set" / file
    images = [{"id": id_, "file_name": write_image(file.parent / f"{id_}.png").name} for id_ in range(20)]
    boxes = [{"id": id_, "image_id": id_, "category_id": 1, "bbox": [1, 1, 9, 9]} for id_ in range(20)]
    write(file, {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "a"}]})
    assert len(Datasets([file], training=False, for_scores=True).checked().val) == count


def test_copies_of_training_images_are_left_out_by_every_command(dataset, capsys):
    expected, data = multiyolo.validate(TRAINED, dataset)["round"], f"round={dataset}"
    for number, image in enumerate(sorted(dataset.glob("images/train/*"))[:3]):
        copy_into(dataset, "val", image, f"renamed{number}")
    capsys.readouterr()
    assert call(val, "--weights", TRAINED, "--data", data, "--save-json", "--out", "val") == 0
    assert call(train, "--check", "--data", data) == 0
    run = multiyolo.train(TRAINED, data, epochs=1, lr=0, freeze="bn", device="cpu")
    assert capsys.readouterr().out.count("3 x image not scored, since it is a training image too") == 3
    assert run.scores["round"].counts.tolist() == expected.counts.tolist()
    assert multiyolo.validate(TRAINED, dataset)["round"].overall == expected.overall
    assert "renamed" not in json.dumps([path.read_text() for path in Path("val").glob("*.json")])


def test_a_copy_of_another_tasks_training_image_is_left_out_too(dataset, shapes):
    data = f"round={dataset}", f"angular={shapes.parent / 'angular'}"
    before = scored(*data)
    image = sorted(shapes.parent.glob("angular/images/train/*"))[0]
    shutil.copy(image, dataset / f"images/val/other{image.suffix}")
    assert scored(*data) == before


def test_the_test_split_is_cleared_of_copies(dataset):
    write(dataset / "data.yaml", "train: images/train\ntest: images/val\nnames: [circle, ring]")
    copy_into(dataset, "val", sorted(dataset.glob("images/train/*"))[0], "renamed")
    assert len(Datasets([dataset], training=False, split="test", for_scores=True).checked().val) == 10


def test_files_that_differ_in_one_byte_are_different_images(tmp_path):
    pixels = bytearray(write_image(tmp_path / "one.bmp").read_bytes())
    for number, name in enumerate(["train/a", "train/b", "val/a", "val/b"]):
        pixels[-1] = number % 3
        write(tmp_path / f"set/images/{name}.bmp", bytes(pixels))
        write(tmp_path / f"set/labels/{name}.txt", "0 .5 .5 .2 .2")
    assert scored(tmp_path / "set") == [["a.bmp"], ["a.bmp"]]


def test_val_py_needs_no_readable_training_split(dataset):
    for file in dataset.glob("labels/train/*"):
        file.write_text("not a label")
    assert multiyolo.validate(TRAINED, dataset)["round"]["AP50"] > 80


def test_a_copy_of_a_validation_image_is_no_background(dataset):
    image = sorted(dataset.glob("images/val/*"))[0]
    shutil.copy(image, write_image(Path("empty/scene.png")).with_name(f"renamed{image.suffix}"))
    data = Datasets([dataset]).checked()
    add_background(data, ["empty"])
    assert names(data.train[12:]) == ["scene.png"]


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    """A checkpoint that was trained on the round shapes' training split."""
    out = tmp_path_factory.mktemp("trained")
    return multiyolo.train(TRAINED, {"round": shapes.parent / "round"}, epochs=1, device="cpu", out=out).best


def scored_by(model, images):
    """The ids of the images that a model is scored on. Its threshold is so low that each has a detection."""
    out = Path(mkdtemp(dir="."))
    multiyolo.validate(model, {"round": images}, conf_thres=0, out=out, save_json=True, device="cpu")
    return {result["image_id"] for result in json.loads((out / "coco_results_round.json").read_text())}


def test_a_model_knows_its_training_images_under_any_name_and_after_any_surgery(trained, dataset):
    for number, image in enumerate(sorted((dataset / "images/train").iterdir())[:3]):
        copy_into(dataset, "val", image, f"copy{number}")
    assert call(heads, "extract", trained, "--tasks", "round", "--out", "part.pt") == 0
    assert call(heads, "extract", TRAINED, "--tasks", "other=angular", "--out", "other.pt") == 0
    assert call(heads, "merge", "other.pt", "part.pt", "--out", "merged.pt") == 0
    assert call(export, "--weights", "merged.pt", "--out", "merged.onnx") == 0
    models = TRAINED, trained, "merged.pt", "merged.onnx"
    assert [len(scored_by(model, dataset / "images/val")) for model in models] == [13, 10, 10, 10]


def test_a_model_with_hashes_is_scored_on_all_other_images_of_an_unsplit_dataset(trained, dataset):
    with pytest.raises(multiyolo.UserError, match="only images that the model was trained on"):
        scored_by(trained, dataset / "images/train")
    for kind in ("images", "labels"):
        for file in (dataset / kind / "val").iterdir():
            file.rename(dataset / kind / "train" / f"new{file.name}")
    assert scored_by(trained, dataset / "images/train") == {f"new{number:05d}" for number in range(10)}


def test_a_later_run_and_a_comparison_leave_out_what_an_earlier_model_was_trained_on(trained, dataset, capsys):
    swapped = write(dataset / "data.yaml", "train: images/val\nval: images/train\nnames: [circle, ring]")
    shutil.copy(dataset / "labels/train/00000.txt", dataset / "labels/train/new.txt")
    write_image(dataset / "images/train/new.jpg", 64, 64)
    run = start_run(ModelChoice(weights=str(trained)), [f"round={swapped}"], Settings(), None)
    assert (names(run.data.val), len(run.model.trained_on)) == (["new.jpg"], 12 + 10)
    capsys.readouterr()
    multiyolo.compare([TRAINED, trained], {"round": swapped}, device="cpu")
    assert "12 x image not scored, since the model was trained on it" in capsys.readouterr().out


def test_uncompressed_images_that_differ_only_in_a_corner_have_different_hashes(tmp_path):
    image = Image.new("RGB", (640, 640))
    image.save(tmp_path / "plain.bmp")
    image.putpixel((3, 3), (255, 0, 0))
    image.save(tmp_path / "dot.bmp")
    assert image_hash(str(tmp_path / "plain.bmp")) != image_hash(str(tmp_path / "dot.bmp"))


def test_a_later_run_holds_out_what_the_weights_have_not_seen_whatever_the_names(dataset):
    data = {"round": dataset / "images/train"}
    first = multiyolo.train(TRAINED, data, epochs=1, device="cpu")
    held_out = scored_by(first.best, data["round"])
    for file in [*dataset.glob("*/train/*")]:
        file.rename(file.with_name(f"x{file.name}"))
    second = multiyolo.train(first.best, data, epochs=1, device="cpu")
    resumed = multiyolo.train(resume=second.folder, epochs=2, device="cpu")
    assert len(held_out) == 2
    assert scored_by(resumed.last, data["round"]) == {f"x{int(name):05d}" for name in held_out}
