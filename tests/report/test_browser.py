"""The page, opened from disk in headless Chromium: its gallery and its viewer."""

import shutil

import pytest

from seg_uncertainty.pipeline.inspection import Inspection, write_page
from tests.report.browsing import IN_BROWSER, assert_in_sight, assert_pictures_load, at, expect, press
from tests.report.pages import CLASSES, DOUBTFUL, MARKUP, MISLABELLED, NAMES, SHAPE, multiply, write_results

pytestmark = IN_BROWSER


def test_the_page_shows_its_evidence_and_names_as_text(page, report):
    page.goto(report.as_uri())
    expect(page.locator("#evidence h3").first).to_contain_text("finds errors best, and it beats one pass")
    expect(page.locator(".thumb .name")).to_have_text(NAMES)
    expect(page.locator("#classes table:not(#confusion) td:first-child")).to_have_text(list(CLASSES.names))
    expect(page.locator("#failed td")).to_have_text([MARKUP, "cut off"])
    expect(page.locator("#detection tbody tr")).to_have_count(5)
    expect(page.locator(".plot")).to_have_count(2)
    expect(page.locator(".thumb:has(.badge) .name")).to_have_text(NAMES[2:])
    assert_pictures_load(page)
    assert page.title() == "out · uncertainty report"
    for link in page.locator("main a:not([href^='#'])").all():
        assert report.with_name(link.get_attribute("href")).is_file()


def test_the_gallery_sorts_and_filters_and_the_viewer_follows_it(page, report):
    page.goto(report.as_uri())
    names = page.locator(".thumb .name")
    page.select_option("#sort", "error_rate")
    expect(names).to_have_text(NAMES[::-1])
    page.click("#direction")
    expect(names).to_have_text(NAMES)
    page.select_option("#sort", "mean_confidence")
    expect(page.locator("#order")).to_contain_text("lowest first")
    page.select_option("#sort", "name")
    page.fill("#filter", "B 9")
    expect(names).to_have_text(["b 9"])
    page.fill("#filter", "")
    expect(names).to_have_text(["b 9", "b 10", NAMES[1]])
    names.first.click()
    for key, name in (("ArrowLeft", "b 9"), ("ArrowRight", "b 10"), ("ArrowRight", NAMES[1])):
        press(page, key)
        expect(page.locator("#name")).to_have_text(name)
    page.reload()
    expect(page.locator("#name")).to_have_text(NAMES[1])
    assert_pictures_load(page)
    press(page, "Escape")
    expect(page.locator("#viewer")).to_be_hidden()


def test_the_viewer_changes_maps_opacity_and_zoom(page, report):
    page.goto(report.as_uri())
    page.locator(".thumb").first.click()
    layers, sheet = page.locator(".layer"), page.locator("#map-pane .sheet")
    expect(page.locator("#legend li")).to_have_text([*CLASSES.names, "void (left clear)"])
    for name, other in (("entropy", "truth"), ("mutual_information", "errors"), ("confidence", "image")):
        press(page, "ArrowDown", "c")
        assert [layer.get_attribute("src").split("/")[1] for layer in layers.all()] == [name, other]
        expect(page.locator("#scale")).to_have_attribute("src", f"previews/scales/{name}.png")
        assert_pictures_load(page)
    page.select_option("#map", "variance")
    expect(layers.first).to_have_attribute("src", "previews/variance/b%2010.jpg")
    page.fill("#opacity", "30")
    press(page, "]")
    expect(layers.first).to_have_css("opacity", "0.4")

    fitted = sheet.bounding_box()
    assert fitted["width"] / fitted["height"] == pytest.approx(SHAPE[1] / SHAPE[0], abs=0.01)
    press(page, "+", "+")
    zoomed = sheet.bounding_box()
    assert zoomed["width"] == pytest.approx(2.25 * fitted["width"], abs=1)
    page.hover("#compare-pane")
    page.mouse.down()
    pane = page.locator("#compare-pane").bounding_box()
    page.mouse.move(pane["x"] + pane["width"] / 2 + 40, pane["y"] + pane["height"] / 2)
    page.mouse.up()
    assert sheet.bounding_box()["x"] == pytest.approx(zoomed["x"] + 40, abs=1)
    page.mouse.wheel(0, 2000)
    expect(page.locator("#zoom")).to_have_text("100%")
    assert sheet.bounding_box() == fitted


