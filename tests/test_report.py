"""The report's figures against pycocotools and worked examples, and the page as a browser would read it."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from bs4 import BeautifulSoup
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detect
import export
import multiyolo
import val
from models.graph.description import Description, Preprocessing
from models.heads.predictions import Thresholds
from models.structures.fields import load_fields
from models.structures.instances import Instances
from tests.evaluations import Scene, evaluate_scenes
from tests.helpers import BRANCHES, NAMES, TRAINED, build, call, flagged_rows, write, write_image
from tests.wedges import write_rich
from utils.datasets.dataset import Datasets
from utils.datasets.records import Data, Sample, pack_objects
from utils.evaluation import comparison
from utils.evaluation.class_matching import Source
from utils.evaluation.error_analysis import Cause, error_costs, find_errors
from utils.evaluation.report.gallery import worst_gallery
from utils.evaluation.report.mistakes import BoxMistakes
from utils.evaluation.report.page import write_report
from utils.evaluation.task_evaluation import TaskEvaluation, thresholds_by_head
from utils.evaluation.thresholds import best_thresholds
from utils.evaluation.validation import VALIDATION, score_tasks
from utils.labels.label_type import Task
from utils.metrics.average_precision import box_overlaps, precision_by_class, precision_by_size, rank
from utils.metrics.scores import count_confusions
from utils.short_paths import dataset_folders, short_paths


def scene(seed, images=25, classes=3, noise=6.0):
    """Labels with crowds, and detections near them and elsewhere. The labels do not depend on the noise."""
    rng, truths, found = np.random.default_rng(seed), [], []
    for _ in range(images):
        corners, count = rng.uniform(0, 200, (8, 2)), rng.integers(8)
        boxes, labels = np.hstack([corners, corners + rng.uniform(8, 130, (8, 1))]), rng.integers(classes, size=8)
        truths.append(Instances(boxes, labels, ignore=rng.random(8) < 0.1)[:count])
        rows = rng.integers(8, size=12)
        moved = np.sort((boxes[rows] + noise * rng.normal(size=(12, 4))).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        guesses = np.where(rng.random(12) < 0.8, labels[rows], rng.integers(classes, size=12))
        found.append(Instances(moved, guesses, np.sort(rng.random(12))[::-1]))
    return truths, found


def pycocotools(truths, found):
    def listed(images, last):
        return [
            {"image_id": image, "category_id": int(label), "bbox": [x1, y1, x2 - x1, y2 - y1], last: value}
            | {"area": (x2 - x1) * (y2 - y1)}
            for image, rows in enumerate(images)
            for x1, y1, x2, y2, value, label in rows.tolist()
        ]

    labels = COCO()
    labels.dataset = {"images": [{"id": n} for n in range(len(truths))], "categories": [{"id": n} for n in range(3)]}
    annotations = listed(map(flagged_rows, truths), "iscrowd")
    labels.dataset |= {"info": {}, "annotations": [own | {"id": n + 1} for n, own in enumerate(annotations)]}
    labels.createIndex()
    evaluation = COCOeval(labels, labels.loadRes(listed((own.to_rows() for own in found), "score")), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return 100 * evaluation.stats


def evaluation_of(truths, found, names=("a", "b", "c"), paths=None):
    paths, task = paths or [f"{number}.png" for number in range(len(truths))], Task("task", list(names))
    samples = [
        Sample(str(path), (400, 400), pack_objects(own.scaled(1 / 400)), (0,), {})
        for path, own in zip(paths, truths, strict=True)
    ]
    data, predictions = Data([task], [], samples), {number: {"task": own} for number, own in enumerate(found)}
    description = Description(Preprocessing((64, 64), 8, True, 3), {"task": task.names}, {"task": "yolo"}, {"task": {}})
    sources = [Source("task", np.arange(len(names)))]
    return TaskEvaluation(
        data, 0, predictions, score_tasks(data, predictions)["task"], sources, description, VALIDATION
    )


@pytest.mark.parametrize("seed", range(4))
def test_ap_by_overlap_and_size_is_that_of_pycocotools(seed):
    truths, found = scene(seed)
    ranking = rank(map(box_overlaps, truths, found), 100)
    by_iou = precision_by_class(ranking.detections.classes, ranking.outcomes, ranking.counts(3)).mean(0)
    by_size = precision_by_size(list(map(box_overlaps, truths, found)), 100, 3)
    ours = [by_iou.mean(), by_iou[0], by_iou[5], *map(np.nanmean, by_size.values())]
    np.testing.assert_allclose(ours, pycocotools(truths, found)[:6], atol=1e-6)


def test_a_draw_of_the_bootstrap_scores_as_pycocotools_does_on_those_images():
    (truths, found), drawn = scene(0), np.random.default_rng(0).integers(25, size=25)
    by_iou = comparison._mean_precisions(
        rank(map(box_overlaps, truths, found), 100), 3, np.bincount(drawn, minlength=25)[None]
    )
    expected = pycocotools([truths[n] for n in drawn], [found[n] for n in drawn])
    np.testing.assert_allclose([by_iou.mean(), by_iou[0, 0]], expected[:2], atol=1e-6)


def test_masks_and_keypoints_are_ranked_as_they_are_scored(tmp_path):
    details, rng = {"masks": (), "keypoints": ()}, np.random.default_rng(0)
    data = Datasets([f"task={write_rich(tmp_path, list(details), 10)}"], False, split="train", fields=details).checked()
    data.val[0].fields["keypoints"][0] = 0
    predictions = {}
    for number, sample in enumerate(data.val):
        own = load_fields(sample.objects, sample.size).scaled(sample.size)[[0, 1, 0]]
        own = own.scaled(1, rng.normal(size=2) * 2).replace(scores=np.sort(rng.random(3))[::-1], ignore=None)
        predictions[number] = {"task": own.replace(keypoints=own.keypoints + np.array([0, 0, 1]))}
    evaluation = TaskEvaluation(data, 0, predictions, score_tasks(data, predictions)["task"], [], None, VALIDATION)
    rankings = comparison._rankings(evaluation)
    assert list(rankings) == ["", "mask_", "keypoint_"]
    for prefix, ranking in rankings.items():
        ap = comparison._mean_precisions(ranking, 1, np.ones((1, 10))).mean()
        assert 5 < ap < 95 and ap == pytest.approx(evaluation.scores[f"{prefix}AP"])


def test_the_threshold_is_that_of_the_best_f1_by_brute_force():
    truths, found = scene(1)
    points = best_thresholds(rank(map(box_overlaps, truths, found), 100), 3)

    def f1(threshold):
        ranking = rank((box_overlaps(a, b[b.scores > threshold]) for a, b in zip(truths, found, strict=True)), 100)
        hits, false = (
            np.bincount(ranking.detections.classes[ranking.outcomes[:, 0] == k], minlength=3) for k in (1, 0)
        )
        return 200 * hits / (hits + false + ranking.counts(3))

    assert (np.max([f1(threshold) for threshold in np.linspace(0, 1, 30)], axis=0) <= points.f1 + 1e-9).all()
    np.testing.assert_allclose([f1(points.thresholds[label])[label] for label in range(3)], points.f1)


@pytest.mark.parametrize(
    ("cause", "rows", "ap50"),
    [
        (Cause.WRONG_CLASS, [(20, 0, 30, 10, 0.9, 1)], 50.5),
        (Cause.POOR_BOX, [(26, 0, 36, 10, 0.9, 0)], 25.25),
        (Cause.DUPLICATE, [(0, 0, 10, 9, 0.4, 0), (20, 0, 30, 10, 0.3, 0)], 83.5),
        (Cause.BACKGROUND, [(80, 0, 90, 10, 0.9, 0), (20, 0, 30, 10, 0.3, 0)], 66.67),
        (Cause.OTHER_TASK, [(50, 0, 60, 10, 0.9, 0), (20, 0, 30, 10, 0.3, 0)], 66.67),
        (Cause.MISSED, [], 50.5),
    ],
)
def test_one_error_has_its_cause_and_all_of_the_cost(cause, rows, ap50):
    truth = Instances(np.array([(0, 0, 10, 10), (20, 0, 30, 10)], float), np.zeros(2, int))
    ranking = rank([box_overlaps(truth, Instances.from_rows(np.array([(0, 0, 10, 10, 0.5, 0), *rows], float)))], 100)
    foreign = Instances(np.array([(50.0, 0, 60, 10)]), np.zeros(1, int))
    costs = error_costs(ranking, find_errors(ranking, [foreign]), 2)
    np.testing.assert_allclose(costs[:, 0], np.eye(6)[cause] * (100 - ap50), atol=0.01)


def test_a_real_gain_is_told_from_noise():
    truths, rough = scene(0, 60)
    other = [
        own.scaled(1, shift)
        for own, shift in zip(rough, np.random.default_rng(1).normal(size=(60, 2)) / 2, strict=True)
    ]
    models = {"first": rough, "same": rough, "alike": other, "better": scene(0, 60, noise=1)[1]}
    rows = comparison.compare_evaluations({name: [evaluation_of(truths, found)] for name, found in models.items()})
    _, same, alike, better = (row for row in rows if row.metric == "AP")
    assert (same.low, same.high, same.verdict) == (0, 0, "within noise")
    assert alike.low < 0 < alike.high and better.verdict == "higher" and better.low < better.difference < better.high


def test_the_page_is_small_whole_and_keeps_names_as_text(tmp_path):
    names = ["<script>alert(1)</script>", '"><img src=x>', "猫 & {{ 7 * 7 }}"]
    pictures = [write_image(tmp_path / f"<b>'{number}&.png", 400, 400, seed=number) for number in range(2)]
    write_report([evaluation_of(*scene(0, 400), names, pictures * 200)], "<i>model</i>", "", tmp_path / "a.html")
    page = BeautifulSoup((tmp_path / "a.html").read_text("utf-8"), "html.parser")
    assert 5e6 < (tmp_path / "a.html").stat().st_size < 8e6  # Noise is the worst case for compression.
    assert len(page("script")) == 1 and not page(["img", "b", "i", "link"])
    assert [cell.text for cell in page.select("table")[0].select("tbody th")] == ["all", *names]
    assert all(tag["href"].startswith(("#", "data:")) for tag in page.select("[href]")) and not page.select("[src]")
    filed = {error for figure in page("figure") for error in figure["data-errors"].split()}
    assert filed == {f"0/{label}/{cause}" for label in range(3) for cause in range(5)}


def test_val_writes_thresholds_that_detection_and_the_confusion_matrix_follow(shapes):
    assert call(val, "--weights", TRAINED, "--data", f"other={shapes.parent / 'round'}", "--out", "out") == 0
    scores = multiyolo.validate(TRAINED, {"other": shapes.parent / "round"})["other"]
    assert yaml.safe_load(Path("out/thresholds.yaml").read_text()) == {
        "round": dict(zip(scores.names, scores.thresholds, strict=True))
    }
    detector = multiyolo.Detector(TRAINED, tasks="round", thresholds="out/thresholds.yaml")
    found = [one.label for result in detector.stream(shapes.parent / "round/images/val") for one in result.detections]
    assert scores.confusion.sum(0)[:-1].tolist() == [found.count(name) for name in scores.names]
    header, overall, *_ = BeautifulSoup(Path("out/report.html").read_text(), "html.parser").table("tr")
    shown = {name.text: cell.text for name, cell in zip(header, overall, strict=True)}
    assert shown["AP50"] == f"{scores['AP50']:.1f}" and {"AP75", "AP small", "precision", "recall", "F1"} < set(shown)


def test_a_missing_label_is_pointed_out_and_so_is_firing_on_another_tasks_objects(shapes, tmp_path):
    data = Datasets([shapes.parent / "round"], training=False).checked()
    listing = {
        "images": [],
        "annotations": [],
        "categories": [{"id": n, "name": name} for n, name in enumerate(data.tasks[0].names)],
    }
    for number, sample in enumerate(data.val):
        listing["images"].append({"id": number, "file_name": sample.path, "width": 64, "height": 64})
        for _, label, _, x1, y1, x2, y2 in (sample.labels * [1, 1, 1, 64, 64, 64, 64]).tolist():
            listing["annotations"].append(
                {"image_id": number, "category_id": int(label), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            )

    def part(name, numbers, unlabelled=(), categories=listing["categories"]):
        kept = [
            own | {"id": n}
            for n, own in enumerate(listing["annotations"])
            if own["image_id"] in set(numbers) - set(unlabelled)
        ]
        return write(
            tmp_path / name,
            {"images": [listing["images"][n] for n in numbers], "annotations": kept, "categories": categories},
        )

    renamed = [{"id": n, "name": name} for n, name in enumerate(NAMES["angular"])]
    multiyolo.validate(
        TRAINED,
        {"round": part("a_val.json", range(7), [0, 1]), "angular": part("b_val.json", range(7, 10), (), renamed)},
        out="out",
    )
    page = BeautifulSoup(Path("out/report.html").read_text(), "html.parser")
    suspects = {note.span.text for note in page.select("#suspects figcaption .note") if note.text.startswith("round")}
    assert suspects and suspects <= {Path(sample.path).name for sample in data.val[:2]}
    assert "fires on 3 of the 3 images" in page.text and page.select('figure[data-errors*="/5"]')


def test_val_compares_models_of_every_kind_of_head(shapes, tmp_path, capsys):
    images = sorted((shapes.parent / "round/images/val").iterdir())
    table = write(
        tmp_path / "light.csv",
        "image,light\n" + "".join(f"{path},{NAMES['light'][n % 3]}\n" for n, path in enumerate(images)),
    )
    for seed in range(2):
        multiyolo.save_checkpoint(f"{seed}.pt", build(BRANCHES, seed=seed))
    assert call(val, "--weights", "0.pt", "1.pt", "0.pt", "--data", shapes, table, "--out", "out", "--save-json") == 0
    rows = list(csv.DictReader(Path("out/comparison.csv").read_text().splitlines()))
    assert {(row["task"], row["metric"]) for row in rows} >= {("round", "AP"), ("light", "accuracy"), ("light", "F1")}
    assert all((row["low"], row["high"]) == ("0.0", "0.0") for row in rows if row["model"] == "0.pt (3)")
    assert "95% interval" in capsys.readouterr().out and json.loads(
        Path("out/model-2/coco_results_round.json").read_text()
    )
    links = BeautifulSoup(Path("out/report.html").read_text(), "html.parser")("a")
    assert len(links) == 3 and all("Task light" in Path("out", link["href"]).read_text() for link in links)
    assert call(val, "--weights", "0.pt", "gone.pt", "--data", shapes) == 2 and not Path("runs").exists()


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def report_of(folder, class_names, scenes):
    """The page and the list of likely mistakes."""
    write_report(evaluate_scenes(folder, class_names, scenes), "model", "", folder / "report.html")
    page = BeautifulSoup((folder / "report.html").read_text("utf-8"), "html.parser")
    return page, read_csv(folder / "likely_mistakes.csv")


def test_every_likely_mistake_is_listed_with_its_text_kept_as_text(tmp_path):
    scenes = [Scene(f"val/{number}.png", [], [(10, 20.5, 30, 40, 0.6 + number / 1000, 0)]) for number in range(75)]
    scenes.append(Scene("@a.png", [(0, 0, 0, 0, 0, 9, 9)], [(50, 60, 70, 80, 0.9, 1), (50, 60, 70, 80, 0.8, 2)]))
    page, rows = report_of(tmp_path, {"-task": ['猫, "cat"', "=1+1", "a\r=1+1"]}, scenes)
    assert len(page.select("#suspects figure")) == 60
    assert [list(row.values()) for row in rows[:3]] == [
        ["'-task", "'@a.png", "'=1+1", "0.9", "50.0", "60.0", "70.0", "80.0"],
        ["'-task", "'@a.png", "a\r=1+1", "0.8", "50.0", "60.0", "70.0", "80.0"],
        ["'-task", "val/74.png", '猫, "cat"', "0.674", "10.0", "20.5", "30.0", "40.0"],
    ]
    assert [row["image"] for row in rows[2:]] == [f"val/{number}.png" for number in reversed(range(75))]


def test_a_likely_mistake_may_score_under_its_classs_threshold_and_shows_the_labels_near_it(tmp_path):
    detections = [(10, 10, 50, 50, 0.95, 0), (55, 10, 95, 50, 0.6, 0), (200, 10, 240, 50, 0.5, 0)]
    page, rows = report_of(tmp_path, {"task": ["cat"]}, [Scene("a.png", [(0, 0, 0, 10, 10, 50, 50)], detections)])
    assert not page.select("#worst figure") and [row["score"] for row in rows] == ["0.6"]
    assert [[box.text for box in panel("rect")] for panel in page.select("#suspects svg")] == [["cat"], ["cat 0.60"]]


def test_a_detection_on_a_crowd_is_no_likely_mistake(tmp_path):
    labels = [(1, 0, 1, 0, 0, 200, 140), (0, 1, 1, 0, 150, 200, 300), (0, 0, 0, 390, 290, 400, 300)]
    in_other_tasks_crowd, on_difficult_dog, beside_it = (20, 20, 60, 60), (0, 160, 200, 300), (20, 200, 60, 240)
    detections = [(*box, 0.9, 0) for box in (in_other_tasks_crowd, on_difficult_dog, beside_it)]
    _, rows = report_of(
        tmp_path, {"pets": ["cat", "dog"], "people": ["person"]}, [Scene("a", labels, detections, (0, 1))]
    )
    assert [(row["x1"], row["y1"]) for row in rows] == [("20.0", "200.0")]


def test_every_class_with_an_error_gets_a_picture_before_any_gets_a_second(tmp_path):
    """The worst images have only the first 100 classes. One mild image for each has the other 100."""
    box = (10, 10, 50, 50)
    scenes = [Scene("a", [(0, (first + step) % 100, 0, *box) for step in range(5)], []) for first in range(100)]
    scenes += [Scene("b", [(0, label, 0, *box)], []) for label in range(100, 200)]
    cases = BoxMistakes(evaluate_scenes(tmp_path, {"task": list(map(str, range(200)))}, scenes)[0]).cases()
    pictured = {mark.name for card in worst_gallery(cases).cards for mark in card.labels}
    assert len(pictured) == 200


def test_a_rare_error_is_drawn_among_more_boxes_than_a_picture_holds(tmp_path):
    labels = [(0, 0, 0, x, y, x + 9, y + 9) for x in range(0, 200, 10) for y in range(0, 150, 10)]
    page, _ = report_of(tmp_path, {"task": ["common", "rare"]}, [Scene("a", [*labels, (0, 1, 0, 300, 0, 350, 50)], [])])
    assert len(page("rect")) == 200 and page.select_one('rect[data-errors="0/1/4"]').text == "rare"


def test_the_page_has_the_numbers_of_thresholds_yaml_and_explains_its_task(tmp_path):
    detections = [(10, 10, 50, 50, 0.43219, 0), (200, 10, 240, 50, 0.43211, 0)]
    scenes = [Scene("a.png", [(0, 0, 0, 10, 10, 50, 50)], detections)]
    page, _ = report_of(tmp_path, {"default": ["cat"]}, scenes)
    assert thresholds_by_head(evaluate_scenes(tmp_path, {"default": ["cat"]}, scenes)) == {"default": {"cat": 0.43215}}
    assert "0.43215" in [cell.text for cell in page.table("td")]
    assert "default, the task of a model that names none" in page.select_one(".thresholds").text


def test_the_page_gives_a_threshold_that_another_dataset_decided(shapes):
    shutil.copytree(shapes.parent / "round", "few")
    for image in sorted(Path("few/images/val").iterdir())[3:]:
        image.unlink()
    scores = multiyolo.validate(TRAINED, {"many": shapes.parent / "round", "few": "few"}, out="out")
    many, few = BeautifulSoup(Path("out/report.html").read_text(), "html.parser").select(".thresholds")
    written = yaml.safe_load(Path("out/thresholds.yaml").read_text())["round"]
    assert written["circle"] != scores["few"].thresholds[0]
    assert f"circle {written['circle']}" in few.text and "circle" not in many.text


def test_a_threshold_is_not_fitted_under_the_lowest_score_that_was_validated(tmp_path):
    scenes = [Scene("a.png", [(0, 0, 0, 10, 10, 50, 50)], [(10, 10, 50, 50, 0.7, 0)])]
    (evaluation,) = evaluate_scenes(tmp_path, {"task": ["cat"]}, scenes)
    evaluation.thresholds = Thresholds(score=0.6)
    assert 0.6 < evaluation.operating_points.thresholds[0] < 0.7


def test_a_score_equal_to_its_threshold_is_dropped_from_the_confusion_matrix():
    labels = Instances(np.array([(0, 0, 10, 10)], float), np.zeros(1, int))
    detections = labels.replace(scores=np.array([0.25]))
    assert count_confusions([labels], [detections], np.array([0.25])).tolist() == [[0, 1], [0, 0]]


def test_every_command_suppresses_at_the_iou_that_thresholds_are_fitted_at():
    assert call(export, "--weights", TRAINED, "--nms", "--out", "a.onnx") == 0
    metadata = {entry.key: entry.value for entry in onnx.load("a.onnx").metadata_props}
    assert json.loads(metadata["nms"])["iou"] == 0.5
    assert val.parse(["--weights", "a", "--data", "b"]).iou_thres == VALIDATION.iou == 0.5
    assert detect.parse(["--weights", "a", "--source", "b"]).iou_thres == 0.5
    assert multiyolo.Detector(TRAINED).thresholds.iou == 0.5


def test_no_file_that_val_writes_tells_where_the_images_or_the_weights_lie(shapes, tmp_path, monkeypatch):
    private = tmp_path / "private"
    shutil.copytree(shapes.parent / "round", private / "round")
    for number, image in enumerate(sorted(private.glob("round/images/val/*"))):  # As DVC and Hugging Face store them.
        image.symlink_to(image.rename(private / f"blob-{number}"))
    for labels in sorted(private.glob("round/labels/val/*"))[:3]:
        labels.write_text("")
    weights = [write(private / run / "best.pt", TRAINED.read_bytes()) for run in ("a", "b")]
    monkeypatch.chdir(write(tmp_path / "work/empty", "").parent)
    assert call(val, "--weights", *weights, "--data", private / "round", "--save-json", "--out", "both") == 0
    assert call(val, "--weights", "../private/a/best.pt", "--data", "../private/round", "--out", "one") == 0
    for file in Path().rglob("*.*"):
        assert b"private" not in file.read_bytes() and tmp_path.name.encode() not in file.read_bytes(), file
    assert {row["model"] for row in read_csv("both/comparison.csv")} == {"a/best.pt", "b/best.pt"}
    page = BeautifulSoup(Path("one/report.html").read_text(), "html.parser")
    listed = {row["image"] for row in read_csv("one/likely_mistakes.csv")}
    assert page.h1.text == "best.pt" and listed and listed <= {path.text for path in page.select(".path")}
    assert all(name.startswith("images/val/") and (private / "round" / name).exists() for name in listed)


@pytest.mark.parametrize(
    ("argument", "splits", "names"),
    [
        ("/mnt/set/a.yaml", ["/mnt/set/val/a.txt"], {"/mnt/set/val/1.jpg": "val/1.jpg"}),
        ("/code/a.yaml", ["/mnt/set/train/a.txt", "/mnt/set/val/a.txt"], {"/mnt/set/val/1.jpg": "val/1.jpg"}),
        ("/code/a.yaml", ["/mnt/a.txt", "/srv/me/a.txt"], {"/srv/me/1.jpg": "1.jpg"}),
        ("/home/a.yaml", ["/home/me/a.txt", "/home/you/a.txt"], {"/home/me/1.jpg": "1.jpg"}),
        ("/set/a.json", ["/set/a.json"], {"/set/1.jpg": "1.jpg", "/set-b/1.jpg": "set-b/1.jpg", "/c/2.jpg": "2.jpg"}),
        ("/set/a.json", ["/set/a.json"], {"/mnt/day/a/1.jpg": "day/a/1.jpg", "/mnt/night/a/1.jpg": "night/a/1.jpg"}),
    ],
)
def test_an_image_is_named_within_its_dataset_or_by_as_little_as_tells_it_apart(argument, splits, names, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert short_paths(names, dataset_folders([Path(argument)], list(map(Path, splits)))) == names
