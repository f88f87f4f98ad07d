"""Tracks and counts, on scenes whose truth is known and on a real sequence."""

import csv
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import detect
import multiyolo
from benchmarks.tracking import score
from models.structures.instances import Instances
from multiyolo import Counter, Detection, Detector, Result, Tracker
from tests.helpers import BRANCHES, FIXTURES, TRAINED, build, call, read_jsonl, write_clip
from utils.images import read_image
from utils.inference.video.capture import recorded_frames
from utils.inference.video.encoding import H264Writer

RED, BLUE = (200, 30, 30), (30, 30, 200)


@pytest.fixture(scope="module")
def detector():
    return Detector(TRAINED, backend="torch")


def follow(tracker, time, *objects, tasks=("round",)):
    """Return the tracks of those objects that are shown."""
    return [detection.track for detection in tracked_result(tracker, time, *objects, tasks=tasks).detections]


def tracked_result(tracker, time, *objects, tasks=("round",)):
    """Track a frame in which each object is (left, score, colour), or also has a class."""
    image, rows = np.full((100, 400, 3), 128, np.uint8), []
    for left, score_, colour, *label in objects:
        image[20:80, int(left) : int(left) + 30] = colour
        rows.append((left, 20, left + 30, 80, score_, *(label or [0])))
    found = Instances.from_rows(np.array(rows, np.float32).reshape(-1, 6))
    predictions = {task: found if task in tasks else found[:0] for task in ("round", "angular")}
    return tracker.follow(predictions, image, time)


def test_low_scores_carry_a_track_without_being_shown(detector):
    tracker = Tracker(detector)
    seen = [follow(tracker, n / 25, (2 * n, 0.15 if 5 <= n < 120 else 0.9, RED)) for n in range(125)]
    assert seen == [[1]] * 5 + [[]] * 115 + [[1]] * 5


def test_a_model_whose_scores_are_low_gets_tracks_too(detector):
    tracker = Tracker(detector)
    follow(tracker, 0)
    assert [follow(tracker, n / 25, (3 * n, 0.27, RED)) for n in range(1, 5)] == [[None], [1], [1], [1]]


@pytest.mark.parametrize("empty_frames", [False, True])
@pytest.mark.parametrize(("gap", "track"), [(1.5, 1), (2.5, 2)])
def test_tracks_age_by_time_whether_frames_are_empty_or_dropped(detector, gap, track, empty_frames):
    tracker = Tracker(detector)
    for n in range(5):
        follow(tracker, n / 25, (50, 0.9, RED))
    for time in np.arange(0.2, gap, 0.04) if empty_frames else ():
        follow(tracker, time)
    assert [follow(tracker, gap + n / 25, (50, 0.9, RED)) for n in (1, 2)][-1] == [track]


def test_a_track_never_passes_between_tasks_but_outlasts_a_change_of_class(detector):
    tracker = Tracker(detector)
    assert follow(tracker, 0, (50, 0.9, RED), (50, 0.8, RED, 1)) == [1, None]
    assert follow(tracker, 0.04, (50, 0.9, RED, 1)) == [1]
    assert [follow(tracker, n / 25, (50, 0.9, RED), tasks=["angular"]) for n in (2, 3, 4)] == [[None], [2], [2]]


def test_colours_keep_apart_two_that_change_places_unseen(detector):
    tracker = Tracker(detector)
    for n in range(10):
        assert follow(tracker, n / 25, (100, 0.9, RED), (118, 0.9, BLUE)) == [1, 2]
    assert follow(tracker, 1, (118, 0.9, RED), (100, 0.9, BLUE)) == [1, 2]


