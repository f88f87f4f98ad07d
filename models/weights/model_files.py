"""From what the user typed after --weights to the files of a model. Needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from models.cfg.section import find_cfg
from models.errors import UserError, did_you_mean
from models.weights import zoo

CHECKPOINT_SUFFIXES = (".pt", ".pth")


@dataclass(frozen=True)
class ModelFiles:
    """A checkpoint or an ONNX file alone, or Darknet weights with their cfg and, if known, names."""

    weights: Path
    cfg: Path | None = None
    names: Path | None = None
    names_guessed: bool = False

    @property
    def is_onnx(self) -> bool:
        return self.weights.suffix.lower() == ".onnx"


def locate_model(
    weights: str | Path,
    cfg: str | Path | None = None,
    names: str | Path | None = None,
    fallback_cfg: str | Path | None = None,
) -> ModelFiles:
    """Darknet weights are read through `cfg`, else the cfg of the same name beside them, else `fallback_cfg`."""
    path = Path(weights).expanduser()
    if str(weights) in zoo.MODELS and not path.is_file():
        path = zoo.fetch(str(weights))
    if path.is_dir() and (path / "best.pt").is_file():
        path = path / "best.pt"
    if not path.is_file():
        hint = did_you_mean(str(weights), zoo.MODELS) if path.name == str(weights) else ""
        raise UserError(f"{path}: no such weights file.{hint}")
    if path.suffix.lower() in (*CHECKPOINT_SUFFIXES, ".onnx"):
        if cfg or names:
            raise UserError(f"{path} holds its own cfg and class names. Give those only with Darknet .weights.")
        return ModelFiles(path)

    beside = sorted(path.parent.iterdir())
    stem = path.name.partition(".conv.")[0] if ".conv." in path.name else path.stem
    cfg = cfg or next((file for file in beside if file.name.lower() == f"{stem}.cfg".lower()), fallback_cfg)
    if not cfg:
        raise UserError(f"{path}: Darknet weights need their cfg. Name it, or put {stem}.cfg beside them.")
    if names:
        return ModelFiles(path, find_cfg(cfg), Path(names))
    found = [file for file in beside if file.suffix.lower() == ".names"]
    found = [file for file in found if file.stem == stem] or found
    return ModelFiles(path, find_cfg(cfg), found[0] if len(found) == 1 else None, names_guessed=True)
