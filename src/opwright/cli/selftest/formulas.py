"""The bodies that the self-test compiles, and arguments for some of them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from opwright.ops.scan import scan

Tensors = tuple[Tensor, ...]


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x + torch.sin(alpha * x) ** 2 / alpha


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return F.silu(a) * b


def elementary(x: Tensor) -> Tensors:
    positive = x * x + 0.5
    return x.exp(), x.tanh(), x.erf(), (9 * x).cos(), positive.log(), positive.rsqrt(), F.softplus(x), x / positive


def transposed_gate(x: Tensor, y: Tensor) -> Tensor:
    return x.T.sigmoid() * y


def joined(x: Tensor, y: Tensor) -> Tensor:
    return F.pad(torch.cat([x, -y], 1), [2, 3]).exp()


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def down_columns(x: Tensor) -> Tensors:
    return x.square().sum(0), x.amax(0), x.argmin(0)


def over_everything(x: Tensor, y: Tensor) -> Tensors:
    return (x * y).square().mean(), x.argmax(), (x > 4).any()


def product(x: Tensor, y: Tensor) -> Tensor:
    return x @ y


def gated_product(x: Tensor, y: Tensor) -> Tensor:
    return (x @ y / math.sqrt(x.shape[-1])).tanh()


def clipped_products(x: Tensor, y: Tensor, z: Tensor, a: Tensor, b: Tensor) -> Tensors:
    return (x @ y).clamp(-4.5, 4.5) @ z, a @ b.mT


def products_without_gradients(*operands: Tensor) -> Tensors:
    return tuple(result.detach() for result in clipped_products(*operands))


def products_and_attention(*operands: Tensor) -> Tensors:
    return *clipped_products(*operands[:-3]), causal_attention(*operands[-3:])


def integer_products(a: Tensor, b: Tensor, c: Tensor, x: Tensor, y: Tensor, z: Tensor) -> Tensors:
    """In each layout, and with either sign of bytes."""
    other = c.view(torch.uint8 if c.dtype is torch.int8 else torch.int8) if c.itemsize == 1 else c
    return a.int() @ x.int(), b.int() @ y.int().T, c.int().T @ z.int(), other.int().T[1:] @ z.int()


def l1_distances(x: Tensor, y: Tensor) -> Tensor:
    return (x[:, None] - y).abs().sum(-1)


def nearest(x: Tensor, y: Tensor) -> Tensor:
    return (x[:, None] - y).square().sum(-1).min(1).values


def convolution(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(x, weight, stride=2, padding=1)


def look_up(table: Tensor, rows: Tensor) -> Tensor:
    return table[rows].square()


def add_rows(x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    return x.index_add(0, rows, updates * updates)


def running_sums(x: Tensor) -> Tensor:
    return x.square().cumsum(1)


def top_five(x: Tensor) -> Tensors:
    return tuple(x.topk(5))


def integer_arithmetic(x: Tensor, y: Tensor) -> Tensors:
    return x * y - x, x // (y | 1), x % (y | 1), (x ^ y) >> 2, x.maximum(y), x.sum(1), x.float()


def logic(x: Tensor, y: Tensor) -> Tensors:
    return x ^ y, (x & y).any(0), (x | y).all(1), x.sum(1)


def conversions(x: Tensor, y: Tensor) -> Tensors:
    """For the types that PyTorch can only store. Bits are compared, since a tolerance in float8 would pass anything."""
    bits = getattr(torch, f"int{8 * x.dtype.itemsize}")
    return x.float() * y, y.detach().abs().to(x.dtype).view(bits)


def rotations(x: Tensor, y: Tensor) -> Tensor:
    return (x * y.conj()).exp().sum(1)


def recurrent_layer(x: Tensor, weight: Tensor, first: Tensor) -> Tensor:
    def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        h = (x + h @ weight / len(weight)).tanh()
        return h, h

    return scan(step, first, x)[1]


def linear_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(x @ weight.T / 4, labels)


def kernel_product(x: Tensor, y: Tensor) -> Tensor:
    return (x @ y.T / 4).tanh() @ y


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    place = torch.arange(q.shape[-2], device=q.device)
    return _masked_attention(q, k, v, place[:, None] >= place)


def windowed_attention(q: Tensor, k: Tensor, v: Tensor, documents: Tensor) -> Tensor:
    place = torch.arange(q.shape[-2], device=q.device)
    return _masked_attention(q, k, v, ((place[:, None] - place).abs() < 150) & (documents[:, None] == documents))


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~allowed, -math.inf).softmax(-1) @ v


def normal(*shapes: tuple[int, ...]) -> Tensors:
    return tuple(map(torch.randn, shapes))


def for_snake(rows: int, columns: int) -> Tensors:
    return torch.randn(rows, columns), torch.rand(columns) + 0.5


def for_selective_scan(steps: int, batch: int, channels: int, states: int) -> Tensors:
    u, b, c = normal((steps, batch, channels), *[(steps, batch, states)] * 2)
    return u, torch.rand(u.shape) / 2, -torch.rand(channels, states) - 0.5, b, c


def for_gated_delta_rule(steps: int, heads: int, keys: int, values: int) -> Tensors:
    q, k, v = normal(*[(steps, heads, keys)] * 2, (steps, heads, values))
    return q, F.normalize(k, dim=-1), v, 1 - torch.rand(steps, heads) / 4, torch.rand(steps, heads)
