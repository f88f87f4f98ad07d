"""Every reader says whether a dataset is its own, and no dataset is read by a reader that did not."""

from itertools import combinations

import pytest

from models import UserError
from tests.helpers import notes, read_labels, write, write_image
from tests.label_writers import EXPECTED, FOR_EACH_IMAGE, WRITERS, write_coco, write_images, write_voc, write_yolo
from utils.datasets.dataset import Datasets
from utils.datasets.summary import summarise


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "set/classes.txt", "cat\ndog\n").parent


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("layout", ["flat", "split folders"])
def test_each_format_is_told_from_its_files_and_named_in_the_summary(root, format, layout):
    for folder in [root] if layout == "flat" else [root / "train", root / "valid"]:
        WRITERS[format](write_images(folder))
    assert read_labels(root) == EXPECTED
    assert f"Format: {format} (" in summarise(Datasets([root]))


@pytest.mark.parametrize("format", FOR_EACH_IMAGE)
@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("images", "xml"),
        ("photos", "my boxes"),
        (".", "ann"),
        ("training/image_2", "training/label_2"),
        ("images/val", "truth/val"),
        ("val/pictures", "val/truth"),
        ("images/val", "truth"),
        ("val_images", "val_truth"),
        ("images/one", "annotations"),
        ("images", "annotations/xmls"),
        ("object_image_2/training/image_2", "object_label_2/training/label_2"),
    ],
)
def test_label_files_in_a_folder_of_any_name_are_paired_by_stem(root, format, images, labels):
    write_images(root / images)
    FOR_EACH_IMAGE[format](root / labels)
    assert read_labels(root) == EXPECTED


@pytest.mark.parametrize(("train", "val"), [("train_xml", "val_xml"), ("train", "val"), ("xml/train", "xml/val")])
def test_another_splits_labels_of_the_same_name_are_not_taken(root, train, val):
    write_images(root / "train"), write_images(root / "val")
    write_voc(root / train)
    assert [sample.labels.size for sample in Datasets([root]).checked().val] == [0, 0]
    write_voc(root / val, "<difficult>1</difficult>")
    data = Datasets([root]).checked()
    assert [sample.objects.ignored.all() for sample in data.train + data.val] == [False, False, True, True]


def test_two_folders_that_fit_equally_are_refused(root):
    write_images(root / "images"), write_voc(root / "first"), write_voc(root / "second")
    with pytest.raises(UserError, match=r"several label files: .*first.a\.xml and .*second.a\.xml"):
        read_labels(root)
    (root / "second").rename(root / "labels")
    assert read_labels(root) == EXPECTED


@pytest.mark.parametrize("pair", [pair for pair in combinations(WRITERS, 2) if pair != ("yolo", "kitti")], ids="+".join)
def test_two_formats_are_refused_until_one_is_stated(root, tmp_path, pair):
    write_images(root / "images")
    for format in pair:
        WRITERS[format](root / f"{format} files" if format in FOR_EACH_IMAGE else root)
    with pytest.raises(UserError, match="labels in 2 formats") as error:
        read_labels(root)
    assert all(f"\n  {format}: {root}" in str(error.value) for format in pair)
    assert all(f"{format} (" in str(error.value) for format in WRITERS)
    tasks = write(tmp_path / "tasks.yaml", f"tasks:\n  t:\n    path: set\n    format: {pair[0]}")
    write(root / "data.yaml", f"format: {pair[1].upper()}")
    for argument, format in zip((tasks, root), pair, strict=True):
        assert read_labels(argument) == EXPECTED
        assert Datasets([argument]).data.tasks[0].formats == (format,)


def test_a_darknet_data_file_means_yolo_txt(root):
    write_yolo(write_images(root / "obj")), write_voc(root / "obj")
    write(root / "list.txt", "obj/a.jpg\nobj/b.jpg")
    assert Datasets([write(root / "obj.data", "train = list.txt")]).checked().tasks[0].formats == ("yolo",)


@pytest.mark.parametrize("folders", [("day", "night"), ("image_2", "image_2"), ("images", "images"), (".", ".")])
@pytest.mark.parametrize(
    ("place", "content"),
    [
        ("{folder}/{stem}.mat", b"\0\1"),
        ("{folder}/{stem}.txt", "a photo of a cat"),
        ("{folder}/{stem}.jpg.json", '{"objects": []}'),
        ("truth/{folder}/{stem}.pts", "1 2"),
        ("truth/{stem}.xml", "<doc/>"),
        ("truth/gt_{stem}.txt", "1,2,3,4,cat"),
        ("{folder}/all.xml", '<all><image name="a.jpg"><box xtl="1"/></image></all>'),
        ("via.json", '{"a.jpg1": {"regions": []}}'),
        ("boxes.txt", "a.jpg\n1\n10 5 20 20\n"),
        ("boxes.csv", "a.jpg,10,5,30,25,cat\n"),
    ],
)
def test_labels_of_an_unknown_format_are_named_and_make_no_classifier(root, folders, place, content):
    for stem, folder in zip("ab", folders, strict=True):
        write_image(root / folder / f"{stem}.jpg")
        write(root / place.format(folder=folder, stem=stem), content)
    with pytest.raises(UserError, match=r"Seen: 2 images, and .*The formats are coco .*labelme") as error:
        Datasets([root]).checked()
    assert place.format(folder=".", stem="a").rpartition("/")[2] in str(error.value)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (("photos",), "no file that could hold labels"),
        (("img", "other"), "no file that could hold labels"),
        (("rgb", "masks"), "masks/a.jpg: it has .* colours, and so is no mask"),
    ],
)
def test_folders_that_are_no_classes_make_no_classifier(root, folders, message):
    for folder in folders:
        write_images(root / folder)
    with pytest.raises(UserError, match=message):
        Datasets([root]).checked()


