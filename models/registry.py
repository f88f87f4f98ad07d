"""Registries of what a cfg or a setting picks by name: built-in entries, and those that users register."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from difflib import get_close_matches
from functools import partial
from typing import Any, TypeVar

from models.errors import UserError, did_you_mean

T = TypeVar("T")
Thing = TypeVar("Thing")

REGISTRIES: dict[str, "Registry[Any]"] = {}
# The plugin whose code is running, if any.
LOADING: ContextVar[str] = ContextVar("loading", default="")


class Registry(Mapping[str, T]):
    """A mapping from names to one kind of extension. Names are in lower case, as a cfg is read.

    Attributes:
        what: the word for an entry, in messages and checkpoints.
        home: the module that makes this registry.
        added: for each of the users' entries, its plugin; empty if a program registered it itself.
    """

    def __init__(
        self,
        what: str,
        home: str,
        built_in: Mapping[str, T] | None = None,
        on_add: Callable[[str, T], None] = lambda name, entry: None,
    ) -> None:
        self.what, self.home, self._on_add = what, home, on_add
        self.added: dict[str, str] = {}
        self._entries = dict(built_in or {})
        REGISTRIES[what] = self

    def __getitem__(self, name: str) -> T:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def provide(self, name: str, entry: T) -> None:
        """Add a built-in entry."""
        if name in self.added:
            raise self._built_in_error(name)
        self._entries[name] = entry
        self._on_add(name, entry)

    def add(self, name: str, entry: T) -> None:
        """Add a user's entry. It may replace an earlier one, so that a notebook's cell can run twice."""
        name, plugin = name.lower(), LOADING.get()
        if name in self and name not in self.added:
            raise self._built_in_error(name)
        if plugin and self.added.get(name, "") not in ("", plugin):
            raise UserError(f"The {self.what} '{name}' is also registered by {self.added[name]}. Rename one.")
        self._entries[name], self.added[name] = entry, plugin
        self._on_add(name, entry)

    def decorator(self, name: str, make_entry: Callable[[Any], T] | None = None) -> Callable[[Thing], Thing]:
        """Return a decorator that adds what it decorates, or what `make_entry` makes of that."""
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise UserError(f'Register each {self.what} under a name of one word, such as "mine", not {name!r}.')

        def register(thing: Any) -> Any:
            self.add(name, make_entry(thing) if make_entry else thing)
            return thing

        return register

    def pick(self, name: str) -> T:
        """Return the entry of this name, or raise a `UserError` that suggests others."""
        if name.lower() not in self:
            hint = did_you_mean(name, self) or (f" There are: {', '.join(self)}." if self else "")
            raise UserError(f"There is no {self.what} '{name}'.{hint} --plugins FILE loads your own.")
        return self[name.lower()]

    def _built_in_error(self, name: str) -> UserError:
        return UserError(f"The {self.what} '{name}' is built in. Register yours under another name.")


def require_registered(needed: Mapping[str, Iterable[str]], source: object) -> None:
    """Refuse a file that needs unregistered extensions, naming them all. `needed` is keyed by `Registry.what`."""
    missing = [
        f"the {what} '{name}'"
        for what, names in needed.items()
        for name in names
        if name not in REGISTRIES.get(what, ())
    ]
    if missing:
        raise UserError(
            f"{source} needs {', '.join(missing)}, which no plugin has registered. "
            "Load the code with --plugins FILE, or in Python with multiyolo.load_plugins(FILE)."
        )


def check_overrides(extension: object, base: type, returns: Mapping[str, Any]) -> None:
    """Catch the slips in a user's subclass of `base` that would otherwise train silently or fail far from their cause.

    A method whose name nearly matches one that is not overridden is refused at once. The methods in `returns` are
    wrapped, so that each call must return that type.
    """
    kind, interface = type(extension), [name for name in dir(base) if not name.startswith("_")]
    inherited = [name for name in interface if getattr(kind, name) is getattr(base, name)]
    for name in dir(kind):
        is_new_method = not name.startswith("_") and name not in interface and callable(getattr(kind, name))
        if is_new_method and (meant := get_close_matches(name, inherited, n=1, cutoff=0.75)):
            raise UserError(f"{kind.__name__}.{name} is never called. Rename it `{meant[0]}`, or else `_{name}`.")
    for name, wanted in returns.items():
        setattr(extension, name, partial(_checked_call, getattr(extension, name), wanted))


def _checked_call(method: Any, wanted: type, *arguments: Any) -> Any:
    if not isinstance(result := method(*arguments), wanted):
        raise UserError(f"{method.__qualname__} must return {wanted.__name__}, not {type(result).__name__}.")
    return result
