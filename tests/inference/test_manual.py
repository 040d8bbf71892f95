"""docs/python.md is true of the code."""

import dataclasses
import inspect
import re
from pathlib import Path

import seg_uncertainty as su
from tests.training.toy import write_pairs

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")


def test_the_examples_run_in_order(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(("train", "val", "test")):
        write_pairs(tmp_path / split, seed=seed)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), {})
    printed = capsys.readouterr().out
    assert "single_pass" in printed and "add_dropout" in printed
    assert (tmp_path / "overlay.png").is_file()


def test_every_option_field_and_public_name_is_listed():
    for name, option in inspect.signature(su.EpistemicEvaluator).parameters.items():
        assert name == "model" or f"| `{name}` | `{option.default!r}` |".replace("'", '"') in PAGE
    for field in dataclasses.fields(su.Prediction):
        assert field.name.startswith("_") or f"| `{field.name}` |" in PAGE
    assert [name for name in dir(su.Results) if name[0] != "_" and f"`{name}" not in PAGE] == []
    assert [name for name in su.__all__ if name not in PAGE] == ["__version__"]
