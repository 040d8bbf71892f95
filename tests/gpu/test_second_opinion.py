"""What a second opinion costs a GPU: it encodes in batches, is fitted there, and reads nothing back."""

import pytest
import torch

from seg_uncertainty.core.windows import part_of, whole
from seg_uncertainty.second_opinion import probe
from seg_uncertainty.second_opinion.encoder import Encoder, PatchScale
from seg_uncertainty.second_opinion.features import KeptFeatures
from seg_uncertainty.second_opinion.opinion import OpinionModel
from seg_uncertainty.second_opinion.references import References
from tests.second_opinion.encoders import tiny_encoder

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


class Volume:
    shape = (28, 42, 20)

    def __init__(self):
        self.pixels = torch.rand(1, 3, *self.shape, generator=torch.Generator().manual_seed(0))

    def picture(self, window):
        return part_of(self.pixels, window)

    def target(self, window, classes):
        return (self.picture(window)[:, 0] > 0.5).long()


@pytest.fixture
def batches(monkeypatch):
    """The number of pictures in each of the encoder's passes."""
    sizes, features = [], Encoder.features
    monkeypatch.setattr(Encoder, "features", lambda *given: sizes.append(len(given[1])) or features(*given))
    monkeypatch.setattr(probe, "_STEPS", (2, 2))
    return sizes


def references_of(volume, encoder):
    return References(lambda _: [(0, volume)], 1, encoder=encoder, scale=PatchScale(14), classes=2, seed=0)


def test_slices_share_passes_and_give_what_the_cpu_gives(tmp_path, batches, gpu):
    volume, folder, fields = Volume(), str(tiny_encoder(tmp_path)), []
    for device, expected in ((CPU, [1] * 20), (CUDA, [16, 4])):
        encoder = Encoder(folder, device, "fp32")
        batches.clear()
        references = references_of(volume, encoder)
        assert batches == expected
        [opinion] = references.fit(())
        fields.append(
            OpinionModel(opinion, encoder).reader(volume.shape, volume.picture)(whole(volume.shape))
        )
        assert batches == 2 * expected
    torch.testing.assert_close(fields[1].cpu(), fields[0], atol=1e-3, rtol=0)


def test_the_probe_is_fitted_there_and_known_tiles_wait_for_nothing(tmp_path, batches, gpu, monkeypatch):
    volume, encoder = Volume(), Encoder(str(tiny_encoder(tmp_path)), CUDA, "fp32")
    references, places, logits = references_of(volume, encoder), set(), probe.PatchProbe.logits
    monkeypatch.setattr(
        probe.PatchProbe, "logits", lambda *given: places.add(given[1].device) or logits(*given)
    )
    [opinion] = references.fit(())
    assert places == {CUDA} and opinion.probe.hidden.device == CPU

    read = OpinionModel(opinion, encoder, references.features).reader(volume.shape, volume.picture)
    batches.clear()
    with gpu.counting() as counts:
        read(whole(volume.shape))
    assert not batches and counts.waited["download"] == 0


def test_only_the_features_that_were_not_kept_are_encoded_and_in_one_pass(tmp_path, batches, gpu):
    encoder = Encoder(str(tiny_encoder(tmp_path / "encoder")), CUDA, "fp32")
    kept, pictures = KeptFeatures(encoder.features, "a", tmp_path / "kept", CUDA), torch.rand(5, 3, 28, 28)
    batches.clear()
    some = kept(pictures[1::2], (2, 2))
    assert torch.equal(kept(pictures, (2, 2))[1::2], some)
    assert batches == [2, 3]
