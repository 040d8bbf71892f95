"""ONNX models as a source, against NumPy in float64."""

import os
import shlex
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.checkpoints.onnx_file import OnnxFile, import_runtime
from seg_uncertainty.cli import main
from seg_uncertainty.core.options.run import PredictOptions
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.inference.predictor import Images
from seg_uncertainty.pipeline.pipeline import Pipeline
from tests.commands.graphs import probabilities, save, step, weights
from tests.commands.runs import Scene, assert_maps_close, reference
from tests.commands.test_ranks import launch

SOFTMAX, SIGMOID, ARGMAX = step("Softmax", axis=1), step("Sigmoid"), step("ArgMax", axis=1, keepdims=0)
TO_LAST, TO_FLOAT = step("Transpose", perm=[0, 2, 3, 1]), step("Cast", to=onnx.TensorProto.FLOAT)
HALVE = step("AveragePool", kernel_shape=[2, 2], strides=[2, 2])
CUDA = "CUDAExecutionProvider"
PIXELS = np.random.default_rng(0).integers(0, 256, (37, 50, 3), np.uint8)

pytestmark = pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def pipeline_for(*paths, torch_device="cpu", **options):
    options = {"checkpoint": paths, "images": paths[0].with_name("a.png"), "out": "unused"} | options
    chosen = PredictOptions(**options)
    return Pipeline(chosen, torch.device(torch_device)), chosen


def predicted(*paths, pixels=PIXELS, **options):
    """The prediction for a file of these pixels, as the commands make it, without writing it."""
    if pixels.ndim == 4:
        import nibabel

        options["images"] = paths[0].with_name("a.nii")
        nibabel.save(nibabel.Nifti1Image(pixels[..., 0], np.eye(4)), options["images"])
    else:
        Image.fromarray(pixels).save(paths[0].with_name("a.png"))
    pipeline, chosen = pipeline_for(*paths, **{"normalization": "unit"} | options)
    image = pipeline.open(find_items(chosen)[0])
    try:
        predictor = pipeline._wrapped(pipeline.source.predictor)
        prediction = predictor.predict(image.read(tuple(map(slice, [0] * 3, image.shape))))
        assert set(predictor.describe(Images(image.shape, image.read)).maps) == set(prediction.maps)
        return prediction
    finally:
        image.close()


def assert_probs(prediction, expected, tolerance=1e-5):
    np.testing.assert_allclose(prediction.probs[0], expected, atol=tolerance)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    batch=st.sampled_from(["n", 1, 3]),
    sides=st.tuples(*[st.sampled_from([None, 9, 24, 37, 64])] * 2),
    last=st.booleans(),
    classes_last=st.booleans(),
    dtype=st.sampled_from(["float32", "float16", "float64", "uint8"]),
    classes=st.sampled_from([1, 2, 5]),
    activated=st.booleans(),
)
def test_every_form_of_model_gives_the_same_answer(
    path, batch, sides, last, classes_last, dtype, classes, activated
):
    then = [SOFTMAX if classes > 1 else SIGMOID] * activated + [TO_LAST] * classes_last
    shape = (batch, *sides, 3) if last else (batch, 3, *sides)
    save(path, shape, then=then, dtype=dtype, last=last, classes=classes)
    found = predicted(path, normalization=None if dtype == "uint8" else "unit")
    assert_probs(found, probabilities(PIXELS / 255, classes=classes), 2e-3 if dtype == "float16" else 1e-5)
    assert list(found.maps) == ["entropy", "confidence"]


@pytest.mark.parametrize(
    ("shape", "last"),
    [
        (("n", 1, "d", "h", "w"), False),
        ((2, 8, 16, 8, 1), True),
        ((4, 1, 16, 16), False),
        ((1, "h", "w", 1), True),
    ],
)
def test_a_volume_runs_whole_or_in_slices(path, shape, last):
    pixels = np.random.default_rng(0).random((19, 11, 6, 1), np.float32)
    found = predicted(save(path, shape, last=last, channels=1), pixels=pixels, flips="all")
    assert_probs(found, probabilities(pixels, channels=1))


