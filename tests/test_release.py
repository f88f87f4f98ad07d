"""Release 0.1.0, taken from git's history, as the truth for what must not change."""

import json
import re

import numpy as np
import pytest
import torch

import multiyolo
from models.files import decode_text
from tests.helpers import ONE_HEAD, ROOT, TRAINED, metrics, python, saved, write, write_image

COMMANDS = [
    "train.py",
    "detect.py",
    "val.py",
    "export.py",
    "heads.py list",
    "heads.py add",
    "heads.py extract",
    "heads.py merge",
]
ADDED = {
    "train.py": "--overfit --iou-loss --focal-gamma --optimizer --assignment --loss-terms --augmentations "
    "--masks --keypoints --tile --background --bfloat16",
    "heads.py add": "--masks --keypoints",
    "detect.py": "--max-detections --tile --classes --thresholds --frame-stride --track --count-line --count-zone "
    "--save-conf --save-csv --save-crops --save-mot --bfloat16",
    "val.py": "--max-detections --split --tile --bfloat16",
    "export.py": "--nms --conf-thres --iou-thres --max-detections --classes --thresholds",
}
STOPPING = """import os, signal, sys, train
from utils.training.step import Learner
step = Learner.step
Learner.step = lambda self, *args: (args[1] == {step} and os.kill(os.getpid(), signal.SIGTERM)) or step(self, *args)
{also}
sys.exit(train.main(sys.argv[1:]))"""


def assert_alike(first, second):
    torch.testing.assert_close(saved(first)["weights"], saved(second)["weights"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "cpu,cpu"])
def test_default_training_gives_the_releases_weights_within_rounding(release, shapes, tmp_path, device):
    """From trained weights. From random ones, Adam makes whole steps of gradients that are only rounding."""
    for tree, out in ((release, "then"), (ROOT, "now")):
        flags = ["--weights", TRAINED, "--data", shapes, "--epochs", 3, "--device", device]
        finished = python("train.py", *flags, "--out", tmp_path / out, cwd=tree)
        assert finished.returncode == 0, finished.stderr
    assert_alike("then/last.pt", "now/last.pt")
    assert list(metrics("now")[0])[:8] == list(metrics("then")[0])


def test_from_random_weights_a_run_in_float64_is_the_releases(release, cfg, shapes, tmp_path):
    code = """start = Learner.__init__
Learner.__init__ = lambda self, model, *rest: start(self, model.double(), *rest)"""
    for tree, out in ((release, "then"), (ROOT, "now")):
        flags = ["--cfg", cfg, "--data", shapes, "--epochs", 3, "--val-every", 9, "--device", "cpu"]
        finished = python("-c", STOPPING.format(step=4, also=code), *flags, "--out", tmp_path / out, cwd=tree)
        assert finished.returncode == 143, finished.stderr
    then, now = (saved(f"{out}/last.pt")["training"]["learner"]["weights"] for out in ("then", "now"))
    assert next(iter(now.values())).dtype == torch.float64
    torch.testing.assert_close(now, then, rtol=0, atol=1e-9)


def test_a_run_that_the_release_stopped_within_an_epoch_ends_as_an_unbroken_one(release, shapes, tmp_path):
    flags = ["--weights", TRAINED, "--data", shapes, "--epochs", 3, "--device", "cpu", "--out", tmp_path / "then"]
    assert python("-c", STOPPING.format(step=2, also=""), *flags, cwd=release).returncode == 143
    resumed = multiyolo.train(resume="then", device="cpu")
    assert_alike(resumed.last, multiyolo.train(TRAINED, shapes, epochs=3, device="cpu").last)
    assert [bool(row["round/box_loss"]) for row in metrics("then")] == [False, False, True]


def test_a_run_of_the_release_resumes_on_data_that_is_now_read_otherwise(release, tmp_path):
    """Its dataset has two formats, and its tasks held out different images of those that they share."""
    for number in range(20):
        write_image(tmp_path / f"set/{number}.png", seed=number)
        write(tmp_path / f"set/{number}.txt", "0 0.5 0.5 0.3 0.3")
    write(tmp_path / "set/0.xml", "<annotation/>")
    table = write(tmp_path / "light.csv", "image,light\n" + "".join(f"set/{n}.png,{n % 2}\n" for n in range(7, 14)))
    flags = ["--cfg", write(tmp_path / "a.cfg", ONE_HEAD), "--data", tmp_path / "set", table, "--device", "cpu"]
    assert python("train.py", *flags, "--epochs", 1, "--out", tmp_path / "then", cwd=release).returncode == 0
    for epochs in (2, 3):
        assert len(multiyolo.train(resume="then", epochs=epochs, device="cpu").history) == epochs


@pytest.mark.parametrize("command", COMMANDS)
def test_the_flags_are_the_releases_and_those_listed_here(release, command):
    then, now = (
        set(re.findall(r"(?m)^  (--[\w-]+)", python(*command.split(), "--help", cwd=tree).stdout))
        for tree in (release, ROOT)
    )
    assert then
    assert now == then | {"--plugins", *ADDED.get(command, "").split()}


def test_every_released_name_imports_from_its_old_path(released_imports):
    finished = python("-c", released_imports(""))
    assert finished.returncode == 0, finished.stderr


def test_the_functions_of_plain_rows_give_what_they_gave(release, shapes):
    code = """import json, sys, numpy as np, torch
from utils.datasets.augment import Augmentation, augment
from utils.datasets.catalogue import Catalogue
from utils.evaluation.scoring import evaluate
from utils.evaluation.validation import predict_samples
from utils.inference import selection, torch_backend
from utils.inference.backend import Thresholds
from utils.inference.detector import Detector
rng, data, detector = np.random.default_rng(0), Catalogue([sys.argv[2]]).checked(), Detector(sys.argv[1], device="cpu")
output = np.float32(np.hstack([rng.uniform(10, 40, (30, 4)), rng.normal(size=(30, 3))]))
sources = [(np.zeros((40, 60, 3), np.uint8), data.train[0].labels)] * 4
results = [
    augment(sources, (64, 64), True, Augmentation(0.5, 0.3), rng)[1],
    *selection.select({"a": output, "b": output, "c": output[0]}, ["c"], Thresholds(), ["b"]).values(),
    *torch_backend.select_boxes(torch.tensor(output)[None], Thresholds()),
    evaluate(detector, data)[1][0]["round"],
    predict_samples(detector.backend, data.val[:1], ["round"], detector.preprocessing)[0]["round"],
]
print(json.dumps([rows.tolist() for rows in results]))"""
    then, now = (json.loads(python("-c", code, TRAINED, shapes, cwd=tree).stdout) for tree in (release, ROOT))
    for expected, found in zip(then, now, strict=True):
        assert expected
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_text_decodes_as_it_did(release):
    texts = [
        "",
        "0",
        "caf\xe9\r\nna\xefve\r",
        "\u20ac \u2013 \u0153",
        "\xc5",
        "names: [\u732b, \u72ac]\n",
        "0 0.5 0.5 0.1 0.1\n\x1a",
    ]
    encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
    files = [text.encode(encoding, "replace").hex() for text in texts for encoding in encodings]
    code = """import json, sys
from models.files import decode_text
def decode(data):
    try:
        return decode_text(bytes.fromhex(data), "a")
    except ValueError:
        return None
print(json.dumps(list(map(decode, sys.argv[1:]))))"""
    then = json.loads(python("-c", code, *files, cwd=release).stdout)
    assert sum(text is not None for text in then) > 40
    for data, expected in zip(files, then, strict=True):
        assert expected is None or decode_text(bytes.fromhex(data), "a") == expected, data
