"""The runs whose outcome `stored/VERSION-no-masks` holds. Changing any of them would orphan it."""

import tarfile

from tests.promises import features
from tests.promises.examples import STORED
from tests.promises.features import OWN

ARCHIVES = sorted(path.name for path in STORED.glob("*-no-masks"))
CLASSES = "background,green,blue"
NETWORK = f"--checkpoint network.safetensors {OWN}"
BLIND = f"--checkpoint blind.safetensors {OWN} --one-pass --opinion-model encoder"
TAUGHT = f"predict {NETWORK} --one-pass --images data/images --second-opinion --opinion-model encoder"
# Each result folder's command. The first two have a second opinion of their own.
FOLDERS = {
    "taught": f"{TAUGHT} --objects",
    "answered": f"{TAUGHT} --answers answers.csv",
    "counted": f"evaluate {NETWORK} --samples 4 --images data/images --masks data/masks --objects "
    "--calibration objects-calibration.safetensors",
    "mapped": f"predict {NETWORK} --one-pass --images data/images/0.png "
    "--calibration mapped-calibration.safetensors",
    "bf16": f"predict {BLIND} --images data/images/0.png --calibration bf16-calibration.safetensors",
    "transformers": "predict --checkpoint segformer.safetensors --one-pass --images data/images/0.png",
}
SELF_TAUGHT = ("taught", "answered")
PROBE = ".second-opinion/probe.safetensors"
ASK = "ask finished/taught --out check --count"
ASSESS = "assess check --answers answers.csv"
SELECT = "select finished/taught --count 2 --to coco --out selection"
ADAPT = (
    f"adapt --checkpoint weights.safetensors {OWN} --classes {CLASSES} --normalization unit --device cpu "
    "--images data/images --opinion-model encoder --answers answers.csv --steps 26 --crop 16 --out"
)


def write_folder(name, out):
    features.run(f"{FOLDERS[name]} --device cpu", out)


def unpack(name, folder):
    with tarfile.open(STORED / name / "no-masks.tar.xz") as archive:
        archive.extractall(folder, filter="data")
