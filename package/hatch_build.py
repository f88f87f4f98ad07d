"""Builds the wheel with everything under `multiyolo/`, so that `models` and `utils` collide with nobody's own."""

from pathlib import Path
from runpy import run_path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

CONTENTS = ("models/**/*.py", "utils/**/*.py", "models/**/*.pyi", "utils/**/*.pyi", "utils/**/templates/*", "cfg/*.cfg")


class Requirements(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        lines = Path(self.root, "requirements.txt").read_text().splitlines()
        # The headless build loads on any machine, and an installed copy has no Makefile to fall back to it.
        needed = (line.replace("opencv-python", "opencv-python-headless") for line in lines)
        metadata["dependencies"] = [line for line in needed if line and not line.startswith("#")]


class Prefix(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._staging, root = TemporaryDirectory(), Path(self.root)
        if version == "editable":  # It only puts the checkout on the path.
            return
        checkout = run_path(str(root / "multiyolo/_checkout.py"))
        files = {path: path.relative_to(root) for pattern in CONTENTS for path in root.glob(pattern)}
        files |= {path: Path(path.name) for path in root.glob("multiyolo/__*.py*")}
        files |= {root / script: Path(f"{name}.py") for name, script in checkout["SCRIPTS"].items()}
        for source, name in files.items():
            target = Path(self._staging.name, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(checkout["prefixed"](source.read_text("utf-8")), "utf-8")
            build_data["force_include"][str(target)] = f"multiyolo/{name.as_posix()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()
