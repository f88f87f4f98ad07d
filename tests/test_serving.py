"""The manual's server as a real process, and the inputs that a server hands to a detector."""

import io
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import requests
from PIL import Image

import multiyolo
from tests.helpers import FIXTURES, ROOT, TRAINED, write
from utils.images import read_image

PICTURE = read_image(FIXTURES / "shapes.png")


def encoded(image, kind="PNG", **options):
    Image.fromarray(image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_the_manuals_server_answers_batches_at_once_and_explains_bad_files(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to/serving.md").read_text(), re.DOTALL)
    write(tmp_path / "serve.py", code), shutil.copy(TRAINED, "best.pt")
    images = [PICTURE, cv2.resize(PICTURE, (200, 150))]
    expected = multiyolo.Detector(TRAINED)(images)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "serve:app", "--fd", str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], env=os.environ | {"PYTHONPATH": str(ROOT)})
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/detect"

    def post(files):
        return requests.post(url, files=[("images", file) for file in files], timeout=120)

    try:
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(post, [list(map(encoded, images))] * 4))
        damaged, large = post([encoded(PICTURE), encoded(PICTURE)[:90]]), post([bytes(50_000_001)])
    finally:
        server.terminate(), server.wait()
    for answer in answers:
        for line, result in zip(answer.json(), expected, strict=True):
            assert (
                [found["label"] for found in line["detections"]] == [found.label for found in result.detections] != []
            )
            np.testing.assert_allclose(
                [found["box"] for found in line["detections"]], result.objects().boxes, atol=0.05
            )
    assert (damaged.status_code, large.status_code) == (422, 413) and "Image 2 of 2" in damaged.json()["detail"]


def test_a_files_bytes_give_what_its_path_gives(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {
        "turned.jpg": encoded(np.ascontiguousarray(np.rot90(PICTURE)), "JPEG", exif=turned, quality=95),
        "deep.png": cv2.imencode(".png", PICTURE[..., ::-1].astype(np.uint16) * 16)[1].tobytes(),
    }
    detector = multiyolo.Detector(TRAINED)
    for name, data in files.items():
        expected = detector(write(tmp_path / name, data))
        results = [detector(data), *detector([bytearray(data)], bgr=True), detector(memoryview(data))]
        results += [detector(io.BytesIO(data)), *detector([io.BytesIO(data)])]
        assert expected.detections and results == [expected] * 5
        assert all(np.array_equal(pickle.loads(pickle.dumps(result)).draw(), expected.draw()) for result in results)
    for data in (b"", str(FIXTURES / "shapes.png").encode()):  # Bytes are never a path.
        with pytest.raises(multiyolo.UserError, match="not an image"):
            detector(data)


def test_an_array_with_a_batch_axis_gives_a_list():
    detector, images = multiyolo.Detector(TRAINED), [PICTURE, PICTURE[::-1]]
    assert detector(np.stack(images)) == detector(images) != []
    assert detector(np.zeros((0, 8, 8, 3), np.uint8)) == []