def test_class_folders_with_notes_or_a_stated_format_are_a_classifier(root):
    write_images(root / "mask"), write_image(root / "no mask/c.jpg")
    write(root / "README.txt", "a.jpg 1 2 3 4"), write(root / "sources.csv", "image,author\na.jpg,unknown")
    assert Datasets([root]).checked().tasks[0].names == ["mask", "no mask"]
    assert notes(root) == {"file not read, though it may hold labels": 1}
    write(root / "mask/a.txt", "a caption"), write(root / "data.yaml", "format: folders")
    assert Datasets([root]).checked().tasks[0].labels == "class"


def test_a_label_file_that_no_image_is_named_like_is_pointed_out(root):
    write_images(root / "images"), write_yolo(root / "labels")
    (root / "labels/b.txt").rename(root / "labels/b (copy).txt")
    summary = summarise(Datasets([root]))
    assert "1 x missing label file" in summary
    assert f"1 x file not read, though it may hold labels\n      {root / 'labels/b (copy).txt'}" in summary


def test_a_split_in_an_unknown_format_is_not_background(root):
    write_yolo(write_images(root / "train")), write_images(root / "val")
    assert not Datasets([root]).errors
    write(root / "val/_annotations.txt", "a.jpg 10,5,30,25,0")
    with pytest.raises(UserError, match=r"val: its format is not known.*_annotations\.txt"):
        Datasets([root]).checked()


def test_a_folder_with_a_table_of_labels_is_read_once_that_is_stated(root):
    write_images(root / "images"), write(root / "labels.csv", "image,label\na.jpg,sun\nb.jpg,rain")
    with pytest.raises(UserError, match=r"labels\.csv, which no reader takes"):
        Datasets([root]).checked()
    write(root / "data.yaml", "format: attributes")
    assert Datasets([root]).checked().tasks[0].names == ["rain", "sun"]


@pytest.mark.parametrize("format", FOR_EACH_IMAGE)
def test_masks_are_not_taken_for_background(root, format):
    for folder in ("images", "SegmentationClass", "semantic_rgb"):
        write_images(root / folder)
    FOR_EACH_IMAGE[format](root / "truth")
    assert len(Datasets([root], training=False).checked().val) == 2
    assert (read_labels(root), notes(root)) == (EXPECTED, {"mask or depth map left out": 4})


def test_a_dataset_is_found_within_the_folders_that_unpacking_made(tmp_path):
    inner = tmp_path / "download/export v2/set"
    write_yolo(write_images(inner / "first")), write_image(inner / "second/c.jpg")
    (
        write(inner / "data.yaml", "val: first\ntest: second\nnames: [cat, dog]"),
        write(tmp_path / "download/README.md", ""),
    )
    assert read_labels(tmp_path / "download") == EXPECTED
    write_image(tmp_path / "download/more/d.jpg")
    assert notes(tmp_path / "download")["dataset within the folder, whose own splits and names are not used"] == 1


def test_a_validation_list_that_is_not_used_is_named(root):
    write_voc(write_images(root / "images")), write(root / "val_list.txt", "images/b.jpg images/b.xml")
    assert "val_list.txt" in summarise(Datasets([root]))
    assert read_labels(root / "val_list.txt") == {"b.jpg": EXPECTED["b.jpg"]}


@pytest.mark.parametrize("splits", [("train2017", "val2017"), ("default",)])
def test_person_keypoints_are_read_where_they_are_the_only_labels(root, splits):
    for split in splits:
        write_images(root / "images" / split)
        write_coco(root / "annotations", f"person_keypoints_{split}.json", keypoints=[50, 25, 2])
        write(root / f"annotations/captions_{split}.json", {"images": [], "annotations": []})
    assert read_labels(root) == EXPECTED
    objects = Datasets([root], fields={"keypoints": ()}).checked().val[0].objects
    assert objects.keypoints[0].tolist() == [[0.5, 0.5, 2]]
    for split in splits:
        write_coco(root / "annotations", f"instances_{split}.json")
    assert Datasets([root]).spec.tasks[0].first_split.name.startswith("instances_")


def test_the_fields_person_keypoints(shared):
    data = Datasets([shared / "field/coco-keypoints"], fields={"keypoints": ()}).checked()
    assert [sum(len(sample.objects) for sample in split) for split in (data.train, data.val)] == [8, 4]
    points = (data.train[0].objects.keypoints[..., :2] * (96, 64)).round().tolist()
    assert points == [[[14, 30], [38, 34], [20, 46]], [[68, 12], [88, 16], [0, 0]]]
