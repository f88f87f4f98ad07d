"""The cache of indexes, exports, frames and engines: its limit, its leases, and stale or damaged entries."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import multiyolo
from models.cache import Lease, cache_folder, entry_files, entry_path, mark_used, seal, trim_cache
from models.errors import UserError
from models.onnx_runtime import import_onnxruntime
from tests.helpers import FIXTURES, ROOT, TRAINED, build, write, write_clip
from utils.datasets import dataset
from utils.datasets.dataset import Datasets
from utils.images import read_image
from utils.inference.backends.onnx import OnnxBackend
from utils.inference.backends.providers import CPU, CUDA, TENSORRT, choose_providers
from utils.training.setup.background import add_background

PICTURE = read_image(FIXTURES / "shapes.png")
INSIDE = {"background": "frame-000003.jpg", "engines": f"{TENSORRT}_graph_1_sm90.engine"}


def add_entry(kind, age):
    """An entry of 10 kB, last used so many seconds ago."""
    entry = entry_path(kind, age)
    file = write(entry / INSIDE.get(kind, ""), bytes(10_000))
    seal(entry)
    for path in (file, entry.with_suffix(".sha256")):
        os.utime(path, (file.stat().st_atime - age,) * 2)
    return entry


def zero_a_block(path):
    status, data = path.stat(), bytearray(path.read_bytes())
    middle = slice(len(data) // 2, len(data) // 2 + 4096)
    data[middle] = bytes(len(data[middle]))
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def background(shapes, video):
    data = Datasets([shapes]).checked()
    before = len(data.train)
    add_background(data, [f"round={video}"])
    return [Path(sample.path) for sample in data.train[before:]]


def test_the_least_recently_used_go_first_whatever_their_kind(monkeypatch):
    kinds = ["exports", "engines", "datasets", "background", "exports", "background"]
    entries = [add_entry(kind, 600 - 100 * number) for number, kind in enumerate(kinds)]
    trim_cache()
    assert all(entry.exists() for entry in entries)
    mark_used(entries[0])
    monkeypatch.setenv("MULTIYOLO_CACHE_GB", "0.000035")
    trim_cache()
    assert [entry.exists() for entry in entries] == [True, False, False, False, True, True]
    assert len(list(cache_folder().glob("*/*.sha256"))) == 3


def test_downloads_and_users_files_stay_and_a_killed_write_goes(monkeypatch):
    frames, export = add_entry("background", 5), add_entry("exports", 5)
    names = ["zoo/yolox_nano.onnx", "exports/mine.onnx", "datasets/coco/a.jpg", "engines/my.engine", "notes.txt"]
    kept = {write(cache_folder() / name, "mine") for name in names} | {write(frames / "frame-best.jpg", "mine")}
    write(export.with_name(f".{export.name}.123.partial"), "half")
    monkeypatch.setenv("MULTIYOLO_CACHE_GB", "0")
    trim_cache()
    assert {path for path in cache_folder().rglob("*") if path.is_file() and path.suffix != ".lock"} == kept
    monkeypatch.setenv("MULTIYOLO_CACHE_GB", "lots")
    with pytest.raises(UserError, match="MULTIYOLO_CACHE_GB is a number"):
        trim_cache()


def test_a_lease_holds_across_processes_until_it_is_closed_or_its_process_is_killed(monkeypatch):
    monkeypatch.setenv("MULTIYOLO_CACHE_GB", "0")
    here, there, free = (add_entry("background", age) for age in (1, 2, 3))
    script = "from models.cache import *; lease = Lease(entry_path('background', 2)); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as other, Lease(here):
        other.stdout.readline()
        trim_cache()
        assert (here.exists(), there.exists(), free.exists()) == (True, True, False)
        other.kill()
    trim_cache()
    assert not here.exists() and not there.exists()
    assert not list(cache_folder().glob("leases/*.list"))


def test_each_job_trims_the_cache_and_keeps_what_it_needs(shapes, monkeypatch):
    monkeypatch.setenv("MULTIYOLO_CACHE_GB", "0")
    old = add_entry("engines", 9)
    frames = background(shapes, write_clip("clip.mp4"))
    assert not old.exists()
    assert multiyolo.Detector(TRAINED, backend="onnx", device="cpu")(PICTURE).detections
    (export,) = cache_folder().glob("exports/*.onnx")
    monkeypatch.setattr(dataset, "IMAGES_WORTH_AN_INDEX", 1)
    monkeypatch.setattr("models.file_watch.SETTLING_NANOSECONDS", 0)
    Datasets([shapes])
    assert len(list(cache_folder().glob("datasets/*.index"))) == 1 and not export.exists()
    assert len(frames) == 6 and all(frame.exists() for frame in frames)


@pytest.mark.parametrize("backend", ["onnx", "openvino"])
def test_a_damaged_export_is_made_again(backend):
    expected = multiyolo.Detector(TRAINED, backend=backend, device="cpu")(PICTURE)
    (export,) = cache_folder().glob("exports/*.onnx")
    whole, inode = export.read_bytes(), export.stat().st_ino
    multiyolo.Detector(TRAINED, backend=backend, device="cpu")
    assert export.stat().st_ino == inode
    zero_a_block(export)
    assert multiyolo.Detector(TRAINED, backend=backend, device="cpu")(PICTURE) == expected
    assert export.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_a_short_job_no_export(monkeypatch, caplog):
    assert multiyolo.Detector(TRAINED, device="cpu", cache_export=True).backend.name == "onnx"
    monkeypatch.setenv("MULTIYOLO_CACHE", "read-only/cache")
    monkeypatch.setattr("os.access", lambda *_: False)  # The tests may run as root, who can write anywhere.
    assert multiyolo.Detector(TRAINED, device="cpu", cache_export=True).backend.name == "torch" and not caplog.text


def test_a_replaced_video_and_damaged_frames_are_noticed(shapes):
    clips = [write_clip(Path(f"{frames}.mp4"), frames) for frames in (4, 6)]
    for clip in clips:  # Players pass over the padding, which makes the two alike in size and time.
        os.truncate(clip, 50_000)
        os.utime(clip, (1e9, 1e9))
    assert len(background(shapes, shutil.copy2(clips[0], "empty.mp4"))) == 4
    frames = background(shapes, shutil.copy2(clips[1], "empty.mp4"))
    contents = [frame.read_bytes() for frame in frames]
    assert len(frames) == 6
    for damage in (zero_a_block, Path.unlink):
        damage(frames[2])
        assert [frame.read_bytes() for frame in background(shapes, "empty.mp4")] == contents


def test_tensorrt_engines_follow_the_models_contents(monkeypatch):
    runtime, built = import_onnxruntime(), []

    class TensorRtSession(runtime.InferenceSession):
        """Caches as ONNX Runtime's provider does, by the file's name. Its engine is a copy of the model."""

        def __init__(self, path, options, providers):
            engine = Path(providers[0][1]["trt_engine_cache_path"], f"{TENSORRT}_{Path(path).stem}.engine")
            if not engine.exists():
                built.append(Path(shutil.copy(path, engine)))
            super().__init__(engine.read_bytes(), options, providers=[CPU])

        def get_providers(self):
            return [TENSORRT, CUDA, CPU]

    def scores():
        detector = multiyolo.Detector("model.onnx", backend="tensorrt", conf_thres=1e-5)
        return detector(PICTURE).objects().scores

    monkeypatch.setattr(runtime, "InferenceSession", TensorRtSession)
    monkeypatch.setattr(runtime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(runtime, "preload_dlls", lambda: None, raising=False)
    multiyolo.export_onnx(build(seed=0), "model.onnx")
    first = scores()
    assert np.array_equal(scores(), first) and len(built) == 1
    multiyolo.export_onnx(build(seed=1), "model.onnx")
    retrained = scores()
    assert not np.array_equal(retrained, first)
    zero_a_block(built[1])
    assert np.array_equal(scores(), retrained) and len(built) == 3
    assert entry_files(built[2].parent) == [built[2]]


@pytest.mark.skipif(CUDA in import_onnxruntime().get_available_providers(), reason="needs the build for CPUs")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_start_is_refused_or_named(caplog):
    path = FIXTURES / "format-2-tiled.onnx"
    with pytest.raises(UserError, match=f"could not start its {CUDA}"):
        OnnxBackend(path, providers=choose_providers([CUDA, CPU], "0", tensorrt=False, half=False))
    backend = OnnxBackend(path, providers=choose_providers([CUDA, CPU], None, tensorrt=False, half=False))
    assert f"could not start its {CUDA}, so the model runs on the CPU" in caplog.text
    assert not backend.session._enable_fallback
