"""Small stand-ins for the datasets, pictures and models that the manual's commands name."""

import json

from PIL import Image

from models.weights.zoo import COCO_NAMES
from tests.helpers import ROOT, build, conv, head, write, write_clip, write_image

DATASETS = "aquarium chess chess-colours bccd potholes people carparts streets text aircraft"
IMAGES_IN_A_SPLIT = 3


def neck(name, source):
    return f"[route]\nlayers={source}\n{conv(8, name=name)}"


# It has the layer names and the strides of an imported YOLOX.
TRUNK = (
    "[net]\nwidth=64\nheight=64\nletter_box=1\nbranch_at=p5\n"
    + "".join(conv(8, 2, f"stride{stride}") for stride in (2, 4, 8, 16, 32))
    + neck("p3", "stride8")
    + neck("p4", "stride16")
    + neck("p5", "stride32")
)
TINY_YOLOX = TRUNK + "[anchor_free]\nname=head\nlayers=p3,p4,p5\nclasses=80\nstem=8x1\ntowers=8x1\nboxes=centre\n"
WITH_ANCHORS = TRUNK + head("", "p3")


def seeing_things(model):
    """Make an [anchor_free] model find its first class in every cell, so that there is something to track and teach."""
    (names,) = model.class_names.values()
    for name, tensor in model.layers[-1].state_dict().items():
        if name.endswith("bias") and len(tensor) in (1, len(names)):  # Objectness, and the classes.
            tensor[0] = 2
    return model


def tiny_yolox():
    return seeing_things(build(TINY_YOLOX, {"default": list(COCO_NAMES)}))


def cut_datasets(source, target):
    """Copy the first images of each split, with their labels, in each dataset's own layout and format."""
    files = [path for name in DATASETS.split() for path in sorted((source / name).rglob("*.*"))]
    splits = {}
    for path in files:
        if path.suffix == ".jpg":
            splits.setdefault(path.parent, []).append(path.stem)
        elif "ImageSets" in path.parts:
            splits[path] = path.read_text().split()
    kept = {stem for stems in splits.values() for stem in stems[:IMAGES_IN_A_SPLIT]}
    for path in files:
        copy = target / path.relative_to(source)
        if path.suffix == ".json":
            coco = json.loads(path.read_text())
            images = [image for image in coco["images"] if image["file_name"].rpartition("/")[2][:-4] in kept]
            ids = {image["id"] for image in images}
            objects = [each for each in coco["annotations"] if each["image_id"] in ids]
            write(copy, coco | {"images": images, "annotations": objects})
        elif "ImageSets" in path.parts:
            write(copy, "".join(f"{stem}\n" for stem in splits[path] if stem in kept))
        elif path.suffix == ".yaml" or path.stem in kept:
            write(copy, path.read_bytes())


def write_inputs(shared, folder):
    """Write all that a page may name without making it, but for the trained models."""
    cut_datasets(shared / "data", folder)
    for path in folder.glob("aircraft/images/*/*"):  # At half size they still need tiles, but far fewer.
        Image.open(path).reduce(2).save(path)
    first, *others = sorted((shared / "data/people/images/val").iterdir())[-5:]
    write(folder / "photo.jpg", first.read_bytes())
    for photo in others:
        write(folder / "photos" / photo.name, photo.read_bytes())
    write_image(folder / "empty/wall.jpg")
    write_clip(folder / "clip.mp4")
    write(folder / "best.onnx", (shared / "onnx/yolov5n.onnx").read_bytes())
    for path in [*ROOT.glob("examples/*.*"), *ROOT.glob("cfg/*"), *ROOT.glob("docs/*.jpg")]:
        write(folder / path.relative_to(ROOT), path.read_bytes())
