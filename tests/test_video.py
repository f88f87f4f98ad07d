"""Video files and live streams. PyAV makes the inputs and reads the outputs."""

import time
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

import detect
from models import UserError
from tests.helpers import FIXTURES, TRAINED, call, read_jsonl
from tests.servers import serve
from utils.images import read_image
from utils.inference import capture, video
from utils.inference.detector import Detector
from utils.inference.pipeline import detect_sources
from utils.inference.sources import Frame, Source

PICTURE = read_image(FIXTURES / "shapes.png")


def write_video(path, rate=25, ticks=range(30), image=PICTURE, rotation=0, codec="libx264"):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, Fraction(rate))
        stream.height, stream.width, stream.pix_fmt = *image.shape[:2], "yuv444p" if codec == "libx264" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for tick in ticks:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def describe(path):
    with av.open(path) as container:
        frames = list(container.decode(video=0))
        stream = container.streams.video[0]
        return stream.codec_context.name, frames, float(stream.duration * stream.time_base)


def run(source, out="out"):
    return call(detect, "--weights", TRAINED, "--source", source, "--save-json", "--backend", "torch", "--out", out)


@pytest.mark.parametrize("pyav", [True, False])
@pytest.mark.parametrize("rate", ["30000/1001", "10561/50"])
def test_an_odd_sized_video_keeps_its_frames_and_duration(tmp_path, monkeypatch, capsys, rate, pyav):
    if not pyav:
        monkeypatch.setattr(video, "find_spec", lambda _: None)
    assert run(write_video(tmp_path / "in.mp4", rate, image=PICTURE[:95, :93])) == 0
    codec, frames, duration = describe(tmp_path / "out/in.mp4")
    assert (codec, len(frames), frames[0].format.name) == ("h264" if pyav else "mpeg4", 30, "yuv420p")
    assert (frames[0].width, frames[0].height, duration) == (94, 96, pytest.approx(30 / Fraction(rate), rel=2e-3))
    assert [(line["frame"], len(line["detections"])) for line in read_jsonl(tmp_path / "out")] == [
        (n, 4) for n in range(30)
    ]
    assert ("PyAV" in capsys.readouterr().err) != pyav


def test_a_variable_rate_keeps_each_frames_time(tmp_path):
    ticks = [0, 1, 2, 10, 11, 30, 31, 32]
    assert run(write_video(tmp_path / "in.mkv", ticks=ticks)) == 0  # Matroska's frame count is a guess, here 33.
    assert [frame.time for frame in describe(tmp_path / "out/in.mp4")[1]] == pytest.approx(
        [tick / 25 for tick in ticks]
    )


def test_a_rotated_video_comes_out_upright(tmp_path):
    assert run(write_video(tmp_path / "in.mp4", image=np.rot90(PICTURE[:90], -1), rotation=90)) == 0
    frame = describe(tmp_path / "out/in.mp4")[1][0]
    assert (frame.width, frame.height, frame.rotation) == (96, 90, 0)
    found, expected = read_jsonl(tmp_path / "out")[0]["detections"], Detector(TRAINED)(PICTURE[:90]).detections
    np.testing.assert_allclose(sorted(one["box"] for one in found), sorted(one.box for one in expected), atol=2)


@pytest.mark.parametrize("pyav", [True, False])
def test_a_writer_that_cannot_open_is_an_error(tmp_path, monkeypatch, pyav):
    if not pyav:
        monkeypatch.setattr(video, "find_spec", lambda _: None)
    with pytest.raises(UserError, match="video writer"):
        video.open_video(tmp_path / "missing/a.mp4", PICTURE, 25)


def test_only_a_few_frames_are_read_ahead():
    read = []

    class Endless(Source):
        def frames(self):
            while True:
                read.append(1)
                yield Frame(self, len(read), 0.0, PICTURE)

    results = detect_sources(Detector(TRAINED, device="cpu"), [Endless("", "", FIXTURES)])
    for done in range(100):
        next(results)
        assert len(read) - done <= 12


def camera(connections, frames=60):
    """An MJPEG stream that sends its frames and drops, twice; after that it refuses. Frame n has brightness 4 n."""

    def respond(request):
        connections.append(request)
        if len(connections) > 2:
            request.send_error(404)
            return
        request.send_response(200)
        request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        request.end_headers()
        for number in range(frames):
            jpeg = cv2.imencode(".jpg", np.full((64, 64, 3), 4 * number, np.uint8))[1].tobytes()
            request.wfile.write(
                b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)
            )
            time.sleep(0.005)

    return respond


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(capture, "RETRY_SECONDS", (0.01,) * 3)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_a_dropped_stream_is_retried_a_few_times_and_its_password_never_shown(tmp_path, capfd, quick_retries):
    with serve(camera(connections := [])) as address:
        assert run(f"http://me:hunter2@{address}/live?token=hunter2") == 0
        assert len(connections) == 4
        assert run(f"http://me:hunter2@{address}/live", "refused") == 2
    lines = read_jsonl(tmp_path / "out")
    assert len(lines) == len(describe(tmp_path / "out/stream.mp4")[1]) > 0
    assert lines[0]["source"] == f"http://***@{address}/live?token=***"
    assert "hunter2" not in "".join(capfd.readouterr())


def test_a_stream_that_outruns_the_model_drops_frames_instead_of_lagging(quick_retries):
    with serve(camera(connections := [])) as address:
        frames = capture.live_frames(f"http://{address}/live")
        next(frames)
        while len(connections) < 4:  # A model so slow that the whole stream passes meanwhile.
            time.sleep(0.01)
        assert [round(image.mean() / 4) for _, _, image in frames] == [59]
