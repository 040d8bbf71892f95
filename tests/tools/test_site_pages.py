"""The site's links. `make docs` checks that they lead somewhere."""

import pytest

from tools.docs import site_pages


@pytest.mark.parametrize(
    ("path", "link", "expected"),
    [
        ("README.md", "docs/data.md#void", "data.md#void"),
        ("README.md", "docs/images/demo.png", "images/demo.png"),
        ("README.md", "LICENSE", "licence.md"),
        ("docs/training.md", "../data/README.md", "demo-data.md"),
        ("docs/training.md", "data.md", "data.md"),
        ("docs/training.md", "#configs", "#configs"),
        ("docs/training.md", "https://example.org/a.md", "https://example.org/a.md"),
    ],
)
def test_a_link_in_the_repository_leads_to_its_page(path, link, expected):
    assert site_pages.relinked(f"See [this]({link}).", path) == f"See [this]({expected})."
