"""Reading what a run wrote as a user's program would, and comparing it with what a release stored."""

import csv
import json
from contextlib import suppress
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
from PIL import Image

# Rounding in float32: a share of each value, and a smaller one of its map's largest.
RELATIVE, OF_LARGEST = 1e-4, 5e-6
# A result folder rounds its maps by this share.
STORED = 1e-3
# Where the samples agree, mutual information is rounding noise, and the error model takes its logarithm.
NOISE = 5e-3
# That noise also orders those pixels, up to a third of an example, in a ranking by variance or by mutual
# information. Both maps are compared pixel by pixel. In the others, rounding can only make or break a tie.
RANKINGS, TIE = {"variance": 0.05, "mutual_information": 0.2, "error_probability": NOISE}, 5e-4
IMAGE_FIGURES = ("pixels", "error_rate", "dice", "width", "height", "depth", "shift_x", "shift_y")


def assert_holds(found, promised, where):
    """Everything promised is there, to within rounding. Keys may be added."""
    if isinstance(promised, dict):
        for key, value in promised.items():
            assert key in found, f"{where} has lost {key}"
            assert_holds(found[key], value, f"{where}: {key}")
    elif isinstance(promised, list):
        assert len(found) == len(promised), where
        for pair in zip(found, promised, strict=True):
            assert_holds(*pair, where)
    elif isinstance(promised, float):
        assert found == pytest.approx(promised, **_leeway(where)), where
    else:
        assert found == promised, where


def _leeway(where):
    keys = where.split(": ")
    if keys[-2:] == ["risk_coverage", "risk"]:
        return {"abs": 1}  # one pixel moves a point of so short a curve; `aurc` is its area
    if "error_detection" in keys:
        return {"abs": RANKINGS.get(keys[keys.index("error_detection") + 1], TIE)}
    sums_errors = keys[-1] == "mean_error_probability"
    return {"rel": NOISE / 5 if sums_errors else RELATIVE, "abs": 1e-7}


def assert_same_binding(found, promised):
    """A calibration is bound to the same weights and the same sampling."""
    for key in ("weights", "dropout", "samples", "draws", "flips"):
        assert found[key] == promised[key], key


def stored_rounding(values):
    """The share by which a result folder has rounded a map. Releases before 0.3 did not."""
    return 0 if (values[~np.isnan(values)].view(np.uint32) % 2**14).any() else STORED


def assert_same_arrays(found, promised):
    assert promised
    for name, values in promised.items():
        assert (found[name].dtype, found[name].shape) == (values.dtype, values.shape), name
        if values.dtype == np.float32:
            relative = RELATIVE + (STORED + stored_rounding(values) if "maps/" in name else 0)
            least = OF_LARGEST * np.nanmax(np.abs(values))
            if "error_probability" in name:
                assert np.isclose(found[name], values, relative, least, equal_nan=True).mean() > 0.9, name
                least = NOISE
            np.testing.assert_allclose(found[name], values, rtol=relative, atol=least, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], values, err_msg=name)


def assert_same_table(new, old):
    """The same rows in the same order. Columns may be added."""
    assert_holds(read_table(new)[1], read_table(old)[1], old.name)


def assert_same_results(new, old):
    """The same labels, maps and measured figures. The order, the style and the estimates may have changed."""
    run, old_run = read_json(new / "run.json"), read_json(old / "run.json")
    assert_same_arrays(read_arrays(new), read_arrays(old))
    assert_same_image_figures(new, old)
    if (old / "metrics.json").exists():
        promised = {
            key: value for key, value in read_json(old / "metrics.json").items() if key != "estimates"
        }
        assert_holds(read_json(new / "metrics.json"), promised, "metrics.json")
    assert set(old_run["maps"]) <= set(run["maps"])
    lasting = ("format", "status", "classes", "void", "images", "failed", "checkpoint_sha256")
    assert_holds(run, {key: old_run[key] for key in lasting}, "run.json")


def assert_same_image_figures(new, old):
    found, promised = (
        {row["name"]: row for row in read_table(each / "images.csv")[1]} for each in (new, old)
    )
    assert found.keys() == promised.keys()
    for name, row in promised.items():
        lasting = [key for key in row if key.startswith("mean_") or key in IMAGE_FIGURES]
        assert_holds(found[name], {key: row[key] for key in lasting}, f"images.csv: {name}")


def assert_records_match_tables(results):
    """The records, however they were upgraded, have the order, figures and regions of the stored tables."""
    records = list(results.records())
    assert [record.name for record in records] == [row["name"] for row in results.images]
    for record, row in zip(records, results.images, strict=True):
        assert record.columns.row().items() <= row.items()
        listed = [each for each in (*results.regions, *results.label_errors) if each["name"] == record.name]
        found = [(each.pixels, results.classes.names[each.predicted]) for each in record.findings.values()]
        objects = {each["object"]: each for each in results.objects if each["name"] == record.name}
        listed += [objects[each.object] for each in record.objects]
        assert found == [(each["pixels"], each["class"]) for each in listed]
        assert results.labels(record.name).shape == record.shape


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_table(path):
    """Its header, and its rows with numbers as numbers."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        return rows.fieldnames, [{column: _value(cell) for column, cell in row.items()} for row in rows]


def _value(cell):
    for kind in (int, float):
        with suppress(ValueError):
            return kind(cell)
    return cell


def read_arrays(results):
    """Every label and map, with its palette or its place."""
    arrays = {}
    for path in (*results.glob("labels/*"), *results.glob("maps/*")):
        arrays |= {f"{path.relative_to(results)} {part}": np.asarray(values) for part, values in _parts(path)}
    return arrays


def _parts(path):
    if path.suffix == ".png":
        with Image.open(path) as labels:
            yield from {"values": labels, "palette": labels.getpalette()}.items()
    elif path.suffix == ".npz":
        with np.load(path) as maps:
            yield from maps.items()
    elif path.suffix == ".tif":
        with rasterio.open(path) as raster:
            yield "place", [raster.crs.to_epsg(), raster.nodata, *raster.transform]
            yield from zip(raster.descriptions, raster.read(), strict=True)
    else:
        volume = nibabel.load(path)
        yield from {"values": volume.dataobj, "place": volume.affine}.items()
