"""Named arrays in an ``.npz``: written whole or not at all, and read only if undamaged."""

import io
import math
import os
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

File: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes] | IO[bytes]
Arrays: TypeAlias = dict[str, np.ndarray]

DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)
"""What ``zipfile`` and NumPy raise for bytes that they cannot read."""

# mvjax does not compress, but opens what another tool has, if it stays within these.
_MAX_INFLATION = 4
_ALLOWANCE = 2**24


class NotAloneError(Exception):
    """An archive begins neither where its file does, nor where the file's reader stands."""


def write(file: File, arrays: Arrays) -> None:
    """Write to an open file, or replace the file that a path leads to and keep its mode."""
    if not isinstance(file, str | bytes | os.PathLike):
        np.savez(file, **arrays)  # type: ignore[arg-type]
        return
    path = Path(os.fsdecode(file)).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mvjax.") as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as opened:
            write(opened, arrays)
            opened.flush()
            os.fsync(opened.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def read(file: IO[bytes]) -> Arrays:
    """Every array in ``file``, in memory proportional to its size. Raises one of ``DAMAGE``."""
    file = file if file.seekable() else io.BytesIO(file.read())
    position, size = file.tell(), file.seek(0, os.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if sum(member.file_size for member in members) > _MAX_INFLATION * size + _ALLOWANCE:
            raise ValueError("its members claim to be far larger than the file")
        if any(member.compress_size > size for member in members):
            raise ValueError("a member runs past the end of the file")
        arrays = {m.filename.removesuffix(".npy"): _array(_content(archive, m)) for m in members}
    if min((member.header_offset for member in members), default=0) not in (0, position):
        raise NotAloneError
    return arrays


def _content(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """A member's bytes. ``zipfile`` compares the checksum on reaching their end."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("a member is compressed by a method that sets no bound on its size")
    with archive.open(member) as opened:
        return opened.read(member.file_size + 1)


def _array(content: bytes) -> np.ndarray:
    """The array in a ``.npy``, whose declared shape must account for exactly its bytes."""
    npy, stream = np.lib.format, io.BytesIO(content)
    is_short = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(stream)
    n_bytes = len(content) - stream.tell()
    extent = math.prod(abs(length) or 1 for length in shape)  # bounds an empty array's other axes
    if math.prod(shape) * dtype.itemsize != n_bytes or extent > n_bytes + _ALLOWANCE:
        raise ValueError(f"an array of shape {shape} has {n_bytes} bytes")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
