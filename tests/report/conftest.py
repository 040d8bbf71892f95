"""One headless Chromium for all tests. Each test leaves a screenshot in its tmp_path."""

import shutil

import pytest

from tests.report.pages import MARKUP, write_results


@pytest.fixture(scope="package")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="package")
def report(tmp_path_factory):
    return write_results(tmp_path_factory.mktemp("a b#c"), failed=[{"file": MARKUP, "error": "cut off"}])


@pytest.fixture
def page(browser, tmp_path, request):
    """Fails its test on any console error, and on any request for something that is not on the disk.

    Its parameter is the size of a touch screen.
    """
    touch = hasattr(request, "param")
    viewport = dict(zip(("width", "height"), request.param if touch else (1280, 720), strict=True))
    context = browser.new_context(viewport=viewport, offline=True, has_touch=touch, is_mobile=touch)
    page, faults = context.new_page(), []
    page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or faults.append(sent.url))
    yield page
    page.screenshot(path=tmp_path / "page.png")
    context.close()
    assert faults == []
