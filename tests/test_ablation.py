"""ablate.py: from a study's yaml to its table."""

import csv
import json
import shutil
import signal
import statistics
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import pytest
import yaml
from PIL import Image

import ablate
import multiyolo
from models.errors import UserError
from tests.helpers import ONE_HEAD, ROOT, TRAINED, TWO_HEADS, call, metrics, same_weights, write
from tests.wedges import write_rich
from utils.ablation.planning import differences, plan_arm
from utils.ablation.running import threads_per_process
from utils.ablation.study import read_study

pytestmark = pytest.mark.usefixtures("no_plots_in_module")
STUDY = """
weights: start.pt
data: shapes/data.yaml
epochs: 2
seeds: [0, 1]
callbacks: quick.py
arms:
  alone: {each_task_alone: true}
  "<b>|sgd": {optimizer: sgd}
"""
# Skips the plots. The first run to finish an epoch says so, and waits there for the test to stop the study.
QUICK = """
import pathlib, time
from utils.training.run.logger import RunLogger
RunLogger.finish = lambda *_: None

def on_epoch(trainer, row):
    if not pathlib.Path("reached").exists():
        pathlib.Path("reached").touch()
        while not trainer.stop.signal:
            time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def study(shapes, tmp_path_factory):
    """A study that was stopped by SIGTERM in its first run, and then given again from another folder."""
    folder = tmp_path_factory.mktemp("study")
    shutil.copytree(shapes.parent, folder / "shapes")
    shutil.copy(TRAINED, folder / "start.pt")
    write(folder / "quick.py", QUICK)
    flags = [write(folder / "study.yaml", STUDY), "--out", folder / "out", "--backend", "torch", "--device", "cpu"]
    with subprocess.Popen([sys.executable, ROOT / "ablate.py", *flags], stdout=subprocess.PIPE, text=True) as process:
        while not (folder / "reached").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        assert "The same command goes on" in process.communicate()[0] and process.returncode == 130
    with chdir(tmp_path_factory.mktemp("elsewhere")):
        return folder, multiyolo.ablate(folder / "study.yaml", folder / "out", jobs=2, backend="torch", device="cpu")


def test_a_stopped_study_ends_with_the_runs_that_train_py_gives(study):
    folder, results = study
    stopped = results["alone"].checkpoints[0][0]
    assert len(json.loads(stopped.with_name("run.json").read_text())["resumed"]) == 1
    alone = multiyolo.train(folder / "out/alone/start-round.pt", {"round": folder / "shapes/round"}, epochs=2)
    assert alone.model.tasks == ["round"] and same_weights(alone.last, stopped)
    assert not multiyolo.load_model(TRAINED).layers[0].norm.bias.equal(alone.model.layers[0].norm.bias)
    together = multiyolo.train(TRAINED, folder / "shapes/data.yaml", epochs=2, optimizer="sgd", seed=1, device="cpu")
    assert same_weights(together.last, results["<b>|sgd"].checkpoints[1][0])


def test_the_table_has_means_spreads_costs_and_every_setting_that_differs(study):
    folder, _ = study
    alone, together = csv.DictReader((folder / "out/results.csv").read_text().splitlines())
    by_seed = [float(metrics(folder / f"out/alone/seed-{seed}-angular")[-1]["angular/AP"]) for seed in (0, 1)]
    assert by_seed[0] != by_seed[1]
    expected = statistics.mean(by_seed), statistics.stdev(by_seed)
    assert (float(alone["angular/AP"]), float(alone["angular/AP std"])) == pytest.approx(expected, abs=2e-3)
    mean, spread = float(alone["mean"]), float(alone["mean std"])
    assert mean == pytest.approx((float(alone["round/AP50"]) + float(alone["angular/AP50"])) / 2, abs=2e-3)
    assert float(together["MFLOPs"]) < float(alone["MFLOPs"]) < 2 * float(together["MFLOPs"])
    assert float(alone["ms a frame"]) > 0 < float(alone["training minutes"])
    # The optimizer brings its own rate and decay, which the study does not mention.
    differing = ["each_task_alone", "lr", "weight_decay", "optimizer", "steps of each model"]
    assert list(alone)[-6:] == ["training minutes", *differing]
    steps_alone = [int(steps) for steps in alone["steps of each model"].split(",")]
    assert len(steps_alone) == 2 and sum(steps_alone) == int(together["steps of each model"])
    assert (alone["lr"], together["lr"]) == ("0.002", "0.01")
    text = (folder / "out/results.md").read_text()
    assert f"{mean:.1f} ± {spread:.1f}" in text and r"\<b\>\|sgd" in text and "<b>" not in text
    assert Image.open(folder / "out/results.png").width > 500


def test_finished_runs_are_reused_but_not_for_other_settings_or_data(study, tmp_path, capsys):
    folder = shutil.copytree(study[0], tmp_path / "moved")
    flags = folder / "study.yaml", "--out", folder / "out", "--backend", "torch"
    write(folder / "study.yaml", STUDY.replace("[0, 1]", "[1]") + "scores: round/AP\n")
    assert call(ablate, *flags) == 0
    out = capsys.readouterr().out
    assert "0 of 3 runs are to train" in out and "round/AP " in out and "AP50" not in out
    write(folder / "study.yaml", STUDY.replace("epochs: 2", "epochs: 3"))
    assert call(ablate, *flags) == 2 and "with epochs: 2, and the study now has 3" in capsys.readouterr().err
    write(folder / "study.yaml", STUDY)
    write(folder / "shapes/angular/labels/train/00000.txt", "")
    assert call(ablate, *flags) == 2 and "with data of angular" in capsys.readouterr().err


def test_a_failed_arm_is_named_and_the_others_are_in_the_table(study, tmp_path):
    folder = shutil.copytree(study[0], tmp_path / "moved")
    as_map = yaml.safe_load(STUDY) | {"seeds": [0], "weights": Path("start.pt"), "masks": False, "cfg": None}
    as_map["arms"] = {"broken": {"callbacks": "nowhere.py"}} | as_map["arms"]
    with chdir(folder), pytest.raises(UserError, match=r"1 of 4 runs failed.*broken, seed 0: .*nowhere.py"):
        multiyolo.ablate(as_map, "out", backend="torch")
    rows = csv.DictReader((folder / "out/results.csv").read_text().splitlines())
    assert [(row["arm"], row["seeds"], row["mean std"]) for row in rows] == [("alone", "1", ""), ("<b>|sgd", "1", "")]


def plans(text):
    return {arm.name: plan_arm(arm, Path("out")) for arm in read_study(write(Path("study.yaml"), text)).arms}


def test_each_task_alone_gets_only_what_is_meant_for_it(shapes):
    wedges = write_rich(Path("wedges"), ["masks", "keypoints"], count=4)
    write(Path("one.cfg"), ONE_HEAD)
    (plan,) = plans(f"""
