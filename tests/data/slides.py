"""Writing small slides."""

import numpy as np
import tifffile

SECRET = "Jane Doe"
GLASS = 241


def halved(pixels, factor):
    """Means of whole blocks, as a scanner makes its levels."""
    height, width = (size // factor for size in pixels.shape[:2])
    blocks = pixels[: height * factor, : width * factor].reshape(height, factor, width, factor, -1)
    return blocks.mean(axis=(1, 3)).round().astype(pixels.dtype).reshape(height, width, *pixels.shape[2:])


def section(height=256, width=384, seed=0):
    """Glass, with tissue in its top left corner: red cells, then blue ones. And the mask of those two."""
    generator = np.random.default_rng(seed)
    pixels = generator.integers(GLASS - 2, GLASS + 3, (height, width, 3)).astype(np.uint8)
    mask = np.zeros((height, width), np.uint8)
    mask[16:80, 16:64], mask[16:80, 64:112] = 1, 2
    for label, color in ((1, (200, 60, 110)), (2, (70, 50, 170))):
        pixels[mask == label] = color + generator.integers(-30, 30, ((mask == label).sum(), 3))
    return pixels, mask


def write_svs(path, pixels, mpp=2.0, factors=(4,), compression="zlib"):
    """With a thumbnail, a label and a macro, as Aperio's scanners write them."""
    header = "Aperio Image Library v12\r\n"
    stated = f"|MPP = {mpp}" if mpp else ""
    tiled = {"tile": (64, 64), "compression": compression, "metadata": None}
    with tifffile.TiffWriter(path) as file:
        file.write(pixels, description=f"{header}|Filename = {SECRET}{stated}|User = x", **tiled)
        file.write(np.zeros_like(halved(pixels, 8)), description=header, metadata=None)
        for factor in factors:
            file.write(halved(pixels, factor), description=header, **tiled)
        for name, kind in (("label", 1), ("macro", 9)):
            black = np.zeros_like(halved(pixels, 16))
            file.write(black, subfiletype=kind, description=f"{header}{name} {SECRET}", metadata=None)
    return path


def write_pyramid(path, levels, mpp=None, ome=False, **options):
    """OME's levels hang below the first page. Otherwise they follow it, as libvips writes them."""
    options = {"tile": (32, 32), "compression": "zlib"} | options
    metadata = options.pop("metadata", {}) if ome else None
    if mpp and ome:
        metadata |= {
            f"PhysicalSize{a}{b}": value for a in "XY" for b, value in (("", mpp * 1000), ("Unit", "nm"))
        }
    elif mpp:
        options |= {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(path, ome=ome) as file:
        file.write(levels[0], subifds=len(levels) - 1 if ome else None, metadata=metadata, **options)
        for level in levels[1:]:
            file.write(level, subfiletype=1, metadata=None, **options)
    return path
