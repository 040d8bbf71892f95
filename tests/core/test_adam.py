import torch

from seg_uncertainty.core.adam import Adam


def test_it_takes_the_steps_of_torchs_adamw():
    start = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    adam, reference = Adam([ours], weight_decay=0.3), torch.optim.AdamW([theirs], 0.1, weight_decay=0.3)
    for _ in range(5):
        adam.step((ours.T @ start).sin().sum(), 0.1)
        reference.zero_grad()
        (theirs.T @ start).sin().sum().backward()
        reference.step()
    torch.testing.assert_close(ours, theirs)
