"""Pretrained models that `--weights NAME` fetches into the user's cache."""

import logging
import os
from functools import partial
from pathlib import Path

from models.cache import cache_folder
from models.errors import UserError

HOME = (
    "https://raw.githubusercontent.com/dog-qiuqiu/Yolo-Fastest/96a2900d163196c396e73f3fdab04ca4dd9a2f70"
    "/ModelZoo/yolo-fastest-1.1_coco"
)
YOLOX_HOME = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
YOLOX_LICENCE = "Apache-2.0"
YOLOX = {f"yolox-{size}": f"yolox_{size}.onnx" for size in ("nano", "tiny", "s", "m", "l", "x")}
MODELS = ("yolo-fastest-1.1", "yolo-fastest-1.1-xl", *YOLOX)
SHA256 = {
    "coco.names": "634a1132eb33f8091d60f2c346ababe8b905ae08387037aed883953b7329af84",
    "yolo-fastest-1.1.cfg": "f6df5775c1e862998cf69046eba9265be3ae84dfe8b2caab7529823f0795bf70",
    "yolo-fastest-1.1.weights": "1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890",
    "yolo-fastest-1.1-xl.cfg": "c458427acc4fbeabceff4528ef7b65b066c0308ce599460f8ba299eba63abad3",
    "yolo-fastest-1.1-xl.weights": "fac5fb41786c1f38f04972a658443b189f48720d7d117f9a044100e98a35b0c5",
    "yolox_nano.onnx": "c789161ed43c8269fcd4e67c67eeeb4e80c622da2eb296a20bc6007bd18a0b7d",
    "yolox_tiny.onnx": "427cc366d34e27ff7a03e2899b5e3671425c262ea2291f88bb942bc1cc70b0f7",
    "yolox_s.onnx": "c5c2d13e59ae883e6af3b45daea64af4833a4951c92d116ec270d9ddbe998063",
    "yolox_m.onnx": "21ff6cfdeb53b013bac2249599e55f00bff3cfdfdab37ed7a4620818c1d15b3f",
    "yolox_l.onnx": "7860ae79de6c89a3c1eb72ae9a2756c0ccfbe04b7791bb5880afabd97855a411",
    "yolox_x.onnx": "c892d7aaf1c4746d8a4d675bec669a4db4f434b4ee1efb654bc9b353379c7c55",
}
MAX_BYTES, MAX_ONNX_BYTES = 100_000_000, 400_000_000
# The YOLOX files name no classes. These are spelt as in Yolo-Fastest's coco.names, so that the zoo's models agree.
_COCO = """person, bicycle, car, motorbike, aeroplane, bus, train, truck, boat, traffic light, fire hydrant,
    stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe,
    backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat,
    baseball glove, skateboard, surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl,
    banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, sofa, pottedplant,
    bed, diningtable, toilet, tvmonitor, laptop, mouse, remote, keyboard, cell phone, microwave, oven,
    toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush"""
COCO_NAMES = tuple(name.strip() for name in _COCO.split(","))


def fetch(name: str) -> Path:
    """Download a model unless it is cached, and return the path of its .onnx or .weights file.

    A .weights file has its cfg and names beside it. $MULTIYOLO_ZOO_URL names a mirror.
    """
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    folder = cache_folder() / "zoo"
    home = os.environ.get("MULTIYOLO_ZOO_URL", YOLOX_HOME if name in YOLOX else HOME).rstrip("/")
    files = [YOLOX[name]] if name in YOLOX else [f"{name}.cfg", "coco.names", f"{name}.weights"]
    for file in files:
        url = f"{home}/{file}"
        try:
            pooch.retrieve(url, SHA256[file], file, folder, downloader=partial(_download, title=file))
        except PermissionError as error:
            raise UserError(f"{folder} cannot be written. Set MULTIYOLO_CACHE to a folder that can.") from error
        except OSError as error:
            raise UserError(
                f"{file} could not be downloaded ({error}). If this machine is offline, "
                f"fetch {url} elsewhere and put it in {folder}."
            ) from error
        except ValueError as error:
            raise UserError(f"{url} does not have the expected SHA-256, so it was not kept. Try again.") from error
    return folder / files[-1]


def _download(url: str, target: str, _: object, title: str) -> None:
    """Download one file for pooch, with a progress bar and a limit on its size."""
    from urllib.request import urlretrieve

    import pooch
    from tqdm import tqdm

    class BoundedBar(tqdm):
        """A progress bar that stops an oversized download. pooch has no limit, and calls only the bar after a chunk."""

        def __bool__(self) -> bool:
            return True  # Or pooch would pass it over when the server gives no length.

        def update(self, n: float | None = 1) -> bool | None:
            if os.path.getsize(target) > (MAX_ONNX_BYTES if title.endswith(".onnx") else MAX_BYTES):
                raise ValueError(f"{url} is too large to have the expected hash")
            return super().update(n or 0)

    if url.startswith("file:"):  # pooch has no downloader for a mirror on a disk.
        urlretrieve(url, target)
    else:
        with BoundedBar(desc=title, total=1, unit="B", unit_scale=True) as bar:
            pooch.HTTPDownloader(progressbar=bar, chunk_size=1 << 16)(url, target, None)
