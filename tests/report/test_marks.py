"""Marking images and regions, and the file that comes of it."""

import codecs
import shutil

import numpy as np
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.results.csv_files import write_csv
from seg_uncertainty.results.reader import Results
from tests.handoff.made_up import blocks, picture, results_of
from tests.report.browsing import IN_BROWSER, at, expect, press
from tests.report.pages import NAMES, write_results

pytestmark = IN_BROWSER


def assert_download_is(page, rows, folder, results):
    """Each row is a name, a file, a region, a mark and any pixels."""
    pictures = {record.name: record.picture for record in Results(results).records()}
    with page.expect_download() as started:
        page.locator(".download:visible").last.click()
    assert started.value.suggested_filename == "marks.csv"
    columns = ["name", "file", "region", "mark", "pixels"]
    cells = [dict(zip(columns, row, strict=False), picture=pictures[row[0]]) for row in rows]
    write_csv(expected := folder / "expected.csv", [*columns, "picture"], cells)
    assert started.value.path().read_bytes() == codecs.BOM_UTF8 + expected.read_bytes()


def test_marks_survive_a_reload_filter_the_gallery_and_download(page, report, tmp_path):
    page.goto(report.as_uri())
    page.locator(".thumb").first.click()
    press(page, "2", "1", "ArrowRight", "r", "2", "r", "3", "ArrowRight", "1", "1", "Escape")
    expect(page.locator("#viewer")).to_be_hidden()
    page.reload()
    for show, names in (("unmarked", NAMES[2:]), ("fine", NAMES[:1]), ("wrong label", NAMES[1:2])):
        page.select_option("#show", show)
        expect(page.locator(".thumb .name")).to_have_text(names)
    expect(page.locator("#regions .mark")).to_have_text(["fix", "wrong label"])
    results = Results(report.parent)
    files = ["0.png", "1.png"]
    [region], [error] = (
        [row for row in table if row["name"] == NAMES[1]] for table in (results.regions, results.label_errors)
    )
    second = NAMES[1], files[1]
    rows = [(NAMES[0], files[0], None, "fine"), (*second, region["region"], "fix", region["pixels"])]
    rows += [(*second, error["region"], "wrong label", error["pixels"])]
    assert_download_is(page, rows, tmp_path, report.parent)
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#clear")
    page.reload()
    expect(page.locator(".mark")).to_have_count(0)


def test_an_audit_opens_on_its_label_errors_and_select_follows_their_marks(page, tmp_path):
    folders = {part: tmp_path / part for part in ("images", "masks", "probabilities")}
    for folder in folders.values():
        folder.mkdir()
    for name, side in (("a", 20), ("b", 10), ("c", 0)):
        mask = np.zeros((40, 40), np.uint8)
        mask[10 : 10 + side, 10 : 10 + side] = 1
        for part in ("images", "masks"):
            Image.fromarray(mask).save(folders[part] / f"{name}.png")
        np.save(folders["probabilities"] / name, np.tile(np.float32([0.98, 0.01, 0.01]), (40, 40, 1)))
    results = su.audit(**folders, classes=["road", "car", "sky"], out=tmp_path / "out")
    page.goto((results.path / "report.html").as_uri())
    expect(page.locator("#order")).to_contain_text("Ranked by suspicion")
    expect(page.locator("#regions tbody td.text")).to_have_text(["road, but car in the mask"] * 2)
    page.locator(".thumb").first.click()
    expect(page.locator("#compare")).to_have_value("truth")
    page.mouse.move(*at(page, 0.5, 0.5))
    expect(page.locator("#pointed > span")).to_have_text(["Predicted road", "Mask car"])
    press(page, "1", "ArrowRight", "r", "3")
    expect(page.locator(".box.label-error.chosen")).to_have_count(2)
    with page.expect_download() as started:
        page.click("#viewer .download")
    chosen = su.select(results.path, count=2, marks=started.value.path(), out=tmp_path / "next")
    assert [row["name"] for row in chosen] == ["b", "c"]


def test_names_stay_text_in_the_file(page, tmp_path):
    names = ['=1+1,"a"', " @b", "'c", "＋d", "line\nbreak 😀", "caf\udce9"]
    page.goto(write_results(tmp_path, names, masks=False).as_uri())
    page.locator(".thumb").first.click()
    press(page, *["2", "ArrowRight"] * len(names))
    assert_download_is(
        page, [(name, f"{n}.png", None, "fix") for n, name in enumerate(names)], tmp_path, tmp_path / "out"
    )


def test_tabs_share_marks_and_folders_and_later_results_do_not(page, report, tmp_path):
    copy = shutil.copytree(report.parent, tmp_path / report.parent.name) / report.name
    other = page.context.new_page()
    for tab, name in ((page, "b 9"), (other, "b 10")):
        tab.goto(f"{copy.as_uri()}#image={name}")
        press(tab, "1")
        expect(page.locator("#viewer .download")).to_contain_text("Download")
    expect(page.locator("#viewer .download")).to_have_text("Download 2 marks")
    other.close()
    page.goto(report.as_uri())
    expect(page.locator("main .download")).to_be_disabled()
    write_results(tmp_path, identity={"checkpoint": "another"}, overwrite=True)
    page.goto(copy.as_uri())
    expect(page.locator("main .download")).to_be_disabled()


def test_a_browser_that_stores_nothing_says_so_and_still_downloads(page, report, tmp_path):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    page.goto(f"{report.as_uri()}#image=b 10")
    press(page, "1", "r", "2")
    expect(page.locator("#viewer .not-kept")).to_be_visible()
    image = "b 10", "0.png"
    size = next(row["pixels"] for row in Results(report.parent).regions if row["name"] == "b 10")
    assert_download_is(page, [(*image, None, "fine"), (*image, 1, "fix", size)], tmp_path, report.parent)


def test_marks_are_stored_without_names_and_stay_with_their_pictures(page, tmp_path):
    def results(seeds, **options):
        inputs = [(picture(tmp_path, name, blocks(seed)), 0.5) for name, seed in seeds.items()]
        return (results_of(tmp_path / "ward", inputs, **options).path / "report.html").as_uri()

    page.goto(results({"jane": 0, "john": 1}) + "#image=jane")
    press(page, "1", "ArrowRight", "2")
    expect(page.locator("#viewer .download")).to_have_text("Download 2 marks")
    stored = page.evaluate("JSON.stringify(localStorage)")
    assert "fine" in stored and not any(name in stored for name in ("jane", "john", "ward"))
    page.goto(results({"jane": 2, "john": 1}, overwrite=True))
    page.reload()
    expect(page.locator(".thumb:has(.mark) .name")).to_have_text(["john"])


def test_marks_that_were_stored_under_names_are_taken_over(page, report):
    page.goto(report.as_uri())
    store = """key => localStorage.setItem(
        `seg-uncertainty marks ${location.pathname} ${key}`, JSON.stringify([["b%2010", "fix"]]))"""
    page.evaluate(store, Results(report.parent).run_record.marks_key)
    page.reload()
    expect(page.locator(".thumb:has(.mark) .name")).to_have_text(["b 10"])
    assert "report.html" not in page.evaluate("JSON.stringify(localStorage)")
