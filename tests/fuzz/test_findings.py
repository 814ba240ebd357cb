"""What fuzzing has found, each cut down to a small case."""

import pytest
from fuzz.cases import Argument, Case
from fuzz.comparison import faults_of

FINDINGS = {
    "an empty tensor may be divided by zero": Case((Argument((0, 3), "int64"),), ("moves: v0 % v0.shape[0]",)),
    "elu has no second derivative at zero": Case((Argument((40,), values="grid"),), ("rounds: F.elu(v0)",), order=2),
    "a whole maximum sends no NaN to the other elements": Case(
        (Argument((5, 9)),), ("chooses: v0.max()", "rounds: v1.acos()")
    ),
    "fmod has no second derivative, even at a zero divisor": Case(
        (Argument((2, 4), values="special"),) * 2, ("sums: torch.fmod(v1, v0)",), order=2, seed=21
    ),
    "a padded pooling of a padded pooling compiles promptly": Case(
        (Argument((5, 33)),),
        ("chooses: F.max_pool1d(v0, 3, 1, 1)", "chooses: F.max_pool1d(v1, 3, 2, 1)", "chooses: v2.cummin(1).values"),
    ),
    "the infinity norm sends no NaN to the other elements": Case(
        (Argument((4, 16), values="special"),), ("sums: torch.linalg.vector_norm(v0, math.inf, [1], False)",), seed=90
    ),
    "einsum sums an operand before it meets an infinity": Case(
        (Argument((8, 48)),), ("sums: torch.einsum('...i,...i->...', v0, v0.new_full((1, 1), math.inf))",), order=0
    ),
    "an infinity leaves the gradients of logcumsumexp before it finite": Case(
        (Argument((4, 9), values="grid"),), ("moves: v0.masked_fill(v0 > 1, math.inf)", "sums: v1.logcumsumexp(1)")
    ),
    "zero to the power of zero has a second derivative": Case(
        (Argument((40,), values="grid"),), ("rounds: v0.abs() ** v0.clamp(-2, 2)",), order=2
    ),
    "a streamed softmax over two channels compiles": Case(
        (Argument((4, 2, 304, 2), "float64", layout=69),), ("sums: (v0 @ v0.mT * 0.125).softmax(-1) @ v0",), order=0
    ),
    "a flip of the halves of a flattened tensor": Case(
        (Argument((17, 2, 2), "float64", layout=5),),
        ("moves: v0.flatten(1)", "computes: torch.mul(*v1.chunk(2, 1))", "moves: v2.flip(1)"),
        order=2,
    ),
    "a roll, a flip and a split": Case(
        (Argument((130,), "float64"),),
        ("moves: v0.roll(3, 0)", "moves: v1.flip(0)", "moves: v2.unflatten(0, (2, -1))"),
        growth=48,
    ),
    "a nested sum is staged across a tile's vectors": Case(
        (Argument((14, 5), repeats=1),), ("sums: (v0[:, None] - v0).square().sum(-1).neg().exp().sum(-1)",)
    ),
    "nothing is filled in an empty tensor": Case((Argument((0, 0)),), ("moves: v0.index_fill(0, torch.arange(2), 2)",)),
    "nothing is added to an empty tensor": Case(
        (Argument((0, 3)), Argument((2, 3))), ("sums: v0.index_add(0, torch.arange(2), v1)",), order=0
    ),
    "no index is checked if their broadcast is empty": Case(
        (Argument((0, 4)),), ("moves: v0[torch.arange(3)[:, None], torch.arange(0)]",)
    ),
    "a product has an accurate second derivative beside a tiny term": Case(
        (Argument((50, 3)),),
        ("moves: v0.triu(-48)", "sums: (v1 - torch.tensor([0, 0, 0.9999]) * v1.detach()).prod(-1)"),
        order=2,
    ),
    "the distance from a point to itself has no second derivative": Case(
        (Argument((15,)),),
        (
            "computes: (v0[:, None] * v0)[..., None] - v0",
            "sums: (v1[..., None, :] - v1[..., None, :, :]).square().sum(-1).min(-1).values",
        ),
        order=2,
        seed=35,
    ),
    "gathers from a column and from its flattened view": Case(
        (Argument((70, 1)),),
        ("moves: v0[:, 0].index_select(0, places(v0, 70)[:, 0])", "moves: v0.index_select(0, places(-v0, 70)[:, 0])"),
        outputs=(1, 2),
    ),
    "backward finds the maximum of a short row that it normalises again": Case(
        (Argument((40, 4)),),
        (
            "sums: F.layer_norm(v0, (4,), eps=0.01)",
            "moves: F.pad(v1[None], (1, 3), 'circular')[0]",
            "sums: torch.linalg.vector_norm(v2, math.inf, -1)",
        ),
    ),
    "a sum in parts shares a pass with the maxima of three long rows": Case(
        (Argument((70001,)),),
        ("moves: v0.tile((3, 1))", "moves: v1.argmax(1, True).tile((2,))", "sums: v1.tanh().sum()"),
        outputs=(2, 3),
    ),
}


@pytest.mark.parametrize("name", FINDINGS)
def test_a_finding_stays_fixed(name, device):
    assert faults_of(FINDINGS[name], device) == []
