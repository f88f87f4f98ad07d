"""What `train.py --check` finds by decoding the images."""

from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from tests.helpers import FIXTURES
from utils.datasets.index import probing
from utils.datasets.inspection import inspect_images
from utils.datasets.records import Data, Sample
from utils.datasets.report import Report


@pytest.mark.parametrize("in_other_processes", [False, True])
def test_copies_in_any_encoding_and_damage_are_found_in_large_photos(tmp_path, monkeypatch, in_other_processes):
    photo = Image.open(FIXTURES / "shapes.png").convert("RGB").resize((640, 480))
    for turn, name in enumerate(["a.jpg", "b.jpg", "c.jpg", "cut.jpg", "other.jpg"]):
        photo.rotate(turn).save(name)
    photo.save("progressive.jpg", progressive=True)
    Image.open("b.jpg").save("b.png"), Image.open("c.jpg").save("named wrongly.jpg", "PNG")
    whole = (tmp_path / "cut.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    train, val = ["a.jpg", "b.jpg", "named wrongly.jpg", "cut.jpg"], ["progressive.jpg", "b.png", "c.jpg", "other.jpg"]
    splits = ([Sample(name, photo.size, np.zeros((0, 7)), (0,), {}) for name in names] for names in (train, val))
    known = {}
    if in_other_processes:
        monkeypatch.setattr(probing, "IMAGES_PER_PROCESS", 8)
        with closing(probing.Prober(known)) as prober:
            prober.expect(train + val), list(map(prober.probe, train + val))
        assert known.keys() == {*train, *val} - {"cut.jpg"}
    inspect_images(Data([], *splits), report := Report(), known)
    (damaged,), copies = report.examples.values()
    assert damaged.startswith("cut.jpg")
    assert copies == ["progressive.jpg = a.jpg", "b.png = b.jpg", "c.jpg = named wrongly.jpg"]
