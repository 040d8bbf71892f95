"""Models of Transformers load from their own files, and give the labels that the library gives."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.checkpoints import hub
from seg_uncertainty.checkpoints.processor import saved_preprocessing
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.resize_rule import ResizeRule

NAMES = ["sky", "road", "car", "tree"]
SHAPES = {"wide": (150, 233), "tall": (121, 83)}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for folder in ("images", "masks"):
        Path(folder).mkdir()
    for name, shape in SHAPES.items():
        coarse = random.integers(0, 256, (4, 5, 3), np.uint8)
        picture = Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.BICUBIC)
        picture.save(f"images/{name}.png")
        Image.fromarray(np.asarray(picture)[..., 0] // 64).save(f"masks/{name}.png")


def tell_queries_apart(model, inputs):
    """Untrained queries are nearly alike. Centre what the heads make of them, and enlarge what is left."""

    def centre(layer, _, features):
        layer.bias.sub_(features.mean(dim=(0, 2, 3)))

    for name, layer in model.named_modules():
        if name.endswith("mask_projection"):
            with layer.register_forward_hook(centre):
                model(**inputs)
    for name, layer in model.named_modules():
        if name.endswith(("class_predictor", "mask_embedder.2.0", "mask_head.fc3")):
            outputs = []
            with layer.register_forward_hook(lambda *call, outputs=outputs: outputs.append(call[2])):
                model(**inputs)
            last = outputs[-1].flatten(0, -2)[-model.config.num_queries :]
            spread = last.std(dim=0).mean()
            layer.bias.sub_(last.mean(dim=0)).div_(spread)
            layer.weight.div_(spread)


def model_and_processor(kind):
    import transformers as hf

    labels = {"id2label": dict(enumerate(NAMES))}
    stages = {"depths": [1] * 4, "out_features": [f"stage{number}" for number in range(1, 5)]}
    convnext = hf.ConvNextConfig(hidden_sizes=[8, 16, 24, 32], **stages)
    swin = hf.SwinConfig(embed_dim=8, num_heads=[1] * 4, window_size=2, **stages)
    if kind == "segformer":
        sizes = {"depths": [1] * 4, "hidden_sizes": [8, 16, 20, 32], "decoder_hidden_size": 16}
        config = hf.SegformerConfig(**sizes, **labels)
        processor = hf.SegformerImageProcessor(size={"height": 72, "width": 100}, image_mean=[0.4, 0.5, 0.6])
    elif kind == "upernet":
        sizes = {"hidden_size": 16, "auxiliary_in_channels": 24, "auxiliary_channels": 8}
        config = hf.UperNetConfig(backbone_config=convnext, **sizes, **labels)
        processor = hf.SegformerImageProcessor(size={"shortest_edge": 96})
    elif kind == "beit":
        sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}
        config = hf.BeitConfig(image_size=96, out_indices=[1, 2, 3, 4], **sizes, **labels)
        processor = hf.BeitImageProcessor(size={"height": 96, "width": 96})
    elif kind == "eomt":
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_queries": 8}
        config = hf.EomtConfig(image_size=192, num_blocks=1, **sizes, **labels)
        processor = hf.EomtImageProcessor(
            size={"shortest_edge": 192, "longest_edge": None}, do_split_image=True
        )
    elif kind == "mask2former":
        sizes = {"feature_size": 32, "mask_feature_size": 32, "hidden_dim": 32, "num_attention_heads": 2}
        sizes |= {"encoder_feedforward_dim": 16, "dim_feedforward": 16, "num_queries": 8}
        config = hf.Mask2FormerConfig(
            backbone_config=swin, encoder_layers=1, decoder_layers=2, **sizes, **labels
        )
        processor = hf.Mask2FormerImageProcessor(size={"shortest_edge": 200, "longest_edge": 300})
    else:
        resnet = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 24, 32], **stages)
        decoder = hf.DetrConfig(d_model=32, decoder_layers=1, decoder_ffn_dim=16, num_queries=8)
        sizes = {"fpn_feature_size": 32, "mask_feature_size": 32}
        config = hf.MaskFormerConfig(
            backbone_config=resnet, decoder_config=decoder, num_queries=8, **sizes, **labels
        )
        processor = hf.MaskFormerImageProcessor(size={"shortest_edge": 100, "longest_edge": 150})
    has_queries = hasattr(config, "num_queries")
    auto = hf.AutoModelForUniversalSegmentation if has_queries else hf.AutoModelForSemanticSegmentation
    torch.manual_seed(0)
    model = auto.from_config(config).eval()
    # With the library's first weights, one class wins everywhere.
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.kaiming_normal_(weight)
    inputs = processor(Image.open("images/wide.png"), return_tensors="pt")
    with torch.no_grad():
        if has_queries:
            tell_queries_apart(model, inputs)
        else:
            model.decode_head.classifier.bias -= model(**inputs).logits.mean(dim=(0, 2, 3))
    return model, processor


def saved(kind, **options):
    model, processor = model_and_processor(kind)
    model.save_pretrained("net", **options)
    processor.save_pretrained("net")
    return model, processor


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def predict(checkpoint="net", out="out", **options):
    return su.predict(checkpoint=checkpoint, images="images", out=out, **options)


@slow
@pytest.mark.parametrize("kind", ["segformer", "upernet", "beit", "mask2former", "maskformer", "eomt"])
def test_the_labels_are_those_of_the_library(kind):
    model, processor = saved(kind)
    results = predict(one_pass=True)
    assert list(su.load_checkpoint("net").classes) == NAMES
    for name, shape in SHAPES.items():
        with torch.no_grad():
            output = model(**processor(Image.open(f"images/{name}.png"), return_tensors="pt"))
        [expected] = processor.post_process_semantic_segmentation(output, [shape])
        assert expected.flatten().bincount().max() < 0.97 * expected.numel()
        assert (results.labels(name) == expected.numpy()).mean() >= 0.99


@slow
@pytest.mark.parametrize("kind", ["segformer", "upernet", "mask2former", "maskformer", "eomt"])
def test_added_dropout_is_sampled_and_saved(kind):
    saved(kind)
    loaded = su.load_checkpoint("net")
    image = loaded.preprocess(np.asarray(Image.open("images/wide.png")), resize=False)

    def variance(checkpoint):
        evaluator = su.EpistemicEvaluator(checkpoint.model, samples=3, resize=checkpoint.resize, plan=False)
        return evaluator.predict(image).variance

    su.add_dropout(loaded.model, 0.3)
    feeding = {"normalization": loaded.normalization, "resize": loaded.resize}
    su.save_checkpoint(loaded.model, "own.safetensors", classes=loaded.classes, **feeding)
    with_added = variance(loaded)
    assert with_added.max() > 0
    torch.testing.assert_close(variance(su.load_checkpoint("own.safetensors")), with_added)
    if kind not in ("upernet", "eomt"):  # which have no dropout of their own
        su.remove_dropout(loaded.model)
        assert not torch.equal(variance(loaded), with_added)


@slow
@pytest.mark.filterwarnings("ignore::seg_uncertainty.SegUncertaintyWarning")
def test_what_the_commands_save_needs_no_factory():
    saved("upernet")
    rule = su.load_checkpoint("net").resize
    data = {"images": "images", "masks": "masks"}
    su.train(init="net", **data, classes=[*NAMES, "wall"], steps=1, batch_size=2, crop=64, out="run")
    su.place_dropout(checkpoint="net", **data, tile=64, out="placed.safetensors")
    su.distill(
        checkpoint="placed.safetensors", images="images", tile=64, samples=2, steps=2, out="one.safetensors"
    )
    for path, classes in (("run", 5), ("placed.safetensors", 4), ("one.safetensors", 4)):
        loaded = su.load_checkpoint(path)
        assert (len(loaded.classes), loaded.resize) == (classes, rule)
    assert predict("one.safetensors").map("wide", "variance").max() > 0


@slow
def test_a_calibration_remembers_the_rule():
    saved("upernet")
    su.calibrate(checkpoint="net", images="images", masks="masks", one_pass=True, out="fit.safetensors")
    for _ in range(2):  # the second resumes
        results = predict(one_pass=True, calibration="fit.safetensors")
    assert results.map("tall", "error_probability").shape == SHAPES["tall"]
    with pytest.raises(su.SegUncertaintyError, match="shorter side of 96"):
        predict(out="other", one_pass=True, calibration="fit.safetensors", resize=96)
    with pytest.raises(su.SegUncertaintyError, match="--resize"):
        su.export(checkpoint="net", out="net.onnx")


@slow
def test_a_class_map_takes_the_configs_names():
    saved("segformer")
    picture = Image.open("images/wide.png")
    sky, road, car, tree = su.Segmenter("net", one_pass=True)(picture).probs[0]
    joined = {"sky": "nature", "tree": "nature", "road": "made", "car": "made"}
    segmenter = su.Segmenter("net", one_pass=True, classes=["made", "nature"], class_map=joined)
    torch.testing.assert_close(segmenter(picture).probs[0], torch.stack([road + car, sky + tree]))


@slow
def test_shards_repeated_names_and_reduced_labels():
    model, _ = saved("segformer", max_shard_size="50KB")
    assert not Path("net/model.safetensors").exists()
    edit_json("net/config.json", id2label={"0": "door", "1": "wall ", "2": "door", "3": "LABEL_3"})
    edit_json("net/preprocessor_config.json", do_reduce_labels=True)
    loaded = su.load_checkpoint("net")
    assert list(loaded.classes) == ["door", "wall", "door (2)", "class_3"]
    assert (loaded.classes.ids, loaded.ignore_index) == ((1, 2, 3, 4), 0)
    torch.testing.assert_close(loaded.model.network.state_dict(), model.state_dict())


@slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoModel": "own.Net"}}, "code of its own, which is never run"),
        ({"backbone": "owner/backbone", "backbone_config": None}, "never fetched"),
        ({"backbone_config": {"model_type": "timm_backbone"}}, "never fetched"),
        ({"model_type": "oneformer"}, "OneFormer.*--probabilities"),
        ({"model_type": "bert"}, "type bert.*no semantic segmentation"),
        ({"hidden_size": 8}, "another shape than its config"),
        ({"hidden_size": "wide"}, "config cannot be built"),
        ({"pool_scales": [1, 2, 3, 4, 6]}, "lacks .* tensors"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(changes, message):
    saved("upernet")
    edit_json("net/config.json", **changes)
    with pytest.raises(su.SegUncertaintyError, match=message):
        su.load_checkpoint("net")


@slow
def test_a_config_chooses_no_kernel():
    saved("segformer")
    edit_json("net/config.json", attn_implementation="unknown", _attn_implementation_internal="unknown")
    assert su.load_checkpoint("net").model.network.config._attn_implementation in ("eager", "sdpa")


@slow
def test_a_rule_rounds_as_the_library_does():
    from transformers.image_transforms import get_size_with_aspect_ratio

    for height, width, longest in np.random.default_rng(0).integers(90, 400, (3000, 3)).tolist():
        for limit in (None, longest):
            found = ResizeRule(shortest=100, longest=limit).sides_at((height, width))
            assert found == get_size_with_aspect_ratio((height, width), 100, limit)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"feature_extractor_type": "SegformerFeatureExtractor", "size": 512}, (512, 512)),
        (
            {"feature_extractor_type": "MaskFormerFeatureExtractor", "size": 640, "max_size": 2560},
            ResizeRule(shortest=640, longest=2560, multiple=32),
        ),
        (
            {"image_processor_type": "Mask2FormerImageProcessor", "size": {"height": 90, "width": 64}},
            (96, 64),
        ),
        ({"size": 480, "resample": 3}, ResizeRule(sides=(480, 480), cubic=True)),
        ({"size": 480, "do_resize": False}, None),
    ],
)
def test_the_sizes_of_older_processors(config, expected):
    Path("preprocessor_config.json").write_text(json.dumps(config))
    rule = saved_preprocessing(Path("model.safetensors"), InputSpec()).resize
    assert (rule and rule.simplified()) == expected


@pytest.mark.parametrize("config", [{"size": {"max_height": 9}}, {"size": 9, "keep_aspect_ratio": True}])
def test_a_size_that_cannot_be_followed_needs_the_flag(config):
    Path("preprocessor_config.json").write_text(json.dumps(config))
    with pytest.raises(su.SegUncertaintyError, match="--resize"):
        saved_preprocessing(Path("model.safetensors"), InputSpec(normalization="unit"))
    assert saved_preprocessing(Path("model.safetensors"), InputSpec(resize=0)).resize is None


@pytest.fixture
def downloads(monkeypatch):
    """The requests to a hub whose only model is the folder `net`, as `owner/model`."""
    requests = []

    def snapshot_download(name, allow_patterns, local_files_only):
        if not local_files_only:
            requests.append((name, allow_patterns))
        if name != "owner/model" or not requests:
            raise FileNotFoundError("404 Client Error")
        return "net"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return requests


@slow
def test_a_hub_name_is_fetched_once_without_code_or_pickles(downloads):
    saved("segformer")
    for out in ("first", "second"):
        found = predict("owner/model", out, one_pass=True)
    np.testing.assert_array_equal(found.labels("wide"), predict(one_pass=True).labels("wide"))
    assert len(downloads) == 2
    assert all(file.endswith((".json", ".safetensors")) for _, files in downloads for file in files)


def test_a_processor_that_the_cache_lacks_is_fetched(monkeypatch):
    Path("net").mkdir()
    Path("net/model.safetensors").touch()
    Path("net/config.json").write_text('{"model_type": "segformer"}')

    def snapshot_download(name, allow_patterns, local_files_only):
        if not local_files_only:
            Path("net/preprocessor_config.json").write_text("{}")
        return "net"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr(hub, "checked_config", dict)  # which would import the library
    assert (hub.on_disk(Path("owner/model")) / "preprocessor_config.json").is_file()


@pytest.mark.parametrize("path", ["run", "images/run", "runs/unet.pt", "runs/a/b", "../run", "/no/run"])
def test_a_mistyped_path_is_not_sent_to_the_hub(path, downloads):
    with pytest.raises(su.SegUncertaintyError, match="No such file"):
        predict(path)
    assert downloads == []


def test_a_name_that_could_be_either_is_reported_as_both(downloads):
    with pytest.raises(
        su.SegUncertaintyError, match=r"no file or folder runs/unet, and .* hub gave no model"
    ):
        hub.on_disk(Path("runs/unet"))
