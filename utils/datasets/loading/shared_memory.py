"""Sending batches from a loading worker to its rank without /dev/shm, on Linux.

torch sends tensors through /dev/shm, of which Docker gives 64 MB. A batch that does not fit there is dropped, and the
rank waits for it for ever. Anonymous files are as fast, and only the memory limits them.
"""

import ctypes
import mmap
import multiprocessing
import os
import pickle
from collections.abc import Sequence
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch

from models.errors import UserError


class SharedBatch:
    """A named tuple that starts with uint8 images, in an anonymous file. It is unpickled once, as that tuple."""

    def __init__(self, batch: Sequence[Any]) -> None:
        images, *rest = batch
        with open(_anonymous_file(), "wb") as file:
            file.write(images.numpy())
            pickle.dump((type(batch), images.shape, rest), file)
            self._arguments = DupFd(file.fileno()), images.numel()

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._arguments


def share_batches(batches: Sequence[Sequence[Any]]) -> list[SharedBatch]:
    return [SharedBatch(batch) for batch in batches]


def require_room_for_locks() -> None:
    """Raise a UserError if /dev/shm cannot even hold the locks of the workers' queues, which take a page each."""
    try:
        multiprocessing.get_context("fork").Lock()
    except OSError as error:
        raise UserError(
            f"The workers that load images cannot make their locks in /dev/shm: {error.strerror}. "
            "Make room there, or use --workers 0."
        ) from error


def _receive(descriptor: Any, image_bytes: int) -> Any:
    """Rebuild a batch from its file. The images are mapped, not copied."""
    with open(descriptor.detach(), "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    batch_type, shape, rest = pickle.loads(memory[image_bytes:])
    images = np.frombuffer(memory, np.uint8, image_bytes).reshape(shape)
    return batch_type(torch.from_numpy(images), *rest)


def _anonymous_file() -> int:
    """Return the descriptor of a new file in memory. conda's builds of Python lack `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"batch", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
