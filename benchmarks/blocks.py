"""Three ways in which people write a transformer block."""

import torch
import torch.nn.functional as F
from torch import nn

BATCH, TOKENS, WIDTH, HEADS = 8, 128, 256, 4


class Gpt(nn.Module):
    """Layer norm, fused attention and GELU."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in self.project(self.first_norm(x)).chunk(3, -1)
        )
        x = x + self.merge(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second_norm(x))


class Llama(nn.Module):
    """RMS norm, rotary embeddings, attention and SwiGLU, all spelled out."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.first_gain, self.second_gain = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)
        angles = torch.outer(torch.arange(1024.0), 10000 ** -torch.linspace(0, 1, width // heads // 2)).repeat(1, 2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, x):
        tokens, h = x.shape[1], normalised(x) * self.first_gain
        q, k, v = (f(h).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        q, k = (t * self.cos[:tokens] + quarter_turn(t) * self.sin[:tokens] for t in (q, k))
        is_later = torch.ones(tokens, tokens, dtype=torch.bool, device=x.device).triu(1)
        weights = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(is_later, -torch.inf).softmax(-1)
        x = x + self.merge((weights @ v).transpose(1, 2).flatten(2))
        h = normalised(x) * self.second_gain
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def normalised(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def quarter_turn(x):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1)


def encoder_layer(width, heads):
    """PyTorch's own, with its default dropout."""
    return nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True)


BLOCKS = {"GPT": Gpt, "Llama": Llama, "TransformerEncoderLayer": encoder_layer}


def training_step(name, device, backend):
    """Forward, a loss, backward and AdamW. With a back end, all of them are compiled."""
    torch.manual_seed(0)
    block = BLOCKS[name](WIDTH, HEADS).to(device)
    optimizer = torch.optim.AdamW(block.parameters(), foreach=True)
    x, target = (torch.randn(BATCH, TOKENS, WIDTH).to(device) for _ in range(2))
    x.requires_grad_()

    def loss_of(x, target):
        return F.mse_loss(block(x), target)

    update = optimizer.step
    if backend:
        loss_of, update = (torch.compile(function, backend=backend) for function in (loss_of, update))

    def step():
        optimizer.zero_grad()
        x.grad = None
        loss_of(x, target).backward()
        update()
        return block_until_done(next(block.parameters()))

    return step


def block_until_done(tensor):
    return tensor.detach().flatten()[0].item()
