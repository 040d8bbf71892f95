import pytest
from PIL import Image

from seg_uncertainty.data.formats import open_image

WORLD = "2\n0\n0\n-2\n101\n199\n"
PLACED = "<PAMDataset><SRS>EPSG:32633</SRS><GeoTransform>100, 2, 0, 200, 0, -2</GeoTransform></PAMDataset>"
STATISTICS = '<PAMDataset><PAMRasterBand band="1"><Metadata/></PAMRasterBand></PAMDataset>'


def beside(folder, name, sidecar, text=None):
    Image.new("RGB", (12, 8)).save(folder / name)
    (folder / sidecar).write_text(text or (PLACED if sidecar.endswith("xml") else WORLD))
    return open_image(folder / name)


@pytest.mark.parametrize("names", ["a.tif a.tif.aux.xml", "a.tiff a.tiffw", "a.TIF a.TFW", "a.tif a.wld"])
def test_a_tiff_keeps_the_position_in_its_sidecar(tmp_path, names):
    pytest.importorskip("rasterio")
    with beside(tmp_path, *names.split()) as source:
        assert source.geometry.transform.to_gdal() == (100, 2, 0, 200, 0, -2)


@pytest.mark.parametrize(
    "names",
    ["a.png a.pgw", "a.png a.pngw", "a.jpeg a.jgw", "a.JPG a.JGW", "a.bmp a.wld", "a.png a.png.aux.xml"],
)
def test_so_does_a_picture(tmp_path, names):
    pytest.importorskip("rasterio")
    with beside(tmp_path, *names.split()) as source:
        assert (source.kind, source.read()[0].shape) == ("raster", (8, 12, 3))
        assert source.geometry.transform.to_gdal() == (100, 2, 0, 200, 0, -2)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_prj_file_gives_the_crs_and_so_the_areas(tmp_path, name):
    crs = pytest.importorskip("rasterio").CRS.from_epsg(32633)
    (tmp_path / "a.prj").write_text(crs.to_wkt(version="WKT1_ESRI"))
    with beside(tmp_path, name, "a.wld", "2\n0\n0\n-2\n500001\n4000001\n") as source:
        assert (source.geometry.crs.to_epsg(), source.unit, source.pixel_size(())) == (32633, "m²", 4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_sidecar_of_statistics_changes_nothing(tmp_path, name):
    source = beside(tmp_path, name, f"{name}.aux.xml", STATISTICS)
    assert source.kind == "picture"
