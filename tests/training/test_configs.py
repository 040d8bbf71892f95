from pathlib import Path

import pytest

from seg_uncertainty.cli import COMMANDS
from seg_uncertainty.cli.flags import parse_options

CONFIGS = Path(__file__).parents[2] / "configs"
FOLDERS = ["--images", "i", "--masks", "m", "--out", "o"]


def parse(*arguments):
    return parse_options(COMMANDS["train"], "train", [*map(str, arguments)])


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("camvid_*.yaml")), ids=lambda path: path.stem)
def test_camvid_configs_parse_and_name_no_folder(path):
    init = ["--init", "run"] if "--init" in path.read_text(encoding="utf-8") else []
    assert parse("--config", path, *FOLDERS, *init).steps >= 200
    with pytest.raises(ValueError, match=r"needs --images PATH, --masks PATH, --out PATH"):
        parse("--config", path)


def test_the_starter_lists_the_defaults():
    starter = parse("--config", CONFIGS / "starter.yaml", *FOLDERS)
    # These defaults are settled when the run starts.
    settled = {"model": "unet", "encoder": "tu-resnet18", "pretrained": True, "dropout": 0.5}
    usual = parse(*FOLDERS, "--classes", 2)
    assert dict(starter) == dict(usual) | settled | {"learning_rate": 0.002, "crop": (192,)}
