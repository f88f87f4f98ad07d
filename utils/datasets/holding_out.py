"""Validation images for the tasks that have none of their own."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set

HELD_OUT_SHARE = 0.15


def hold_out(unsplit: Iterable[Mapping[str, str]], trained: Set[str], validated: Set[str]) -> set[str]:
    """The images that no task trains on. An image is held out for every task or for none.

    They are chosen by a hash of each file's name, which holds when the dataset moves.

    Args:
        unsplit: for each task without a validation split, its images' names by their real paths.
        trained, validated: the real paths in the other tasks' splits.
    """
    held, decided = set(validated), set(trained | validated)
    for names in sorted(unsplit, key=len):  # A small task chooses first, or a large one might leave it none.
        by_hash = defaultdict(set)
        for path, name in names.items():
            by_hash[hashlib.sha256(os.fsencode(name)).digest()].add(path)
        ranked = [by_hash[key] for key in sorted(by_hash)]
        wanted = min(max(round(len(ranked) * HELD_OUT_SHARE), 1), len(ranked) - 1)
        present = sum(not paths.isdisjoint(held) for paths in ranked)
        free = [paths for paths in ranked if paths.isdisjoint(decided)]
        held.update(*(free or ranked * (not present))[: max(wanted - present, 0)])
        decided.update(names)
    return held
