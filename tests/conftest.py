import gc
import logging
import os
import signal

os.environ.setdefault("OMP_NUM_THREADS", "1")  # The models are tiny, and tests run side by side.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), os.path.dirname(__file__) + "/startup"])
)

import pytest

from models.plugins import LOADED
from models.registry import REGISTRIES
from tests.helpers import ROOT, TWO_HEADS, write
from utils.datasets.generated import write_datasets

gc.set_threshold(50_000)  # As in tests/startup.


@pytest.fixture(scope="session")
def shared():
    """Darknet's reference outputs, real weights and real datasets, kept beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "darknet/expected").is_dir():
        missing = pytest.fail if os.environ.get("MULTIYOLO_REQUIRE_SHARED") else pytest.skip
        missing(f"the reference data is not in {folder}")
    return folder


@pytest.fixture(scope="session")
def fastest(shared):
    return shared / "darknet/models/yolo-fastest-1.1.weights"


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The data yaml of two small datasets."""
    return write_datasets(tmp_path_factory.mktemp("shapes"), train=12, val=10, side=64)


@pytest.fixture(scope="session")
def cfg(tmp_path_factory):
    return write(tmp_path_factory.mktemp("cfg") / "two.cfg", TWO_HEADS)


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working folder and cache, and undoes what a command or a plugin sets for its process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MULTIYOLO_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    handler = signal.getsignal(signal.SIGTERM)
    yield
    LOADED.clear()
    for registry in REGISTRIES.values():
        for name in registry.added:
            del registry._entries[name]
        registry.added.clear()
    signal.signal(signal.SIGTERM, handler)
    log = logging.getLogger("multiyolo")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="module")
def no_plots_in_module():
    from tests.scenarios import skip_plots

    with pytest.MonkeyPatch.context() as patch:
        skip_plots(patch)
        yield
