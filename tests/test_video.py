"""Video files, live streams and cameras. PyAV makes the inputs and reads the outputs."""

import io
import resource
import time
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

import detect
from models import UserError
from tests.helpers import FIXTURES, TRAINED, call, python, read_jsonl, write
from tests.servers import serve
from utils.images import read_image
from utils.inference.detector import Detector
from utils.inference.pipeline import detect_sources
from utils.inference.sources import Frame, Source, find_sources
from utils.inference.video import capture
from utils.inference.video.encoding import H264Writer

PICTURE = read_image(FIXTURES / "shapes.png")


def write_video(
    path, rate=25, ticks=range(30), image=PICTURE, rotation=0, codec="libx264", shape=1, matrix=None, **options
):
    """`image` is shown in every frame, or is a stack with one for each."""
    images = np.broadcast_to(image, (len(ticks), *image.shape[-3:]))
    with av.open(path, "w", **options) as container:
        stream = container.add_stream(codec, Fraction(rate))
        stream.height, stream.width = images.shape[1:3]
        stream.pix_fmt = {"libx264": "yuv444p", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        stream.codec_context.sample_aspect_ratio = Fraction(shape)
        stream.gop_size = 20
        if rotation:
            stream.set_display_rotation(rotation)
        if matrix:
            stream.set_display_matrix(matrix)
        for tick, pixels in zip(ticks, images, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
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


@pytest.mark.parametrize("rate", ["30000/1001", "10561/50"])
def test_an_odd_sized_video_keeps_its_frames_and_duration(tmp_path, capsys, rate):
    assert run(write_video(tmp_path / "in.mp4", rate, image=PICTURE[:95, :93])) == 0
    codec, frames, duration = describe(tmp_path / "out/in.mp4")
    assert (codec, len(frames), frames[0].format.name) == ("h264", 30, "yuv420p")
    assert (frames[0].width, frames[0].height, duration) == (94, 96, pytest.approx(30 / Fraction(rate), rel=2e-3))
    assert [(line["frame"], len(line["detections"])) for line in read_jsonl(tmp_path / "out")] == [
        (n, 4) for n in range(30)
    ]
    assert not capsys.readouterr().err


def test_a_variable_rate_keeps_each_frames_time(tmp_path):
    ticks = [0, 1, 2, 10, 11, 30, 31, 32]
    assert run(write_video(tmp_path / "in.mkv", ticks=ticks)) == 0  # Matroska's frame count is a guess, here 33.
    assert [frame.time for frame in describe(tmp_path / "out/in.mp4")[1]] == pytest.approx(
        [tick / 25 for tick in ticks]
    )
    assert [line["frame"] for line in read_jsonl(tmp_path / "out")] == list(range(8))


def test_a_rotated_video_comes_out_upright(tmp_path):
    assert run(write_video(tmp_path / "in.mp4", image=np.rot90(PICTURE[:90], -1), rotation=90)) == 0
    frame = describe(tmp_path / "out/in.mp4")[1][0]
    assert (frame.width, frame.height, frame.rotation) == (96, 90, 0)
    detections, expected = read_jsonl(tmp_path / "out")[0]["detections"], Detector(TRAINED)(PICTURE[:90]).detections
    np.testing.assert_allclose(
        sorted(row["box"] for row in detections), sorted(detection.box for detection in expected), atol=2
    )


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
@pytest.mark.parametrize("axes", [[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
def test_every_display_matrix_is_applied(axes, signs):
    """The MP4 standard shows the stored point (x, y) at (x, y) times the matrix."""
    turn = np.multiply(axes, signs)
    (a, b), (c, d) = (turn * 65536).tolist()
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:8, :8] = 255
    write_video("in.mp4", ticks=range(3), image=stored, matrix=[a, b, 0, c, d, 0, 0, 0, 1 << 30])
    size = abs((48, 32) @ turn)
    x, y = (4 - 24, 4 - 16) @ turn + size // 2
    frames = [frame.bgr for frame in find_sources(["in.mp4"])[0].frames()]
    assert [(frame.shape[1::-1], frame[y, x, 0] > 200) for frame in frames] == [(tuple(size), True)] * 3


@pytest.mark.parametrize(("name", "codec", "rate"), [("in.h264", "libx264", 10), ("in.m2v", "mpeg2video", 50)])
def test_a_stream_without_a_container_has_the_rate_of_its_own_headers(tmp_path, name, codec, rate):
    assert run(write_video(name, rate, range(5), codec=codec)) == 0
    assert [line["time"] for line in read_jsonl(tmp_path / "out")] == pytest.approx(np.arange(5) / rate)
    assert describe(tmp_path / "out/in.mp4")[2] == pytest.approx(5 / rate)


def test_a_thermal_video_keeps_its_contrast():
    counts = np.full((32, 48), 7300, np.uint16)
    counts[8:16, 8:16] = 7500
    with av.open("in.mkv", "w") as container:
        stream = container.add_stream("ffv1", 9, width=48, height=32, pix_fmt="gray16le")
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(counts, "gray16le")), *stream.encode()])
    (frame,) = find_sources(["in.mkv"])[0].frames()
    assert (frame.bgr[0, 0].tolist(), frame.bgr[12, 12].tolist()) == ([0] * 3, [255] * 3)


def numbered_frames(count):
    """Frames of noise, whose top shows their number in eight bars, lowest bit first."""
    frames = np.random.default_rng(0).integers(0, 256, (count, 32, 64, 3), np.uint8)
    frames[:, :16] = 255 * (np.arange(count)[:, None] >> np.arange(64) // 8 & 1)[:, None, :, None]
    return frames


@pytest.mark.parametrize(
    ("name", "codec", "ticks", "zeroed"),
    [
        ("in.mp4", "libx264", range(200), (80, 120)),
        ("in.mp4", "mpeg4", [*range(100), *range(200, 500, 3)], (80, 120)),
        ("in.mp4", "mpeg4", range(200), (0, 40)),
        ("in.mp4", "mpeg4", range(200), (160, 199)),
        ("in.mkv", "libx264", range(200), (80, 120)),
        ("in.ts", "libx264", range(200), (80, 120)),
        ("in.avi", "mjpeg", range(200), (80, 120)),
    ],
)
def test_frames_keep_their_numbers_and_times_around_a_damaged_part(caplog, name, codec, ticks, zeroed):
    data = bytearray(write_video(Path(name), ticks=ticks, image=numbered_frames(200), codec=codec).read_bytes())
    with av.open(name) as container:
        start, end = np.take([packet.pos for packet in container.demux() if packet.size], zeroed)
    data[start:end] = bytes(int(end - start))
    frames = list(find_sources([str(write(Path(name), bytes(data)))])[0].frames())
    expected = [number for number in range(200) if not zeroed[0] - 5 < number < zeroed[1] + 20]
    intact = [frame for frame in frames if frame.number in expected]
    shown = [int((frame.bgr[8, 4::8, 1] > 128) @ 2 ** np.arange(8)) for frame in intact]
    assert shown == [frame.number for frame in intact] == expected
    assert [frame.seconds for frame in intact] == pytest.approx([ticks[number] / 25 for number in shown])
    (message,) = caplog.messages
    assert f"{name} is damaged, and {200 - len(frames)} frames are missing" in message


def test_a_writer_that_cannot_open_is_an_error(tmp_path):
    with pytest.raises(UserError, match="video writer"):
        H264Writer(tmp_path / "missing/a.mp4", PICTURE, 25)


@pytest.mark.parametrize(("shape", "rotation", "shown"), [("4/3", 0, 2), ("1/2", 0, 0.75), ("4/3", 90, 0.5)])
def test_a_video_with_oblong_pixels_keeps_its_shape(tmp_path, shape, rotation, shown):
    assert (
        run(write_video(tmp_path / "in.mp4", ticks=range(8), image=PICTURE[:64], shape=shape, rotation=rotation)) == 0
    )
    with av.open(tmp_path / "out/in.mp4") as container:
        stream = container.streams.video[0]
        assert stream.frames == 8
        assert stream.width * (stream.sample_aspect_ratio or 1) / stream.height == shown


@pytest.mark.parametrize(
    ("tags", "green"),
    [
        ((1, 1, 1, 1), (173, 42, 26)),
        ((6, 6, 6, 1), (145, 54, 34)),
        ((1, 1, 1, 2), (182, 30, 12)),
        ((9, 9, 14, 1), (164, 47, 25)),
    ],
    ids=["BT.709", "BT.601", "BT.709 at full range", "BT.2020"],
)
def test_colours_and_their_tags_are_kept(tmp_path, tags, green):
    """A pure green frame stays green, in and out. `green` is its Y, Cb and Cr in each standard."""
    names = ("colorspace", "color_primaries", "color_trc", "color_range")
    planes = np.repeat(np.uint8(green), [64 * 96, 16 * 96, 16 * 96]).reshape(96, 96)
    with av.open(tmp_path / "in.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, width=96, height=64, pix_fmt="yuv420p")
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        for name, tag in zip(names, tags, strict=True):
            setattr(stream.codec_context, name, tag)
        frame.colorspace, frame.color_range = tags[0], tags[3]
        container.mux([*stream.encode(frame), *stream.encode()])
    (result,) = Detector(TRAINED, device="cpu").stream(tmp_path / "in.mp4", images=True)
    np.testing.assert_allclose(result.image[40, 40], (0, 255, 0), atol=4)
    assert call(detect, "--weights", TRAINED, "--source", "in.mp4", "--conf-thres", 1, "--out", "out") == 0
    (frame,) = describe(tmp_path / "out/in.mp4")[1]
    assert tuple(getattr(frame, name) for name in names) == tags
    np.testing.assert_allclose([memoryview(plane)[0] for plane in frame.planes], green, atol=3)


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv", "in.avi"])
def test_a_video_cut_in_half_gives_what_it_has_and_a_warning(tmp_path, capsys, name):
    options = {"options": {"movflags": "+faststart"}} if name.endswith("mp4") else {}
    whole = write_video(tmp_path / name, ticks=range(80), codec="mpeg4", **options).read_bytes()
    with av.open(name) as container:
        middle = list(container.demux())[40].pos
    assert run(name, "whole") == 0
    assert "ended early" not in capsys.readouterr().err
    assert run(write(tmp_path / name, whole[:middle])) == 0
    count = len(read_jsonl(tmp_path / "out"))
    assert count == 40
    assert f"ended early, after {count} frames" in capsys.readouterr().err


def test_a_video_with_a_rare_colour_matrix_is_read(tmp_path):
    with av.open(tmp_path / "in.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, width=96, height=96, pix_fmt="yuv420p")
        stream.codec_context.colorspace = 10
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(PICTURE, "rgb24")), *stream.encode()])
    assert run("in.mp4") == 0
    assert len(read_jsonl(tmp_path / "out")[0]["detections"]) == 4


def test_sound_that_outlasts_the_picture_is_no_early_end(tmp_path, capsys):
    with av.open(tmp_path / "in.mkv", "w") as container:
        picture = container.add_stream("mpeg4", 25, width=96, height=96, pix_fmt="yuv420p")
        sound = container.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux([*picture.encode(av.VideoFrame.from_ndarray(PICTURE, "rgb24")), *picture.encode()])
        container.mux([*sound.encode(silence), *sound.encode()])
    assert run("in.mkv") == 0
    assert not capsys.readouterr().err


def test_each_frame_is_reported_at_its_own_size(tmp_path):
    large = cv2.resize(PICTURE, (192, 144))
    parts = [
        write_video(io.BytesIO(), ticks=ticks, image=image, format="mpegts").getvalue()
        for ticks, image in ((range(4), PICTURE), (range(4, 8), large))
    ]
    assert run(write(tmp_path / "in.ts", b"".join(parts))) == 0
    lines = read_jsonl(tmp_path / "out")
    assert [(line["width"], line["height"]) for line in lines] == [(96, 96)] * 4 + [(192, 144)] * 4
    detections, expected = lines[-1]["detections"], Detector(TRAINED)(large).detections
    np.testing.assert_allclose(
        sorted(row["box"] for row in detections), sorted(detection.box for detection in expected), atol=3
    )
    assert len(describe(tmp_path / "out/in.mp4")[1]) == 8


def test_a_full_disk_is_an_error(tmp_path):
    script = "import sys, detect; sys.exit(detect.main())"
    flags = ["--weights", TRAINED, "--source", write_video(tmp_path / "in.mp4"), "--out", tmp_path / "out"]
    finished = python(
        "-B", "-c", script, *flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000,) * 2)
    )
    assert (finished.returncode, "Error: " in finished.stderr, "Traceback" in finished.stderr) == (2, True, False)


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


