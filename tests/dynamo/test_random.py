import pytest
import torch
import torch.nn.functional as F
from dynamo.comparison import assert_near, compiled, watched
from torch.utils.checkpoint import checkpoint

import opwright as ow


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


def checkpointed(function):
    return lambda x: checkpoint(function, x, use_reentrant=False)


DRAWS = {
    "dropout": lambda x: F.dropout(x),
    "op": ow.op(lambda x: F.dropout(x)),
    "two draws": lambda x: F.dropout(x) * torch.rand(x.shape, device=x.device),
    "not in the table": lambda x: x * torch.randperm(512, device=x.device),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_checkpoint_draws_the_same_numbers_again(device, draw):
    fast, results = compiled(checkpointed(DRAWS[draw])), []
    for _ in range(2):
        x = torch.ones(512).to(device).requires_grad_()
        results.append(fast(x))
        torch.rand(3, device=device)
        results[-1].sum().backward()
        assert_near(x.grad, results[-1].cpu())
    assert not torch.equal(*results)


def test_a_checkpoint_saves_a_seed_in_place_of_the_mask_and_stays_fused(device):
    x, saved = torch.ones(4096).to(device).requires_grad_(), []
    with watched() as work, torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = compiled(checkpointed(lambda x: F.dropout(x * 3, 0.25)))(x)
        y.sum().backward()
    assert [t.nbytes for t in saved if t.data_ptr() != x.data_ptr()] == [8] and not work.left
    assert abs((y.cpu() == 0).float().mean() - 0.25) < 0.03


def test_a_checkpoint_that_draws_runs_without_gradients(device):
    y = compiled(checkpointed(DRAWS["dropout"]))(torch.ones(512).to(device))
    assert y.cpu().unique().tolist() == [0, 2]


@pytest.mark.parametrize("budget", [0.01, 0.5])
def test_the_partitioner_never_draws_anew_to_save_memory(device, budget):
    def noisy(x):
        return x * torch.rand(x.shape, device=x.device) * torch.full_like(x, 0.5).bernoulli() * DRAWS["op"](x * 0 + 1)

    x = torch.ones(512).to(device).requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = compiled(noisy)(x)
    y.sum().backward()
    assert_near(x.grad, y.cpu())


@pytest.mark.parametrize("draw", [torch.randn_like, lambda x: x.detach().clone().exponential_()])
def test_two_draws_that_look_alike_differ_in_training(device, draw):
    difference = compiled(lambda x: x * (draw(x) - draw(x)))(torch.ones(512).to(device).requires_grad_())
    assert difference.cpu().std() > 1


def test_a_reentrant_checkpoint_around_compiled_code_draws_the_same_numbers(device):
    """It runs the function without gradients and then with them. Those are two graphs, whose regions differ."""

    def noisy(x, w):
        clamped = (w @ w + torch.rand_like(w)).clamp(0, 1)
        return x * torch.rand_like(x), clamped

    x, w = (torch.ones(16, 16).to(device).requires_grad_() for _ in "xw")
    y = checkpoint(compiled(noisy), x, w, use_reentrant=True)[0]
    y.sum().backward()
    assert_near(x.grad, y.cpu())


def test_a_checkpoint_draws_the_same_numbers_in_a_call_whose_inputs_overlap(device):
    def body(x, a, b):
        a.add_(b * 1)
        return checkpoint(F.dropout, x, use_reentrant=False)

    x, memory = torch.ones(512).to(device).requires_grad_(), torch.ones(5).to(device)
    y = compiled(body)(x, memory[1:], memory[:-1])
    y.sum().backward()
    assert_near(x.grad, y.cpu())
