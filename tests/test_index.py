"""Large datasets: the index in the cache, boxes in columns, and checking images in other processes."""

import json
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import multiyolo
import train
from models import file_watch
from models.cache import cache_folder
from models.errors import UserError
from tests.helpers import ONE_HEAD, same_weights, write, write_image
from utils import images
from utils.datasets import box_columns, dataset as datasets, report
from utils.datasets.dataset import Datasets
from utils.datasets.index import cache as index_file, probing
from utils.datasets.records import pack_objects
from utils.datasets.summary import summarise

ROW = "0 0.5 0.5 0.4 0.4\n"
VOC = "<annotation><object><name>a</name><bndbox/></object></annotation>"


@pytest.fixture(autouse=True)
def reads(monkeypatch):
    """Any dataset gets an index at once. The list grows with each task that is read from its files."""
    monkeypatch.setattr(datasets, "IMAGES_WORTH_AN_INDEX", 1)
    monkeypatch.setattr(file_watch, "SETTLING_NANOSECONDS", 0)
    calls, read_task = [], datasets.read_task
    monkeypatch.setattr(datasets, "read_task", lambda *arguments: calls.append(1) or read_task(*arguments))
    return calls


def yolo():
    for split in ("train", "val"):
        for number in range(4):
            write_image(Path(f"set/images/{split}/{number}.png"), seed=number)
            if number:
                write(Path(f"set/labels/{split}/{number}.txt"), ROW)
    write(Path("set/classes.txt"), "cat\ndog\n")
    return "set"


def flat():
    for number in range(4):
        write_image(Path(f"set/{number}.png"), seed=number)
        write(Path(f"set/{number}.txt"), ROW)
    write(Path("notes/todo.txt"), "")
    return "set"


def listed():
    return write(Path(flat(), "list.txt"), "0.png\n1.png\nnight/9.png")


def classes():
    for path in ("train/sun/1.png", "train/rain/2.png", "val/sun/3.png"):
        write_image(Path("set", path))
    return "set"


def annotation(image, box, **others):
    return {"id": 1, "image_id": image, "category_id": 1, "bbox": box, "segmentation": [[1, 1, 30, 2, 9, 20]]} | others


def coco_set(annotations=None, **options):
    """The last image is listed, and missing."""
    listed = [{"id": number, "file_name": f"{number}.png", "width": 100, "height": 50} for number in range(5)]
    annotations = annotations or [annotation(number, [1, 1, 30, 20]) for number in range(5)]
    document = {
        "images": listed,
        "annotations": annotations,
        "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}],
    }
    for split in ("train", "val"):
        write(Path(f"set/annotations/instances_{split}.json"), json.dumps(document, **options))
        for number in range(4):
            write_image(Path(f"set/{split}/{number}.png"), seed=number)
    return "set"


def contents(source="set", **options):
    found = Datasets([source], **options)
    samples = [(one.path, one.size, one.labels.tolist(), one.image_labels) for one in found.data.train + found.data.val]
    return samples, found.data.tasks, summarise(found), found.errors


def index():
    (path,) = cache_folder().glob("datasets/*.index")
    return path


