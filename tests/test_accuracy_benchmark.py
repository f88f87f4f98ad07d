import json
from argparse import Namespace

import pytest

from benchmarks.accuracy import Job, threads_per_process, train
from models.errors import UserError
from tests.helpers import TRAINED, write


def test_a_finished_run_is_reused_for_the_same_settings_only(shapes, tmp_path):
    hyp = write(tmp_path / "try.yaml", "lr: 0.0001")
    arguments = Namespace(out=tmp_path, weights=TRAINED, hyp=hyp, jobs=2, device="cpu")
    job = Job("one", {"round": str(shapes.parent / "round")}, ("--epochs", "1"))
    outcome = train(arguments, job)
    assert "lr: 0.0001" in (tmp_path / "one/settings.yaml").read_text()
    assert json.loads((tmp_path / "one.json").read_text())[0] == outcome.scores
    assert train(arguments, job) == outcome

    with pytest.raises(UserError, match="another --out"):
        train(arguments, job._replace(flags=("--epochs", "2")))
    write(hyp, "lr: 0.001")
    with pytest.raises(UserError, match="another --out"):
        train(arguments, job)


@pytest.mark.parametrize(
    ("cores", "jobs", "device", "threads"),
    [(2, 1, "cpu", 2), (2, 1, "cpu,cpu", 1), (16, 4, "0,1", 2), (2, 4, "cpu", 1)],
)
def test_the_cores_are_shared_among_jobs_and_their_ranks(cores, jobs, device, threads):
    assert threads_per_process(cores, jobs, device) == threads
