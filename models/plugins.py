"""Loading users' plugin files, in this process and in those that it starts."""

import hashlib
import os
import sys
import traceback
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from pickle import PicklingError
from types import ModuleType
from typing import NamedTuple

from models.errors import UserError
from models.files import read_bytes
from models.registry import LOADING, REGISTRIES

Plugin = str | os.PathLike[str]

# By absolute path or module name, the SHA-256 of the code that was run.
LOADED: dict[str, str] = {}


def load_plugins(plugins: Plugin | Iterable[Plugin] | None) -> None:
    """Run these .py files, or import these modules. A file runs again only if it has changed."""
    listed = [plugins] if isinstance(plugins, str | os.PathLike) else plugins or ()
    for plugin in listed:
        load_plugin(os.fspath(plugin))


def load_plugin(plugin: str) -> ModuleType:
    """Run one .py file or import one module, and return it."""
    is_module = not plugin.endswith(".py") and all(part.isidentifier() for part in plugin.split("."))
    name = plugin if is_module else str(Path(plugin).expanduser().resolve())
    loading = LOADING.set(name)
    try:
        module, LOADED[name] = _import_module(name) if is_module else _run_file(Path(name))
    finally:
        LOADING.reset(loading)
    return module


class Extensions(NamedTuple):
    """All that users have registered in one process, for another to `restore`."""

    plugins: list[str]
    pickled_entries: bytes

    @classmethod
    def capture(cls) -> "Extensions":
        entries = [
            (registry.home, registry.what, name, registry[name])
            for registry in REGISTRIES.values()
            for name, plugin in registry.added.items()
            if not plugin
        ]
        return cls(list(LOADED), pickled_for_ranks(entries))

    def restore(self) -> None:
        import cloudpickle

        load_plugins(self.plugins)
        for home, what, name, entry in cloudpickle.loads(self.pickled_entries):
            import_module(home)
            REGISTRIES[what].add(name, entry)


def pickled_for_ranks(thing: object) -> bytes:
    """Pickle an object for the run's other processes, or raise a `UserError`."""
    import cloudpickle  # It copies what a notebook defines, which pickle could only name.

    try:
        return cloudpickle.dumps(thing)
    except (PicklingError, TypeError, RuntimeError) as error:
        raise UserError(
            f"A callback, or something registered, cannot be copied to the run's other processes: {error}. "
            "Let it open files and connections when it is first called."
        ) from error


def _run_file(path: Path) -> tuple[ModuleType, str]:
    """Return the file's module and its SHA-256."""
    source = read_bytes(path)
    digest = hashlib.sha256(source).hexdigest()
    # Named after its whole path, so that a file called utils.py or random.py hides no module.
    name = f"multiyolo_plugin_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    if LOADED.get(str(path)) != digest:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        _append_to_sys_path(path.parent)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            raise _load_error(str(path), error) from error
    return sys.modules[name], digest


def _import_module(name: str) -> tuple[ModuleType, str]:
    """Return the module and its file's SHA-256."""
    _append_to_sys_path(Path.cwd())
    try:
        module = import_module(name)
    except Exception as error:
        raise _load_error(name, error) from error
    return module, hashlib.sha256(read_bytes(module.__file__) if module.__file__ else b"").hexdigest()


def _append_to_sys_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _load_error(plugin: str, error: Exception) -> UserError:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    location = f"{frames[0].filename}:{frames[0].lineno}" if frames else plugin
    cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return UserError(f"{location}: the plugin cannot be loaded. {cause}")