@pytest.mark.parametrize(
    ("table", "window", "classes"),
    [
        ("#top-regions", DOUBTFUL, CLASSES[1]),
        ("#top-label-errors", MISLABELLED, f"road, but {CLASSES[2]} in the mask"),
    ],
)
def test_a_listed_region_opens_zoomed_on_its_box(page, report, table, window, classes):
    page.goto(report.as_uri())
    expect(page.locator(f"{table} td.text").first).to_have_text(classes)
    page.locator(f"{table} button").first.click()
    sheet, box = (page.locator(f"#map-pane {part}").bounding_box() for part in (".sheet", ".box.chosen"))
    pane = page.locator("#map-pane").bounding_box()
    assert sheet["width"] > pane["width"]
    for start, side, size, expected in zip("yx", ("height", "width"), SHAPE, window, strict=True):
        edges = [(at - sheet[start]) / sheet[side] * size for at in (box[start], box[start] + box[side])]
        assert edges == pytest.approx([expected.start, expected.stop], abs=1.1)
        assert pane[start] <= box[start] <= pane[start] + pane[side] - box[side]


def test_the_filter_takes_a_files_name_and_the_note_follows_the_order(page, report):
    page.goto(report.as_uri())
    for text, found in (("2.PNG", NAMES[2:]), (str(report.parents[1] / "0.png"), NAMES[:1]), ("b#c", [])):
        page.fill("#filter", text)
        expect(page.locator(".thumb .name")).to_have_text(found)
    expect(page.locator("#order")).to_have_text("Ranked by mean variance, most uncertain first.")
    page.select_option("#sort", "error_rate")
    expect(page.locator("#order")).to_have_text("Sorted by error rate, highest first.")
    page.click("#direction")
    expect(page.locator("#order")).to_have_text("Sorted by error rate, lowest first.")


def test_the_keyboard_pans_and_the_focus_comes_back(page, report):
    page.goto(report.as_uri())
    page.locator(".thumb").first.press("Enter")
    press(page, "+", "+", "+")
    x, y = at(page, 0, 0)
    page.focus("#map")
    press(page, "Shift+ArrowRight", "Shift+ArrowUp")
    assert at(page, 0, 0) == pytest.approx((x - 80, y + 80), abs=1)
    press(page, "?", "Escape", "ArrowRight")
    expect(page.locator("#name")).to_have_text(NAMES[1])
    press(page, "Escape")
    expect(page.locator(".thumb").nth(1)).to_be_focused()
    page.locator("#top-label-errors button").first.press("Enter")
    press(page, "ArrowRight")
    expect(page.locator("#target")).to_have_text("Mark region 2")
    page.click("#close")
    expect(page.locator("#top-label-errors button").nth(1)).to_be_focused()


def test_the_focus_stays_in_the_side_list_and_a_mark_goes_to_the_entry_that_has_it(page, report):
    page.goto(report.as_uri() + "#image=b 10")
    page.focus("#whole button")
    press(page, "Tab", "2")
    expect(page.locator("#own [data-kind=doubtful] button:focus .mark")).to_have_text("fix")
    press(page, "r")
    expect(page.locator("#own [data-kind=label-error] button")).to_be_focused()
    press(page, "ArrowRight")
    expect(page.locator("#whole button")).to_be_focused()
    press(page, "Escape")
    page.once("dialog", lambda dialog: dialog.accept())
    page.press("#clear", "Enter")
    expect(page.locator(".mark")).to_have_count(0)
    expect(page.locator("#clear")).to_be_focused()


