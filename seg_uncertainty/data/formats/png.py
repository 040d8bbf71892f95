"""Encoding PNG files. Pillow and OpenCV take four times as long, most of it in zlib."""

import struct

import numpy as np
from isal import isal_zlib

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# PNG's colour types: by the number of channels, and for a palette.
_COLOR_TYPES, _PALETTED = {1: 0, 3: 2, 4: 6}, 3
# PNG's filter that stores each byte as its difference from the one above.
_UP = 2


def encode_png(pixels: np.ndarray, palette: np.ndarray | None = None) -> bytes:
    """Grey, RGB or RGBA pixels of 8 or 16 bits; or 8-bit indices into an `(N, 3)` or `(N, 4)` palette."""
    assert pixels.dtype.name in ("uint8", "uint16")
    height, width, channels = np.atleast_3d(pixels).shape
    color_type = _COLOR_TYPES[channels] if palette is None else _PALETTED
    chunks = {b"IHDR": struct.pack(">2I5B", width, height, 8 * pixels.itemsize, color_type, 0, 0, 0)}
    if palette is not None:
        chunks[b"PLTE"] = palette[:, :3].tobytes()
        if palette.shape[1] == 4:
            chunks[b"tRNS"] = palette[:, 3].tobytes()
    chunks[b"IDAT"] = isal_zlib.compress(_filtered_rows(pixels).data)
    chunks[b"IEND"] = b""
    return _SIGNATURE + b"".join(_chunk(kind, content) for kind, content in chunks.items())


def _filtered_rows(pixels: np.ndarray) -> np.ndarray:
    big_endian = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">"))
    rows = big_endian.reshape(len(pixels), -1).view(np.uint8)
    filtered = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = _UP
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    return filtered


def _chunk(kind: bytes, content: bytes) -> bytes:
    checksum = isal_zlib.crc32(content, isal_zlib.crc32(kind))
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)
