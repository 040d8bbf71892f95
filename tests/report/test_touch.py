"""The viewer under fingers, on a tablet and on a phone."""

import time

import numpy as np
import pytest

from tests.report.browsing import IN_BROWSER, assert_in_sight, at, expect
from tests.report.pages import NAMES

pytestmark = IN_BROWSER
TABLET, PHONE = (820, 1180), (390, 800)


def drag(page, *fingers, seconds=1):
    """Each finger is its first and last point on the screen."""
    session, start = page.context.new_cdp_session(page), time.time()

    def touch(type, points, share):
        touches = [{"x": x, "y": y, "id": id} for id, (x, y) in enumerate(points)]
        event = {"type": type, "touchPoints": touches, "timestamp": start + share * seconds}
        session.send("Input.dispatchTouchEvent", event)

    for step, points in enumerate(np.linspace(*np.swapaxes(fingers, 0, 1), 6).tolist()):
        touch("touchMove" if step else "touchStart", points, step / 6)
    touch("touchEnd", [], 1)


@pytest.mark.parametrize("page", [TABLET, TABLET[::-1], PHONE], indirect=True)
def test_both_panes_and_a_tapped_region_are_in_sight(page, report):
    page.goto(report.as_uri())
    page.locator(".thumb").first.tap()
    assert_in_sight(page, "#map-pane", "#compare-pane", "#marks button", "#close")
    page.locator("#own button").last.tap()
    assert_in_sight(page, "#map-pane .box.chosen", "#compare-pane .box.chosen", "#marks button")
    page.tap("#marks .fix")
    expect(page.locator("#own .chosen .mark")).to_have_text("fix")


@pytest.mark.parametrize("page", [TABLET], indirect=True)
def test_a_swipe_steps_a_pinch_zooms_and_a_drag_then_pans(page, report):
    page.goto(f"{report.as_uri()}#image=b 10")
    page.touchscreen.tap(*at(page, 0.75, 0.25))
    expect(page.locator("#target")).to_have_text("Mark region 1")
    expect(page.locator("#pointed")).to_contain_text("Mask road")
    x, y = at(page, 0.5, 0.5)
    drag(page, [(x + 80, y), (x - 80, y)])
    expect(page.locator("#name")).to_have_text(NAMES[1])
    drag(page, [(x - 40, y), (x - 120, y)], [(x + 40, y), (x + 120, y)])
    expect(page.locator("#zoom")).to_have_text("300%")
    left, top = at(page, 0, 0)
    drag(page, [(x, y), (x + 100, y + 50)])
    assert at(page, 0, 0) == pytest.approx((left + 100, top + 50), abs=2)
    expect(page.locator("#name")).to_have_text(NAMES[1])


@pytest.mark.parametrize("page", [TABLET], indirect=True)
def test_a_flick_steps_through_zoomed_rows_and_a_tap_on_a_number_chooses_its_region(page, report):
    page.goto(f"{report.as_uri()}#image=b 10")
    page.touchscreen.tap(*at(page, 0.5, 0.2, "#map-pane .box b"))
    expect(page.locator("#target")).to_have_text("Mark region 1")
    page.goto(f"{report.as_uri()}#image=b 10&list=top-regions&row=1&region=1")
    x, y = at(page, 0.5, 0.5, "#map-pane")
    for seconds, place in ((1, "1 of 3"), (0.2, "2 of 3")):
        drag(page, [(x + 80, y), (x - 80, y)], seconds=seconds)
        expect(page.locator("#place")).to_have_text(place)


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_a_swipe_on_a_pane_scrolls_and_the_toolbar_stays(page, report):
    page.goto(f"{report.as_uri()}#image=b 10")
    expect(page.locator("#own")).not_to_be_in_viewport()
    x, y = at(page, 0.5, 0.5, "#compare-pane")
    drag(page, [(x, y), (x, y - 400)])
    assert_in_sight(page, "#own button", "#close", "#marks button")
