"""The cached engines that TensorRT builds for a model, which takes it minutes."""

from contextlib import suppress
from pathlib import Path

from models.cache import Lease, entry_files, entry_path, file_digest, is_intact, seal, trim_cache
from models.errors import UserError


class Engines:
    """The `folder` of one ONNX file's engines, which is kept for as long as this object lives.

    TensorRT names an engine after the model's file, so each folder serves one file's contents under one set of
    `conditions`, such as the runtime's version and the precision. Damaged engines are deleted.
    """

    def __init__(self, model: Path, *conditions: object) -> None:
        self.folder = entry_path("engines", file_digest(model), *conditions)
        self._lease = Lease(self.folder)
        self._shapes: set[tuple[int, ...]] = set()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"{self.folder} cannot be made: {error.strerror}. Set MULTIYOLO_CACHE.") from error
        if not is_intact(self.folder):
            for file in entry_files(self.folder):
                with suppress(FileNotFoundError):
                    file.unlink()

    def note_run(self, shape: tuple[int, ...]) -> None:
        """Seal the engines after the first run with an input of this shape, which may have built one."""
        if shape not in self._shapes:
            self._shapes.add(shape)
            seal(self.folder)
            trim_cache()