@pytest.mark.parametrize(
    ("shape", "last", "options"),
    [
        ((1, 40, 32, 32), False, {}),
        ((1, 32, 32, 40), True, {}),
        ((1, 40, 24, 32), False, {"in_channels": 40}),
        ((1, "c", 64, 64), False, {"in_channels": 40}),
    ],
)
def test_many_bands_are_told_from_a_side(path, shape, last, options):
    assert pipeline_for(save(path, shape, last=last, channels=40), **options)[0].source.spec.in_channels == 40


def test_a_fixed_size_resizes_only_when_asked_and_a_smaller_output_is_stretched(path):
    pixels = np.repeat(np.repeat(PIXELS[:16, :24], 2, axis=0), 2, axis=1)
    image = torch.from_numpy(pixels / 255).permute(2, 0, 1)[None]

    def logits(images):
        return F.conv2d(images, torch.from_numpy(weights()).double()[..., None, None])

    small = logits(F.interpolate(image, (16, 24), mode="bilinear", antialias=True)).softmax(dim=1)
    found = predicted(save(path, (1, 3, 16, 24)), pixels=pixels, resize=(16, 24))
    assert_probs(found, F.interpolate(small, (32, 48), mode="bilinear")[0])
    stretched = F.interpolate(logits(image[..., ::2, ::2]), (32, 48), mode="bilinear").softmax(dim=1)
    for then in ([HALVE], [HALVE, TO_LAST]):
        assert_probs(predicted(save(path, (1, 3, 32, 48), then=then), pixels=pixels), stretched[0])


def test_members_and_flips_are_samples(tmp_path):
    ramp = np.linspace(0, 1, 50, dtype=np.float32)
    one = save(tmp_path / "one.onnx", (1, 3, 37, 50), then=[step("Mul", ramp)])
    other = save(tmp_path / "other.bin", seed=1, then=[SOFTMAX])
    first = torch.from_numpy(probabilities(PIXELS / 255)).log()
    samples = [(first * torch.from_numpy(each.copy())).softmax(dim=0) for each in (ramp, ramp[::-1])]
    samples += [torch.from_numpy(probabilities(PIXELS / 255, seed=1))] * 2
    found = predicted(one, other, flips=True, one_pass=True)
    assert_maps_close({name: map[0] for name, map in found.maps.items()}, reference(torch.stack(samples))[1])


def test_the_segmentation_is_found_among_several_outputs(path):
    negated, expected = [step("Neg")], probabilities(PIXELS / 255)
    save(path, outputs={"labels": [ARGMAX], "entropy": [step("ReduceMax", [1])], "probs": [SOFTMAX]})
    assert_probs(predicted(path), expected)
    save(path, outputs={"mask": [ARGMAX], "main": [], "aux": negated})
    with pytest.raises(su.SegUncertaintyError, match=r"main, aux.*--output-key main"):
        predicted(path)
    assert_probs(predicted(path, output_key="main"), expected)
    for key in ("aux", 2, -1):
        assert_probs(predicted(path, output_key=key), probabilities(PIXELS / -255))
    bound = {pipeline_for(path, output_key=key)[0].binding().weights for key in ("main", 1, "aux")}
    assert len(bound) == 2
    save(path, outputs={"out": [], "log_variance": [step("ReduceMax", [1])]})
    noise = np.exp((PIXELS / 255 @ weights().T).max(axis=-1))
    np.testing.assert_allclose(predicted(path).aleatoric[0], noise, rtol=1e-4)


def test_probabilities_that_are_rounded_or_hidden_are_not_activated_twice(path):
    scale = np.float32(1 / 255), np.uint8(0)
    save(path, then=[SOFTMAX, step("QuantizeLinear", *scale), step("DequantizeLinear", *scale)])
    assert_probs(predicted(path), probabilities(PIXELS / 255), 1e-2)
    save(path, classes=1, then=[SIGMOID, step("Sqrt"), step("Pow", np.float32(2))])
    with pytest.raises(su.SegUncertaintyError, match="--output probabilities"):
        predicted(path)
    assert_probs(predicted(path, output="probabilities"), probabilities(PIXELS / 255, classes=1))


def test_dropout_that_is_off_is_no_fault(path):
    for rate, training in ((0.5, False), (0, True)):
        save(path, then=[step("Dropout", np.float32(rate), training)])
        assert_probs(predicted(path), probabilities(PIXELS / 255))


