"""Operators that an op restricts keep PyTorch's meaning under the back end."""

import torch
from dynamo.comparison import compiled, watched


def test_bincount_grows_past_its_minlength():
    x = torch.tensor([0, 5, 2, 5])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert compiled(lambda x: (x + 1).bincount(minlength=3))(x).tolist() == [0, 1, 0, 1, 0, 0, 2]


def test_segment_reduce_fuses_and_has_pytorchs_gradient():
    def pooled(x, lengths):
        return torch.segment_reduce(x * 2, "max", lengths=lengths, axis=1, initial=-1).sin()

    x, lengths = torch.randn(2, 7, 3, requires_grad=True), torch.tensor([[3, 0, 4], [1, 4, 2]])
    with watched() as work:
        results = compiled(pooled)(x, lengths), pooled(x, lengths)
    assert any("segment_reduce" in name for region in work.regions for name in region)
    torch.testing.assert_close(*((result, torch.autograd.grad(result.sum(), x)) for result in results))
