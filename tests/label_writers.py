"""One set of boxes, written as each labelling tool writes it."""

import json
from pathlib import Path

from tests.helpers import write, write_image
from utils.datasets.dataset import Datasets
from utils.datasets.fields import optional_fields

# Corners in the pixels of a 100 x 50 image.
BOXES = {"a": [("cat", 10, 5, 30, 25), ("dog", 40, 15, 60, 35)], "b": [("dog", 50, 10, 90, 40)]}
EXPECTED = {f"{stem}.jpg": [(name, False, *corners) for name, *corners in boxes] for stem, boxes in BOXES.items()}
THREE_D = "1.50 1.60 3.90 -1.00 1.70 12.00 -1.30"


def write_images(folder):
    for stem in BOXES:
        write_image(folder / f"{stem}.jpg")
    return folder


def write_yolo(folder):
    for stem, boxes in BOXES.items():
        rows = [
            f"{int(name == 'dog')} {(x1 + x2) / 200} {(y1 + y2) / 100} {(x2 - x1) / 100} {(y2 - y1) / 50}"
            for name, x1, y1, x2, y2 in boxes
        ]
        write(folder / f"{stem}.txt", "\n".join(rows))


def write_kitti(folder):
    for stem, boxes in BOXES.items():
        rows = [f"{name} 0.00 0 -1.20 {' '.join(map(str, corners))} {THREE_D}\n" for name, *corners in boxes]
        write(folder / f"{stem}.txt", "".join(rows))


def write_voc(folder, inside=""):
    for stem, boxes in BOXES.items():
        box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        objects = "".join(
            f"<object>{inside}<name>{name}</name>{box.format(*corners)}</object>" for name, *corners in boxes
        )
        write(
            folder / f"{stem}.xml",
            f"<annotation><size><width>100</width><height>50</height></size>{objects}</annotation>",
        )


def labelme(shapes, **others):
    return json.dumps({"imageData": None, "shapes": shapes, "imageWidth": 100, "imageHeight": 50, **others})


def write_labelme(folder):
    for stem, boxes in BOXES.items():
        shapes = [{"label": name, "shape_type": "rectangle", "points": [box[:2], box[2:]]} for name, *box in boxes]
        write(folder / f"{stem}.json", labelme(shapes))


def write_csv(folder, name="_annotations.csv"):
    rows = [f"{stem}.jpg,100,50,{','.join(map(str, box))}\n" for stem, boxes in BOXES.items() for box in boxes]
    write(folder / name, "filename,width,height,class,xmin,ymin,xmax,ymax\n" + "".join(rows))


def cvat(images, labels=""):
    return (
        f"<annotations><version>1.1</version><meta><task><labels>{labels}</labels></task></meta>{images}</annotations>"
    )


def cvat_image(name, shapes, subset=""):
    return f'<image name="{name}" subset="{subset}" width="100" height="50">{shapes}</image>'


def cvat_box(name, *corners, rotation=0):
    return '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}" rotation="{}"/>'.format(name, *corners, rotation)


def write_cvat(folder):
    images = [cvat_image(f"{stem}.jpg", "".join(cvat_box(*box) for box in boxes)) for stem, boxes in BOXES.items()]
    write(folder / "annotations.xml", cvat("".join(images)))


def write_coco(folder, name="annotations.json", **extra):
    document = {
        "images": [{"id": stem, "file_name": f"{stem}.jpg", "width": 100, "height": 50} for stem in BOXES],
        "categories": [{"id": name, "name": name} for name in ("cat", "dog")],
        "annotations": [
            {"image_id": stem, "category_id": name, "bbox": [x1, y1, x2 - x1, y2 - y1], **extra}
            for stem, boxes in BOXES.items()
            for name, x1, y1, x2, y2 in boxes
        ],
    }
    write(folder / name, document)


FOR_EACH_IMAGE = {"yolo": write_yolo, "kitti": write_kitti, "voc": write_voc, "labelme": write_labelme}
WRITERS = FOR_EACH_IMAGE | {"csv": write_csv, "cvat": write_cvat, "coco": write_coco}


def shape(label, kind, points, group=None, **others):
    """One of LabelMe's shapes."""
    return {"label": label, "shape_type": kind, "points": points, "group_id": group, **others}


def coco_document(*annotations, **category):
    """COCO json for a.jpg, with annotations of the one class `dog`."""
    return {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 50}],
        "categories": [{"id": 1, "name": "dog", **category}],
        "annotations": [{"id": id_, "image_id": 1, "category_id": 1, **entry} for id_, entry in enumerate(annotations)],
    }


def write_beside_image(name, content, folder="set"):
    """Write a label file and the 100 x 50 image a.jpg into a folder, and return the folder."""
    write_image(Path(folder, "a.jpg"))
    return write(Path(folder, name), content).parent


def read_objects(*arguments, split="val"):
    """The data of one split with every field, and by file name each image's objects in pixels."""
    data = Datasets(arguments, training=False, split=split, fields=dict.fromkeys(optional_fields(), ())).checked()
    return data, {Path(sample.path).name: sample.objects.scaled(sample.size) for sample in data.val}