LABELS = "only labels.*--labels DIR, with a second opinion"
ONES = [np.ones(3, np.float32)] * 4


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"then": [ARGMAX]}, {}, LABELS),
        ({"then": [ARGMAX, TO_FLOAT]}, {"output": "logits"}, LABELS),
        ({"then": [ARGMAX, TO_FLOAT, step("Mul", np.float32(100))]}, {}, LABELS),
        ({"then": [SIGMOID, step("Greater", np.float32(0.5)), TO_FLOAT]}, {}, LABELS),
        ({"then": [SIGMOID]}, {}, "--multilabel"),
        ({"then": [step("Dropout", np.float32(0.5), True)]}, {}, r"dropout live.*model\.eval"),
        ({"then": [step("BatchNormalization", *ONES, training_mode=1)]}, {}, "batch norm live"),
        ({"then": [step("RandomNormalLike", seed=1.0)]}, {}, "two passes on one input differ"),
        ({"then": [step("Log")]}, {}, "NaN or infinite"),
        ({"then": [step("ReduceMean", [2, 3], keepdims=0)]}, {}, "a segmentation network returns"),
        ({"then": [step("Reshape", [1, 3, 7, 7])]}, {}, "fails on an input.*--size-multiple"),
        ({"then": [step("Unheard")]}, {}, "cannot load it.*Unheard"),
        ({"dtype": "int64"}, {}, "int64.*float or uint8"),
        ({"shape": (3, "h", "w")}, {}, "with a batch axis"),
        ({"shape": ("n", "c", "h", "w")}, {}, "give --in-channels"),
        ({"shape": (1, 3, "d", "h", "w")}, {}, "2D image"),
        ({"shape": (1, 3, 32, 32)}, {"tile": 64}, "larger than the model's fixed size, 32 by 32"),
        ({"dtype": "uint8"}, {}, "raw uint8 pixels"),
        ({}, {"output": "probabilities"}, "not between 0 and 1"),
        ({}, {"output_key": "z"}, r"none of the network's outputs.*\['y'\]"),
        ({}, {"classes": 5}, "predicts 3 classes"),
        ({}, {"in_channels": 4}, "takes 3 channels"),
        ({}, {"normalization": None, "mean": (1, 1)}, "is for 2 channels"),
        ({}, {"add_dropout": 0.2}, "leave out --add-dropout"),
        ({}, {"samples": 5}, "--flips.*leave out --samples"),
        ({}, {"model": "unet"}, "leave out --model"),
        ({}, {"model": torch.nn.Identity()}, "leave out --model"),
        ({}, {"precision": "fp16"}, "leave out --precision"),
    ],
)
def test_what_is_refused(path, model, options, message):
    with pytest.raises(su.SegUncertaintyError, match=message):
        predicted(save(path, **model), **options)


def test_files_that_are_refused(path, monkeypatch):
    def refused(message, *paths):
        with pytest.raises(su.SegUncertaintyError, match=message):
            pipeline_for(path, *paths)

    refused("cannot read.*No such file")
    whole = save(path).read_bytes()
    refused("differ in their classes", save(path.with_name("wider.onnx"), classes=4))
    torch.save({}, path.with_name("weights.pt"))
    refused("cannot mix", path.with_name("weights.pt"))
    model = onnx.load(path)
    model.graph.input.append(onnx.helper.make_tensor_value_info("points", onnx.TensorProto.FLOAT, [1]))
    onnx.save(model, path)
    refused(r"2 inputs \(image, points\)")
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        refused("model.onnx.*copy or export it again")
    monkeypatch.setitem(sys.modules, "onnx", None)
    refused("run pip install onnx$")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    refused("the extra 'onnx'")


def test_the_normalisation_is_the_flags_or_is_marked_as_assumed(path, capsys):
    scaled = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert_probs(predicted(save(path), normalization=None), probabilities(scaled))
    assert "0.225] (assumed;" in capsys.readouterr().err
    found = predicted(path, normalization=None, mean=(100, 110, 120), std=60, bgr=True)
    assert_probs(found, probabilities((PIXELS[..., ::-1] - [100, 110, 120]) / 60))
    assert "assumed" not in capsys.readouterr().err


