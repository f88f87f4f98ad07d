"""Loading a run's batches in workers, and stopping while a batch or a score is awaited."""

import errno
import multiprocessing.synchronize
import os
import pickle
import signal
import sys
import threading
import time

import pytest
import torch

import train
from tests.helpers import TRAINED, call, metrics, same_weights, saved
from tests.scenarios import share, skip_plots
from utils.datasets.loading import batches
from utils.datasets.loading.shared_memory import share_batches
from utils.training import builders, loop
from utils.training.distributed.ranks import Ranks
from utils.training.step import Learner

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers must be forked to share what is patched")


@pytest.fixture
def flags(shapes, monkeypatch):
    skip_plots(monkeypatch)
    return ["--weights", TRAINED, "--data", shapes, "--epochs", 1, "--batch-size", 8, "--device", "cpu"]


def test_workers_need_no_room_in_dev_shm_for_their_batches(flags, monkeypatch):
    def no_room(*_):
        raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)")

    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", no_room)
    assert call(train, *flags, "--workers", 0, "--out", "alone") == 0
    watchdog = threading.Timer(60, os.kill, [os.getpid(), signal.SIGTERM])
    watchdog.start()
    status = call(train, *flags, "--workers", 2, "--out", "workers")
    watchdog.cancel()
    assert status == 0
    assert same_weights("alone/last.pt", "workers/last.pt")


def test_batches_of_any_size_arrive_whole():
    sent_batches = share("r a ra+", 2, Ranks(), True)
    assert [len(sent.images) for sent in sent_batches] == [2, 0, 0, 1]
    for sent in sent_batches:
        (arrived,) = pickle.loads(pickle.dumps(share_batches([sent])))
        assert torch.equal(arrived.images, sent.images)
        assert torch.equal(arrived.targets.boxes, sent.targets.boxes)
        torch.testing.assert_close(arrived.targets.fields, sent.targets.fields)


def test_a_dev_shm_too_full_for_the_workers_locks_is_named(flags, monkeypatch, capsys):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(multiprocessing.synchronize._multiprocessing, "SemLock", no_room)
    assert call(train, *flags, "--workers", 1, "--out", "run") == 2
    assert "in /dev/shm: No space left on device" in capsys.readouterr().err
    assert call(train, *flags, "--workers", 0, "--out", "run") == 0


def signal_and_stall(pid):
    """Send SIGTERM to the run, and take longer than torchrun waits for it."""
    os.kill(pid, signal.SIGTERM)
    time.sleep(40)


@pytest.mark.parametrize("workers", [0, 1])
def test_sigterm_saves_in_time_while_a_batch_does_not_come(flags, monkeypatch, workers):
    pid = os.getpid()
    get_batches, take_step = batches.StepBatches.__getitem__, Learner.step
    two_steps_done = multiprocessing.Event()

    def stall_at_the_third(self, step):
        if step == 2:
            two_steps_done.wait()  # A worker loads ahead.
            signal_and_stall(pid)
        return get_batches(self, step)

    def step_and_tell(self, batches, step, rate):
        if step == 1:
            threading.Timer(0.5, two_steps_done.set).start()  # By then the loop waits for its next batch.
        return take_step(self, batches, step, rate)

    monkeypatch.setattr(Learner, "step", step_and_tell)
    monkeypatch.setattr(batches.StepBatches, "__getitem__", stall_at_the_third)
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.2)  # The wait for a stalled worker.
    started = time.monotonic()
    assert call(train, *flags, "--workers", workers, "--out", "run") == 128 + signal.SIGTERM
    assert time.monotonic() - started < 30
    assert saved("run/last.pt")["training"]["progress"]["step"] == 2


def test_sigterm_saves_in_time_while_an_epoch_is_scored(flags, monkeypatch):
    assert call(train, *flags, "--out", "whole") == 0
    with monkeypatch.context() as patch:
        patch.setattr(loop, "score_tasks", lambda *_, **__: signal_and_stall(os.getpid()))
        started = time.monotonic()
        assert call(train, *flags, "--out", "run") == 128 + signal.SIGTERM
        assert time.monotonic() - started < 30
    assert call(train, "--resume", "run", "--device", "cpu") == 0
    assert metrics("run") == metrics("whole")


@pytest.mark.parametrize(("ranks", "on_this_machine", "workers"), [(4, 4, 7), (32, 4, 7), (32, 8, 3), (32, 1, 8)])
def test_a_machines_cores_are_shared_by_its_own_ranks(monkeypatch, ranks, on_this_machine, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    assert builders.default_workers(Ranks([torch.device("cuda", 0)], 0, ranks, local_count=on_this_machine)) == workers
