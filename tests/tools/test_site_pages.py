"""The generated reference lists the whole public interface. `make docs` checks the links."""

import re

import pytest
from markdown import markdown

from tests.manual import read_page
from tools.docs import site_pages


def test_every_promised_flag_is_under_its_command():
    _, *sections = re.split(r"^## ", "\n".join(site_pages.flags()), flags=re.M)
    listed = {section.split()[0]: section for section in sections}
    promised = re.findall(
        r"^([\w-]+) (\S+): .*(?:=|required)", read_page("tests/promises/stored/0.2.0-runs/commands.txt"), re.M
    )
    assert len(promised) > 300
    assert [(command, flag) for command, flag in promised if f"`{flag}`" not in listed[command]] == []


def test_every_promised_name_is_listed():
    page = "\n".join(site_pages.names())
    for name in re.findall(
        r"^[a-zA-Z][\w.]*", read_page("tests/promises/stored/0.2.0-runs/python.txt"), re.M
    ):
        assert f"# `{name}`" in page or f"| `{name.partition('.')[2]}` |" in page, name


def test_a_help_text_is_not_read_as_markdown():
    html = markdown("\n\n".join(site_pages.flags()), extensions=["tables"])
    assert "such as '*.jpg' or 'images/*_rgb.png'" in html and "<em>" not in html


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
