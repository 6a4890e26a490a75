"""Write a file whole or not at all, and read it only if it is whole."""

from __future__ import annotations

import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from bpext.errors import UsageError

_UNREADABLE = (
    zipfile.BadZipFile,
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    KeyError,
    ValueError,
)


def write(content: Any, file: Any) -> None:
    if not isinstance(file, str | os.PathLike):
        torch.save(content, file)
        return
    path = Path(file).resolve()
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as opened:
            torch.save(content, opened)
            opened.flush()
            os.fsync(opened.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(file: Any, map_location: Any) -> Any:
    """Load an archive of `torch.save`, whose checksums `torch.load` would not look at."""
    is_path = isinstance(file, str | os.PathLike)
    with open(file, "rb") if is_path else io.BytesIO(file.read()) as opened:
        try:
            with zipfile.ZipFile(opened) as archive:
                # A checksum is zero if `set_crc32_options` has turned them off.
                for member in (x for x in archive.infolist() if x.CRC):
                    with archive.open(member) as data:
                        while data.read(2**24):
                            pass
            opened.seek(0)
            return torch.load(opened, map_location, weights_only=True)
        except _UNREADABLE as error:
            raise UsageError(
                f"{file!r} is damaged, or holds no curvature operator. Write one with "
                f"`operator.save`. Reading it gave {type(error).__name__}: {str(error)[:300]}"
            ) from error
