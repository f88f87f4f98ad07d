"""The class names that a dataset gives to its ids."""

from collections.abc import Iterable

from utils.plain_yaml import YamlMap

MAX_CLASS_ID = 99_999


def parse_names(entries: YamlMap, key: str = "names") -> list[str] | None:
    """The class names by id, from a list or from a map of id to name. An id that the map skips has an empty name.

    None if the entries have no names under this key.
    """
    written = entries.get(key)
    if not written:
        return None
    names = list(written.values()) if isinstance(written, dict) else written
    if not isinstance(names, list) or not all(isinstance(name, str | int) and str(name).strip() for name in names):
        raise entries.error(key, f"`{key}` must be a list of class names, such as [cat, dog].")
    ids = written if isinstance(written, dict) else map(str, range(len(names)))
    by_id: dict[int, str] = {}
    for text, name in zip(ids, names, strict=True):
        if not (text.isdecimal() and len(text) < 10 and int(text) <= MAX_CLASS_ID):
            raise entries.error(key, f"an id in `{key}` is a whole number from 0 to {MAX_CLASS_ID}, not '{text[:40]}'.")
        if int(text) in by_id:
            raise entries.error(key, f"id {int(text)} stands twice in `{key}`; keep one.")
        by_id[int(text)] = str(name).strip()
    return [by_id.get(class_id, "") for class_id in range(max(by_id) + 1)]


def without_gaps(id_names: Iterable[str] | None) -> list[str] | None:
    """The classes among names by id, in order of id. None if there are none."""
    return list(filter(None, id_names or ())) or None
