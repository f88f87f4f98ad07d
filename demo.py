"""Generate two datasets that each label only their own shapes, train two heads, and detect on an image and a video."""

import argparse
import math
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

import detect
import train
from utils.cli import run_command
from utils.datasets.generated import KINDS, paint, random_shapes, write_datasets
from utils.folders import make_output_folder
from utils.inference.video.encoding import H264Writer

SIDE, FPS, FRAMES = 384, 25, 75


def write_scene(folder: Path) -> list[Path]:
    """Write a picture with every kind of shape, and a video in which they circle."""
    shapes = random_shapes(np.random.default_rng(1), SIDE, KINDS)
    picture = paint(shapes, SIDE, np.random.default_rng(1))
    Image.fromarray(picture).save(folder / "picture.png")
    with closing(H264Writer(folder / "clip.mp4", picture, FPS)) as video:
        for frame in range(FRAMES):
            right, down = (round(12 * wave(2 * math.pi * frame / FRAMES)) for wave in (math.sin, math.cos))
            moved = [shape._replace(x=shape.x + right, y=shape.y + down) for shape in shapes]
            video.write(paint(moved, SIDE, np.random.default_rng(1)), frame / FPS)
    return [folder / "picture.png", folder / "clip.mp4"]


def demo() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder in runs/")
    folder = make_output_folder(parser.parse_args().out, "demo", ["data", "train", "detect"])
    data = write_datasets(folder / "data", train=300, val=60)
    sources = map(str, write_scene(folder / "data"))
    training = ["--cfg", "tiny-two-task", "--data", str(data), "--epochs", "8", "--out", str(folder / "train")]
    detecting = ["--weights", str(folder / "train/best.pt"), "--source", *sources, "--save-json"]
    status = train.main(training) or detect.main([*detecting, "--out", str(folder / "detect")])
    if status == 0:
        print(f"\nCheckpoint, metrics and plots: {folder / 'train'}\nDrawn picture and video: {folder / 'detect'}")
    return status


if __name__ == "__main__":
    sys.exit(run_command(demo))
