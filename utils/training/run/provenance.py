"""What a run was started with: enough to tell why two runs differ."""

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

ROOT = Path(__file__).resolve().parents[2]


def describe_launch(command: str, data: Data, ranks: Ranks) -> dict[str, Any]:
    """Plain values, for run.json. Every rank must call it; the first one's is complete."""
    devices = [name for names in ranks.gather(list(map(_device_name, ranks.devices))) for name in names]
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
        "devices": devices,
        "plugins": dict(LOADED),
        "data": fingerprints(data),
    }


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return (
        f"cpu ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
        if device.type == "cpu"
        else str(device)
    )


def _commit_in(folder: Path) -> str | None:
    """It ends in -dirty if a tracked file has changed."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None


def _installed_commit() -> str | None:
    """pip notes it for a copy that was installed from a git URL."""
    copy = next(iter(metadata.distributions(name="multiyolo", path=[str(ROOT.parent)])), None)
    return json.loads((copy and copy.read_text("direct_url.json")) or "{}").get("vcs_info", {}).get("commit_id")
