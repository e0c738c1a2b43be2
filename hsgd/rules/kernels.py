"""Compiled forms of the integer codecs and of the 1-norm, which are several times as fast.

They are built for this very processor, once a process, where a C compiler is found. Each codec's
function returns whether it has done the work; if not, the caller uses torch's operators.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import operator
import subprocess
import tempfile
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import torch
from torch import Tensor, nn

from hsgd import _torch
from hsgd.schedule.numbers import BLOCK

#: For fewer values than this, building takes longer than it saves.
WORTH_BUILDING = 2**20
#: Two bits gain far more from their kernels, and so does whoever decodes the parts of many sites.
WORTH_BUILDING_FOR_MANY = WORTH_BUILDING // 16
_FLAGS = "-O3 -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math -shared -fPIC"
_SOURCES = "kernels.c", "two_bits.c"
_INT, _FLOAT, _POINTER = ctypes.c_int64, ctypes.c_float, ctypes.c_void_p
_library: ctypes.CDLL | None = None


@functools.cache
def build() -> bool:
    """Compile and load the C files, and return whether that worked. Only the first call tries."""
    global _library
    try:
        with tempfile.TemporaryDirectory(prefix="hsgd-") as folder:
            sources = [str(Path(__file__).with_name(name)) for name in _SOURCES]
            target = Path(folder, "kernels.so")
            command = ["cc", *_FLAGS.split(), *sources, "-o", str(target), "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=30)
            library = ctypes.CDLL(str(target))
    except (OSError, subprocess.SubprocessError) as error:
        logging.getLogger("hsgd").info(
            "codecs run on torch's operators, which is slower: %s", error
        )
        return False
    library.encode.argtypes = [_INT] * 2 + [_FLOAT] * 3 + [_POINTER] * 4
    library.total.argtypes = [_INT] * 3 + [_POINTER] * 3 + [_INT]
    library.encode_two_bits.argtypes = [_INT] * 2 + [_POINTER] * 3
    library.decode_two_bits.argtypes = [_INT] * 2 + [_POINTER] * 2
    library.one_norms.argtypes = [_INT] + [_POINTER] * 3
    _library = library
    return True


def encode(
    bits: int,
    reach: int,
    scales: tuple[float, float],
    residual: Tensor,
    wire: Tensor,
    values: Tensor | None,
    anchor: Tensor | None,
) -> bool:
    """Do the work of ``Integers.encode`` in C, or return false and change nothing."""
    if _library is None or not _fit(bits, [residual, values, anchor], [wire]):
        return False
    pointers = (None if t is None else t.data_ptr() for t in (residual, wire, values, anchor))
    _library.encode(bits, residual.numel() // BLOCK, reach, *scales, *pointers)
    return True


def total(
    bits: int, wires: Sequence[Tensor], shares: Sequence[float], out: Tensor, onto: bool
) -> bool:
    """Do the work of ``Integers.total`` in C, or return false and change nothing."""
    count = len(wires)
    if _library is None or count != len(shares) or not _fit(bits, [out], wires):
        return False
    rows = (_POINTER * count)(*(wire.data_ptr() for wire in wires))
    factors = (_FLOAT * count)(*shares)
    _library.total(bits, out.numel() // BLOCK, count, rows, factors, out.data_ptr(), onto)
    return True


def encode_two_bits(pieces: Tensor, signs: bytes, wire: Tensor) -> bool:
    """Encode pieces of one length into the rows of ``wire``, or return false and change nothing."""
    if _library is None or not _are_dense(pieces, wire):
        return False
    _library.encode_two_bits(*pieces.shape, pieces.data_ptr(), signs, wire.data_ptr())
    return True


def decode_two_bits(wire: Tensor, pieces: Tensor) -> bool:
    """Do the reverse of ``encode_two_bits``, or return false and change nothing."""
    if _library is None or not _are_dense(pieces, wire):
        return False
    _library.decode_two_bits(*pieces.shape, wire.data_ptr(), pieces.data_ptr())
    return True


def one_norms(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor's sum of magnitudes. Its last bits differ from torch's, so do not mix the two."""
    fit = [*map(_is_plain, tensors)]
    if not any(fit) or not build() or _library is None:
        return _torch.one_norms(tensors)
    dense, others = [*compress(tensors, fit)], [*compress(tensors, map(operator.not_, fit))]
    count, out = len(dense), torch.empty(len(dense), dtype=torch.float32, device="cpu")
    pointers = (_POINTER * count)(*(each.data_ptr() for each in dense))
    _library.one_norms(count, pointers, (_INT * count)(*map(Tensor.numel, dense)), out.data_ptr())
    ours, theirs = iter(out), iter(others and _torch.one_norms(others))
    return [next(ours if is_dense else theirs) for is_dense in fit]


def _is_plain(tensor: Tensor) -> bool:
    """A subclass may keep its values elsewhere than at its ``data_ptr``."""
    is_float = type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == torch.float32
    return is_float and tensor.is_cpu and tensor.is_contiguous()


def _are_dense(pieces: Tensor, wire: Tensor) -> bool:
    on_cpu = all(rows.is_cpu and rows.is_contiguous() for rows in (pieces, wire))
    return on_cpu and pieces.dtype == torch.float32 and len(pieces) == len(wire)


def _fit(bits: int, values: Sequence[Tensor | None], wires: Sequence[Tensor]) -> bool:
    """Return whether each tensor is one dense CPU row of the right length and dtype.

    The C code checks nothing itself.
    """
    given = [row for row in values if row is not None]
    blocks = given[0].shape[1] // BLOCK
    forms = [(row, torch.float32, blocks * BLOCK) for row in given]
    forms += [(wire, torch.uint8, blocks * (BLOCK * bits // 8 + 2)) for wire in wires]
    return all(
        row.is_cpu and row.dtype == dtype and row.shape == (1, size) and row.is_contiguous()
        for row, dtype, size in forms
    )
