"""What `--source` finds in folders, image files and URLs, and what it shows of them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

import detect
from models import UserError
from tests.helpers import TRAINED, call, read_jsonl, write, write_image
from tests.servers import serve
from tests.test_video import describe, run, write_video
from utils.images import read_image
from utils.inference.detector import Detector
from utils.inference.sources import find_sources
from utils.inference.urls import hide_secrets

LEVELS = (20, 90, 160, 230)


def greys(size=(48, 32)):
    return [Image.new("RGB", size, (level,) * 3) for level in LEVELS]


def test_every_file_of_a_folder_is_read_or_reported(tmp_path, caplog):
    write_image(tmp_path / "in/deep/a.JP2")
    write_image(tmp_path / "in/b.tga")
    greys()[0].save(tmp_path / "in/c.mpo", save_all=True, append_images=greys()[1:])
    write_video(tmp_path / "in/d.ASF", ticks=range(3), codec="wmv2")
    write_video(tmp_path / "in/deep/e.m2ts", ticks=range(4))
    for name in ("f.DNG", "deep/g.dng", "h.r3d", "b.txt", ".DS_Store"):
        write(tmp_path / "in" / name, "?")
    frames = {str(source.stem): len(list(source.frames())) for source in find_sources(["in"])}
    assert frames == {"b": 1, "c": 1, "d": 3, "deep/a": 1, "deep/e": 4}
    (message,) = caplog.messages
    assert "passed over 3 files of unknown kinds (2 .dng, 1 .r3d), such as in/f.DNG" in message


def test_a_file_given_by_name_is_read_whatever_its_suffix(tmp_path):
    write_image(tmp_path / "photo.bin", format="PNG")
    write_video(tmp_path / "clip.bin", ticks=range(3), format="mp4")
    sources = find_sources(["photo.bin", "clip.bin"])
    assert [(source.is_video, len(list(source.frames()))) for source in sources] == [(False, 1), (True, 3)]


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.avif"])
def test_an_animation_is_a_video_whose_frames_have_their_own_delays(tmp_path, name):
    first, *others = greys()
    first.save(name, save_all=True, append_images=others, duration=[200, 50, 400, 1000])
    assert run(name) == 0
    times = [0, 0.2, 0.25, 0.65]
    assert [(line["frame"], line["time"]) for line in read_jsonl(tmp_path / "out")] == list(enumerate(times))
    _, frames, duration = describe(tmp_path / "out/a.mp4")
    assert [*(frame.time for frame in frames), duration] == pytest.approx([*times, 1.65])
    assert [frame.bgr.mean() for frame in find_sources([name])[0].frames()] == pytest.approx(LEVELS, abs=3)
    assert [frame.number for frame in find_sources([name], stride=3)[0].frames()] == [0, 3]
    assert read_image(name).mean() == pytest.approx(LEVELS[0], abs=3)


def test_each_page_of_a_tiff_is_reported_and_drawn_at_its_own_size(tmp_path):
    greys()[0].save("scan.tif", save_all=True, append_images=[greys((20, 70))[3]])
    assert run("scan.tif") == 0
    assert [(line["frame"], line["width"]) for line in read_jsonl(tmp_path / "out")] == [(0, 48), (1, 20)]
    pages = [read_image(path) for path in sorted(tmp_path.glob("out/scan/*.png"))]
    assert [(page.shape, np.median(page)) for page in pages] == [((32, 48, 3), 20), ((70, 20, 3), 230)]


def test_one_frame_or_one_page_with_previews_is_a_still_image():
    greys()[0].save("a.gif")
    with TiffImagePlugin.AppendingTiffWriter("b.tif", new=True) as file:
        for size, subfile_type in (((48, 32), 0), ((24, 16), 1)):
            greys(size)[0].save(file, "TIFF", tiffinfo={254: subfile_type})
            file.newFrame()
    assert [source.is_video for source in find_sources(["a.gif", "b.tif"])] == [False, False]


def test_a_video_and_the_frames_extracted_from_it_keep_their_own_labels(tmp_path):
    write_image(tmp_path / "in/clip/000001.png")
    write_video(tmp_path / "in/clip.mp4", ticks=range(2))
    folder = Detector(TRAINED, tasks="round").save("in", save_txt=True, no_draw=True)
    assert len(list(folder.glob("labels/round/*/*.txt"))) == 3


def serving(content, is_sized=True):
    """A server's reply with a whole file. Like Python's own server, it cannot seek."""

    def respond(request):
        request.send_response(200)
        if is_sized:
            request.send_header("Content-Length", len(content))
        request.end_headers()
        request.wfile.write(content)

    return respond


@pytest.fixture
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize(
    ("name", "flags", "is_sized"),
    [("a.mp4", "faststart", True), ("a.mp4", "faststart", False), ("a.mp4", "", True), ("a.ts", "", True)],
    ids=["sized", "with only a duration", "with its index at the end", "with only a size"],
)
def test_a_file_at_any_url_gives_every_frame(no_proxy, name, flags, is_sized):
    noise = np.random.default_rng(0).integers(0, 256, (40, 64, 96, 3), np.uint8)
    video = write_video(Path(name), ticks=range(40), image=noise, options={"movflags": flags} if flags else {})
    with serve(serving(video.read_bytes(), is_sized)) as address:
        (source,) = find_sources([f"http://{address}/download?id=7"])
        assert not source.is_live
        assert [(frame.number, round(frame.seconds * 25)) for frame in source.frames()] == [(n, n) for n in range(40)]


def test_an_endless_mp4_is_live_though_its_first_fragments_have_a_duration(no_proxy):
    video = write_video(Path("a.mp4"), options={"movflags": "frag_keyframe+empty_moov"})
    with serve(serving(video.read_bytes(), is_sized=False)) as address:
        assert find_sources([f"http://{address}/camera"])[0].is_live


def test_a_tiled_photo_at_a_url_is_never_one_tile(shared):
    with pytest.raises(UserError, match="Save it as a .heic file"):
        find_sources([(shared / "field/heic-tiles/photo.heic").as_uri()])


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("http://host/a.mp4?loginpas=x&pw=x&x", "http://host/a.mp4?loginpas=***&pw=***&***"),
        ("http://host/a.mp4?eHg==#x", "http://host/a.mp4?***"),
        ("http://host/a.mp4#x", "http://host/a.mp4#***"),
        ("http://host/a.mp4?pw=x@x", "http://***"),
        ("rtsp://me:x?x@host/1", "rtsp://***"),
        ("rtsp://me:x@x/x@host:554/1", "rtsp://***@host:554/1"),
        ("rtsp://host/user=me_password=x&channel=1", "rtsp://host/user=***&channel=***"),
        ("rtsp:/me:x@host", "rtsp:/***@host"),
        ("rtsp//me:x@host", "rtsp//***@host"),
        ("rtsp:me:x@host", "***@host"),
        ("me:x@host/1", "***@host/1"),
        ("me:/x@host/1", "me:/***@host/1"),
        ("host/a.mp4?pw=x", "host/a.mp4?pw=***"),
        ("photos/day=1/a@2x?.png", "photos/day=1/a@2x?.png"),
    ],
)
def test_secrets_are_hidden_in_a_url_however_it_is_typed(given, shown):
    assert hide_secrets(given) == shown


def test_no_output_or_message_holds_a_urls_secrets(tmp_path, capfd, no_proxy):
    whole = write_video(Path("a.mp4"), codec="mpeg4", options={"movflags": "faststart"}).read_bytes()
    flags = ["--save-json", "--save-csv", "--save-txt", "--save-mot", "--count-zone", "0,0,96,0,96,96,0,96"]
    with serve(serving(whole[:-300])) as address:
        urls = [f"http://me:hunter2@{address}/a.mp4?loginpas=hunter2&id={number}" for number in (7, 8)]
        assert call(detect, "--weights", TRAINED, "--source", *urls, *flags, "--frame-stride", 9, "--out", "out") == 0
        assert "hunter2" not in repr(find_sources(urls))
    name = f"http://***@{address}/a.mp4?loginpas=***&id=***"
    assert {line["source"] for line in read_jsonl(tmp_path / "out")} == {name, f"{name} (2)"}
    for typo in ("rtsp:/me:hunter2@127.0.0.1", "rstp://me:hunter2@127.0.0.1", "http://[127.0.0.1/?pw=hunter2"):
        assert run(typo) == 2
    with pytest.raises(SystemExit):
        call(detect, "--weights", TRAINED, "--source", "a.mp4", "--track", urls[0])
    printed = "".join(capfd.readouterr())
    assert "ended early" in printed and "hunter2" not in printed
    for path in tmp_path.glob("out/**/*.*"):
        assert b"hunter2" not in bytes(path) + path.read_bytes()


def test_a_servers_refusal_is_named_without_the_password(capfd, no_proxy):
    with serve(lambda handler: handler.send_error(401)) as address:
        assert run(f"http://me:hunter2@{address}/a.mp4?pw=hunter2") == 2
    printed = "".join(capfd.readouterr())
    assert "401 Unauthorized" in printed and "hunter2" not in printed