def mjpeg_stream(connections, frames=60):
    """An MJPEG stream that sends its frames and drops, three times, and then refuses. Frame n has level 4 n."""

    def respond(request):
        connections.append(request)
        if len(connections) > 3:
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
    with serve(mjpeg_stream(connections := [])) as address:
        assert run(f"http://me:hunter2@{address}/live?token=hunter2") == 0
        assert len(connections) == 5  # One asks whether it is live, and three are retries.
        assert run(f"http://me:hunter2@{address}/live", "refused") == 2
    lines = read_jsonl(tmp_path / "out")
    assert len(lines) == len(describe(tmp_path / "out/stream.mp4")[1]) > 0
    assert lines[0]["source"] == f"http://***@{address}/live?token=***"
    assert "hunter2" not in "".join(capfd.readouterr())


def test_a_stream_that_outruns_the_model_drops_frames_instead_of_lagging(quick_retries):
    with serve(mjpeg_stream(connections := [])) as address:
        frames = capture.live_frames(f"http://{address}/live")
        next(frames)
        while len(connections) < 4:  # A model so slow that the whole stream passes meanwhile.
            time.sleep(0.01)
        assert [round(image.mean() / 4) for _, _, image in frames] == [59]


def test_a_camera_is_read_by_its_number_until_it_is_unplugged(tmp_path, monkeypatch, capsys, quick_retries):
    clip, open_capture, opened = write_video(tmp_path / "in.mp4"), cv2.VideoCapture, []

    def open_camera(number):
        """Stands in for the device: it plays the clip once, and is gone after that."""
        opened.append(number)
        return open_capture(str(clip)) if len(opened) == 1 else open_capture()

    monkeypatch.setattr(cv2, "VideoCapture", open_camera)
    assert run(3) == 0
    assert opened == [3] * 4
    lines = read_jsonl(tmp_path / "out")
    assert {(line["source"], len(line["detections"])) for line in lines} == {("camera 3", 4)}
    assert lines[-1]["frame"] == 29
    assert len(describe(tmp_path / "out/camera3.mp4")[1]) == len(lines)
    assert run(3, "unplugged") == 2
    assert "camera 3: cannot be opened" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["in.mp4", "in.ts"])