def edit_in_place(path, old, new):
    """Its size and its time of change stay the same."""
    before = os.stat(path)
    Path(path).write_text(Path(path).read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "label edited": (yolo, lambda: edit_in_place("set/labels/train/1.txt", "0.4", "0.3")),
    "label added": (yolo, lambda: write(Path("set/labels/train/0.txt"), ROW)),
    "label removed": (yolo, lambda: os.remove("set/labels/val/2.txt")),
    "image added": (yolo, lambda: write_image(Path("set/images/train/9.png"))),
    "image added in a new folder": (yolo, lambda: write_image(Path("set/images/train/train-2/9.png"))),
    "image removed": (yolo, lambda: os.remove("set/images/train/1.png")),
    "image replaced": (yolo, lambda: write_image(Path("set/images/val/1.png"), 60, 60)),
    "image damaged": (yolo, lambda: write(Path("set/images/val/1.png"), "no image")),
    "names edited": (yolo, lambda: edit_in_place("set/classes.txt", "cat", "cow")),
    "yaml added": (yolo, lambda: write(Path("set/data.yaml"), "train: images/val\nval: images/train\nnames: [x]")),
    "split removed": (yolo, lambda: shutil.rmtree("set/images/val")),
    "labels of another format added beside": (yolo, lambda: write(Path("set/xml/train/1.xml"), VOC)),
    "labels added to a folder that is there": (flat, lambda: write(Path("notes/1.xml"), VOC)),
    "labels added in a new folder": (flat, lambda: write(Path("new/1.xml"), VOC)),
    "missing folder found in another case": (listed, lambda: write_image(Path("set/NIGHT/9.png"))),
    "boxes added beside class folders": (classes, lambda: write(Path("set/out/boxes.txt"), "1.png 1 2 30 40")),
    "json edited": (coco_set, lambda: edit_in_place("set/annotations/instances_val.json", "30, 20", "40, 20")),
    "missing image found": (coco_set, lambda: write_image(Path("set/train/4.png"))),
    "listed image removed": (coco_set, lambda: os.remove("set/train/1.png")),
    "folder moved": (coco_set, lambda: os.renames("set/val", "set/images/val")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_index_serves_until_a_file_changes(change, reads):
    make, apply = CHANGES[change]
    source = make()
    first, files = contents(source), sorted(Path("set").rglob("*"))
    assert (contents(source), len(reads), sorted(Path("set").rglob("*"))) == (first, 1, files)
    apply()
    changed = contents(source)
    shutil.rmtree(cache_folder() / "datasets")
    assert first != changed == contents(source)


@pytest.mark.parametrize("make", [yolo, flat, listed, classes, coco_set])
def test_an_index_outlives_unrelated_files_and_folders_beside_the_dataset(make, reads):
    source = make()
    write(Path("earlier run/run.json"), "{}")
    first = contents(source)
    # The folder of a flat dataset is its split, in which any new file may be an image or a label.
    for folder in (".", "set") if make in (yolo, classes, coco_set) else (".",):
        write(Path(folder, "experiment 2/last.pt"), "")
        write(Path(folder, "earlier run/notes.md"), "")
        write(Path(folder, "job.log"), "")
    assert (contents(source), len(reads)) == (first, 1)


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "foreign"])
def test_a_damaged_index_is_made_again(damage, reads):
    expected, data = contents(yolo()), index().read_bytes()
    if damage == "foreign":
        index_file.save_index(index(), file_watch.Watch(), [Trap()])
    else:
        index().write_bytes({"empty": b"", "cut": data[:-40], "flipped": data[:-9] + b"\x55" + data[-8:]}[damage])
    assert (contents(), contents(), len(reads)) == (expected, expected, 2)
    assert not Path("sprung").exists()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_the_trap_springs_in_a_plain_pickle():
    pickle.loads(pickle.dumps(Trap()))
    assert Path("sprung").is_dir()


def test_labels_are_views_of_the_file_that_a_run_may_change_for_itself():
    expected = contents(coco_set())
    labels = Datasets(["set"]).data.train[0].labels
    assert not labels.flags.owndata
    labels[:] = 7
    assert contents() == expected


def test_each_way_of_reading_has_its_own_index_and_masks_are_kept(reads):
    coco_set()
    for _ in range(2):
        assert Datasets(["set"]).data.train[0].fields is None
        assert not Datasets(["set"], training=False).data.train
        (outline,) = Datasets(["set"], fields={"masks": ()}).data.train[0].objects.masks
        assert outline.polygons[0].tolist() == [[1, 1], [30, 2], [9, 20]]
    assert len(reads) == 3


def test_keypoints_and_their_yaml_are_kept(reads):
    write(Path(yolo(), "data.yaml"), "train: images/train\nval: images/val\nnames: [a]\nkpt_shape: [1, 3]")
    write(Path("set/labels/train/1.txt"), "0 0.5 0.5 0.4 0.4 0.5 0.25 2")
    for _ in range(2):
        data = Datasets(["set"], fields={"keypoints": ()}).checked()
        assert (data.train[1].objects.keypoints.tolist(), data.tasks[0].fields["keypoints"].points) == (
            [[[0.5, 0.25, 2]]],
            1,
        )
    assert len(reads) == 1


def test_of_several_readers_at_once_one_reads_the_files(reads):
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(contents, [yolo()] * 3)
    assert (others, len(reads), len(list(index().parent.iterdir()))) == ([first] * 2, 1, 1)


def test_files_that_were_only_just_written_get_no_index(monkeypatch, reads):
    monkeypatch.setattr(file_watch, "SETTLING_NANOSECONDS", 60 * 10**9)
    assert (contents(yolo()), len(reads)) == (contents(), 1)
    assert len(reads) == 2


