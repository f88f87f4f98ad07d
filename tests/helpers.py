"""Small models, data and commands for the tests."""

import csv
import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from models import Darknet
from models.cfg.section import parse_cfg
from models.graph.graph import Graph
from utils.datasets.dataset import Datasets
from utils.inference.video.encoding import H264Writer

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests/fixtures"
EXAMPLES = ROOT / "examples"
TRAINED = FIXTURES / "format-1.pt"
# For slow tests whose path a quicker one also takes.
exhaustive = pytest.mark.skipif(not os.environ.get("MULTIYOLO_ALL_TESTS"), reason="`make test-all` runs it")


def conv(filters, stride=1, name=""):
    shape = f"filters={filters}\nsize=3\nstride={stride}\npad=1\n"
    return f"[convolutional]\nname={name}\n{shape}batch_normalize=1\nactivation=leaky\n"


def head(task, source="top", classes=2, anchors="12,12, 22,22"):
    yolo = f"[yolo]\n{task and f'task={task}'}\nclasses={classes}\nnum=2\nanchors={anchors}\n"
    return f"[route]\nlayers={source}\n{conv(16)}[convolutional]\nfilters=auto\nactivation=linear\n{yolo}"


def free_head(task, keys):
    return f"[anchor_free]\ntask={task}\nlayers=middle,top\nclasses=2\n{keys}\n"


TRUNK = "[net]\nwidth=64\nheight=64\n" + conv(8, 2) + conv(16, 2, "middle") + conv(24, 2, "top") + "[dropout]\n"
TWO_HEADS = TRUNK + head("round") + head("angular")
ONE_HEAD = TRUNK + head("")
WITH_CLASSIFIER = TWO_HEADS + "[route]\nlayers=top\n[classify]\ntask=light\nclasses=3\n"
ANCHOR_FREE = (
    TRUNK
    + free_head("round", "stem=8x1\ntowers=dw3,8x1\nboxes=centre")
    + free_head("angular", "towers=8x3\nboxes=distributions\nbins=8\nobjectness=0")
    + "[classify]\ntask=light\nlayers=top\nclasses=3\n"
)
BRANCHES = (
    TRUNK
    + head("round")
    + free_head("angular", "towers=8x1\nobjectness=0")
    + "[classify]\ntask=light\nlayers=top\nclasses=3\n"
    + "[masks]\ntask=round\ntowers=8x1\nlayers=5,top,middle\nmaps=8x1,up,+,4x3\n"
    + "[keypoints]\ntask=angular\npoints=3\ntowers=8x1\nmaps=8x3\n"
)
KINDS = (
    TRUNK
    + "[oriented]\ntask=round\nlayers=middle,top\nclasses=2\ntowers=8x1\n"
    + free_head("angular", "towers=8x1")
    + "[semantic]\ntask=light\nlayers=top,middle\nclasses=3\nmaps=8x1,up,+,8x3\n"
    + "[attributes]\ntask=angular\ntowers=8x1\nnames=helmet,view\nvalues=false|true,front|left|right\n"
)
NAMES = {"round": ["circle", "ring"], "angular": ["square", "triangle"], "light": ["dim", "fair", "bright"]}


def build(text=TWO_HEADS, names=NAMES, seed=0):
    """With random batch norm statistics, so that a test notices when they are lost."""
    torch.manual_seed(seed)
    model = Darknet(Graph(parse_cfg(text, "test.cfg")), names, pretrained=False).eval()
    for name, tensor in model.state_dict().items():
        if "running" in name:
            tensor.uniform_(0.05, 0.3)
    return model


def pictures(batch=2, width=64, height=64, seed=0):
    return torch.rand(batch, 3, height, width, generator=torch.Generator().manual_seed(seed))


def same_outputs(first, second, task, other_task=None):
    size = first.graph.size
    with torch.no_grad():
        ours, theirs = first.eval()(pictures(2, *size))[task], second.eval()(pictures(2, *size))[other_task or task]
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = json.dumps(content) if isinstance(content, dict) else content
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_image(path, width=100, height=50, seed=None, **options):
    """Without a seed, each file gets other pixels, since a copy of a training image is not scored."""
    path.parent.mkdir(parents=True, exist_ok=True)
    seed = list("/".join(path.parts[-3:]).encode(errors="replace")) if seed is None else seed
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return path


def read_labels(*arguments, split="val"):
    """By file name, each image's (class name, ignore flag, corners in pixels)."""
    data = Datasets(arguments, training=split == "train").checked()
    return {
        Path(sample.path).name: [
            (
                [*data.tasks[int(task)].names, "any"][int(label)],
                bool(ignore),
                *np.multiply(corners, sample.size * 2).round(2),
            )
            for task, label, ignore, *corners in sample.labels.tolist()
        ]
        for sample in getattr(data, split)
    }


def notes(*arguments):
    (report,) = Datasets(arguments, training=False).reports.values()
    return dict(report.counts)


def call(command, *arguments):
    """A command's exit status, from this process."""
    return command.main([str(argument) for argument in arguments])


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, **{"cwd": ROOT, "capture_output": True, "text": True, "timeout": 300, **options})


def read_jsonl(folder):
    return [json.loads(line) for line in (folder / "detections.jsonl").read_text("utf-8").splitlines()]


def metrics(folder):
    return list(csv.DictReader((Path(folder) / "metrics.csv").read_text().splitlines()))


def saved(path):
    return torch.load(path, weights_only=True)


def same_weights(first, second):
    ours, theirs = saved(first)["weights"], saved(second)["weights"]
    return list(ours) == list(theirs) and all(torch.equal(ours[name], theirs[name]) for name in ours)


def write_clip(path, frames=6):
    picture = np.asarray(Image.open(FIXTURES / "shapes.png").convert("RGB"))
    with closing(H264Writer(Path(path), picture, 25)) as video:
        for frame in range(frames):
            video.write(np.roll(picture, frame, axis=1), frame / 25)
    return path


def flagged_rows(labels):
    """(n, 6) corners, ignore flag and class."""
    return np.column_stack([labels.boxes, labels.ignored, labels.classes])


def voting_tasks(model):
    return [task for task, options in model.description.options.items() if options.get("voting")]