def test_frames_that_come_late_from_a_damaged_part_shift_no_numbers(shared, name):
    """Real footage has B-frames, which a decoder gives out of order after a gap."""
    with av.open(shared / "data/video/people.mp4") as source:
        images = [frame.reformat(192, 108) for frame in islice(source.decode(video=0), 100, 220)]
    with av.open(name, "w") as container:
        stream = container.add_stream("libx264", 25, {"g": "20", "preset": "veryfast"}, width=192, height=108)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image.to_ndarray(format="rgb24"))))
        container.mux(stream.encode())
    whole = Path(name).read_bytes()
    for percent in range(20, 75, 3):
        start, end = len(whole) * percent // 100, len(whole) * (percent + 10) // 100
        write(Path(name), whole[:start] + bytes(end - start) + whole[end:])
        frames = list(find_sources([name])[0].frames())
        assert [frame.number for frame in frames] == pytest.approx([25 * frame.seconds for frame in frames])
        assert frames[-1].number == 119


TRANSPORT_STREAMS = pytest.mark.parametrize(
    ("has_sound", "options"), [(True, {}), (False, {"muxrate": "2000000"}), (True, {"mpegts_m2ts_mode": "1"})]
)


def write_transport_stream(ticks, has_sound, options):
    rng, samples = np.random.default_rng(0), 0
    with av.open("in.ts", "w", options=options) as container:
        video = container.add_stream("libx264", 25, {"g": "10"}, width=192, height=108)
        sound = container.add_stream("aac", 44100) if has_sound else None
        for tick in ticks:
            frame = av.VideoFrame.from_ndarray(rng.integers(0, 60, (108, 192, 3), np.uint8))
            frame.pts = tick
            container.mux(video.encode(frame))
            while sound and samples < tick * 44100 / 25:
                noise = av.AudioFrame.from_ndarray(rng.random((2, 1024), np.float32), "fltp", "stereo")
                noise.sample_rate, noise.pts = 44100, samples
                container.mux(sound.encode(noise))
                samples += 1024
        container.mux(video.encode())


@TRANSPORT_STREAMS
def test_an_intact_transport_stream_with_a_variable_rate_loses_no_numbers(caplog, has_sound, options):
    write_transport_stream([0, 1, 2, 6, 7, *range(11, 56), *range(56, 206, 3)], has_sound, options)
    frames = list(find_sources(["in.ts"])[0].frames())
    assert [frame.number for frame in frames] == list(range(100)) and frames[-1].seconds > 7
    assert not caplog.messages


@TRANSPORT_STREAMS
def test_damage_in_a_transport_stream_with_sound_or_padding_shifts_no_numbers(has_sound, options):
    write_transport_stream(range(60), has_sound, options)
    whole = Path("in.ts").read_bytes()
    for percent in range(25, 65, 2):
        start, end = len(whole) * percent // 100, len(whole) * (percent + 10) // 100
        write(Path("in.ts"), whole[:start] + bytes(end - start) + whole[end:])
        frames = list(find_sources(["in.ts"])[0].frames())
        assert len(frames) < 60 and frames[-1].number == 59
