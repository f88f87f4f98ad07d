"""Which images each split has, and which classes are the same."""

from pathlib import Path

import numpy as np
import pytest

import multiyolo
import val
from models import UserError
from models.surgery.transfer import transfer_weights
from tests.helpers import ONE_HEAD, TRAINED, build, call, write, write_image
from tests.label_writers import write_images, write_voc
from utils.datasets.dataset import Datasets
from utils.datasets.discovery.image_paths import locate_images
from utils.datasets.discovery.paths import Finder
from utils.datasets.generated import write_datasets
from utils.datasets.loading.sampler import TaskSampler
from utils.datasets.records import Sample
from utils.evaluation.class_matching import find_sources
from utils.labels.label_type import Task
from utils.training import Targets
from utils.training.matching import Routing
from utils.training.setup.heads import adopt_class_order


def stems(samples):
    return [Path(sample.path).stem for sample in samples]


def labelled(folder, names):
    for name in names:
        write_image(folder / f"{name}.png", 8, 8)
        write(folder / f"{name}.txt", "0 0.5 0.5 0.5 0.5")
    return folder


@pytest.mark.parametrize(("train", "word"), [("train", "valid"), ("Training", "Validation"), ("train", "val")])
def test_a_voc_list_may_be_named_by_any_word_for_its_split(tmp_path, train, word):
    write_images(tmp_path / "set/JPEGImages"), write_voc(tmp_path / "set/Annotations")
    write_image(tmp_path / "set/JPEGImages/c.jpg")
    for name, stem in {train: "a", word: "b", "test": "c", "dog_val": "c"}.items():
        write(tmp_path / f"set/ImageSets/Main/{name}.txt", stem)
    data = Datasets([tmp_path / "set"]).checked()
    assert (stems(data.train), stems(data.val)) == (["a"], ["b"])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["night/1.jpg"], [None]),
        (["gone/1.jpg"], [None]),
        (["val/1.jpg"], [None]),
        (["gone/1.jpg", "2.jpg"], [None, "2.jpg"]),
        (["/old/set/night/1.jpg"], [None]),
        (["/old/set/gone/1.jpg", "/old/set/night/2.jpg"], [None, "night/2.jpg"]),
        (["camera/night/2.jpg", "night/2.jpg"], [None, "night/2.jpg"]),
        (["/first/1.jpg", "/second/1.jpg"], [None, None]),
        (["C:\\me\\photos\\1.JPG", "/you/shots/2.jpg"], ["1.jpg", "2.jpg"]),
        (["data/obj/1.jpg", "old name/night/2.jpg"], ["1.jpg", "night/2.jpg"]),
        (["images/1.jpg", "./2.jpg"], ["1.jpg", "2.jpg"]),
    ],
)
def test_a_missing_image_is_not_taken_for_another_of_its_name(tmp_path, written, meant):
    for name in ("1.jpg", "2.jpg", "night/2.jpg", "val/2.jpg"):
        write(tmp_path / "set" / name, "")
    found = map(Path, locate_images(written, [tmp_path / "set"], Finder()))
    assert [str(path.relative_to(tmp_path / "set")) if path.exists() else None for path in found] == meant


@pytest.mark.parametrize("kind", ["list", "coco", "csv", "attributes"])
def test_a_listed_image_that_is_missing_is_reported(tmp_path, kind):
    labelled(tmp_path / "set", ["1", "night/2"])
    names = ["night/1.png", "night/2.png"]
    images = [{"id": name, "file_name": name} for name in names]
    boxes = [{"image_id": name, "category_id": 1, "bbox": [1, 1, 4, 4]} for name in names]
    file, content = {
        "list": ("a.txt", "\n".join(names)),
        "coco": ("a.json", {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "a"}]}),
        "csv": ("a.csv", "image,xmin,ymin,xmax,ymax\n" + "".join(f"{name},1,1,4,4\n" for name in names)),
        "attributes": ("a.csv", "image,a\n" + "".join(f"{name},sun\n" for name in names)),
    }[kind]
    datasets = Datasets([write(tmp_path / "set" / file, content)], training=False)
    assert stems(datasets.checked().val) == ["2"]
    assert "night/1.png: cannot be read" in datasets.reports["a"].examples["unreadable image skipped"][0]


def test_a_missing_split_file_is_not_taken_for_one_above_it(tmp_path):
    write(labelled(tmp_path / "set", ["night/1", "2"]) / "list.txt", "2.png")
    with pytest.raises(UserError, match=r"'night/list\.txt' was not found"):
        Datasets([write(tmp_path / "set/data.yaml", "train: night/list.txt")])


@pytest.mark.parametrize("seed", range(8))
def test_an_image_is_held_out_for_every_task_or_none(tmp_path, seed):
    rng, folder = np.random.default_rng(seed), labelled(tmp_path / "set", range(40))
    tasks = "tasks:\n"
    for task in range(3):
        images = [f"{number}.png" for number in rng.permutation(40)[: rng.integers(12, 30)]]
        has_val = task == 0 and seed % 2
        (
            write(folder / f"t{task}.list", "\n".join(images[4 * has_val :])),
            write(folder / f"v{task}.list", "\n".join(images[:4])),
        )
        tasks += f"  t{task}:\n    train: t{task}.list\n" + f"    val: v{task}.list\n" * has_val
    data = Datasets([write(folder / "tasks.yaml", tasks)]).checked()
    assert not set(stems(data.train)) & set(stems(data.val))
    for split in (data.train, data.val):
        assert {task for sample in split for task in sample.labelled} == {0, 1, 2}


