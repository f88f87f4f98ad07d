"""Pretrained models that `--weights NAME` fetches into the user's cache."""

import logging
import os
from functools import partial
from pathlib import Path

from models.errors import UserError
from models.files import cache_folder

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
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    folder, home = cache_folder() / "zoo", os.environ.get("MULTIYOLO_ZOO_URL", HOME).rstrip("/")
    for file in (f"{name}.cfg", "coco.names", f"{name}.weights"):
        url = f"{home}/{file}"
        try:
            pooch.retrieve(url, SHA256[file], file, folder, downloader=partial(_download, title=file))
        except OSError as error:
            raise UserError(
                f"{file} could not be downloaded ({error}). If this machine is offline, "
                f"fetch {url} elsewhere and put it in {folder}."
            ) from error
        except ValueError as error:
            raise UserError(f"{url} does not have the expected SHA-256, so it was not kept. Try again.") from error
    return folder / f"{name}.weights"


def _download(url: str, target: str, _: object, title: str) -> None:
    from urllib.request import urlretrieve

    import pooch
    from tqdm import tqdm

    class BoundedBar(tqdm):
        """pooch has no limit on size, and calls only the bar after each chunk."""

        def __bool__(self) -> bool:
            return True  # Or pooch would pass it over when the server gives no length.

        def update(self, n: float | None = 1) -> bool | None:
            if os.path.getsize(target) > MAX_BYTES:
                raise ValueError(f"{url} is too large to have the expected hash")
            return super().update(n)

    if url.startswith("file:"):  # pooch has no downloader for a mirror on a disk.
        urlretrieve(url, target)
    else:
        with BoundedBar(desc=title, total=1, unit="B", unit_scale=True) as bar:
            pooch.HTTPDownloader(progressbar=bar, chunk_size=1 << 16)(url, target, None)
