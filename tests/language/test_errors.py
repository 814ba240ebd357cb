"""Bad shapes and dtypes raise what PyTorch raises. What cannot be compiled raises `TraceError`, with a remedy."""

import pytest
import torch
from oracle import formula, table

import opwright as ow

INVALID = table("""
    x + x.T ~ x @ x ~ x.sum(2) ~ x.sum((0, 0)) ~ x.reshape(4) ~ x.view(-1, -1) ~ x[2] ~ x[0, 0, 0] ~ x[::-1] ~ x[0.5]
    x.permute(0, 0) ~ x.expand(3, 3) ~ x.split([1, 1], 1) ~ x.chunk(0) ~ x.narrow(1, 2, 2) ~ x.unflatten(1, (2, 2))
    torch.cat([x, x.T]) ~ torch.cat([]) ~ torch.stack([x, x[0]]) ~ x[0].fliplr() ~ x[0].mT ~ x[None].trace()
    x[:0].amax(0) ~ x[:0].max() ~ i.mean() ~ i.softmax(0) ~ i.var() ~ x & x ~ -(x > 0) ~ (x > 0) - (x > 1) ~ i ** -1
    x @ x.T.double() ~ (x > 0) @ (x.T > 0) ~ (x > 0).argmax() ~ torch.where(x, x, x) ~ x.gather(0, x) ~ F.gelu(i)
    z = i.clone(); z += 0.5; z ~ z = x[0].clone(); z += x; z ~ z = x[:1].clone().expand(2, 3); z += 1; z
    F.layer_norm(x, (2,)) ~ F.layer_norm(x, (3,), x[0].double()) ~ F.glu(x) ~ F.pad(x, (3, 3), "reflect")
    F.pad(x, (1,)) ~ F.conv1d(x, x[None], padding=-1) ~ F.max_pool1d(x, 4) ~ F.cross_entropy(x, i) ~ F.dropout(x, 2)
    F.huber_loss(x, x, delta=0) ~ F.binary_cross_entropy(x + 2, x) ~ i // (i - 1) ~ torch.arange(0, 5, 0)
    x.topk(4) ~ x.topk(-1) ~ x.sort(2) ~ x.kthvalue(0) ~ x.kthvalue(4) ~ x[:, :0].median(1) ~ x.multinomial(4)
    x.multinomial(0) ~ (-x).multinomial(1) ~ (x * 0).multinomial(2, True) ~ (x / 0).multinomial(1) ~ i.multinomial(1)
    x.clamp() ~ x.outer(x) ~ torch.einsum("ij,jk", x, x) ~ torch.bernoulli(x + 1) ~ len(x.sum())
""")
REFUSED = {
    "x if x.sum() > 0 else -x": "torch.where",
    "x * x.max().item()": "Keep them in a tensor",
    "x[x > 0]": "masked_fill",
    "x.nonzero()": "depends on data",
    "x.quantile(0.5)": "`quantile`.*outside the op",
    "torch.linalg.svd(x)": "`linalg_svd` is not supported",
    "x.narrow(0, i[0], 1)": "Python number",
    "x.roll(i[0])": "Python number",
    "x[: i[0]]": "torch.arange",
    "torch.zeros(i[0])": "Python number",
    "F.one_hot(i)": "num_classes",
    "(x * 1j).asin()": "not supported for complex",
    "x.to(torch.complex32)": "cannot have parts of float16",
    "x.stride()": "layout",
    "x.sum().backward()": "register_backward",
    "x.unsqueeze_(0)": "not its shape",
    "x.reshape(-1).zero_()": "may or may not",
    "torch.rand(2, generator=torch.default_generator)": "generator",
}


def arguments():
    return torch.ones(2, 3), torch.ones(3, dtype=torch.int64)


@pytest.mark.parametrize("text", INVALID)
def test_invalid_calls_raise_pytorchs_type(text):
    body = formula(text, "x, i")
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)) as expected:
        body(*arguments())
    with pytest.raises(expected.type):
        ow.op(body)(*arguments())


@pytest.mark.parametrize(("text", "remedy"), REFUSED.items())
def test_what_cannot_be_compiled_names_a_remedy(text, remedy):
    with pytest.raises(ow.TraceError, match=remedy):
        ow.op(formula(text, "x, i"))(*arguments())


def test_a_refusal_names_the_users_file_and_line():
    def distinct(x):
        return x.unique()

    line = distinct.__code__.co_firstlineno + 1
    with pytest.raises(ow.TraceError, match=rf"test_errors.py:{line}, in distinct"):
        ow.op(distinct)(torch.ones(3))