def test_deep_pixels_never_wrap_round_in_a_uint8_model(path):
    save(path, ("n", 1, "h", "w"), dtype="uint8", channels=1)
    deep = {"pixels": PIXELS[..., 0].astype(np.uint16) * 257, "normalization": None}
    with pytest.raises(su.SegUncertaintyError, match="--max-value 257"):
        predicted(path, **deep)
    assert_probs(predicted(path, **deep, max_value=257), probabilities(PIXELS[..., :1] / 255, channels=1))


def test_a_model_with_a_whole_image_statistic_is_not_padded_unasked(path):
    save(path, then=[step("InstanceNormalization", *ONES[:2])])
    logits = torch.from_numpy(PIXELS / 255 @ weights().T).movedim(-1, 0)[None]
    assert_probs(predicted(path), (F.instance_norm(logits) + 1).softmax(dim=1)[0], 1e-3)
    with pytest.warns(su.SegUncertaintyWarning, match="padding is 55%"):
        predicted(path, size_multiple=32)


@pytest.mark.parametrize("key", [None, "prototypes"])
def test_a_detector_of_instances_is_refused_whichever_output_is_chosen(path, key):
    anchors = [HALVE, step("Reshape", [1, 64, -1])]
    save(path, classes=32, outputs={"anchors": anchors, "prototypes": [HALVE, HALVE]})
    with pytest.raises(su.SegUncertaintyError, match=r"detects instances.*--labels"):
        predicted(path, output_key=key)


def test_a_file_past_the_limit_is_refused_unread(path, monkeypatch):
    with path.open("wb") as file:
        file.truncate(2**31)
    monkeypatch.setattr(type(path), "read_bytes", None)
    with pytest.raises(su.SegUncertaintyError, match="limit of an ONNX file is 2 GiB"):
        OnnxFile.read(path)


def test_external_data_counts_in_the_identity_and_the_binding(path):
    seen, data = [], path.with_name("weights.data")
    for seed in (0, 1):
        data.unlink(missing_ok=True)
        model = onnx.load(save(path, seed=seed))
        onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=0)
        assert_probs(predicted(path), probabilities(PIXELS / 255, seed=seed))
        pipeline = pipeline_for(path)[0]
        seen.append((path.read_bytes(), pipeline.identity, pipeline.binding()))
    assert [one == other for one, other in zip(*seen, strict=True)] == [True, False, False]
    data.unlink()
    with pytest.raises(su.SegUncertaintyError, match=r"keeps its weights in weights\.data"):
        pipeline_for(path)


def test_the_runtime_follows_torchs_threads_without_spinning_or_telemetry(path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    [member] = pipeline_for(save(path))[0].source.predictor._members
    options = member.session._session.get_session_options()
    assert options.intra_op_num_threads == 3
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    import_runtime()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.parametrize(
    ("listed", "starts", "torch_device", "cause"),
    [
        (True, True, "cpu", None),
        (True, False, "cuda:0", "could not start its CUDA provider"),
        (False, False, "cuda:0", "install onnxruntime-gpu"),
    ],
)
def test_the_device_that_is_printed_is_the_runtimes(
    path, monkeypatch, capsys, listed, starts, torch_device, cause
):
    """Only the lists of providers are mocked. Every session is on the CPU."""
    asked, cpu = [], ["CPUExecutionProvider"]

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers):
            super().__init__(model, options, providers=cpu)
            asked.append(providers[0])

        def get_providers(self):
            return [CUDA] * (starts and asked[-1] != cpu[0]) + cpu

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA] * listed + cpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pipeline_for(save(path), device="cpu")[0].runs_on.type == "cpu" and asked == cpu
    capsys.readouterr()
    if cause:
        with pytest.raises(su.SegUncertaintyError, match=f"--device cuda cannot be used.*{cause}"):
            pipeline_for(path, torch_device=torch_device, device="cuda")
        with pytest.warns(su.SegUncertaintyWarning, match=cause):
            pipeline = pipeline_for(path, torch_device=torch_device)[0]
    else:
        pipeline = pipeline_for(path)[0]
    assert asked[-1] == ((CUDA, {"device_id": 0}) if listed else cpu[0])
    assert pipeline.source.predictor.record()["device"] == ("cpu" if cause else "cuda:0")
    assert f"running on {'the CPU' if cause else 'cuda:0'}" in capsys.readouterr().err


