"""Back, Forward, a reload and a bookmark."""

import pytest

from tests.report.browsing import IN_BROWSER, expect, press
from tests.report.pages import MARKUP, NAMES, write_results

pytestmark = IN_BROWSER


@pytest.fixture(scope="module")
def thirty(tmp_path_factory):
    return write_results(tmp_path_factory.mktemp("thirty"), [f"n{index}" for index in range(30)], masks=False)


def test_back_returns_to_the_gallery_where_it_was_and_forward_to_the_image(page, thirty):
    page.goto(thirty.as_uri())
    page.select_option("#sort", "name")
    page.click("#direction")
    page.click("#page-on")
    expect(page.locator("#page-on")).to_be_disabled()
    expect(page.locator("#page-on")).to_be_focused()
    page.click("nav a[href='#images']")
    scrolled = page.evaluate("scrollY")
    page.locator(".thumb").nth(1).click()
    press(page, "ArrowRight", "ArrowRight")
    page.go_back()
    expect(page.locator("#viewer")).to_be_hidden()
    expect(page.locator(".thumb .name")).to_have_text([f"n{index}" for index in range(5, -1, -1)])
    expect(page.locator(".thumb").nth(3)).to_be_focused()
    assert page.evaluate("scrollY") == scrolled > 0
    page.go_forward()
    expect(page.locator("#place")).to_have_text("28 of 30")
    # Closing is a step back too, however often it is asked for.
    press(page, "Escape", "Escape")
    expect(page.locator("#viewer")).to_be_hidden()
    page.go_back()
    assert page.url == "about:blank"


def test_the_gallery_follows_its_controls_after_leaving_and_after_a_reload(page, thirty):
    page.goto(thirty.as_uri())
    page.select_option("#sort", "name")
    page.click("#direction")
    page.fill("#filter", "9")
    page.goto("about:blank")
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(page.locator(".thumb .name")).to_have_text(["n29", "n19", "n9"])
        expect(page.locator("#filter")).to_have_value("9")
        expect(page.locator("#sort")).to_have_value("name")
        expect(page.locator("#direction")).to_contain_text("Descending")


def test_a_reload_keeps_the_viewer_as_it_was(page, report):
    page.goto(report.as_uri())
    page.locator("#top-label-errors button").first.click()
    press(page, "ArrowRight", "ArrowDown", "c", "]", "b")
    state = (
        "[...document.querySelectorAll('#viewer :is(select, input)')].map(each => [each.value, each.checked])"
    )
    before = page.evaluate(state), page.inner_text("#top"), page.inner_text("#zoom")
    page.reload()
    assert (page.evaluate(state), page.inner_text("#top"), page.inner_text("#zoom")) == before


def test_a_reload_keeps_the_queue_of_a_filter_by_marks(page, report):
    page.goto(f"{report.as_uri()}#image=b 10")
    press(page, "1", "Escape")
    page.select_option("#show", "unmarked")
    page.locator(".thumb").first.click()
    press(page, "2", "ArrowRight", "2")
    page.reload()
    expect(page.locator("#place")).to_have_text("2 of 2")


def test_an_address_is_followed_while_the_filter_has_the_cursor(page, report):
    page.goto(report.as_uri())
    page.locator("#filter").press_sequentially("sub")
    page.goto(f"{report.as_uri()}#image=b%209&filter=b+")
    expect(page.locator("#name")).to_have_text("b 9")
    assert "image=b%209" in page.url


def test_an_unknown_image_is_named_and_a_bookmark_closes_into_the_gallery(page, report):
    page.goto(f"{report.as_uri()}#image={MARKUP}%&sort=none&page=9&opacity=x")
    expect(page.locator("#unknown-image")).to_have_text(f"This folder has no image named “{MARKUP}%”.")
    expect(page.locator(".thumb .name")).to_have_text(NAMES)
    page.goto(f"{report.as_uri()}#image=b%209&region=99&slice=4&map=none")
    expect(page.locator("#name")).to_have_text("b 9")
    press(page, "Escape")
    expect(page.locator(".thumb").last).to_be_focused()
    expect(page.locator("#unknown-image")).to_be_hidden()
    assert page.url == report.as_uri()
