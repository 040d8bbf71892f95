"""docs/flags.md and docs/api.md are current, and list the whole public interface."""

import re

from markdown import markdown

from seg_uncertainty.cli import COMMANDS
from seg_uncertainty.cli.flags import build_parser
from tests.manual import read_page
from tools.docs import reference


def sections(page, level):
    _, *parts = re.split(rf"^{level} ", page, flags=re.M)
    return {part.partition("\n")[0]: part for part in parts}


def explained_in(section):
    return re.findall(r"^\| `(--[\w-]+)` \|", section, re.M)


def test_the_pages_are_current():
    stale = [path.name for path, text in reference.pages().items() if path.read_text("utf-8") != text]
    assert not stale, f"run {reference.COMMAND}"


def test_each_flag_is_explained_under_its_command_or_where_that_points():
    page = read_page("docs/flags.md")
    commands, topics = sections(page, "##"), sections(page, "###")
    for name, command in COMMANDS.items():
        explained = set(explained_in(commands[name]))
        for topic, flags in re.findall(r"^- \[(.*?)\]\(#.*?\): (.*)", commands[name], re.M):
            explained |= set(re.findall(r"--[\w-]+", flags)) & set(explained_in(topics[topic]))
        in_help = set(re.findall(r"^  (--[\w-]+)", build_parser(command, name).format_help(), re.M))
        assert explained == in_help - {"--version", "--config"}, f"{name}: run {reference.COMMAND}"


def test_a_flag_that_commands_share_is_explained_once():
    assert explained_in(read_page("docs/flags.md")).count("--image-pattern") == 1


def test_every_promised_name_is_listed():
    page, promised = read_page("docs/api.md"), read_page("tests/promises/stored/0.2.0-runs/python.txt")
    for name in re.findall(r"^[a-zA-Z][\w.]*", promised, re.M):
        assert f"# `{name}`" in page or f"| `{name.partition('.')[2]}` |" in page, name


def test_the_members_that_serve_only_the_package_are_left_out():
    page = read_page("docs/api.md")
    assert "Results.show" in page and "Results.map_blocks" not in page


def test_a_help_text_is_not_read_as_markdown():
    html = markdown(read_page("docs/flags.md"), extensions=["tables"])
    assert "'*.jpg'" in html and "<em>" not in html
