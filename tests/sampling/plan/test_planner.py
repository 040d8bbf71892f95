"""What the plan shares between samples, what it follows between calls, and when it gives up."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.sampling.plan import planner
from tests.sampling.support import Net, checked_plan, conv, evaluator, images, samples_of, small_net


def test_what_no_random_layer_reaches_runs_once():
    model, batches = small_net(), []
    model[0].register_forward_hook(lambda module, inputs, output: batches.append(len(output)))
    sampler = evaluator(model, samples=7)
    sampler.predict(images())
    batches.clear()
    sampler.predict(images())
    assert batches == [1]


def in_place_dropout(net, x):
    shared = net.stem(x)
    return net.head(F.dropout(shared, 0.5, net.training, inplace=True) + shared)


def in_place_leaky_relu(net, x):
    shared = net.stem(x)
    random = net.dropout(shared)
    return net.head(random + F.leaky_relu_(shared, 0.3))


def in_place_sum(net, x):
    shared = net.stem(x)
    shared += net.dropout(shared)
    return net.head(shared)


def in_place_input(net, x):
    x -= 0.5
    return net.head(net.dropout(net.stem(x)))


@pytest.mark.parametrize("forward", [in_place_dropout, in_place_leaky_relu, in_place_sum, in_place_input])
@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.filterwarnings("ignore:the memory budget")
def test_in_place_calls_on_a_shared_value(forward, budget):
    inputs = images()
    checked_plan(
        Net(forward, stem=conv(3, 4), head=conv(4, 3), dropout=nn.Dropout()).eval(),
        inputs,
        memory_budget=budget,
    )
    assert torch.equal(inputs, images())


def test_a_write_through_a_view_falls_back():
    def forward(net, x):
        shared = net.stem(x)
        shared[:, :2].add_(net.dropout(shared)[:, 2:])
        return shared

    model = Net(forward, stem=conv(3, 4), dropout=nn.Dropout()).eval()
    with pytest.warns(su.SegUncertaintyWarning, match="plain loop"):
        found = samples_of(model, images())
    torch.testing.assert_close(found, samples_of(model, images(), plan=False))


def test_a_network_that_branches_on_values_uses_the_plain_loop_and_says_so():
    model = Net(lambda net, x: net.inner(x if x.mean() > 0 else -x), inner=small_net())
    with pytest.warns(su.SegUncertaintyWarning, match=r"cannot be captured.*plain loop"):
        found = samples_of(model, images())
    torch.testing.assert_close(found, samples_of(model, images(), plan=False))


def test_a_branch_on_size_is_right_on_both_sides():
    branching = Net(lambda net, x: net.conv(x * 2 if x.shape[-1] > 20 else x), conv=conv(3, 3))
    checked_plan(nn.Sequential(small_net(), branching), images(), images(size=(8, 30)), images())


@pytest.mark.parametrize("height", [128, 256])
def test_windows_in_the_batch_axis_are_right_where_the_probe_saw_only_one(height):
    def forward(net, x):
        windows = net.stem(x).unflatten(2, (-1, 64)).transpose(1, 2).flatten(0, 1)
        return net.dropout(windows).unflatten(0, (-1, x.shape[2] // 64)).transpose(1, 2).flatten(2, 3)

    checked_plan(Net(forward, stem=conv(3, 3), dropout=nn.Dropout()), images(size=(height, 4)), samples=4)


def test_one_plan_serves_every_size(monkeypatch):
    captures, capture = [], planner.capture
    monkeypatch.setattr(planner, "capture", lambda *args: captures.append(1) or capture(*args))
    checked_plan(small_net(), *(images(size=(5 + n, 30 - n)) for n in range(12)))
    assert len(captures) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.data.mul_(2),
        lambda model: model[5].weight.data.neg_(),
        lambda model: model[6].running_mean.add_(torch.arange(3)),
        lambda model: setattr(model[5], "weight", nn.Parameter(model[5].weight * 3)),
        lambda model: setattr(model[3], "p", 0.1),
        lambda model: model.__setitem__(2, nn.Tanh()),
        lambda model: model[4].register_forward_hook(lambda module, inputs, output: output * 2),
    ],
)
def test_a_change_between_calls_is_followed(change):
    model = small_net().extend([conv(3, 3), nn.BatchNorm2d(3)]).eval()
    sampler = evaluator(model)
    before = sampler.predict(images()).probs
    change(model)
    after = sampler.predict(images()).probs
    assert not torch.allclose(before, after, atol=1e-3)
    torch.testing.assert_close(after, evaluator(model, plan=False).predict(images()).probs)


@pytest.mark.parametrize("plan", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[3].config, "rate", 0.1),
        lambda model: model[3].config.head.update(gain=3),
        lambda model: setattr(model[5], "as_probabilities", True),
    ],
)
def test_a_changed_setting_is_followed(change, plan):
    def forward(net, x):
        return F.dropout(x, net.config.rate, net.training) * net.config.head["gain"]

    model = small_net(Net(forward, config=SimpleNamespace(rate=0.5, head={"gain": 1})))
    model.append(Net(lambda net, x: x.softmax(1) if net.as_probabilities else x, as_probabilities=False))
    sampler = evaluator(model, plan=plan)
    sampler.predict(images())
    change(model)
    expected = evaluator(model, plan=False).predict(images()).probs
    torch.testing.assert_close(sampler.predict(images()).probs, expected)


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: net.layers[3:](net.layers[:3](x)),
        lambda net, x: nn.Upsample(scale_factor=2)(nn.Dropout(0.3)(net.layers(x))),
    ],
)
def test_modules_that_are_made_inside_a_forward_are_captured(forward):
    checked_plan(Net(forward, layers=small_net()))


@pytest.mark.filterwarnings("ignore:cpu has no")
def test_a_block_that_turns_autocast_off_keeps_its_precision():
    def forward(net, x):
        with torch.autocast("cpu", enabled=False):
            return net.conv(x.float() * 1e6) / 1e6

    model = small_net().append(Net(forward, conv=conv(3, 3)))
    found = samples_of(model, images(), precision="fp16")
    torch.testing.assert_close(found, samples_of(model, images()), atol=2e-3, rtol=0)


def test_a_refilled_input_buffer_gives_a_fresh_result():
    sampler, buffer = evaluator(small_net()), images()
    first = sampler.predict(buffer)
    kept = first.probs.clone()
    second = sampler.predict(buffer.copy_(images(seed=5)))
    assert torch.equal(second.probs, evaluator(small_net()).predict(images(seed=5)).probs)
    assert torch.equal(first.probs, kept)


def test_a_fixed_module_that_gives_a_tuple_runs_once_when_its_caller_asks_for_the_type():
    def stage(net, x):
        output = net.pool(net.stem(x))
        return (net.dropout(output[0]), *output[1:]) if isinstance(output, tuple) else net.dropout(output)

    torch.manual_seed(0)
    inner = Net(stage, stem=conv(3, 4), pool=nn.MaxPool2d(2, return_indices=True), dropout=nn.Dropout())
    net = Net(lambda n, x: F.max_unpool2d(*n.stage(n.first(x)), [2, 2]), first=conv(3, 3), stage=inner)
    assert checked_plan(net.eval()) == ["drop", "max_unpool2d", "output"]
