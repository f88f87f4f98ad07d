"""train.py as real processes: resuming, signals, failures and torchrun."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import train
from models import UserError, load_checkpoint
from tests.helpers import ROOT, TRAINED, TWO_HEADS, call, exhaustive, python, write
from tests.servers import free_port
from utils.training.distributed.launch import launch
from utils.training.distributed.stopping import StopRequest
from utils.training.step import Learner

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="finds a process's children through /proc"),
    pytest.mark.usefixtures("no_plots_in_module"),
]


@pytest.fixture(scope="module")
def flags(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    cfg = write(folder / "a.cfg", TWO_HEADS.replace("name=top", "").replace("[dropout]", "[dropout]\nname=top"))
    hyp = write(folder / "hyp.yaml", "dropout: on\nmosaic: 0.5\n")
    return ["--cfg", cfg, "--data", shapes, "--batch-size", 4, "--hyp", hyp, "--multi-scale"]


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes | options))
        return started[-1]

    yield start
    for process in started:
        for pid in [*descendants(process.pid), process.pid] if process.poll() is None else []:
            os.kill(pid, signal.SIGKILL)
        process.communicate()


def descendants(pid):
    children = [
        int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
    ]
    return children + [grandchild for child in children for grandchild in descendants(child)]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def weights(folder):
    saved = torch.load(folder / "last.pt", weights_only=True)
    return saved["weights"], saved["training"]["learner"]["weights"]


def epochs_done(folder):
    return len(load_checkpoint(folder / "last.pt").training["progress"]["history"])


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert call(train, *flags, "--epochs", 4, "--device", "cpu", "--out", folder) == 0
    return folder


@pytest.mark.parametrize("step", [12, 15], ids=["after two epochs", "within the third"])
def test_an_interrupted_run_ends_with_the_weights_of_an_unbroken_one(flags, unbroken, tmp_path, monkeypatch, step):
    with monkeypatch.context() as patch:
        original = StopRequest.agreed
        patch.setattr(Learner, "step", counting(Learner.step, taken := []))

        def agreed(self):
            if len(taken) == step and epochs_done(tmp_path / "broken") == 2:
                os.kill(os.getpid(), signal.SIGTERM)
            return original(self)

        patch.setattr(StopRequest, "agreed", agreed)
        assert call(train, *flags, "--epochs", 4, "--device", "cpu", "--out", "broken") == 143
    assert load_checkpoint(tmp_path / "broken/last.pt").training["progress"]["step"] == step
    assert call(train, "--resume", "broken", "--device", "cpu") == 0
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(unbroken), rtol=0, atol=0)
    assert (tmp_path / "broken/metrics.csv").read_text() == (unbroken / "metrics.csv").read_text()


def counting(function, calls):
    return lambda *arguments: calls.append(1) or function(*arguments)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=exhaustive)])
def test_a_signal_saves_and_ends_every_rank_and_the_run_resumes_on_one(flags, start, tmp_path, number):
    process = start(
        "train.py", *flags, "--device", "cpu,cpu", "--workers", 1, "--epochs", 500, "--out", tmp_path / "run"
    )
    wait_until((tmp_path / "run/last.pt").exists)
    family = descendants(process.pid)
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    output, errors = process.communicate(timeout=30)
    assert (process.returncode, output.count("and saved"), "Traceback" in errors) == (128 + number, 1, False), errors
    wait_until(lambda: not any(map(is_alive, family)), 30)
    epochs = epochs_done(tmp_path / "run") + 1
    assert call(train, "--resume", "run", "--epochs", epochs, "--device", "cpu") == 0
    assert epochs_done(tmp_path / "run") == epochs


@pytest.mark.parametrize(
    ("fault", "device"),
    [
        ("SIGTERM to all", "cpu,cpu"),
        ("a killed worker", "cpu"),
        pytest.param("SIGTERM to all", "cpu", marks=exhaustive),
        pytest.param("a killed worker", "cpu,cpu", marks=exhaustive),
    ],
)
def test_a_run_with_workers_saves_and_says_why_it_stopped(flags, start, tmp_path, device, fault):
    process = start("train.py", *flags, "--device", device, "--workers", 2, "--epochs", 500, "--out", tmp_path / "run")
    wait_until((tmp_path / "run/last.pt").exists)
    family = descendants(process.pid)
    workers = [pid for pid in family if "pt_data_worker" in Path(f"/proc/{pid}/comm").read_text()]
    for pid in [*reversed(family), process.pid] if fault == "SIGTERM to all" else workers[-1:]:
        os.kill(pid, signal.SIGTERM if fault == "SIGTERM to all" else signal.SIGKILL)
    output, errors = process.communicate(timeout=60)
    assert (output.count("and saved"), "Traceback" in errors) == (1, False), errors
    assert f"at step {load_checkpoint(tmp_path / 'run/last.pt').training['progress']['step']} and" in output
    told = (143, "Stopped by SIGTERM") if fault == "SIGTERM to all" else (2, "A worker that loads images was killed")
    assert (process.returncode, (output + errors).count(told[1])) == (told[0], 1)
    wait_until(lambda: not any(map(is_alive, family)), 30)


def test_a_closed_terminal_saves_unless_the_run_is_under_nohup(flags, start, tmp_path):
    terminal, child_end = os.openpty()
    common = ["train.py", *flags, "--device", "cpu", "--epochs", 500, "--out"]
    plain = start(*common, tmp_path / "plain", stdout=child_end, stderr=child_end)
    nohup = start(*common, tmp_path / "nohup", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    wait_until(lambda: all((tmp_path / name / "last.pt").exists() for name in ("plain", "nohup")))
    before = epochs_done(tmp_path / "nohup")
    for process in (plain, nohup):
        process.send_signal(signal.SIGHUP)
    os.close(terminal), os.close(child_end)
    assert plain.wait(30) == 128 + signal.SIGHUP
    wait_until(lambda: epochs_done(tmp_path / "nohup") > before + 2, 30)


def test_a_live_run_keeps_its_folder_and_a_killed_one_frees_it(flags, start, tmp_path, capsys):
    process = start("train.py", *flags, "--device", "cpu", "--workers", 1, "--epochs", 500, "--out", tmp_path / "run")
    wait_until((tmp_path / "run/last.pt").exists)
    assert call(train, "--resume", "run", "--device", "cpu") == call(train, *flags, "--out", "run") == 2
    assert capsys.readouterr().err.count("run is in use by a run that is still going") == 2
    process.kill(), process.wait()
    assert call(train, "--resume", "run", "--epochs", epochs_done(tmp_path / "run") + 1, "--workers", 0) == 0


def test_a_wrong_network_interface_is_named(flags, monkeypatch, capfd):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    status = call(train, *flags, "--device", "cpu,cpu", "--out", "run")
    errors = capfd.readouterr().err
    assert (status, errors.count("GLOO_SOCKET_IFNAME, which is 'nosuch0'")) == (2, 1)
    assert "Unable to find address" in errors


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_when_one_process_is_killed_all_end(flags, start, tmp_path, victim):
    process = start("train.py", *flags, "--device", "cpu,cpu", "--epochs", 500, "--out", tmp_path / "run")
    wait_until((tmp_path / "run/last.pt").exists)
    ranks = [pid for pid in descendants(process.pid) if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    os.kill(ranks[1] if victim == "rank" else process.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, ranks)), 30)
    errors = process.communicate(timeout=30)[1]
    assert process.returncode != 0
    assert (errors.count("rank 1 was killed by SIGKILL"), "Traceback" in errors) == (victim == "rank", False)
    assert epochs_done(tmp_path / "run") >= 1


def fail_on_the_second_rank(ranks):
    if ranks.rank == 1:
        raise ZeroDivisionError("the " + "cause")
    ranks.gather(0) if ranks.rank else time.sleep(600)


def test_an_exception_on_one_rank_is_shown_once(capfd):
    status = launch(fail_on_the_second_rank, "cpu,cpu,cpu")
    errors = capfd.readouterr().err
    assert (status, errors.count("the cause"), errors.count("Traceback")) == (1, 1, 1)


def make_a_mistake(ranks):
    leave = os._exit
    os._exit = lambda status: time.sleep(1) or leave(status)  # So that no rank is ended before it could speak.
    ranks.gather(0)
    raise UserError("the mistake")


def test_a_mistake_that_all_ranks_meet_is_shown_once(capfd):
    status = launch(make_a_mistake, "cpu,cpu")
    errors = capfd.readouterr().err
    assert (status, errors.count("the mistake"), "Traceback" in errors) == (2, 1, False)


@pytest.mark.parametrize("counts", [[2], pytest.param([2, 3], marks=exhaustive)], ids=str)
def test_runs_validate_alike_on_any_number_of_ranks_and_stop_early(shapes, start, tmp_path, counts):
    still = ["--weights", TRAINED, "--data", shapes, "--lr", 0, "--freeze", "bn", "--patience", 1, "--out"]
    processes = [start("train.py", "--device", ",".join(["cpu"] * n), *still, tmp_path / str(n)) for n in counts]
    assert call(train, "--device", "cpu", *still, "1") == 0
    for process in processes:
        output, errors = process.communicate(timeout=180)
        assert (process.returncode, output.count("Training on cpu ("), output.count("Stopped early")) == (0, 1, 1)
        assert "Warning" not in errors
    histories = [load_checkpoint(tmp_path / f"{n}/last.pt").training["progress"]["history"] for n in (1, *counts)]
    scores = [[{key: value for key, value in row.items() if "AP" in key} for row in rows] for rows in histories]
    assert all(each == scores[0] for each in scores[1:])
    assert len(scores[0]) == 2
    assert 10 < scores[0][0]["round/AP"] < 100


def test_two_torchrun_agents_train_the_weights_of_one_process(cfg, shapes, start, tmp_path):
    port = free_port()
    common = ["--cfg", cfg, "--data", shapes, "--epochs", 1, "--freeze", "bn", "--device", "cpu", "--out"]
    torchrun = ["-m", "torch.distributed.run", "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    check = "def on_gradients(trainer):\n    assert (trainer.ranks.count, trainer.ranks.local_count) == (2, 1)\n"
    command = ["train.py", "--callbacks", write(tmp_path / "check.py", check), *common, tmp_path / "nodes"]
    agents = [start(*torchrun, "--node-rank", node, *command) for node in (0, 1)]
    assert call(train, *common, "one") == 0
    for agent in agents:
        errors = agent.communicate(timeout=180)[1]
        assert agent.returncode == 0, errors
    torch.testing.assert_close(weights(tmp_path / "nodes"), weights(tmp_path / "one"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_during_a_save_leaves_the_previous_checkpoint_whole(flags, tmp_path, fault):
    assert call(train, *flags, "--epochs", 1, "--device", "cpu", "--out", "run") == 0
    last, resume = tmp_path / "run/last.pt", ["--resume", tmp_path / "run", "--epochs", 2, "--device", "cpu"]
    before = last.read_bytes()
    # A write past the size limit fails as on a full disk; with SIGXFSZ at its default, it kills in mid-write instead.
    handling = "SIG_DFL" if fault == "kill" else "SIG_IGN"
    script = f"import signal, sys, train; signal.signal(signal.SIGXFSZ, signal.{handling}); sys.exit(train.main())"

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) - 5000,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    finished = python("-B", "-c", script, *resume, preexec_fn=limit)
    assert finished.returncode == (-signal.SIGXFSZ if fault == "kill" else 2)
    assert fault == "kill" or "last.pt: cannot be written" in finished.stderr
    assert last.read_bytes() == before
    assert call(train, *resume) == 0
    assert (epochs_done(last.parent), list(last.parent.glob(".*"))) == (2, [])
