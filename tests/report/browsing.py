"""What the browser tests do with a page."""

import io

import pytest
from PIL import Image

expect = pytest.importorskip("playwright.sync_api").expect
IN_BROWSER = [pytest.mark.browser, pytest.mark.slow]


def assert_pictures_load(page):
    page.evaluate("Promise.all([...document.querySelectorAll('img[src]')].map(image => image.decode()))")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def at(page, across, down, part="#map-pane .sheet"):
    """The point on the screen at those shares of an element."""
    box = page.locator(part).bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def color_at(page, point):
    assert_pictures_load(page)
    shot = page.screenshot(clip={"x": point[0], "y": point[1], "width": 1, "height": 1})
    return Image.open(io.BytesIO(shot)).convert("RGB").getpixel((0, 0))


def assert_in_sight(page, *parts):
    for part in parts:
        expect(page.locator(part).last).to_be_in_viewport(ratio=0.99)