def test_a_cache_that_cannot_be_written_only_warns(monkeypatch, caplog):
    monkeypatch.setenv("MULTIYOLO_CACHE", str(write(Path("file"), "")))
    assert len(contents(yolo())[0]) == 8
    assert "read again at the next start" in caplog.text


def test_training_from_an_index_gives_the_same_weights(reads):
    options = {"cfg": write(Path("a.cfg"), ONE_HEAD), "data": coco_set(), "epochs": 1, "device": "cpu"}
    assert same_weights(multiyolo.train(**options).last, multiyolo.train(**options, workers=1).last)
    assert len(reads) == 1


@pytest.mark.parametrize("seed", range(4))
def test_boxes_in_columns_are_repaired_and_counted_as_single_ones_are(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    odd = [[-0.0001, 0, 100.0002, 50], [-5, 3, 20, 20], [4, 4, 0, 9], [30, 30, -9, 5], [1, 1, 30, 20], [1, 1, 30, 20]]
    boxes = [*odd, *rng.uniform(1, 24, (8, 4)).round(2).tolist()]
    images = [*rng.integers(4, size=4).tolist(), 1, 1, *rng.integers(5, size=8).tolist()]
    others = [{"iscrowd": int(rng.random() < 0.2), "category_id": int(rng.integers(1, 3))} for _ in boxes]
    coco_set([annotation(image, box, **own) for image, box, own in zip(images, boxes, others, strict=True)])
    monkeypatch.setattr(datasets, "IMAGES_WORTH_AN_INDEX", 99)
    in_columns = contents()
    monkeypatch.setattr(box_columns, "ROUNDING", -1)
    assert in_columns == contents()


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}, {"sort_keys": True}], ids=str)
def test_polygons_that_wait_as_text_are_read_in_any_layout(layout):
    note = 'a "segmentation": [[1, 2]] in a string'
    polygons = [[10, 10, 40, 10, 4e1, 30], [50.5, 5, 60, 5, 60, 9]]
    coco_set([annotation(0, None, note=note, segmentation=polygons)], **layout)
    objects = Datasets(["set"], fields={"masks": ()}).checked().train[0].objects
    assert [own.ravel().tolist() for own in objects.masks[0].polygons] == polygons
    np.testing.assert_allclose(pack_objects(objects)[0, 3:], [0.1, 0.1, 0.6, 0.6])


def test_a_fault_after_some_polygons_is_named_by_its_true_line():
    path = Path(coco_set(indent=1), "annotations/instances_train.json")
    text = path.read_text()
    path.write_text(text.replace('"categories"', "categories"))
    line = text.partition('"categories"')[0].count("\n") + 1
    with pytest.raises(UserError, match=f"instances_train.json:{line}: not valid json"):
        Datasets(["set"]).checked()


def test_a_bad_annotation_is_shown_without_what_stands_for_its_polygons():
    coco_set([annotation(0, [1, 1, "wide", 20])])
    with pytest.raises(UserError, match=r"'wide', 20\], 'segmentation': '\.\.\.'"):
        Datasets(["set"]).checked()


def test_a_terminal_is_shown_each_long_stage(monkeypatch, capsys):
    monkeypatch.setattr(report, "SECONDS_WITHOUT_A_BAR", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    train.main(["--check", "--data", coco_set()])
    shown = capsys.readouterr().err
    for stage in ("Parsing instances_train.json", "Checking the images of set", "Decoding images"):
        assert f"{stage}:   0%" in shown


def test_an_index_is_made_again_once_the_code_that_opens_images_changes(monkeypatch, reads):
    source = shutil.copy(images.__file__, "images.py")
    monkeypatch.setattr(images, "__file__", os.path.abspath(source))
    Path("data").mkdir()
    os.chdir("data")
    assert (contents(yolo()), len(reads)) == (contents(), 1)
    write(Path(images.__file__), "edited")
    contents()
    assert len(reads) == 2


def test_other_processes_check_images_as_this_one_does(monkeypatch):
    monkeypatch.setattr(datasets, "IMAGES_WORTH_AN_INDEX", 99)
    write(Path(yolo(), "images/train/0.png"), "no image")
    write_image(Path("set/images/train/f\xfcr \u732b.png"), 30, 70)
    expected, here, probe = contents(), [], probing.probe_image
    monkeypatch.setattr(probing, "IMAGES_PER_PROCESS", 4)
    monkeypatch.setattr(probing, "probe_image", lambda path: here.append(Path(path).name) or probe(path))
    assert (contents(), here) == (expected, ["0.png", "3.png"])
