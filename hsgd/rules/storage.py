"""Where the levels' state lives: on the model's device, in host memory, or in mapped files."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

Place = str | os.PathLike[str]


class Storage:
    """Allocates the levels' state where the user's ``outer_storage`` says.

    ``place`` is ``"device"``, ``"host"``, or a folder for memory-mapped files.
    """

    def __init__(self, place: Place, model_device: torch.device) -> None:
        if not isinstance(place, str | os.PathLike):
            raise TypeError(f'outer_storage must be "device", "host" or a folder, got {place!r}')
        self._folder = None if place in ("device", "host") else Path(place)
        if self._folder is not None and not self._folder.is_dir():
            raise ValueError(
                f'outer_storage must be "device", "host" or an existing folder, got {str(place)!r}'
            )
        #: Rounds compute where their state is.
        self.device = model_device if place == "device" else torch.device("cpu")

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate zeros in this storage. They can be written to outside inference mode too."""
        count = math.prod(shape)
        with torch.inference_mode(False):
            if self._folder is None or not count:
                return torch.zeros(tuple(shape), dtype=dtype, device=self.device)
            return self._mapped(count, dtype).view(tuple(shape))

    def adopt(self, tensors: Sequence[Tensor]) -> None:
        """Move tensors made elsewhere, such as an outer optimizer's state, into mapped files.

        It does nothing unless the place is a folder.
        """
        if self._folder is None:
            return
        strays = [tensor for tensor in tensors if tensor.numel() and not tensor.is_shared()]
        for dtype in {tensor.dtype for tensor in strays}:  # one mapping for many: they are limited
            alike = [tensor for tensor in strays if tensor.dtype == dtype]
            sizes = [tensor.numel() for tensor in alike]
            for tensor, home in zip(
                alike, self.zeros([sum(sizes)], dtype).split(sizes), strict=True
            ):
                tensor.data = home.view(tensor.shape).copy_(tensor)

    def _mapped(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        try:
            # The name goes at once and the space with the mapping, so a crash leaves nothing.
            with tempfile.NamedTemporaryFile(prefix="hsgd-state-", dir=self._folder) as file:
                if hasattr(os, "posix_fallocate"):  # a full disk would otherwise be a bus error
                    os.posix_fallocate(file.fileno(), 0, size)
                return torch.from_file(file.name, True, count, dtype=dtype, device="cpu")
        except OSError as error:
            message = f"outer_storage: cannot keep {size:,} bytes in {self._folder}: {error}"
            raise OSError(error.errno, message) from error


HOST = Storage("host", torch.device("cpu"))
