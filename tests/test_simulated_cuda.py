"""Runs test_cuda.py on simulated cards, in a process of its own."""

import os

import pytest
import torch

from tests import simulated_cuda
from tests.helpers import python

# Python's own shutdown is skipped. torch's C++ threads may still hold the simulation's objects, and would abort in it.
PYTEST = "import os, sys, pytest; os._exit(pytest.main(sys.argv[1:]))"


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py runs on the real cards")
def test_the_cuda_tests_pass_on_simulated_cards(tmp_path):
    if obstacle := simulated_cuda.obstacle():
        (pytest.fail if os.environ.get("MULTIYOLO_REQUIRE_SHARED") else pytest.skip)(obstacle)
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests"]
    environment = os.environ | {simulated_cuda.SWITCH: "1"}
    finished = python("-u", "-c", PYTEST, "tests/test_cuda.py", *options, env=environment, timeout=900)
    # pytest's status is not 0 if the whole file was skipped either.
    assert finished.returncode == 0, finished.stdout + finished.stderr
