"""One YOLO backbone with a head for each dataset.

__init__.pyi lists the public names, and docs/reference/python.md describes them.
"""

import ast
from importlib import import_module
from pathlib import Path

import lazy_loader

if not Path(__file__).with_name("models").is_dir():  # A wheel has the code in this folder, a checkout beside it.
    import_module("._checkout", __name__).mount()

# `lazy_loader.attach_stub` needs relative imports, which type checkers and editors could not follow in a checkout.
_names: dict[str, list[str]] = {}
for _line in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body:
    if isinstance(_line, ast.ImportFrom):
        _names[str(_line.module).removeprefix("multiyolo.")] = [alias.name for alias in _line.names]

# Lazily, so that a command starts at once and an ONNX model runs without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs=_names)
__version__ = import_module(".models.version", __name__).VERSION
