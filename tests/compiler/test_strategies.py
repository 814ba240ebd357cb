"""Sizes that reach each shape of schedule, on whichever back end runs the tests."""

import pytest
import torch
from oracle import assert_conforms, formula

CASES = [
    ("x * y.sin()", (1000, 1200), (1200,)),
    ("x + y.T", (301, 257), (257, 301)),
    ("x.mT.sigmoid() * y", (3, 132, 72), (3, 72, 132)),
    ("torch.cat([x, -y], 1).exp()", (65, 24), (65, 40)),
    ("x.transpose(0, 1).contiguous() * 2 + y", (301, 23, 16), (16,)),
    ("(x.transpose(0, 1) + y).contiguous(), x.permute(1, 2, 0).contiguous()", (130, 50, 20), (20,)),
    ("F.pad(x, [4] * 4).exp() * y", (40, 30, 48), (56,)),
    ("(x * y).cumsum(1)", (3, 700, 48), (48,)),
    ("(x[:, None, 2:].minimum(y[:, 2:]) - x[:, None, :2] * y[:, :2]).sin().prod(-1)", (300, 4), (333, 4)),
    ("x[(y * 1000).long() % 50].square() + x[(y * 999).long() % 50].sin()", (50, 32), (3000,)),
    ("F.glu(x + y)", (700, 200), (200,)),
    ("x.softmax(-1) * y", (300, 768), (768,)),
    ("F.layer_norm(x, x.shape[-1:], y, y * 2)", (700, 100), (100,)),
    ("F.rms_norm(x, x.shape[-1:], y)", (600, 8200), (8200,)),
    ("F.layer_norm(x, x.shape[-1:], y)", (9, 5001), (5001,)),
    ("x.log_softmax(0) + y", (333, 260), (260,)),
    ("(x * y).sum(0), x.amax(0), x.argmin(0)", (3000, 52), (52,)),
    ("(x * y).sum(), x.argmax(), y.min()", (200_003,), (200_003,)),
    ("x.max(1).values, (x > 3).any(1), (x * y).prod(0)", (7, 4099), (4099,)),
    ("F.batch_norm(x, None, None, y, y, True)", (16, 12, 28, 28), (12,)),
    ("F.group_norm(x, 4, y, y)", (6, 12, 9, 10), (12,)),
    ("F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(y, 2)", (3, 5, 16, 16), (3, 5, 16, 16)),
    ("(x @ y).tanh()", (150, 77), (77, 130)),
    ("x.T @ y / 64", (5000, 20), (5000, 33)),
    ("x @ y / 16", (300, 1100), (1100, 300)),
    ("x.relu().T @ y / 16", (300, 900), (300, 770)),
    ("x @ y", (3, 2, 40, 19), (2, 19, 50)),
    ("x @ y", (1000, 300), (300,)),
    ("(x[:, None] - y).abs().sum(-1)", (130, 40), (210, 40)),
    ("(x[:, None] - y).square().sum(-1).min(1).values", (5000, 3), (700, 3)),
    ("(-(x[:, None] - y).square().sum(-1) / 9).exp() @ y", (300, 16), (400, 16)),
    ("F.scaled_dot_product_attention(x, y, y, is_causal=True)", (2, 300, 16), (2, 300, 16)),
    ("F.scaled_dot_product_attention(x, y, y)", (2, 512, 32), (2, 512, 32)),
    ("(x.cos() @ y.T / 16).tanh()", (4, 128, 256), (130, 256)),
    ("F.conv2d(x, y, padding=1)", (3, 9, 14, 15), (20, 9, 3, 3)),
    ("F.conv2d(x, y, stride=2, padding=2, groups=2)", (2, 18, 17, 16), (32, 9, 5, 5)),
    ("F.conv2d(x, y, padding=1, groups=6)", (2, 6, 20, 20), (6, 1, 3, 3)),
    ("x[(y * 1000).long() % 50].square()", (50, 24), (3000,)),
    ("x[(y * 1000).long() % 50].square()", (50,), (9000,)),
    ("x.gather(1, (y * 1000).long() % 7).square()", (3, 7), (3, 400)),
]


@pytest.mark.parametrize(("text", "x", "y"), CASES, ids=[f"{text} {x}" for text, x, _ in CASES])
def test_values_and_gradients_match_pytorch(text, x, y):
    x, y = torch.randn(x), torch.randn(y)
    assert_conforms(formula(text), x.double(), y.double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("start", [0, 1])
def test_rows_of_each_width_at_any_address(dtype, start):
    x, y = torch.randn(1 + 40 * 512).to(dtype), torch.randn(512).to(dtype)
    x = x[start : start + 40 * 512].view(40, 512)
    assert_conforms(formula("F.rms_norm(x, x.shape[-1:], y), x[:, 1:] * x[:, :-1], x.T.contiguous()"), x, y)
