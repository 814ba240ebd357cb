"""Each operator of examples/gallery against another way of computing it, in float64."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import opwright as ow

GALLERY = Path(__file__).parents[1] / "examples" / "gallery"


def rotary_embedding(query, key, angles, positions):
    turn = torch.exp(1j * angles[positions])[:, :, None]
    return [
        torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turn).flatten(-2) for x in (query, key)
    ]


def jensen_shannon(student, teacher):
    p, q = (teacher / 2).softmax(-1), (student / 2).softmax(-1)
    return (torch.special.entr((p + q) / 2) - (torch.special.entr(p) + torch.special.entr(q)) / 2).sum(-1).mean()


def geglu(projected, bias):
    value, gate = (projected + bias).unflatten(-1, (2, -1)).unbind(-2)
    return value * gate * torch.special.ndtr(gate)


def deformable_attention(value, places, logits):
    maps, grid = value.permute(0, 3, 4, 1, 2).flatten(0, 1), places.transpose(1, 2).flatten(0, 1) * 2 - 1
    sampled = F.grid_sample(maps, grid, align_corners=False).unflatten(0, (len(value), -1))
    return torch.einsum("bhcqp,bqhp->bqhc", sampled, logits.softmax(-1))


def roi_align(features, items, boxes):
    steps = (torch.arange(14) + 0.5) / 14
    x, y = (torch.lerp(boxes[:, n, None], boxes[:, n + 2, None], steps.double()) for n in (0, 1))
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1) * 2 / features.shape[-1] - 1
    return F.avg_pool2d(F.grid_sample(features[items], grid, padding_mode="border", align_corners=False), 2)


def modulated_group_norm(x, scale, shift):
    return torch.cat([F.silu(F.group_norm(x[n, None], 32, 1 + scale[n], shift[n])) for n in range(len(x))])


def gated_recurrence(gate, candidate):
    states = [torch.zeros_like(gate[:, 0])]
    for z, c in zip(gate.sigmoid().unbind(1), F.softplus(candidate).unbind(1), strict=True):
        states.append((1 - z) * states[-1] + z * c)
    return torch.stack(states[1:], 1)


def correlation_volume(first, second):
    shifted = (F.pad(second, [-dx, dx, -dy, dy]) for dy in range(-4, 5) for dx in range(-4, 5))
    return F.leaky_relu(torch.stack([(first * other).mean(1) for other in shifted], 1), 0.1)


def generalised_iou(first, second):
    def pair(a, b):
        shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
        hull = (max(a[2], b[2]) - min(a[0], b[0])) * (max(a[3], b[3]) - min(a[1], b[1]))
        union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
        return shared / union + union / hull - 1

    return torch.stack([pair(a, b) for a in first for b in second]).view(len(first), -1)


def neighbourhood_attention(query, key, value):
    side = query.shape[2]
    is_near = (torch.arange(side) - torch.arange(side).clamp(3, side - 4)[:, None]).abs() <= 3
    flat = (x.flatten(2, 3) for x in (query, key, value))
    return F.scaled_dot_product_attention(*flat, torch.kron(is_near, is_near)).view_as(query)


def spiking_neuron(current, leak):
    potential, spikes = 0, []
    for step in current:
        potential = leak * potential + step
        smooth = torch.atan(torch.pi * (potential - 1)) / torch.pi
        spikes.append((potential >= 1) + (smooth - smooth.detach()))
        potential = potential - potential * spikes[-1]
    return torch.stack(spikes)


def top_k_routing(logits, bias):
    scores = logits.sigmoid()
    ranks = (scores + bias).argsort(descending=True).argsort()
    gates = F.normalize(scores * (ranks < 4), 1, -1)
    experts = ranks.argsort()[:, :4]
    return gates.gather(1, experts), experts, len(bias) * (ranks < 4).double().mean(0) @ scores.mean(0)


def top_p_sampling(logits, draws):
    picked = []
    for chances, draw in zip((logits / 0.8).softmax(-1), draws, strict=True):
        nucleus = []
        for token in chances.argsort(descending=True).tolist():
            nucleus += [token] if chances[nucleus].sum() <= 0.9 else []
        shares = chances[nucleus] / chances[nucleus].sum()
        rank = (shares.cumsum(0) < draw).sum()
        picked.append((torch.tensor(nucleus)[rank], shares[rank].log()))
    return [torch.stack(part) for part in zip(*picked, strict=True)]


SIZES = {
    top_k_routing: (37, 24),
    top_p_sampling: (5, 301),
    rotary_embedding: (2, 9, 4, 24),
    jensen_shannon: (7, 301),
    geglu: (9, 37),
    spiking_neuron: (5, 3, 37),
    deformable_attention: (2, 6, 11, 3, 5, 18),
    roi_align: (2, 18, 9, 5),
    modulated_group_norm: (2, 64, 5),
    gated_recurrence: (2, 33, 19),
    correlation_volume: (2, 6, 9, 21),
    generalised_iou: (9, 19),
    neighbourhood_attention: (2, 2, 10, 18),
}


def with_gradients(function, arguments):
    results = function(*arguments)
    results = [results] if torch.is_tensor(results) else list(results)
    floats = [r for r in results if r.is_floating_point()]
    weights = [(torch.arange(r.numel()) * 5 % 7 / 4 - 0.625).view(r.shape).to(r) for r in floats]
    return results + list(torch.autograd.grad(floats, [a for a in arguments if a.requires_grad], weights))


def assert_matches_reference(reference, device):
    names = runpy.run_path(str(GALLERY / f"{reference.__name__}.py"))
    arguments = names["example"](*SIZES[reference])
    before = ow.cache_info().launches
    got = with_gradients(
        names[reference.__name__], [a.detach().to(device).requires_grad_(a.requires_grad) for a in arguments]
    )
    assert ow.cache_info().launches > before
    wanted = with_gradients(reference, [a.double() if a.is_floating_point() else a for a in arguments])
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a.cpu().double(), b.double(), rtol=0, atol=2e-5 * b.abs().max().item())


def test_every_file_has_a_reference():
    assert {file.stem for file in GALLERY.glob("*.py")} == {"adamw", *(reference.__name__ for reference in SIZES)}


def test_the_optimizer_follows_pytorch_s(device):
    names = runpy.run_path(str(GALLERY / "adamw.py"))
    exact = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(9, 37), (37,), (), (2, 3, 5)]]
    weights = [weight.detach().float().to(device).requires_grad_() for weight in exact]
    optimizers = names["AdamW"](weights, lr=0.1), torch.optim.AdamW(exact, lr=0.1)
    for step in range(4):
        for weight, wide in zip(weights, exact, strict=True):
            wide.grad = torch.randn_like(wide)
            weight.grad = wide.grad.float().to(device)
        before = ow.cache_info()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
        after = ow.cache_info()
        assert not step or (after.compiles, after.launches) == (before.compiles, before.launches + len(weights))
    torch.testing.assert_close([weight.cpu() for weight in weights], [wide.float() for wide in exact])
    ow.check(names["adamw"], *names["example"]([(5, 3), (4,)]))


@pytest.mark.parametrize("reference", SIZES)
def test_values_and_gradients(reference):
    assert_matches_reference(reference, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("reference", SIZES)
def test_values_and_gradients_on_every_device(reference, device):
    assert_matches_reference(reference, device)


@pytest.mark.slow
@pytest.mark.parametrize("reference", SIZES)
def test_each_file_checks_itself_at_full_size(reference, capsys):
    runpy.run_path(str(GALLERY / f"{reference.__name__}.py"), run_name="__main__")
    assert "kernel" in capsys.readouterr().out
