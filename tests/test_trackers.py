"""The callbacks for MLflow and Weights & Biases, against their own local stores."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

import multiyolo
import train
from tests.helpers import TRAINED, call, same_weights

pytestmark = pytest.mark.usefixtures("no_plots_in_module")
ODD_NAME = "fish & chips/.."


@pytest.fixture(autouse=True)
def local_stores(tmp_path, monkeypatch):
    variables = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db", "WANDB_MODE": "offline"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    for name, value in (variables | {f"WANDB_{kind}_DIR": tmp_path for kind in ("CACHE", "CONFIG", "DATA")}).items():
        monkeypatch.setenv(name, str(value))


def stopped_and_resumed(shapes, tracker):
    def on_step(trainer, losses):
        if trainer.progress.step == 3:
            os.kill(os.getpid(), signal.SIGINT)

    data = {"round": shapes.parent / "round", ODD_NAME: shapes.parent / "angular"}
    options = {"epochs": 2, "device": "cpu", "freeze": "none", "lr": 0.001, "out": "runs/mine"}
    with pytest.raises(KeyboardInterrupt):
        multiyolo.train(TRAINED, data, callbacks=[tracker, on_step], **options)
    return multiyolo.train(resume="runs/mine", epochs=3, device="cpu", callbacks=tracker)


def test_mlflow_has_one_run_with_every_epoch_the_settings_and_the_model(shapes):
    from mlflow import MlflowClient

    run, client = stopped_and_resumed(shapes, "mlflow"), MlflowClient()
    (logged,) = client.search_runs([client.get_experiment_by_name("multiyolo").experiment_id])
    assert (logged.info.status, logged.info.run_name, logged.data.params["lr"]) == ("FINISHED", "runs/mine", "0.001")
    assert TRAINED.name in logged.data.params["command"]
    assert {key: value for key, value in logged.data.tags.items() if "resumed" in key} == {"resumed.epochs": "3"}
    for column, name in (("round/AP50", "round/AP50"), (f"{ODD_NAME}/loss", "fish _26_ chips_2f__2e__2e_/loss")):
        history = sorted((point.step, point.value) for point in client.get_metric_history(logged.info.run_id, name))
        assert history == [(row["epoch"], row[column]) for row in run.history]
    assert same_weights(client.download_artifacts(logged.info.run_id, "best.pt"), run.best)


def records(path):
    """An offline run's records. After its header, the file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, payload = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) < 7 and left:
            position += left
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        payload += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(payload)
            payload = b""


def test_wandb_has_one_id_with_every_epoch_the_settings_and_the_model(shapes):
    run = stopped_and_resumed(shapes, "wandb")
    logged = [record for path in sorted(run.folder.glob("wandb/offline-run-*/*.wandb")) for record in records(path)]
    starts = [record.run for record in logged if record.HasField("run")]
    assert len(starts) > 1 and len({(start.run_id, start.project, start.display_name) for start in starts}) == 1
    assert {item.key: item.value_json for item in starts[0].config.update}["lr"] == "0.001"
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in logged
        if record.HasField("history")
    ]
    for column in ("round/AP50", f"{ODD_NAME}/loss"):
        assert [(row["_step"], row[column]) for row in rows] == [(row["epoch"], row[column]) for row in run.history]
    (artifact,) = (record.artifact for record in logged if record.HasField("artifact"))
    assert "best.pt" in [entry.path for entry in artifact.manifest.contents]


def test_a_store_that_fails_stops_a_run_at_its_start_only(shapes, monkeypatch, capsys):
    def on_epoch(trainer, row):
        from mlflow import MlflowClient

        client = MlflowClient()
        for logged in client.search_runs([client.get_experiment_by_name("multiyolo").experiment_id]):
            client.delete_run(logged.info.run_id)

    assert len(multiyolo.train(TRAINED, shapes, epochs=2, device="cpu", callbacks=["mlflow", on_epoch]).history) == 2
    assert "MLflow could not log" in capsys.readouterr().err
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://")
    assert call(train, "--weights", TRAINED, "--data", shapes, "--callbacks", "mlflow", "--out", "run") == 2
    assert "MLflow could not start" in capsys.readouterr().err and not list(Path("run").iterdir())


@pytest.mark.parametrize("tracker", ["mlflow", "wandb"])
def test_a_missing_library_is_named(shapes, tracker, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, tracker, None)
    assert call(train, "--weights", TRAINED, "--data", shapes, "--callbacks", tracker) == 2
    assert f"pip install {tracker}" in capsys.readouterr().err
