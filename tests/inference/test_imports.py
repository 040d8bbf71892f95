import subprocess
import sys

import pytest

PROGRAM = """
import sys
for name in ("numba", "triton", "safetensors", "PIL", "cv2", "matplotlib", "scipy", "sklearn", "torchvision",
             "timm", "segmentation_models_pytorch", "albumentations", "yaml", "jsonargparse", "tifffile",
             "rasterio", "nibabel"):
    sys.modules[name] = None

import torch
import seg_uncertainty as su

model = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3, padding=1), torch.nn.Dropout(), torch.nn.Conv2d(4, 2, 1))
prediction = su.EpistemicEvaluator(model, samples=4, tile=32).predict(torch.randn(1, 1, 40, 40))
print(tuple(prediction.variance.shape), bool(prediction.variance.mean() > 0))
"""


@pytest.mark.slow
def test_predict_needs_only_torch_and_numpy():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout.strip() == "(1, 40, 40) True", done.stderr
