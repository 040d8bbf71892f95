import json

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tools import launch
from tools.studies import TOOLS, uci


def test_the_written_gradients_equal_autograds_for_each_network():
    torch.manual_seed(0)
    networks = uci.Networks(torch.tensor([[0.1], [0.4]]), splits=3, features=4)
    networks.first_bias.normal_()
    x, y, penalty = torch.randn(3, 4, 9), torch.randn(3, 1, 9), torch.tensor([0.01, 0.3]).view(2, 1, 1, 1)
    state = torch.get_rng_state()
    networks.set_gradients(x, y, penalty)
    torch.set_rng_state(state)
    on_inputs, on_hidden = networks.mask(4, 9), networks.mask(uci.HIDDEN, 9)

    for setting, split in np.ndindex(2, 3):
        own = [parameter[setting, split].clone().requires_grad_() for parameter in networks.parameters]
        first, first_bias, second, second_bias = own
        hidden = F.relu(first @ (x[split] * on_inputs[setting, 0]) + first_bias)
        loss = F.mse_loss(second @ (hidden * on_hidden[setting, 0]) + second_bias, y[split])
        loss = loss + penalty[setting].item() * (first.square().sum() + second.square().sum())
        found = tuple(parameter.grad[setting, split] for parameter in networks.parameters)
        torch.testing.assert_close(found, torch.autograd.grad(loss, own))


def test_it_finds_the_noise_of_a_linear_data_set_in_the_targets_units(tmp_path, capsys, request):
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    random = np.random.default_rng(0)
    x = random.normal(size=(120, 2))
    y = 100 + x @ [8, -5] + 2 * random.normal(size=120)
    files = {"data": np.column_stack([y, x, np.ones(120)]), "index_features": [1, 2, 3], "index_target": [0]}
    for split in range(2):
        files[f"index_train_{split}"], files[f"index_test_{split}"] = np.split(random.permutation(120), [90])
    for name, values in files.items():
        np.savetxt(tmp_path / f"{name}.txt", values)

    launch(
        "tools.studies",
        TOOLS,
        ["uci", str(tmp_path), "--tau", "0.001", "0.25", "--splits", "2", "--epochs", "400"],
    )
    *splits, last = capsys.readouterr().out.splitlines()
    result = json.loads(last)
    assert ["tau 0.25" in line for line in splits] == [True, True]
    assert result["rmse"] == pytest.approx(2, abs=0.5)
    assert result["log_likelihood"] == pytest.approx(-np.log(2 * np.pi * np.e * 4) / 2, abs=0.25)
    assert result["rmse_standard_error"] > 0 < result["log_likelihood_standard_error"]


def test_a_missing_folder_is_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"cannot read 20 splits from .*data\.txt"):
        launch("tools.studies", TOOLS, ["uci", str(tmp_path), "--tau", "1"])