cfg: one.cfg
data: {{round: {shapes.parent}/round, wedge: {wedges}}}
masks: yes
branch-at: [2, round=1]
background: {{wedge: {shapes.parent}/round/images/train}}
arms: {{alone: {{each_task_alone: on}}}}
""").values()
    assert plan.models["round"].flags.keys() == {"cfg", "data", "branch_at"}
    assert plan.models["wedge"].flags.keys() == {"cfg", "data", "branch_at", "masks", "background"}
    assert [model.flags["branch_at"] for model in plan.models.values()] == [["2", "round=1"], ["2"]]


def test_each_task_alone_drops_a_cfgs_other_heads(shapes):
    write(Path("two.cfg"), TWO_HEADS)
    (plan,) = plans(f"cfg: two.cfg\ndata: {shapes}\narms: {{alone: {{each_task_alone: true}}}}").values()
    assert [multiyolo.Darknet(model.flags["cfg"][0]).tasks for model in plan.models.values()] == [
        ["round"],
        ["angular"],
    ]


def test_differences_hidden_in_files_are_listed(shapes):
    write(Path("a.yaml"), "lr: 0.001\nflip: 0\n")
    write(
        Path("heavy.yaml"),
        f"tasks:\n  round: {{path: {shapes.parent}/round, weight: 2}}\n  angular: {shapes.parent}/angular",
    )
    arms = "arms:\n  plain:\n  other: {hyp: a.yaml, flip: 0.5, data: heavy.yaml}"
    found = differences(
        {name: plan.recipe for name, plan in plans(f"weights: {TRAINED}\ndata: {shapes}\n{arms}").items()}
    )
    assert found == {"lr": ["0.002", "0.001"], "data": [str(shapes), "heavy.yaml"], "weight of round": ["-", "2"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs: 1", "`arms` must map"),
        ("arms: {a: {lrr: 1}}", "study.yaml:3: unknown key 'lrr'. Did you mean 'lr'?"),
        ("arms: {a: {lr: fast}}", "study.yaml:3: lr must be a number"),
        ("arms: {a: {seed: 1}}", "List them once"),
        ("seeds: [a]\narms: {a: }", "seed must be a whole number"),
        ("seeds: 3\narms: {a: }", "a list of the seeds themselves"),
        ("arms: {a: {lr: [0.1, 0.2]}}", "give each an arm"),
        ("arms: {a: , b: {branch_at: nowhere}}", "has no layer 'nowhere'"),
        ("arms: {a: , b: {branch_at: {rund: 1}}}", "Did you mean 'round'?"),
        ("arms: {a: each task alone}", "each_task_alone: true"),
        ("arms: {a: , b: {lr: 0.002}}", "'a' and 'b' differ in nothing"),
        ("arms: {a: , A: {lr: 1}}", "a name of its own"),
        ("arms: {a: , b: {balancer: pcgard}}", "Arm 'b': There is no balancer 'pcgard'"),
        ("arms: {a: , b: {data: lost}}", "Arm 'b': lost: no such dataset"),
    ],
)
def test_mistakes_are_named_before_anything_trains(shapes, text, message, capsys):
    assert call(ablate, write(Path("study.yaml"), f"weights: {TRAINED}\ndata: {shapes}\n{text}")) == 2
    assert message in capsys.readouterr().err and not list(Path().rglob("*.log"))


@pytest.mark.parametrize(
    ("cores", "jobs", "device", "threads"),
    [(2, 1, "cpu", 2), (2, 1, "cpu,cpu", 1), (16, 4, "0,1", 2), (2, 4, "cpu", 1)],
)
def test_the_cores_are_shared_among_jobs_and_their_ranks(cores, jobs, device, threads):
    assert threads_per_process(cores, jobs, device) == threads