def test_a_task_that_labels_only_anothers_training_images_takes_some_from_both(tmp_path):
    labelled(tmp_path / "set/train", range(20)), labelled(tmp_path / "set/val", ["v"])
    table = write(tmp_path / "sky.csv", "image,sky\n" + "".join(f"set/train/{n}.png,{n % 2}\n" for n in range(20)))
    datasets = Datasets([tmp_path / "set", table])
    assert (len(datasets.data.train), len(datasets.data.val)) == (17, 4)
    assert datasets.reports["set"].counts["training image left out, since another task holds it out"] == 3


def test_an_image_that_another_task_holds_out_keeps_its_labels_for_completing(tmp_path):
    labelled(tmp_path / "set/train", range(20)), labelled(tmp_path / "set/val", ["v"])
    table = write(tmp_path / "sky.csv", "image,sky\n" + "".join(f"set/train/{n}.png,{n % 2}\n" for n in range(20)))
    completed, scored = (Datasets([tmp_path / "set", table], for_scores=flag).data.val for flag in (False, True))
    assert [sum(sample.is_labelled(0) for sample in samples) for samples in (completed, scored)] == [4, 1]


def test_another_tasks_training_images_are_not_scored(tmp_path):
    labelled(tmp_path / "x", "a"), labelled(tmp_path / "y", "b")
    tasks = write(tmp_path / "t.yaml", "tasks:\n  a: {train: x, val: y}\n  b: {train: y, val: x}")
    datasets = Datasets([tasks], for_scores=True)
    assert (datasets.data.val, datasets.reports["a"].counts) == (
        [],
        {"image not scored, since it is a training image too": 1},
    )


@pytest.mark.parametrize("description", ["", "train: train\nval: valid\ntest: ../test"])
def test_any_split_can_be_read_for_scoring(tmp_path, description):
    for split, name in {"train": "a", "valid": "b", "test": "c"}.items():
        labelled(tmp_path / "set" / split, name)
    write(tmp_path / "set/data.yaml", description)
    found = [
        stems(Datasets([tmp_path / "set"], False, split=split).checked().val) for split in ("train", "val", "test")
    ]
    assert found == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize(("line", "message"), [("", "has no test split"), ("test: gone", "'gone' was not found")])
def test_a_test_split_that_is_not_there_matters_only_when_it_is_asked_for(tmp_path, line, message):
    labelled(tmp_path / "set/train", "a"), labelled(tmp_path / "set/val", "b")
    data = write(tmp_path / "set/data.yaml", f"train: train\nval: val\n{line}")
    assert not Datasets([data]).errors
    with pytest.raises(UserError, match=message):
        Datasets([data], False, split="test").checked()


def test_val_scores_the_test_split(tmp_path, capsys):
    write_datasets(tmp_path, train=3, val=7, side=64)
    data = write(tmp_path / "t.yaml", "tasks:\n  round: {val: round/images/train, test: round/images/val}")
    assert call(val, "--weights", TRAINED, "--data", data, "--split", "test") == 0
    assert capsys.readouterr().out.split()[:5] == ["Task", "round", "test", "images", "7"]
    assert (
        multiyolo.validate(TRAINED, data, split="test")["round"]["AP"]
        == multiyolo.validate(TRAINED, tmp_path / "data.yaml")["round"]["AP"]
    )


def test_classes_that_a_model_keeps_apart_stay_apart(tmp_path):
    model = build(ONE_HEAD, {"default": ["a", "A"]})
    write_image(tmp_path / "x.jpg")
    table = write(
        tmp_path / "t.csv", "image,class,xmin,ymin,xmax,ymax\nx.jpg,A,1,1,9,9\nx.jpg,a,2,2,9,9\nx.jpg,a,3,3,9,9"
    )
    data = Datasets.for_model([table], model.description).checked()
    adopt_class_order(data, 0, ["a", "A"])
    assert data.class_names_of(data.train[0].objects) == ["A", "a", "a"]
    assert find_sources(Task("t", ["A", "a"]), model.description)[0].classes.tolist() == [1, 0]

    turned = build(ONE_HEAD, {"default": ["A", "a"]}, seed=1)
    transfer_weights(model, turned)
    assert turned.layers[-2].conv.weight[[5, 6]].equal(model.layers[-2].conv.weight[[6, 5]])
    targets = Targets.from_dicts([{"other": {"boxes": [[0, 0, 5, 5]] * 2, "labels": [0, 1]}}], ["own", "other"])
    assert Routing({"own": ["a", "A"], "other": ["A", "a"]}).roles(["own"], targets).tolist() == [[1, 0]]


@pytest.mark.parametrize(("balance", "small"), [(0, 4), (0.5, 12), (1, 36)])
def test_balance_repeats_a_small_classification_dataset(balance, small):
    samples = [Sample("", (1, 1), np.zeros((0, 7)), (), {int(number < 4): 0}) for number in range(40)]
    sampler = TaskSampler(samples, 4, 0, balance)
    drawn = np.concatenate([sampler.step(step) for step in range(sampler.steps_per_epoch)])
    assert ((drawn < 4).sum(), (drawn >= 4).sum()) == (small, 36)
