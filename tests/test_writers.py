"""detect.py's files, on a full disk and beside its inputs."""

import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

import detect
from models import UserError
from tests.helpers import FIXTURES, TRAINED, call, write, write_clip
from utils.inference.detector import Detector

PICTURE = FIXTURES / "shapes.png"


@pytest.fixture(scope="module")
def detector():
    return Detector(TRAINED, backend="torch")


@contextmanager
def room_for(size):
    """Fail every write past this many bytes of a file, as a full disk would."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("outputs", "size", "file"),
    [
        ({"save_json": True}, 1000, "detections.jsonl"),
        ({"save_csv": True}, 500, "detections.csv"),
        ({"save_txt": True}, 40, r"labels/\w+/a/000000.txt"),
        ({"save_crops": True}, 100, r"crops/.*\.jpg"),
        ({"save_mot": True}, 200, r"mot/\w+/a.txt"),
        ({"count_zone": "0,0,96,0,96,96,0,96"}, 100, r"\w+\.csv"),
        ({"no_draw": False}, 1000, "a.mp4"),
        ({"no_draw": False, "source": PICTURE}, 100, "shapes.png"),
    ],
)
def test_a_full_disk_names_the_file_and_leaves_only_whole_lines(detector, outputs, size, file):
    options = {"source": write_clip("a.mp4"), "no_draw": True} | outputs
    with pytest.raises(UserError, match=f"^out/{file}: cannot be written: File too large"), room_for(size):
        detector.save(out="out", **options)
    for path in Path("out").glob("**/*.*"):
        assert path.suffix == ".mp4" or path.read_bytes()[-1:] in (b"", b"\n")


@pytest.mark.parametrize("out", ["in", "in/", "new/../in", "link", "in/a.png"])
@pytest.mark.parametrize("source", ["in/a.png", "in/b.mp4", "in"])
def test_no_spelling_of_out_replaces_a_source(tmp_path, detector, out, source):
    files = write(tmp_path / "in/a.png", PICTURE.read_bytes()), write_clip(tmp_path / "in/b.mp4", 1)
    before = [file.read_bytes() for file in files]
    Path("link").symlink_to("in")
    with pytest.raises(UserError, match="Choose another --out"):
        detector.save(source, out)
    assert [file.read_bytes() for file in files] == before


@pytest.mark.parametrize("weights", ["out/labels/best.pt", "out/detections.jsonl"])
def test_the_weights_are_never_replaced(tmp_path, capsys, weights):
    write(tmp_path / weights, TRAINED.read_bytes())
    Path("best.pt").symlink_to(weights)
    flags = ["--save-json", "--save-txt", "--out", "new/../out"]
    assert call(detect, "--weights", "best.pt", "--source", PICTURE, *flags) == 2
    assert "exists and is left as it is" in capsys.readouterr().err
    assert Path(weights).read_bytes() == TRAINED.read_bytes()
