"""Recording what a run was started with, in enough detail to tell why two runs differ."""

import json
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL
import torch

from models.plugins import LOADED
from models.version import VERSION
from utils.datasets.index.fingerprint import fingerprints
from utils.datasets.records import Data
from utils.training.distributed.ranks import Ranks

ROOT = Path(__file__).resolve().parents[3]


def describe_launch(command: str, data: Data, ranks: Ranks) -> dict[str, Any]:
    """Return the command, commits, versions, devices, plugins and data fingerprints, as plain values for run.json.

    Every rank must call it. All but the first get an empty dict.
    """
    names_by_rank = ranks.gather([_device_name(device) for device in ranks.devices])
    if not ranks.is_first:
        return {}
    versions = {"multiyolo": VERSION, "python": platform.python_version(), "cuda": torch.version.cuda}
    versions |= {module.__name__: str(module.__version__) for module in (torch, np, cv2, PIL)}
    return {
        "command": command,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": _commit_in(ROOT) if (ROOT / ".git").exists() else _installed_commit(),
        "working_folder": {"path": str(Path.cwd()), "commit": _commit_in(Path.cwd())},
        "versions": versions,
        "platform": platform.platform(),
        "devices": [name for names in names_by_rank for name in names],
        "plugins": dict(LOADED),
        "data": fingerprints(data),
    }


def first_launch(folder: Path) -> tuple[str, str] | None:
    """Return the command and time that started the run in a folder, from its run.json. None if it has no such file."""
    try:
        record = json.loads((folder / "run.json").read_bytes())
        return record["command"], record["started"]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type == "cpu":
        return f"cpu ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    return str(device)


def _commit_in(folder: Path) -> str | None:
    """Return the git commit of a folder, ending in -dirty if a tracked file has changed, or None."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None


def _installed_commit() -> str | None:
    """Return the commit that pip recorded, if this copy was installed from a git URL."""
    installed = next(iter(metadata.distributions(name="multiyolo", path=[str(ROOT.parent)])), None)
    record = installed.read_text("direct_url.json") if installed else None
    return json.loads(record or "{}").get("vcs_info", {}).get("commit_id")
