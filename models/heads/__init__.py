"""A folder for each kind of head, beside what the kinds share. `kind.py` says what a kind answers for.

In a folder, spec.py has the section, layer.py the module, loss.py the loss terms, and decode.py the way from outputs to
answers. spec.py and decode.py need no torch, so that an ONNX model starts without it.
"""

from importlib import import_module
from pkgutil import iter_modules

for _kind in iter_modules(__path__):
    if _kind.ispkg:
        import_module(f".{_kind.name}.spec", __name__)
