"""Flags and configs, on a group of options that has one field of each kind."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.cli.flags import parse_options
from seg_uncertainty.commands.command import Command
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_NESTING, MAX_TEXT_BYTES
from seg_uncertainty.core.options.base import option
from seg_uncertainty.core.options.data import ClassOptions, MaskOptions
from seg_uncertainty.core.options.sampling import FlipOptions


class Settings(FlipOptions, ClassOptions):
    out: Path = option("Where.")
    batch_size: int = option("How many.", default=8)
    learning_rate: float | None = option("How fast.", default=None)
    tile: tuple[int, ...] = option("How large.", default=())
    files: tuple[Path, ...] = option("Which.", default=())
    plan: bool = option("Whether.", default=True)
    name: str | None = option("What.", default=None)


def parse(*arguments):
    return parse_options(Command("toy", "A toy.", Settings, print), "toy", list(map(str, arguments)))


@pytest.fixture
def load(tmp_path):
    def load(content, *flags):
        path = tmp_path / "my config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return parse("--config", path, *flags)

    return load


CLEAN = "out: runs/é\nbatch_size: 16\nlearning_rate: 0.001\ntile: [256, 128]\nplan: false\nname: '007'\n"
EXPECTED = Settings(
    out=Path("runs/é"), batch_size=16, learning_rate=1e-3, tile=(256, 128), plan=False, name="007"
)
SAVED = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "utf-8 bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "empty rows and a comment": "\n# My run\n\n---\n" + CLEAN.replace("\n", "  \n\n"),
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "version": "Format-Version: 1\n" + CLEAN,
    "hyphens": CLEAN.replace("_", "-"),
    "flags as keys": CLEAN.replace("batch_size", "--batch-size"),
    "letter case": CLEAN.replace("batch_size", "Batch Size").replace("false", "FALSE").replace("out", "OUT"),
    "exponent": CLEAN.replace("0.001", "1e-3"),
    "quoted numbers": CLEAN.replace("16", '"16"'),
    "whole float": CLEAN.replace("16", "16.0"),
    "leading zeros": CLEAN.replace("16", "016").replace("'007'", "007"),
    "no": CLEAN.replace("false", "no"),
    "bare list": CLEAN.replace("[256, 128]", "256, 128"),
    "block list": CLEAN.replace("[256, 128]", "\n  - 256\n  - 128"),
    "blank key": CLEAN + "files:\n",
    "json": '{"out": "runs/é", "batch_size": 16, "learning_rate": 1e-3, "tile": [256, 128],\n'
    ' "plan": false, "name": "007"}',
}


@pytest.mark.parametrize("form", SAVED)
def test_a_config_as_people_save_it_equals_the_clean_one(load, form):
    assert load(SAVED[form]) == EXPECTED


REFUSED = {
    "title": ("My run\n" + CLEAN, "start a title with #"),
    "equals signs": ("out = runs\nbatch_size = 16\n", "`key: value`"),
    "no space": ("out:runs\n", "space after each colon"),
    "tab": ("out: runs\ntile:\n\t- 256\n", "line 3.*indent with spaces"),
    "windows path": ('out: "C:\\Users\\me"\n', "single quotes"),
    "latin-1": (CLEAN.encode("latin-1"), "UTF-8"),
    "typo": ("out: runs\nbatch_sise: 3\n", "did you mean batch_size"),
    "twice": ("out: runs\nbatch_size: 3\nbatch-size: 4\n", "lines 2 and 3"),
    "decimal comma": ("out: runs\nlearning_rate: 0,001\n", "learning_rate must be a number.*decimal point"),
    "thousands point": ("out: runs\nbatch_size: 1.000\n", "thousands"),
    "thousands comma": ("out: runs\ntile: 1,024\n", "thousands"),
    "fraction": ("out: runs\nbatch_size: 2.5\n", "whole number, not '2.5'$"),
    "nan": ("out: runs\nlearning_rate: nan\n", "must be a number"),
    "section": ("out: {path: runs}\n", "out must be a path, not a mapping"),
    "comma in a name": ("out: runs\nclasses: [sky, 'car, bus']\n", "classes.*comma"),
    "newer": ("new_key: 1\nformat_version: 2\n", "upgrade seg-uncertainty"),
    "no version": ("format_version: one\n", "no valid format version"),
    "too deep": ("out: " + "[" * 5000, f"nested more than {MAX_NESTING}"),
    "too large": ("#" * MAX_TEXT_BYTES + "\n", "larger than 1 MiB"),
    "too many values": ("out: runs\ntile: [" + "1," * 30_000 + "]", "values"),
    "aliases": ("out: &a x\nfiles: [" + "*a, " * 200 + "]", "aliases"),
    "aliases that double": (
        "a0: &a0 [x]\n"
        + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(45))
        + "format_version: *a45\n",
        "no valid format version",
    ),
    "alias of itself": ("out: &a [*a]\n", "not valid YAML"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_bad_config_gets_one_line_with_the_file_and_the_cause(load, form):
    content, cause = REFUSED[form]
    with pytest.raises(InputError, match=cause) as raised:
        load(content)
    assert "my config.yaml" in str(raised.value) and "\n" not in str(raised.value)


def test_classes_and_a_label_map_may_be_written_out(load):
    assert load("out: x\nclasses: [sky, no, road]\n").classes == "sky,no,road"
    assert MaskOptions(images="i", masks="m", label_map={"7": "0", "*": "void"}).label_map == "7=0,*=void"


def test_a_tag_is_never_run(load):
    assert load("out: runs\nname: !!python/name:os.getcwd text\n").name == "text"


def test_flags_win_and_a_repeated_flag_replaces_the_list(load):
    settings = load(CLEAN + "files: [a, b]\n", "--batch-size", 2, "--plan", "--files", "c", "--files", "d e")
    assert (settings.batch_size, settings.plan, settings.files) == (2, True, (Path("c"), Path("d e")))
    assert settings.tile == (256, 128)


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        (["--flips"], "flips", "horizontal"),
        (["--flips", "ALL"], "flips", "all"),
        (["--no-plan"], "plan", False),
        (["--tile", "64,32"], "tile", (64, 32)),
        (["--tile", "64", "32"], "tile", (64, 32)),
        (["--batch-size", "-1"], "batch_size", -1),
        (["--batch-size", str(2**63 - 1)], "batch_size", 2**63 - 1),
        (["--files", "~/a"], "files", (Path.home() / "a",)),
    ],
)
def test_flag_forms(flags, name, value):
    assert getattr(parse("--out", "x", *flags), name) == value


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "toy needs --out"),
        (["--out", ""], "--out must be a path"),
        (["--out", "x", "--batch_size", "2"], "did you mean --batch-size"),
        (["--out", "x", "--batch", "2"], "not an option"),
        (["--out", "x", "--flips", "vertical"], "one of none, horizontal, all"),
        (["--config", "absent.yaml"], "cannot read the config absent.yaml"),
        (["--config", "~$lock.yaml"], "cannot read the config"),
    ],
)
def test_bad_flags(flags, cause):
    with pytest.raises(InputError, match=cause):
        parse(*flags)


@given(
    batch_size=st.integers(0, 2**64),
    learning_rate=st.floats(allow_nan=False, allow_infinity=False),
    tile=st.lists(st.integers(0, 10**5), max_size=3),
    name=st.text(st.characters(categories=["L", "N", "P"]), min_size=1),
)
def test_what_yaml_writes_is_read_back(tmp_path_factory, batch_size, learning_rate, tile, name):
    values = {"batch_size": batch_size, "learning_rate": learning_rate, "name": name}
    path = tmp_path_factory.mktemp("config") / "config.yaml"
    path.write_text(yaml.safe_dump({"out": "x", "tile": tile, **values}))
    assert parse("--config", path) == Settings(out=Path("x"), tile=tuple(tile), **values)