def test_a_change_of_light_ends_no_track_and_ended_tracks_leave_nothing_behind(detector):
    tracker = Tracker(detector, fps=1)
    assert [follow(tracker, n, (50, 0.9, RED if n < 3 else BLUE)) for n in range(6)] == [[1]] * 6
    for n in range(6, 200):
        last = follow(tracker, n, (n // 2 % 6 * 60, 0.9, RED))
    assert last[0] > 80
    assert len(tracker._tracks["round"]) <= 3 and len(tracker._matchers["round"].iou._remembered) <= 3


def test_masks_and_keypoints_keep_to_their_tracks():
    model, image = build(BRANCHES), read_image(FIXTURES / "shapes.png")
    for name, bias in model.named_parameters():
        if name.endswith("bias") and bias.min() < -2:
            bias.data.clamp_(min=2)
    detector = Detector(model, max_detections=5)
    tracker, plain = Tracker(detector), detector(image).to_json()["detections"]
    first, second = (tracker(image).to_json()["detections"] for _ in range(2))
    assert first == second and {"mask", "keypoints", "track"} <= {key for one in first for key in one}
    assert [{key: one[key] for key in one if key != "track"} for one in first] == plain


def walk(counter, *paths, step=1.0):
    """Each path is a track's centres, with None where it is unseen. Boxes are 20 x 40."""
    events = []
    for frame, places in enumerate(zip(*paths, strict=True)):
        found = [
            Detection("t", "person", 0.9, (at[0] - 10, at[1] - 20, at[0] + 10, at[1] + 20), 0, track=track)
            for track, at in enumerate(places, start=1)
            if at
        ]
        events += counter.update(Result(200, 200, found, {}, frame=frame, time=frame * step))
    return events


@pytest.mark.parametrize(
    ("path", "directions"),
    [
        ([80, 99, 101, 98, 102, 99, 101, 120], ["right"]),
        ([80, 101, 99, 102, 80], []),
        ([80, 120, 100, 80, 100, 120], ["right", "left", "right"]),
        ([120, None, None, 60], ["left"]),
    ],
)
@pytest.mark.parametrize("line", ["100,0,100,100", (100, 100, 100, 0)])
def test_each_real_crossing_counts_once(path, directions, line):
    assert [one.direction for one in walk(Counter([line]), [x and (x, 50) for x in path])] == directions


def test_lines_end_and_have_directions_in_the_picture():
    around = [(50, 80), (150, 80), (150, 130), (50, 130), (50, 80)]
    for line in ("0,100,100,110", "100,110,0,100"):
        counter = Counter([line, "120,100,180,100"])
        assert [(one.line, one.direction, one.frame) for one in walk(counter, around)] == [
            ("line 2", "down", 2),
            ("line 1", "up", 4),
        ]
        assert counter.crossings == {("line 2", "t", "person", "down"): 1, ("line 1", "t", "person", "up"): 1}


def test_zones_give_occupancy_and_dwell_time():
    counter, key = Counter(zones=[[(50, 50), (100, 50), (100, 100), (50, 100)]]), ("zone 1", "t", "person")
    trembling, staying = (
        [(x, 70) for x in (30, 51, 49, 52, 70, 120, 120)],
        [None, None, (60, 60), None, *[(60, 60)] * 3],
    )
    (visit,) = walk(counter, trembling, staying, step=0.5)
    assert (visit.track, visit.entered, visit.seconds) == (1, 0.5, 1.5)
    assert (counter.occupancy[key], counter.most[key]) == (1, 2)
    (late,) = counter.update(Result(200, 200, [], {}, time=60.0))
    assert (late.track, late.seconds, counter.dwell[key], counter.visits[key], counter.finish()) == (2, 2, 3.5, 2, [])


@pytest.mark.parametrize(
    ("lost", "turns_up", "visits"),
    [
        ([60, 66, 72, 78], [100, 106, 112, 118], [(0, 4.5)]),
        ([60, 60, 60, 60], [65, 65, 65, 65], [(0, 4.5)]),
        ([60, 66, 72, 78], [100, 20, 20, 20], [(0, 3)]),
        ([60, 60, 60, 60], [160, 160, 160, 160], [(0, 1.5), (3, 4.5)]),
        ([60, 60, 60, 60], [30, 60, 60, 60], [(0, 1.5), (3.5, 4.5)]),
        ([140, 158, 176, 194], [194, 180, 170, 160], [(0, 1.5), (3, 4.5)]),
    ],
    ids=["walks on", "stands", "leaves at once", "far away", "another walks in", "has left the picture"],
)
def test_someone_lost_and_found_again_in_a_zone_is_one_visit(lost, turns_up, visits):
    counter = Counter(zones="50,0,200,0,200,200,50,200")
    paths = [*lost, *[None] * 6], [*[None] * 6, *turns_up]
    events = walk(counter, *([x and (x, 70) for x in path] for path in paths), step=0.5) + counter.finish()
    assert [(visit.entered, visit.left) for visit in events] == visits


@pytest.mark.parametrize(("colour", "visits"), [(RED, 1), (BLUE, 2)])
def test_only_someone_who_looks_the_same_continues_a_visit(detector, colour, visits):
    tracker, counter = Tracker(detector, fps=5), Counter(zones="0,0,400,0,400,100,0,100")
    for frame in [*range(10), *range(30, 40)]:
        result = tracked_result(tracker, frame / 5, (100, 0.9, RED if frame < 10 else colour))
        counter.update(result)
    assert (result.detections[0].track, len(counter.finish())) == (2, visits)


def test_a_stray_box_is_no_visit_but_a_quick_pass_is():
    counter = Counter(zones="50,50,100,50,100,100,50,100")
    paths = [(70, 70)] * 3, [(20, 70), (70, 70), (130, 70)], [(49, 70), (51, 70), (51, 70)]
    events = walk(counter, *paths, step=0.04) + counter.finish()
    assert [visit.track for visit in events] == [2]


def test_a_counter_needs_tracks_and_keeps_videos_apart(detector):
    counter = Counter("100,0,100,100", "0,0,200,0,200,90,100,20,0,90")
    assert [len(walk(counter, [(80, 50), (120, 50)])) for _ in range(2)] == [1, 1]
    assert counter.crossings == {("line 1", "t", "person", "right"): 2}
    with pytest.raises(multiyolo.UserError, match="needs tracks"):
        counter.update(detector(FIXTURES / "shapes.png"))


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_detect_tracks_and_counts_each_video_anew(tmp_path, detector):
    picture = read_image(FIXTURES / "shapes.png")
    best = max(detector(picture).detections, key=lambda one: one.score)
    for name in ("a.mp4", "b.mp4"):
        with closing(H264Writer(Path(name), picture, 10)) as video:
            for frame in range(13):
                video.write(np.roll(picture, frame - 6, axis=1), frame / 10)
    x, (height, width) = (best.box[0] + best.box[2]) / 2, picture.shape[:2]
    places = [
        "--count-line",
        f"{x},{best.box[1]},{x},{best.box[3]}",
        "--count-zone",
        f"0,0,{width},0,{width},{height},0,{height}",
    ]
    flags = ["--weights", TRAINED, "--source", "a.mp4", "b.mp4", FIXTURES / "shapes.png", "--classes", best.label]
    assert call(detect, *flags, *places, "--save-mot", "--save-json", "--frame-stride", 2, "--out", "out") == 0
    lines = read_jsonl(tmp_path / "out")
    assert [(line["frame"], line["time"]) for line in lines[:7]] == [(n, n / 10) for n in range(0, 13, 2)]
    assert [line["detections"] for line in lines[:7]] == [line["detections"] for line in lines[7:14]]
    assert lines[0]["detections"][0]["track"] == 1 and "track" not in lines[-1]["detections"][0]
    (mot,) = Path("out/mot", best.task).rglob("a.txt")
    tracked = [
        (line["frame"] + 1, one["track"], one["box"][0] + 1, one["box"][1] + 1)
        for line in lines[:7]
        for one in line["detections"]
        if "track" in one
    ]
    np.testing.assert_allclose(np.loadtxt(mot, delimiter=",")[:, :4], tracked)
    counts = [
        (row["source"], row["label"], row["direction"], row["count"])
        for row in rows("out/counts.csv")
        if row["place"] == "line 1"
    ]
    assert counts == [(name, best.label, "right", "1") for name in ("a.mp4", "b.mp4")]
    assert (
        len(rows("out/crossings.csv")) == 2
        and rows("out/visits.csv")[0]["seconds"] == "1.2"
        and rows("out/occupancy.csv")
    )
    (drawn,) = Path("out").rglob("a.mp4")
    assert [round(seconds, 2) for _, seconds, _ in recorded_frames(str(drawn), 5)] == [n / 10 for n in range(0, 13, 2)]

    same = Detector(TRAINED, classes=best.label, frame_stride=2).save(
        ["a.mp4", "b.mp4"], count_line=places[1], count_zone=places[3]
    )
    assert rows(same / "counts.csv") == rows("out/counts.csv")


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(
            ("--count-line", value)
            for value in ("1,2,3", "a,b,c,d", "5,5,5,5", "0,0.5,1,0.5", "0,0,nan,9", "1,2,3,4,5,6", "")
        ),
        *(
            ("--count-zone", value)
            for value in ("0,0,9,9", "0,0,5,5,9,9", "0,0,9,0,9", "0,0,9,0,0,9,9,9", "0,0,1e99,0,9,9")
        ),
        *(("--frame-stride", value) for value in (0, -2)),
        ("--classes", "cirlce"),
        ("--classes", "angular/circle"),
        ("--thresholds", "gone.yaml"),
        ("--thresholds", "0.5"),
    ],
)
def test_a_bad_value_gets_one_message_that_names_its_flag(capsys, flag, value):
    assert call(detect, "--weights", TRAINED, "--source", write_clip("a.mp4", 2), flag, value) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith(f"Error: {flag}") and not Path("runs").exists()


def test_tracking_needs_a_video_and_its_library(capsys, monkeypatch):
    assert call(detect, "--weights", TRAINED, "--source", FIXTURES / "shapes.png", "--track") == 2
    monkeypatch.setitem(sys.modules, "trackers", None)
    assert call(detect, "--weights", TRAINED, "--source", write_clip("a.mp4", 2), "--track") == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "need a video" in first and "pip install trackers" in second


def test_real_people_are_followed(shared):
    sequence, names = shared / "data/tracking/TUD-Stadtmitte", shared / "darknet/models/coco.names"
    detector = multiyolo.Detector(
        shared / "onnx/yolox_nano.onnx", names=names, classes="person", frame_stride=2, backend="onnx"
    )
    folder = detector.save(sequence / "video.mp4", save_mot=True, no_draw=True)
    truth = np.loadtxt(sequence / "gt.txt", delimiter=",")
    hota, _ = score(truth[truth[:, 0] % 2 == 1], np.loadtxt(folder / "mot/default/video.txt", delimiter=","))
    assert hota > 52
