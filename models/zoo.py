"""Pretrained models that `--weights NAME` fetches into the user's cache."""

import hashlib
import http.client
import os
import urllib.request
from pathlib import Path

from tqdm import tqdm

from models.errors import UserError
from models.files import atomic_write, cache_folder

HOME = (
    "https://raw.githubusercontent.com/dog-qiuqiu/Yolo-Fastest/96a2900d163196c396e73f3fdab04ca4dd9a2f70"
    "/ModelZoo/yolo-fastest-1.1_coco"
)
MODELS = ("yolo-fastest-1.1", "yolo-fastest-1.1-xl")
SHA256 = {
    "coco.names": "634a1132eb33f8091d60f2c346ababe8b905ae08387037aed883953b7329af84",
    "yolo-fastest-1.1.cfg": "f6df5775c1e862998cf69046eba9265be3ae84dfe8b2caab7529823f0795bf70",
    "yolo-fastest-1.1.weights": "1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890",
    "yolo-fastest-1.1-xl.cfg": "c458427acc4fbeabceff4528ef7b65b066c0308ce599460f8ba299eba63abad3",
    "yolo-fastest-1.1-xl.weights": "fac5fb41786c1f38f04972a658443b189f48720d7d117f9a044100e98a35b0c5",
}
MAX_BYTES = 100_000_000


def fetch(name: str) -> Path:
    """The model's .weights file, with its cfg and names beside it. $MULTIYOLO_ZOO_URL names a mirror."""
    folder, home = cache_folder() / "zoo", os.environ.get("MULTIYOLO_ZOO_URL", HOME).rstrip("/")
    for path in (folder / f"{name}.cfg", folder / "coco.names", folder / f"{name}.weights"):
        if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != SHA256[path.name]:
            _download(f"{home}/{path.name}", path)
    return folder / f"{name}.weights"


def _download(url: str, path: Path) -> None:
    data = bytearray()
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            total = int(response.headers.get("Content-Length", 0)) or None
            with tqdm(desc=path.name, total=total, unit="B", unit_scale=True) as bar:
                while len(data) <= MAX_BYTES and (chunk := response.read(1 << 16)):
                    data += chunk
                    bar.update(len(chunk))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"{path.name} could not be downloaded ({error}). If this machine is offline, "
            f"fetch {url} elsewhere and put it in {path.parent}."
        ) from error
    if hashlib.sha256(data).hexdigest() != SHA256[path.name]:
        raise UserError(f"{url} does not have the expected SHA-256, so it was not kept. Try again.")
    with atomic_write(path) as file:
        file.write(data)
