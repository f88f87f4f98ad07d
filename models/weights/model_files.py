"""Finds a model's files from what the user typed after --weights. It does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from models.cfg.section import find_cfg
from models.errors import UserError, did_you_mean, require
from models.files import read_bytes, truncation_error
from models.weights import zoo

CHECKPOINT_SUFFIXES = (".pt", ".pth")
# How protobuf writes one key of export.py's metadata. Looking for it spares each start the parsing of the file.
_EXPORT_MARK = b"\n\x0bclassifiers\x12"
_NMS_MARK = b"\n\x03nms\x12"
# Likewise the key by which a tensor names the file that holds its values.
_EXTERNAL_MARK = b"\n\x08location\x12"


@dataclass(frozen=True)
class ModelFiles:
    """The files of a model: a checkpoint, an export, Darknet weights with cfg and names, or another tool's ONNX file.

    Another tool's file `is_foreign`. It may have `names`, and has a `zoo_name` if it is one of the zoo's.
    `names_guessed` says that the names were looked for beside the weights, and not given by the user.
    """

    weights: Path
    cfg: Path | None = None
    names: Path | None = None
    names_guessed: bool = False
    is_foreign: bool = False
    zoo_name: str | None = None

    @property
    def is_onnx(self) -> bool:
        return self.weights.suffix.lower() == ".onnx"

    @property
    def is_export(self) -> bool:
        """Whether it is an ONNX file that export.py wrote, which runs as it is."""
        return self.is_onnx and not self.is_foreign

    @property
    def has_nms(self) -> bool:
        """Whether export.py wrote it with --nms. That metadata key is the last thing in the file."""
        return self.is_export and _NMS_MARK in read_bytes(self.weights)[-200:]

    def all_files(self) -> list[Path]:
        """List every file that the model is read from, with those in which an ONNX file keeps its weights."""
        files = [file for file in (self.weights, self.cfg, self.names) if file]
        if self.is_foreign and _EXTERNAL_MARK in read_bytes(self.weights):
            require("onnx", "Importing an ONNX model")
            from models.onnx_import.file import external_files

            files += external_files(self.weights)
        return files


def locate_model(
    weights: str | Path,
    cfg: str | Path | None = None,
    names: str | Path | None = None,
    fallback_cfg: str | Path | None = None,
) -> ModelFiles:
    """Find the files for a path, a run's folder or a name in the zoo, which is downloaded if need be.

    Darknet weights are read through `cfg`, else the cfg of the same name beside them, else `fallback_cfg`.
    """
    if isinstance(names, list | tuple | dict):
        raise UserError("`names` is the path of a file with a class on each line.")
    path = Path(weights).expanduser()
    zoo_name = str(weights) if str(weights) in zoo.MODELS and not path.is_file() else None
    if zoo_name:
        path = zoo.fetch(zoo_name)
    if path.is_dir() and (path / "best.pt").is_file():
        path = path / "best.pt"
    if not path.is_file():
        hint = did_you_mean(str(weights), zoo.MODELS) if path.name == str(weights) else ""
        raise UserError(f"{path}: no such weights file.{hint}")
    if not path.stat().st_size:
        raise truncation_error(path, 0)
    if path.suffix.lower() == ".onnx" and _EXPORT_MARK not in read_bytes(path):
        if cfg:
            raise UserError(f"{path} is imported with a cfg of its own. Give a cfg only with Darknet .weights.")
        return ModelFiles(path, names=Path(names) if names else None, is_foreign=True, zoo_name=zoo_name)
    if path.suffix.lower() in (*CHECKPOINT_SUFFIXES, ".onnx"):
        if cfg or names:
            raise UserError(
                f"{path} holds its own cfg and class names. "
                "Give those only with Darknet .weights, or the names when importing another tool's .onnx."
            )
        return ModelFiles(path)

    beside = sorted(path.parent.iterdir())
    stem = path.name.partition(".conv.")[0] if ".conv." in path.name else path.stem
    cfg = cfg or next((file for file in beside if file.name.lower() == f"{stem}.cfg".lower()), fallback_cfg)
    if not cfg:
        raise UserError(f"{path}: Darknet weights need their cfg. Name it, or put {stem}.cfg beside them.")
    if names:
        return ModelFiles(path, find_cfg(cfg), Path(names))
    name_files = [file for file in beside if file.suffix.lower() == ".names"]
    name_files = [file for file in name_files if file.stem == stem] or name_files
    return ModelFiles(path, find_cfg(cfg), name_files[0] if len(name_files) == 1 else None, names_guessed=True)