def test_a_double_click_on_a_region_keeps_its_zoom(page, report):
    page.goto(report.as_uri())
    page.locator("#top-regions button").first.click()
    framed = page.inner_text("#zoom")
    assert framed != "100%"
    press(page, "Escape")
    for double_click in (
        page.locator("#top-regions td.text").first.dblclick,
        page.locator("#own [data-kind=doubtful] button").dblclick,
        lambda: page.mouse.dblclick(*at(page, 0.75, 0.25)),
    ):
        double_click()
        expect(page.locator("#zoom")).to_have_text(framed)
        press(page, "0")
    press(page, "r")
    page.mouse.dblclick(*at(page, 0.05, 0.95, "#map-pane"))
    expect(page.locator("#zoom")).to_have_text("100%")


def test_the_classes_under_the_pointer_are_named_and_outlined(page, report):
    page.goto(report.as_uri() + "#image=b 10")
    for place, predicted, labelled in (
        ((0.75, 0.25), CLASSES[1], "road"),
        ((0.2, 0.75), "road", CLASSES[2]),
        ((0.02, 0.02), "road", "void"),
    ):
        page.mouse.move(*at(page, *place))
        expect(page.locator("#pointed > span")).to_have_text([f"Predicted {predicted}", f"Mask {labelled}"])
    press(page, "o")
    rows, columns = DOUBTFUL
    corner = at(page, columns.start / SHAPE[1], rows.start / SHAPE[0])
    assert at(page, 0, 0, "#map-pane path") == pytest.approx(corner, abs=3)


def test_the_verdict_explains_its_measures_before_it_uses_them(page, report):
    page.goto(report.as_uri())
    text = page.text_content("main")
    assert text.index("AP") == text.index("AP is the share")
    assert text.index("AUROC") == text.index("AUROC is the chance")


def test_a_small_laptop_shows_the_whole_viewer(page, report, tmp_path):
    multiply(folder := shutil.copytree(report.parent, tmp_path / "full"), 1)
    page.goto(write_page(folder, Inspection()).as_uri())
    assert_in_sight(page, ".thumb img")
    page.click(".thumb")
    expect(page.locator("#own button")).to_have_count(21)
    press(page, "Shift+R")
    assert_in_sight(
        page, "#own button", "#viewer .download", "#figures dd", "#compare-pane", "#legend li", "#close"
    )


def test_a_run_without_masks(page, tmp_path):
    page.goto(write_results(tmp_path, ["plain"], masks=False).as_uri())
    expect(page.locator("h1")).to_contain_text("not known yet")
    expect(page.locator("#evidence, #top-label-errors, #failed")).to_have_count(0)
    page.click(".thumb")
    expect(page.locator("#compare option")).to_have_count(2)
    assert_pictures_load(page)


def test_a_run_in_which_every_file_failed(page, tmp_path):
    page.goto(write_results(tmp_path, [], failed=[{"file": "a.png", "error": "cut off"}]).as_uri())
    expect(page.locator("h1")).to_contain_text("No image was finished")
    expect(page.locator("#failed td")).to_have_text(["a.png", "cut off"])


def test_five_thousand_images_make_only_one_page_of_cards(page, report, tmp_path):
    folder = shutil.copytree(report.parent, tmp_path / "many")
    multiply(folder, 5000)
    many = write_page(folder, Inspection())
    assert many.stat().st_size < 5000 * (2000 + len(str(tmp_path)))  # each image has its path
    page.goto(many.as_uri())
    page.select_option("#sort", "error_rate")
    page.click("#page-on")
    expect(page.locator("#showing")).to_have_text("25–48 of 5,000")
    expect(page.locator(".thumb .rank").first).to_have_text("4976")
    assert page.evaluate("document.querySelectorAll('*').length") < 2500
    page.locator(".thumb").last.click()
    press(page, "ArrowRight", "Escape")
    expect(page.locator("#showing")).to_have_text("49–72 of 5,000")
    expect(page.locator(".thumb").first).to_be_focused()
