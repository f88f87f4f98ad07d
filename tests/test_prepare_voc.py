import json
import tarfile

from tests.helpers import ROOT, python, write, write_image
from tests.test_label_files import voc_object
from utils.datasets.dataset import Datasets


def test_each_training_image_goes_to_one_task_that_has_an_object_in_it(tmp_path):
    voc, contents = tmp_path / "VOCdevkit/VOC2007", [["cat"], ["dog"], *[["cat", "dog", "dog"]] * 10]
    for number, names in enumerate(contents):
        write_image(voc / f"JPEGImages/{number:06d}.jpg", 500, 333)
        objects = "".join(voc_object(name, (156 + shift, 97, 351, 270)) for shift, name in enumerate(names))
        write(voc / f"Annotations/{number:06d}.xml", f"<annotation>{objects}</annotation>")
    write(voc / "ImageSets/Main/train.txt", "".join(f"{number:06d}\n" for number in range(11)))
    write(voc / "ImageSets/Main/val.txt", "000011\n")
    with tarfile.open(tmp_path / "voc.tar", "w") as archive:
        archive.add(voc.parent, "VOCdevkit")
    assert python("data/prepare_voc.py", tmp_path / "voc.tar", "--out", tmp_path / "datasets/voc").returncode == 0

    data = Datasets([write(tmp_path / "data/voc.yaml", (ROOT / "data/voc-10+10.yaml").read_text())]).checked()
    labelled = [sample.labelled for sample in sorted(data.train, key=lambda sample: sample.path)]
    assert (labelled[:2], set(labelled[2:]), data.val[0].labelled) == ([(0,), (1,)], {(0,), (1,)}, (0, 1))
    first = json.loads((tmp_path / "datasets/voc/first10_train.json").read_text())["annotations"][0]
    assert (first["category_id"], first["bbox"]) == (8, [99.2, 61.4, 125.4, 111.4])
    row = (tmp_path / "datasets/voc/attributes_val.csv").read_text().splitlines()[1].split(",")
    assert (row[1], row[8], row[12]) == ("none", "one", "two")
