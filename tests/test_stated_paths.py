"""Which files a description's paths mean, where others of their names lie around."""

from pathlib import Path

import pytest

from models import UserError
from tests.helpers import read_labels, write, write_image
from utils.datasets.dataset import Datasets


def labelled(folder, stem="1", class_id=0):
    write(Path(folder, f"{stem}.txt"), f"{class_id} 0.5 0.5 0.2 0.4")
    return write_image(Path(folder, f"{stem}.png"), 8, 8)


def folders(source):
    """The folders of the training images and of the validation images, from the working folder."""
    data = Datasets([source]).checked()
    return [{Path(s.path).parent.relative_to(Path.cwd()).as_posix() for s in split} for split in (data.train, data.val)]


def cvat_export(folder, names, stems):
    for stem in stems:
        labelled(f"{folder}/obj_train_data", stem)
    write(Path(folder, "obj.names"), names)
    write(Path(folder, "train.txt"), "".join(f"data/obj_train_data/{stem}.png\n" for stem in stems))
    return write(Path(folder, "obj.data"), "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\nbackup = b/")


@pytest.mark.parametrize("other", ["data", "sets/data"], ids=["in the working folder", "beside it"])
def test_a_cvat_export_is_not_taken_for_another_in_a_folder_named_data(other):
    moths = cvat_export("sets/moths", "moth", "12")
    cvat_export(other, "bolt", "123")
    with pytest.raises(UserError, match=r"obj\.data:2: 'data/train.txt' may mean any of these") as error:
        Datasets([moths])
    assert all(str(Path(folder, "train.txt").absolute()) in str(error.value) for folder in (other, "sets/moths"))
    write(moths, "train = train.txt\nnames = obj.names")
    assert folders(moths) == [{"sets/moths/obj_train_data"}] * 2


def test_cvat_exports_with_equal_lists_each_keep_their_own_files():
    moths = cvat_export("moths", "moth", "12")
    bolts = cvat_export("data", "bolt", "12")
    for export, name in ((moths, "moth"), (bolts, "bolt")):
        assert folders(export) == [{f"{export.parent}/obj_train_data"}] * 2
        assert Datasets([export]).data.tasks[0].names == [name]


def test_a_file_that_an_export_lacks_is_not_taken_from_another():
    moths = cvat_export("moths", "moth", "12")
    write(Path("data/valid.txt"), str(labelled("data/obj")))
    write(moths, "train = data/train.txt\nvalid = data/valid.txt")
    with pytest.raises(UserError, match=r"'data/valid\.txt' was not found"):
        Datasets([moths])


def test_darknets_own_tree_with_its_two_copies_of_the_names():
    for split in ("train", "valid"):
        labelled(f"darknet/data/{split}")
        write(Path(f"darknet/data/{split}.txt"), f"data/{split}/1.png")
    write(Path("darknet/data/a.names"), "moth")
    write(Path("darknet/cfg/a.names"), "moth")
    text = "train = /home/me/darknet/data/train.txt\nvalid = /home/me/darknet/data/valid.txt\nnames = data/a.names"
    assert folders(write(Path("darknet/cfg/a.data"), text)) == [{"darknet/data/train"}, {"darknet/data/valid"}]


@pytest.fixture
def day():
    for split in ("train", "val"):
        labelled(f"day/images/{split}")
        write(Path(f"day/{split}.txt"), f"images/{split}/1.png")
    return Path("day/data.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "train: images/train\nval: ../images/val",
        "train: day/images/train\nval: Day\\images\\val",
        "train: datasets/day/train.txt\nval: dataset/val.txt",
        "train: /old/set/images/train\nval: /old/set/val.txt",
        "train: D:\\sets\\mine\\images\\train\nval: D:\\sets\\mine\\images\\val",
        "train: ../datasets/mine/images/train\nval: ../datasets/mine/images/val",
        "path: mine\ntrain: images/train\nval: images/val",
        "path: ..\ntrain: images/train\nval: images/val",
        "path: ..\ntrain: day/images/train\nval: day/images/val",
    ],
)
def test_a_dataset_that_was_moved_as_a_whole_is_found(day, text):
    assert folders(write(day, text)) == [{"day/images/train"}, {"day/images/val"}]


def test_split_folders_of_another_machine_are_found_by_their_names():
    labelled("set/train")
    labelled("set/valid")
    text = "train: /content/mine/train\nval: /content/mine/valid"
    assert folders(write(Path("set/data.yaml"), text)) == [{"set/train"}, {"set/valid"}]


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("train: images/train\nval: {}", "dusk/images/val"),
        ("train: images/train\nval: {}", "dusk/val.txt"),
        ("train: images/train\nval: {}", "../dusk/images/val"),
        ("train: images/train\nval: {}", "/mnt/dusk/images/val"),
        ("train: [images/train, {}]", "dusk/images/train"),
        ("train: {}\nval: dusk/images/val", "dusk/images/train"),
        ("train: {}\nval: /old/set/images/val", "/old/set/dusk/images/train"),
        ("train: /old/set/images/train\nval: {}", "/old/set/dusk/images/val"),
        ("train: {}", "/old/day/dusk/images/train"),
        ("train: {}", "/old/set/valid/images"),
        ("train: images/train\nnames: {}", "dusk/val.txt"),
        ("path: ../night\ntrain: images/train\nval: {}", "images/val"),
        ("tasks:\n  a: {}", "/old/dusk/train.txt"),
        ("tasks:\n  a:\n    path: {}\n    train: images/train", "dusk"),
    ],
)
def test_a_missing_path_is_not_taken_for_another_of_its_name(day, text, missing):
    labelled("night/images/train")
    with pytest.raises(UserError, match=f"'{missing}' was not found"):
        Datasets([write(day, text.format(missing))])


@pytest.mark.parametrize(
    ("text", "other"),
    [("train: ../images/train", "images/train"), ("path: data\ntrain: images/train", "data/images/train")],
)
def test_a_path_that_fits_two_datasets_is_refused(day, text, other):
    labelled(other)
    with pytest.raises(UserError, match="may mean any of these") as error:
        Datasets([write(day, text)])
    assert all(f"\n  {Path(folder).absolute()}" in str(error.value) for folder in (other, "day/images/train"))


def test_a_bare_name_in_a_list_is_not_taken_from_the_images_above_its_dataset():
    labelled("set/images", "1")
    labelled("images", "2")
    assert list(read_labels(write(Path("set/list.txt"), "1\n2"))) == ["1.png"]


def test_the_fields_datasets_of_the_same_name(shared):
    with pytest.raises(UserError, match=r"darknet/data/train\.txt\n.*darknet/owls/train\.txt"):
        Datasets([shared / "field/same-name/darknet/owls/obj.data"])
    with pytest.raises(UserError, match="'night/images/val' was not found"):
        Datasets([shared / "field/same-name/yaml"])
