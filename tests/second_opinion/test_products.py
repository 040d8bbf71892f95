import pytest
import torch
from torch.nn import functional as F

from seg_uncertainty.second_opinion.products import greatest, linear


@pytest.mark.parametrize("shape", [(7, 5), (2, 3, 4, 5), (0, 5)])
def test_linear_and_its_gradients_agree_with_float64(shape):
    torch.manual_seed(0)
    given = [torch.randn(shape), torch.randn(5, 6).T, torch.randn(6)]
    ours = [each.clone().requires_grad_() for each in given]
    exact = [each.double().requires_grad_() for each in given]
    found, expected = linear(*ours), F.linear(*exact)
    found.sin().sum().backward()
    expected.sin().sum().backward()
    torch.testing.assert_close(found, expected.float())
    for own, other in zip(ours, exact, strict=True):
        torch.testing.assert_close(own.grad, other.grad.float())


@pytest.mark.parametrize("columns", [5, 384, 1000, 4099])
@pytest.mark.parametrize("count", [1, 3, 5])
def test_the_greatest_values_are_those_of_a_sort(columns, count):
    values = torch.randn(50, columns, generator=torch.Generator().manual_seed(columns))
    values[0] = torch.arange(columns)  # its greatest lie in the columns that fill no group
    values[1, :: max(1, columns // 32)] += 10  # its greatest share one group
    found, places = greatest(values, count)
    expected = values.sort(descending=True)
    assert torch.equal(found, expected.values[:, :count])
    assert torch.equal(places, expected.indices[:, :count])
