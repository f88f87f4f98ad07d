from contextlib import suppress

import pytest

from models import UserError, load_model
from models.cache import cache_folder
from tests.helpers import same_outputs
from tests.servers import serve


@pytest.fixture
def mirror(fastest, monkeypatch):
    """Serves the real files. Yields the names asked for; a name in `spoilt` is served with a byte missing."""
    asked, spoilt = [], set()

    def respond(request):
        asked.append(request.path[1:])
        request.send_response(200)
        request.end_headers()
        request.wfile.write((fastest.parent / asked[-1]).read_bytes()[asked[-1] in spoilt :])

    with serve(respond) as address:
        monkeypatch.setenv("MULTIYOLO_ZOO_URL", f"http://{address}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield asked, spoilt


@pytest.mark.parametrize("name", ["yolo-fastest-1.1", "yolo-fastest-1.1-xl"])
def test_a_model_is_fetched_once_and_again_if_its_copy_is_damaged(mirror, fastest, capsys, name):
    model, real = load_model(name), load_model(fastest.with_stem(name))
    assert same_outputs(model, real, "default")
    assert model.class_names == real.class_names
    assert f"{name}.weights:" in capsys.readouterr().err
    (cache_folder() / "zoo/coco.names").write_text("damaged")
    load_model(name)
    assert mirror[0] == [f"{name}.cfg", "coco.names", f"{name}.weights", "coco.names"]


def test_a_wrong_download_is_not_kept(mirror):
    mirror[1].add("yolo-fastest-1.1.weights")
    with pytest.raises(UserError, match="SHA-256"):
        load_model("yolo-fastest-1.1")
    assert not list(cache_folder().rglob("*.weights*"))


def test_offline_the_message_says_what_to_put_where(monkeypatch):
    with serve(lambda request: request.send_error(503)) as address:
        monkeypatch.setenv("MULTIYOLO_ZOO_URL", f"http://{address}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(UserError, match=r"offline, fetch http://.*/yolo-fastest-1\.1\.cfg elsewhere and put it in"):
            load_model("yolo-fastest-1.1")


def test_a_download_past_the_limit_is_cut_off(monkeypatch):
    chunk, sent = bytes(1_000_000), []

    def respond(request):
        request.send_response(200)
        request.end_headers()
        with suppress(OSError):
            for _ in range(300):
                sent.append(request.wfile.write(chunk))

    with serve(respond) as address:
        monkeypatch.setenv("MULTIYOLO_ZOO_URL", f"http://{address}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(UserError, match="SHA-256"):
            load_model("yolo-fastest-1.1")
    assert 100 <= len(sent) < 200
    assert not list(cache_folder().glob("zoo/*"))
