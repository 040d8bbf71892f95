"""docs/python.md is true of the code."""

import re
from pathlib import Path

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
