import json
import re
import shutil

import pytest
import torch

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.metrics.suite import MetricSuite
from seg_uncertainty.pipeline.inspection import Inspection, write_page
from seg_uncertainty.report.privacy import PathHider
from tests.report.pages import CLASSES, MARKUP, fields, write_results


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write_results(tmp_path_factory.mktemp("page"), failed=[{"file": MARKUP, "error": MARKUP}])


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written.parent, tmp_path / "out")


def test_the_page_starts_with_one_figure_and_holds_no_markup_of_the_user(written):
    page, metrics = written.read_text(encoding="utf-8"), written.with_name("metrics.json").read_text()
    assert f"<h1>mIoU <strong>{json.loads(metrics)['miou']:.3f}</strong></h1>" in page
    assert "<img src=x" not in page
    assert page.count("</script>") == page.count("<script") == 2


def test_the_same_results_give_the_same_page_in_another_place(written, folder):
    assert write_page(folder, Inspection()).read_bytes() == written.read_bytes()


@pytest.mark.parametrize(("shift", "plots"), [(0, 1), (1, 1), (-9, 0)])
def test_undefined_figures_leave_their_plots_out(folder, shift, plots):
    prediction, suite = fields(0.1)[0], MetricSuite(3)
    suite.update(prediction, torch.clamp_min(prediction.labels + shift, -1), prediction.probs)
    (folder / "metrics.json").write_text(json.dumps(suite.compute(CLASSES)))
    page = write_page(folder, Inspection()).read_text(encoding="utf-8")
    assert page.count('class="plot"') == plots
    assert ">None<" not in page


def test_a_name_that_is_not_utf8_links_to_its_own_bytes(folder):
    index = folder / "records.jsonl"
    index.write_text(index.read_text().replace("b 10", r"caf\udce9"))
    assert '"caf%E9"' in write_page(folder, Inspection()).read_text(encoding="utf-8")


@pytest.mark.parametrize("content", ['{"images": 3, "pix', "[1]", '{"images": 3}'])
def test_damaged_metrics_are_named_and_the_old_page_is_kept(written, folder, content):
    (folder / "metrics.json").write_text(content)
    with pytest.raises(InputError, match=r"metrics\.json is damaged"):
        write_page(folder, Inspection())
    assert (folder / "report.html").read_bytes() == written.read_bytes()


def test_the_confusion_matrix_shows_each_true_classs_shares(written):
    table = written.read_text(encoding="utf-8").partition('id="confusion"')[2].partition("</table>")[0]
    road = re.search(r"<tr><td>road</td>(.*?)</tr>", table, re.S)[1]
    # Of each image's 4,800 pixels, 160 are sky and 9 void; 30 in all are the second class.
    # The 240 doubtful pixels of each are road, and are taken for that class.
    share = 3 * 240 / (3 * (4800 - 160 - 9) - 30)
    assert re.findall(r">([^<]*)</td>", road) == [f"{1 - share:.1%}", f"{share:.1%}", ""]


def test_no_absolute_path_is_in_the_page_or_its_previews(tmp_path):
    home = tmp_path / "Jane Doe 1961"
    (home / "study").mkdir(parents=True)
    broken = home / "study" / "broken scan.png"
    failed = [{"file": str(broken), "error": f"{broken} links to /mnt/ward7/x.png, and to C:\\ward7\\y.png"}]
    page = write_results(home / "study", failed=failed)
    assert "broken scan.png links to x.png, and to y.png" in page.read_text("utf-8")
    for file in (page, *page.parent.glob("previews/**/*.*")):
        for private in (b"Jane", b"Doe", b"ward7", tmp_path.name.encode()):
            assert private not in file.read_bytes(), file


@pytest.mark.parametrize(
    "text", ["images/a/b.png", "../a/b.png", "https://host.org/a/b", "1 / 2", "a (b)/c/d"]
)
def test_other_text_with_slashes_stays(text):
    assert PathHider(["/a/b/c"])(text) == text