class OnnxScene(Scene):
    def arguments(self, command, out, *more):
        words = [
            command,
            "--checkpoint",
            self.root / "model.onnx",
            "--normalization",
            "unit",
            "--device",
            "cpu",
        ]
        words += ["--images", self.root / "images", "--masks", self.root / "masks", "--classes", 3]
        return [str(word) for word in (*words, "--ignore", 255, "--out", self.root / out, *more)]


@pytest.mark.filterwarnings("default")
def test_the_commands_calibrate_resume_and_name_an_image_that_gives_nan(tmp_path, path, capsys):
    scene = OnnxScene.make(tmp_path, count=2)
    # A black pixel gives the logarithm of 0.
    save(path, (2, 3, 16, 16), then=[step("Abs"), step("Log")])
    assert scene.run("calibrate", "fit", "--flips", "--resize", 24, "--output-key", "y", "--one-pass") == 0
    flags = shlex.split(capsys.readouterr().out.splitlines()[-1].partition("these flags: ")[2])
    assert flags[2:] == ["--flips", "horizontal"]
    assert scene.run("evaluate", "out", *flags[:2]) == 1
    assert scene.run("evaluate", "out", *flags) == 0
    assert {"error_probability", "variance"} < scene.maps("im0").keys()
    assert scene.json("out/metrics.json")["single_pass"]["miou"] > 0

    written = (tmp_path / "out" / "maps" / "im0.npz").stat().st_mtime_ns
    scene.add("im2", 2)
    Image.new("RGB", (43, 22)).save(tmp_path / "images" / "im2.png")
    assert scene.run("evaluate", "out", *flags, "--one-pass") == 3
    assert "im2.png: the model gives NaN" in capsys.readouterr().err
    assert (tmp_path / "out" / "maps" / "im0.npz").stat().st_mtime_ns == written
    save(path, seed=1)
    assert scene.run("evaluate", "out", *flags) == 1
    assert "other weights" in capsys.readouterr().err


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(tmp_path, path):
    scene = OnnxScene.make(tmp_path)
    save(path, (1, 3, 16, 16))
    statuses, errors = launch(*[["seg_uncertainty", *scene.arguments("evaluate", "two")]] * 2)
    assert statuses == [0, 0], errors
    assert main(scene.arguments("evaluate", "one")) == 0
    scene.assert_same("two", "one")


@pytest.mark.slow
@pytest.mark.filterwarnings("default")
def test_a_unet_gives_the_same_results_in_one_pass_and_as_onnx(tmp_path, path):
    import segmentation_models_pytorch as smp

    scene = Scene.make(tmp_path)
    torch.manual_seed(0)
    model = smp.Unet("tu-test_resnet", encoder_weights=None, classes=3, decoder_channels=[8] * 5).eval()
    free = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    torch.onnx.export(model, (torch.zeros(1, 3, 64, 96),), path, dynamic_shapes=[free], verbose=False)
    data = {"images": tmp_path / "images", "masks": tmp_path / "masks", "classes": 3, "ignore": 255}
    data |= {"normalization": "imagenet", "one_pass": True, "device": "cpu"}
    ours = su.evaluate(model=model, **data, out=tmp_path / "torch")
    exported = su.evaluate(checkpoint=path, **data, out=tmp_path / "onnx")
    for name in scene.finished("onnx"):
        assert len(np.unique(ours.labels(name))) > 1
        assert (ours.labels(name) != exported.labels(name)).mean() < 2e-3
        np.testing.assert_allclose(exported.map(name, "entropy"), ours.map(name, "entropy"), atol=1e-5)
    assert exported.metrics["images"] == 3 and exported.metrics.keys() == ours.metrics.keys()
    for key in ("miou", "pixel_accuracy"):
        assert exported.metrics[key] == pytest.approx(ours.metrics[key], abs=1e-3)
    for name, scores in ours.metrics["error_detection"].items():
        for key in ("ap", "auroc", "aurc"):
            assert exported.metrics["error_detection"][name][key] == pytest.approx(scores[key], abs=2e-3)
