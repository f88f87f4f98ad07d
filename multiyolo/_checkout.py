"""A checkout's modules under `multiyolo.`, where a wheel has them."""

import re
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("models", "utils")
# By module name. `multiyolo.train` is the function, so the script needs another.
SCRIPTS = {f"{name}_script": f"{name}.py" for name in ("train", "detect", "val", "export", "heads", "ablate")}

_OWN_IMPORT = re.compile(rf"^( *from )((?:{'|'.join(PACKAGES)})[. ])", re.MULTILINE)


def prefixed(source: str) -> str:
    """Rewrite the imports of `models` and `utils` in this source text to start with `multiyolo.`."""
    return _OWN_IMPORT.sub(r"\1multiyolo.\2", source)


def mount() -> None:
    """Make `multiyolo.models` and `multiyolo.utils` importable.

    They are aliases of `models` and `utils`. If the user has modules of those names, they are separate modules.
    """
    sys.meta_path.insert(0, _Finder(is_hidden=not all(map(_is_ours, PACKAGES))))


def _is_ours(package: str) -> bool:
    folder = ROOT / package
    if package in sys.modules:
        return any(Path(path).resolve() == folder for path in getattr(sys.modules[package], "__path__", ()))
    spec = find_spec(package)
    return any(Path(path).resolve() == folder for path in (spec and spec.submodule_search_locations) or ())


class _Finder(MetaPathFinder):
    def __init__(self, is_hidden: bool) -> None:
        self._is_hidden = is_hidden

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != "multiyolo" or inner.partition(".")[0] not in (*PACKAGES, *SCRIPTS):
            return None
        if inner not in SCRIPTS and not self._is_hidden:
            return find_spec(inner) and ModuleSpec(name, _Alias())
        if inner in SCRIPTS:
            spec = spec_from_file_location(name, ROOT / SCRIPTS[inner])
        else:
            spec = PathFinder.find_spec(name, path if "." in inner else [str(ROOT)])
        if spec and spec.origin and self._is_hidden:
            spec.loader = _Prefixing(name, spec.origin)
        return spec


class _Alias(Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(module.__name__.removeprefix("multiyolo."))


class _Prefixing(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Compile the rewritten source. __pycache__ is bypassed, since it holds the code as it is written."""
        return compile(prefixed(Path(self.path).read_text("utf-8")), self.path, "exec")
