"""The stand-in behaves as CUDA is documented to."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.gpu.standin import DEVICE, StandIn

ON_DEVICE = {
    "to": lambda: torch.ones(3).to("cuda"),
    "cuda": lambda: torch.ones(3).cuda(),
    "to a tensor": lambda: torch.ones(3).double().to(torch.ones(1).cuda()),
    "factory": lambda: torch.ones(3, device="cuda:0"),
    "from data": lambda: torch.tensor([1.0, 1, 1], device=DEVICE),
    "like": lambda: torch.ones_like(torch.zeros(3), device="cuda"),
    "new": lambda: torch.zeros(1).cuda().new_ones(3),
    "new from data": lambda: torch.zeros(1).cuda().new_tensor([1, 1, 1]),
    "view": lambda: torch.ones(2, 3).cuda()[1],
    "cast": lambda: torch.ones(3).cuda().to(torch.int64).float(),
    "result": lambda: torch.zeros(3).cuda() + torch.tensor(1.0),
    "deep copy": lambda: copy.deepcopy(torch.ones(3).cuda()),
    "in a thread": lambda: ThreadPoolExecutor(1).submit(torch.ones, 3, device="cuda").result(),
}


@pytest.mark.parametrize("way", ON_DEVICE)
def test_a_tensor_says_where_it_is(gpu, way):
    tensor = ON_DEVICE[way]()
    assert (tensor.device, tensor.is_cuda, tensor.is_cpu) == (DEVICE, True, False)
    assert tensor.to("cuda") is tensor
    assert tensor.cpu().is_cpu and tensor.cpu().numpy().tolist() == tensor.tolist() == [1, 1, 1]
    assert tensor.is_cuda and torch.zeros_like(tensor, device="cpu").is_cpu


@pytest.mark.parametrize(
    "fault",
    [
        lambda there, here: there + here,
        lambda there, here: here.sum().add_(there.sum()),
        lambda there, here: torch.cat([here, there]),
        lambda there, here: here[there.long()],
        lambda there, here: there.gather(0, here.long()),
        lambda there, here: nn.Linear(3, 1)(there),
        lambda there, here: there.numpy(),
        lambda there, here: np.asarray(there),
        lambda there, here: here.to("cuda:1"),
    ],
)
def test_it_refuses_what_cuda_refuses(gpu, fault):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        fault(torch.ones(3).cuda(), torch.ones(3))


@pytest.mark.parametrize(
    ("job", "uploads", "launches", "syncs"),
    [
        (lambda there, here: here * 2, 0, 0, 0),
        (lambda there, here: there[None].T.expand(3, 2), 0, 0, 0),
        (lambda there, here: (there * 2).sum(), 0, 2, 0),
        (lambda there, here: here.cuda(), 1, 0, 1),
        (lambda there, here: here.to("cuda", non_blocking=True), 1, 0, 0),
        (lambda there, here: there.copy_(here), 1, 0, 1),
        (lambda there, here: torch.tensor([1], device="cuda"), 1, 0, 1),
        (lambda there, here: there[here.long()], 1, 1, 1),
        (lambda there, here: there.cpu(), 0, 0, 1),
        (lambda there, here: here.copy_(there), 0, 0, 1),
        (lambda there, here: bool(there[0]), 0, 0, 1),
        (lambda there, here: there.tolist(), 0, 0, 1),
        (lambda there, here: there[there > 0], 0, 2, 1),
        (lambda there, here: there.nonzero(), 0, 1, 1),
    ],
)
def test_it_counts(gpu, job, uploads, launches, syncs):
    there, here = torch.ones(3).cuda(), torch.ones(3)
    with gpu.counting() as counts:
        job(there, here)
    assert (counts.uploads, counts.launches, counts.syncs) == (uploads, launches, syncs)


def test_a_network_learns_as_on_the_cpu(gpu):
    here = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2))
    there, inputs = copy.deepcopy(here).cuda(), torch.randn(2, 2, 6, 6)
    for model, device in ((here, "cpu"), (there, "cuda")):
        F.cross_entropy(model(inputs.to(device)), torch.ones(2, 2, 2, device=device).long()).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert there[0].weight.is_cuda and there[0].weight.grad.is_cuda and there[1].running_mean.is_cuda
    torch.testing.assert_close(there[0].weight.cpu(), here[0].weight)


def test_the_device_has_its_own_generator(gpu):
    host, device = torch.get_rng_state(), torch.cuda.get_rng_state()
    with torch.random.fork_rng([DEVICE]):
        first = torch.rand(3, device="cuda")
        assert torch.equal(torch.get_rng_state(), host)
        assert not torch.equal(torch.cuda.get_rng_state(), device)
    assert torch.equal(torch.rand(3, device="cuda"), first)


def test_tf32_rounds_convolutions_where_the_flag_allows(gpu, monkeypatch):
    gpu.tf32, values = True, torch.full((1, 1, 1, 1), 1 + 2**-12).cuda()
    assert F.conv2d(values, values).item() == 1
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert F.conv2d(values, values).item() > 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
def test_it_leaves_nothing_behind():
    with StandIn():
        tensor = torch.ones(1).cuda()
    assert not torch.cuda.is_available() and tensor.is_cpu
