"""`train.py --background`."""

import shutil
from contextlib import closing

import numpy as np
import pytest

import multiyolo
import train
from tests.helpers import TRAINED, call, same_weights, write, write_clip, write_image
from utils.datasets.dataset import Datasets
from utils.inference.video.encoding import H264Writer
from utils.training.setup.background import add_background


def test_images_and_frames_join_the_tasks_that_are_named(shapes, tmp_path):
    data, clip = Datasets([shapes]).checked(), write_clip(tmp_path / "a=b.mp4", 70)
    before, images = len(data.train), [write_image(tmp_path / f"empty/{name}") for name in ("a.jpg", "deep/b.png")]
    write(tmp_path / "empty/broken.png", "x")
    add_background(data, [f"angular={clip}", str(tmp_path / "empty"), f"round={images[0]}", data.val[0].path])
    added = data.train[before:]
    assert [sample.labelled for sample in added] == [(1,)] * 32 + [(0,)] * 2 + [(1,)] * 2
    assert not any(len(sample.labels) for sample in added)
    assert added[0].path.endswith("000000.jpg") and added[31].path.endswith("000069.jpg")


def test_a_head_learns_to_keep_quiet_and_the_run_resumes_without_its_cache(shapes, tmp_path, monkeypatch):
    crosses = np.full((17, 64, 64, 3), 90, np.uint8)
    for image, (x, y) in zip(crosses, np.random.default_rng(0).integers(14, 50, (17, 2)), strict=True):
        image[y - 11 : y + 11, x - 4 : x + 4] = image[y - 4 : y + 4, x - 11 : x + 11] = 240, 220, 60
    with closing(H264Writer(tmp_path / "clip.mp4", crosses[0], 25)) as video:
        for number, image in enumerate(crosses[1:]):
            video.write(image, number / 25)
    options = {"data": shapes, "background": "clip.mp4", "device": "cpu", "lr": 0.003}
    runs = [multiyolo.train(TRAINED, **options | own, epochs=12, val_every=12) for own in ({"background": ()}, {})]
    without, after = (multiyolo.Detector(run.last)(crosses[0]).detections for run in runs)
    assert without and not after and runs[1].scores["round"]["AP50"] > 90

    def on_epoch(trainer, row):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        multiyolo.train(TRAINED, **options, epochs=2, out="a", callbacks=[on_epoch])
    unbroken = multiyolo.train(TRAINED, **options, epochs=2)
    monkeypatch.setenv("MULTIYOLO_CACHE", str(tmp_path / "another"))
    shutil.move("clip.mp4", "moved.mp4")
    assert same_weights(multiyolo.train(resume="a", background="moved.mp4", device="cpu").last, unbroken.last)


@pytest.mark.parametrize("job", [["--check"], ["--epochs", 1]])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("gone", "no such folder"),
        ("rond=.", "Did you mean 'round'?"),
        ("a.txt", "cannot be opened"),
        ("own", "has boxes"),
    ],
)
def test_a_bad_background_is_named(shapes, tmp_path, capsys, job, value, message):
    write(tmp_path / "a.txt", "words")
    (tmp_path / "own").symlink_to(shapes.parent / "round/images/train")
    assert call(train, "--weights", TRAINED, "--data", shapes, *job, "--background", value) == 2
    error = capsys.readouterr().err
    assert f"--background {value}: " in error and message in error
