import copy
import pickle
from collections import OrderedDict, namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.models.dropout import added_dropout

Pair = namedtuple("Pair", "features indices")


def block(before, after, dims=2):
    convolution, norm = (getattr(nn, f"{kind}{dims}d") for kind in ("Conv", "BatchNorm"))
    return nn.Sequential(convolution(before, after, 3, padding=1), norm(after), nn.ReLU())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 4), block(4, 8), block(8, 16)])
        self.up = nn.Sequential(block(16, 8), block(8, 4))
        self.head = nn.Conv2d(4, 2, 1)
        self.aux_head = nn.Conv2d(16, 32, 3)

    def forward(self, features):
        for stage in self.down:
            features = stage(features)
        return self.head(self.up(features))


class Returns(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, features):
        return self.pack(features)


def random_only(model):
    for module in model.modules():
        module.training = "Dropout" in type(module).__name__
    return model


CALLED = [name for name, _ in Net().named_modules() if name not in ("", "down", "aux_head")]
IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@given(where=st.lists(st.sampled_from(CALLED), min_size=1), kind=st.sampled_from(["element", "channel"]))
def test_at_any_sites_it_keeps_keys_and_output_drops_once_and_can_be_undone(where, kind):
    torch.manual_seed(0)
    model = Net().eval()
    keys, layout, plain = list(model.state_dict()), repr(model), model(IMAGES)

    assert su.add_dropout(model, 0.3, where=where, kind=kind) is model
    assert list(model.state_dict()) == keys
    calls = []
    for module in model.modules():
        if "Dropout" in type(module).__name__:
            module.register_forward_pre_hook(lambda module, _: calls.append(module))
    assert torch.equal(model(IMAGES), plain)
    assert len(calls) == len(set(calls)) == len(set(where))
    assert not torch.equal(random_only(model)(IMAGES), plain)

    assert su.remove_dropout(model) is model
    assert repr(model) == layout
    assert torch.equal(random_only(model)(IMAGES), plain)


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("kind", ["element", "channel"])
def test_it_drops_the_stated_share_of_values_or_of_whole_maps(dims, kind):
    torch.manual_seed(0)
    model = nn.Sequential(getattr(nn, f"Conv{dims}d")(1, 500, 1))
    images = torch.ones(4, 1, *[4] * dims)
    plain = model(images)
    ratio = (su.add_dropout(model, 0.25, where="0", kind=kind)(images) / plain).flatten(2)
    dropped = ratio == 0
    torch.testing.assert_close(ratio, (~dropped) / 0.75)
    assert dropped.float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert torch.equal(dropped.all(dim=2), dropped.any(dim=2)) == (kind == "channel")


@pytest.mark.parametrize(
    ("pack", "dropped", "kept"),
    [
        (lambda x: (x, x), [0], [1]),
        (lambda x: Pair(x, x), [0], [1]),
        (lambda x: [x, x], [0, 1], []),
        (lambda x: OrderedDict(low=x, high=x), ["low", "high"], []),
    ],
)
def test_a_site_may_return_several_things(pack, dropped, kept):
    ones = torch.ones(1000)
    output = su.add_dropout(nn.Sequential(Returns(pack)), 0.5, where="0")(ones)
    assert type(output) is type(pack(ones))
    assert all(set(output[key].tolist()) == {0, 2} for key in dropped)
    assert all(output[key] is ones for key in kept)


def test_the_general_rule_takes_the_bottleneck_and_the_stages_after_it():
    assert su.dropout_sites(Net()) == ["down.2", "up.0", "up.1"]


def test_the_order_of_declaration_and_unused_layers_do_not_matter():
    model = Net()
    for name in ("head", "up", "down"):
        model._modules[name] = model._modules.pop(name)
    model.spare = block(64, 64)
    assert su.dropout_sites(model) == ["up.0", "up.1", "down.2"]


def test_choosing_sites_leaves_the_network_and_the_generator_alone():
    model = Net()
    model.down[0].eval()
    before, generator = copy.deepcopy(model), torch.get_rng_state()
    su.dropout_sites(model)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert [layer.training for layer in model.modules()] == [layer.training for layer in before.modules()]
    assert not any(layer._forward_hooks for layer in model.modules())
    assert torch.equal(torch.get_rng_state(), generator)

    lazy = su.add_dropout(nn.Sequential(nn.LazyConv2d(4, 1), nn.Conv2d(4, 2, 1)))
    assert lazy(torch.ones(1, 7, 2, 2)).shape == (1, 2, 2, 2)


def test_in_a_flat_network_dropout_follows_the_norm_and_activation():
    assert su.dropout_sites(nn.Sequential(*block(3, 8), nn.Conv2d(8, 2, 1))) == ["2"]
    assert su.dropout_sites(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))) == ["1"]


def test_adding_again_replaces_the_rate():
    model = su.add_dropout(su.add_dropout(Net(), 0.5), 0.1)
    assert [module.p for module in model.modules() if isinstance(module, nn.Dropout)] == [0.1] * 3


def test_removing_leaves_the_networks_own_dropout():
    model = nn.Sequential(block(3, 4), nn.Dropout(0.3), nn.Conv2d(4, 2, 1))
    su.remove_dropout(su.add_dropout(model))
    assert [module.p for module in model.modules() if isinstance(module, nn.Dropout)] == [0.3]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_dropout_of_its_own(clone):
    model = su.add_dropout(Net(), 0.5).eval()
    twin = random_only(clone(model))
    assert not torch.equal(twin(IMAGES), twin(IMAGES))
    assert torch.equal(model(IMAGES), su.remove_dropout(twin)(IMAGES))
    assert len(added_dropout(model)) == 3


def test_names_inside_a_wrapper_need_no_prefix():
    model = Net()
    su.add_dropout(nn.DataParallel(model), where=["up.0", "module.up.1"])
    assert [entry["site"] for entry in added_dropout(model)] == ["up.0", "up.1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": ["up.0", "up.7"]}, r"no layer named 'up.7'; the nearest names are up\."),
        ({"where": "down"}, "never called"),
        ({"where": ""}, "whole network"),
        ({"where": []}, "names no layer"),
        ({"where": [nn.ReLU()]}, "dotted names"),
        ({"p": 20}, "below 1"),
        ({"p": float("nan")}, "below 1"),
        ({"kind": "spatial"}, "'element' or 'channel'"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options, message):
    model = Net()
    with pytest.raises(su.SegUncertaintyError, match=message):
        su.add_dropout(model, **options)
    assert added_dropout(model) == []


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_networks_that_cannot_take_dropout_say_why():
    with pytest.raises(su.SegUncertaintyError, match="no hidden convolution"):
        su.add_dropout(nn.Conv2d(3, 2, 1))
    with pytest.raises(su.SegUncertaintyError, match="not a OrderedDict"):
        su.add_dropout(Net().state_dict())
    for compiled in (torch.jit.script(Net()), torch.jit.trace(Net().eval(), IMAGES)):
        with pytest.raises(su.SegUncertaintyError, match="TorchScript"):
            su.add_dropout(compiled)
