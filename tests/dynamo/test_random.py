import torch
import torch.nn.functional as F
from dynamo.comparison import assert_near, compiled, watched
from torch.utils.checkpoint import checkpoint


def test_dropout_is_fused_and_backward_uses_its_mask(device):
    x = torch.ones(20_000).to(device).requires_grad_()
    fast = compiled(lambda x: F.dropout(x * 3, 0.25))
    with watched() as work:
        y = fast(x)
        y.backward(torch.ones(20_000).to(device))
    assert work.launches == 2 and not work.left
    assert_near(y.cpu().unique(), torch.tensor([0.0, 4.0]))
    assert abs((y.cpu() == 0).float().mean() - 0.25) < 0.015
    assert_near(x.grad, y.cpu())


def test_draws_follow_the_seed_and_are_independent():
    fast = compiled(lambda x: torch.stack([torch.randn_like(x), torch.randn_like(x), torch.randn(x.shape) + x]))
    x = torch.zeros(5000)
    torch.manual_seed(1)
    first, second = fast(x), fast(x)
    torch.manual_seed(1)
    assert torch.equal(fast(x), first)
    assert (torch.cat([first, second]).cov() - torch.eye(6)).abs().max() < 0.08


def test_a_draw_is_the_same_for_all_its_users():
    def twice(x):
        noise = torch.rand(x.shape)
        return x + noise, (noise @ x) * 0 + noise

    assert_near(*compiled(twice)(torch.zeros(8, 8)))


def test_checkpointing_draws_the_same_mask_again():
    x = torch.ones(500, requires_grad=True)
    y = compiled(lambda x: checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=False))(x)
    y.sum().backward()
    assert 0 < y.count_nonzero() < 500
    assert_near(x.grad, 2 * y)
