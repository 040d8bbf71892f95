"""Files of torch.export and TorchScript run only when trusted, and give what their network gives."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import seg_uncertainty as su

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore::torch.jit.TracerWarning")
PIXELS = np.random.default_rng(0).integers(0, 256, (45, 70, 3), np.uint8)


class Colours(nn.Module):
    """Each pixel's class is its strongest colour, whatever the tiles and the padding."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 3, 1, bias=False)
        self.layer.weight.data = 4 * torch.eye(3).view(3, 3, 1, 1)

    def forward(self, images):
        return self.layer(images)


class Fixed(Colours):
    """Runs on any size, and is right only for one."""

    def forward(self, images):
        return F.interpolate(self.layer(images), (32, 48))


class Named(Colours):
    def forward(self, pixel_values):
        logits = self.layer(pixel_values)
        return {"features": -logits, "scores": logits.softmax(dim=1)}


class Green(Colours):
    def forward(self, images):
        return self.layer(images)[:, 1:2].sigmoid()


def export(model, *arguments, **options):
    torch.export.save(torch.export.export(model, *arguments, **options), "net.pt2")
    Path("net.pt2").rename("net")


EXAMPLE = torch.zeros(1, 3, 32, 48)
FREE = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
WRITERS = {
    "exported": lambda: export(Colours(), (EXAMPLE,)),
    "exported for a batch": lambda: export(Colours(), (torch.zeros(3, 3, 32, 48),)),
    "exported for any size": lambda: export(Colours(), (EXAMPLE,), dynamic_shapes=[FREE]),
    "scripted": lambda: torch.jit.script(nn.Sequential(Colours(), nn.Dropout())).save("net"),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(Colours().eval())).save("net"),
    "traced": lambda: torch.jit.trace(Colours(), EXAMPLE).save("net"),
    "traced for one size": lambda: torch.jit.trace(Fixed(), EXAMPLE).save("net"),
}


@pytest.fixture(autouse=True)
def picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("a.png")


def predict(**options):
    return su.predict(checkpoint="net", images="a.png", normalization="unit", out="out", **options)


def assert_confidence(results, probs):
    np.testing.assert_allclose(results.map("a", "confidence"), probs.amax(dim=-1), atol=1e-3)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_program_gives_its_networks_maps_at_any_size(kind, capfd):
    WRITERS[kind]()
    results = predict(trust_code=True, one_pass=True)
    assert_confidence(results, (torch.tensor(PIXELS) * (4 / 255)).softmax(dim=-1))
    ordered = np.sort(PIXELS, axis=-1)
    clear = ordered[..., 2] > ordered[..., 1]
    np.testing.assert_array_equal(results.labels("a")[clear], PIXELS.argmax(axis=-1)[clear])
    is_fixed = kind in ("exported", "exported for a batch", "traced for one size")
    said = capfd.readouterr().err
    assert ("fixed at 32 by 48" in said) == is_fixed
    assert "Warning" not in said


@pytest.mark.parametrize(("kind", "name"), [("exported", "torch.export"), ("scripted", "TorchScript")])
def test_nothing_is_loaded_without_trust(kind, name, monkeypatch):
    WRITERS[kind]()
    for loader in ("torch.jit.load", "torch.export.load", "torch.load"):
        monkeypatch.setattr(loader, lambda *_, **__: pytest.fail("it was loaded"))
    with pytest.raises(su.SegUncertaintyError, match=f"{name} program.*can run code.*--trust-code"):
        predict()
    with pytest.raises(su.SegUncertaintyError, match=f"{name} program.*--trust-code"):
        su.load_checkpoint("net")


@pytest.mark.parametrize(("step", "least", "most"), [(1, 16, 80), (2, 128, 130)])
def test_an_image_past_the_limit_of_a_free_side_is_tiled(step, least, most):
    height, width = (torch.export.Dim(name, min=least // step, max=most // step) for name in "hw")
    export(Colours(), (torch.zeros(1, 3, least, most),), dynamic_shapes=[{2: step * height, 3: step * width}])
    wide = np.tile(PIXELS, (1, 2, 1))
    Image.fromarray(wide).save("a.png")
    assert_confidence(predict(trust_code=True), (torch.tensor(wide) * (4 / 255)).softmax(dim=-1))


def test_an_input_by_keyword_and_outputs_by_name():
    export(Named(), (), {"pixel_values": EXAMPLE})
    with pytest.raises(su.SegUncertaintyError, match=r"several outputs \(features, scores\)"):
        predict(trust_code=True)
    results = predict(trust_code=True, output_key="scores")
    assert_confidence(results, (torch.tensor(PIXELS) * (4 / 255)).softmax(dim=-1))


def test_a_last_sigmoid_is_seen():
    torch.jit.script(Green()).save("net")
    green = (torch.tensor(PIXELS[..., 1]) * (4 / 255)).sigmoid()
    assert_confidence(predict(trust_code=True), torch.stack([1 - green, green], dim=-1))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm2d(3)])
@pytest.mark.parametrize("traced", [False, True])
def test_a_program_in_training_mode_is_refused(layer, traced):
    model = nn.Sequential(Colours(), layer).train()
    if traced:
        torch.jit.trace(model, EXAMPLE, check_trace=False).save("net")
    else:
        export(model, (EXAMPLE,))
    with pytest.raises(su.SegUncertaintyError, match=r"after model\.eval"):
        predict(trust_code=True)


def test_what_a_program_cannot_do_is_refused():
    WRITERS["scripted"]()
    with pytest.raises(su.SegUncertaintyError, match=r"runs once.*leave out --add-dropout"):
        predict(trust_code=True, add_dropout=0.2)
    export(nn.CosineSimilarity(), (EXAMPLE, EXAMPLE.clone()))
    with pytest.raises(su.SegUncertaintyError, match="has 2 inputs"):
        predict(trust_code=True)


def test_trust_does_not_reach_a_pickle():
    torch.save(Colours(), "net")
    with pytest.raises(su.SegUncertaintyError, match="holds a Python object"):
        predict(trust_code=True)
