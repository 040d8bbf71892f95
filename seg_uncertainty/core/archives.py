"""NumPy's .npz archives, with ISA-L's deflate, which is several times as fast as zlib's."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from seg_uncertainty.core.atomic import atomic_path

_HEADERLESS = -15  # zlib's `wbits` for the stream inside a zip file
_SMALL = 1024  # bytes, for which starting a compressor takes longer than writing them


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], *, compressed: bool = True) -> None:
    """As `numpy.savez_compressed`, and the file appears whole or not at all."""
    with atomic_path(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, values in arrays.items():
            deflated = compressed and values.nbytes > _SMALL
            archive.compression = zipfile.ZIP_DEFLATED if deflated else zipfile.ZIP_STORED
            member: Any = archive.open(f"{name}.npy", "w", force_zip64=True)
            with member:
                if deflated:
                    # zipfile has no public way to choose the compressor.
                    member._compressor = isal_zlib.compressobj(wbits=_HEADERLESS)  # noqa: SLF001
                np.lib.format.write_array(member, values, allow_pickle=False)


def read_array(path: Path, name: str) -> np.ndarray:
    """As `numpy.load(path)[name]`. It never loads a pickle."""
    with zipfile.ZipFile(path) as archive:
        member: Any = archive.open(f"{name}.npy")
        with member:
            if archive.getinfo(member.name).compress_type == zipfile.ZIP_DEFLATED:
                member._decompressor = isal_zlib.decompressobj(_HEADERLESS)  # noqa: SLF001
            try:
                return np.lib.format.read_array(member, allow_pickle=False)
            except isal_zlib.error as error:  # type: ignore[misc]
                raise zipfile.BadZipFile(str(error)) from error
