"""The steps that programs are made of, in terms of the tensors x, y and z, and the float s.

`«a|b»` is a choice, and `{name}` a setting that the generator draws. A step's kind tells the oracle how it may round:

- moves: not at all.
- chooses: not at all, but a zero may have either sign.
- computes: its result, and a zero has PyTorch's sign.
- rounds: its result, and a zero may have either sign.
- sums: as if its operands were rounded too, since their errors can cancel.
- narrows: to a 16-bit float.

Some operands are tamed first. PyTorch's `nansum` drops a partial sum in which infinities cancelled, and the gradient of
its `atan2` overflows in small integers. A transposed convolution of infinities is a stated difference of ours.
"""

import re


def _entries(text):
    return re.split(r" ~ |\s*\n\s*", text.strip())


def _family(**kinds):
    return [f"{kind}: {entry}" for kind, text in kinds.items() for entry in _entries(text)]


UNARY = _family(
    moves="-x ~ x.abs() ~ x.«floor|ceil|trunc|round»() ~ x.«clone|contiguous|detach»()",
    chooses="""
        x.«relu|sign»() ~ F.«relu6|hardtanh|hardshrink»(x) ~ x.clamp(«-0.5, 1|min=0|max=0.5»)
        x.nan_to_num(0.5, 2, -2)
    """,
    computes="""
        x.«sin|cos|tanh|exp|sigmoid|square»() ~ x.«log|sqrt|rsqrt|reciprocal|expm1|log1p|erf|atan|tan|sinh|asinh|exp2»()
        x «+|-|*|/» {number} ~ {number} «+|-|*» x ~ x * x
    """,
    rounds="""
        F.«silu|gelu|softplus|elu|leaky_relu|logsigmoid|hardswish|softsign|mish|softshrink»(x) ~ x ** «2|3|0.5|-1»
        x.«erfc|acos|log2|cosh|frac»() ~ (x * x + 1).«log|sqrt|rsqrt»() ~ where_positive(torch.«sqrt|log», x)
    """,
)
BINARY = _family(
    moves="torch.where(«z > 0|x > y|z != z|z == 0.5», x, «y|y|0.5») ~ x.masked_fill(y > 0.5, «2|0|-math.inf»)",
    chooses="torch.«maximum|minimum|fmax»(x, y)",
    computes="x «+|*» y ~ x «+|-|*» y ~ x «-|*|/» y ~ x / (y * y + 1) ~ torch.copysign(x, y)",
    rounds="torch.atan2(x * 1.0, y * 1.0) ~ torch.hypot(x, y + 0.25) ~ x.abs() ** y.clamp(-2, 2)",
    sums="torch.«addcmul|lerp»(x, y, z) ~ torch.«logaddexp|fmod|remainder»(x, y)",
)
TYPES = _family(
    moves="""
        x «==|!=|>|>=» «y|0|0.5» ~ torch.logical_«and|or|xor»(x, y) ~ x.«isnan|isinf|isfinite|bool|logical_not»()
        places(x, «3|7|1000»).to(torch.«int8|uint8|int16|int32|int64») ~ x & y ~ x ^ y ~ x.bitwise_«not()|or(y)»
        x.bitwise_«left|right»_shift(places(y, 4)) ~ places(x, 99) «//|%» (places(y, 5) * 2 - 5)
        x.detach().to(torch.float8_«e4m3fn|e5m2»).float() ~ torch._int_mm(places(x, 99).char(), -places(y, 99).char().T)
        places(x, 1000).int().contiguous().view(torch.«uint8|int16|int64»)
    """,
    computes="x.«float|double»()",
    narrows="x.«half|bfloat16»()",
)
VIEWS = _family(
    moves="""
        x.permute({order}) ~ x.transpose({dim}, {other}) ~ x.unsqueeze(«{dim}|-1») ~ x.squeeze({dim}) ~ x[{key}]
        x[{key}] ~ x.flatten(«0|{dim}») ~ x.reshape(y.shape) ~ x.expand_as(y) ~ x.flip({dims})
        x.unflatten({dim}, «(-1, 2)|(2, -1)|(4, -1)|(-1, 16)|(3, -1)») ~ x.roll(«1|-1|3|-17», {dim})
        x.diagonal(«0|1|-2», {dim}, {other}) ~ x.«tril|triu»(«0|1|-1») ~ torch.«cat|stack»([x, «y|y|y, z»], {dim})
        x.chunk(«2|3», {dim})[«0|-1»] ~ x.repeat_interleave(«2|3», {dim}) ~ x.tile(«(2,)|(3, 1)»)
        updated(x, np.s_[{key}], «y[{key}]|y.flatten()[0]|1») ~ updated(x, x > 0.5, 0)
    """,
    computes="torch.mul(*x.chunk(2, {dim})) ~ added(x, np.s_[{key}], y[{key}]) ~ x.diff(dim={dim})",
)
REDUCTIONS = _family(
    moves="x.«argmax|argmin|any|all»({dim}, {keep}) ~ x.count_nonzero({dim})",
    chooses="x.«amax|amin»({dims}, {keep}) ~ x.«max|min»({dim}, {keep}).«values|values|indices» ~ x.«max|min»()",
    sums="""
        x.«sum|mean»({dims}, {keep}) ~ x.«sum|mean»({dims}, True) ~ x.«sum|mean»() ~ x - x.mean({dims}, True)
        x.«logsumexp|clamp(-9, 9).nansum»({dims}, {keep}) ~ x.«softmax|log_softmax»({dim}) ~ (x * y).sum({dims}, {keep})
        x.«var|std»({dims}, keepdim={keep}) ~ torch.linalg.vector_norm(x, «2|2|1|3|math.inf», {dims}, {keep})
        x[..., :«3|17»].prod(-1, {keep}) ~ (1 + x.tanh() / 128).prod({dim})
        F.«layer_norm|rms_norm»(x, x.shape[-1:], «None|y», eps=0.01)
        F.cross_entropy(x, places(y.select(1, 0), x.shape[1]), reduction=«'mean'|'none'»)
    """,
)
SCANS = _family(
    chooses="x.«cummax|cummin»({dim}).«values|values|indices»",
    sums="x.«cumsum|cumsum|logcumsumexp»({dim}) ~ x[..., :«3|17»].cumprod(-1) ~ (1 + x.tanh() / 128).cumprod({dim})",
)
FUNCTIONS = _family(
    moves="Spike.apply(x, «2|s») ~ Reversed.apply(x)",
    computes="Gated.apply(x, y)[«0|0|1»]",
    sums="checkpoint(lambda a, b: (a * b).sum({dims}, True).tanh() * a, x, y, use_reentrant=False)",
)
PAIRS = _family(
    moves="x.unsqueeze(-2) ~ x.unsqueeze(-3)",
    computes="x[..., None] «*|-» y[..., None, :]",
    sums="""
        «x @ y.mT|x.mT @ y|x @ y» * 0.125 ~ «x @ y.mT|x.mT @ y|x @ y» * 0.125 ~ F.linear(x, y, «None|y[:, 0]»)
        (x[..., None, :] - y[..., None, :, :]).«square|abs»().«mean|sum|amax»(-1)
        (x[..., None, :] - y[..., None, :, :]).square().sum(-1).«min(-1).values|amin(-2)|neg().exp().sum(-1)»
        (x @ y.mT * 0.125).softmax(-1) @ «y|z» ~ (x @ y.mT * 0.125).logsumexp(«-1|-2»)
        torch.einsum(«'...ij,...kj->...k'|'...ij,...ik->...kj'|'...i,...i->...'», x, y)
    """,
)
WINDOWS = _family(
    moves="""
        x.unfold({dim}, «2|3|5», «1|2|3») ~ F.pad(x, {padding}, value=«0|1») ~ F.pad(x, (-1, 2))
        F.pad(x[None], («0|1|2», «1|3»), «'reflect'|'replicate'|'circular'»)[0]
    """,
    chooses="F.max_pool1d(x, «2|3», «1|2», «0|1») ~ F.max_pool2d(x, «2|3», «1|2», «0|1», ceil_mode={keep})",
    sums="""
        x.unfold({dim}, «2|3|5», «1|2|3»).sum(-1) ~ F.avg_pool1d(x, «2|3», «1|2», «0|1»)
        F.avg_pool2d(x, «2|3», «1|2», «0|1», {keep}) ~ F.adaptive_avg_pool1d(x, «1|3|4»)
        F.conv1d(x, y[None, ..., :«1|3|4»].flatten(0, -3), None, «1|2», «0|2», «1|2»)
        F.conv2d(x, y[None, ..., :«1|3», :«2|3»].flatten(0, -4), None, «1|2», «0|1»)
        F.conv_transpose1d(finite(x), finite(y)[..., None, :3].flatten(0, -3), None, «1|2», «0|1»)
        F.interpolate(x, scale_factor=2, mode=«'nearest'|'linear'|'bilinear'»)
    """,
)
INDICES = _family(
    moves="""
        x.gather({dim}, places(y, x.shape[{dim}])) ~ x[places(y, x.shape[0])] ~ x.take(places(y, x.numel()))
        x.index_select({dim}, places(y, x.shape[{dim}]).flatten()[:«1|7|40»])
        x.index_select({dim}, torch.arange(11) * 7 % x.shape[{dim}])
        x[places(y, x.shape[0]), places(z, x.shape[1]) - x.shape[1]]
        x.index_fill({dim}, places(y, x.shape[{dim}]).flatten()[:3], 2)
        x.index_copy({dim}, (torch.arange(y.shape[{dim}]) + 2) % y.shape[{dim}], y)
    """,
    chooses="""
        x.scatter_reduce({dim}, places(z, x.shape[{dim}]).expand_as(y), y, «'amax'|'amin'»)
        torch.segment_reduce(x.detach(), «'max'|'min'», offsets=offsets(y, «1|3|40», x.shape[0])«|, initial=0.5»)
        places(x, 7).flatten().bincount(minlength=«7|64»)
    """,
    sums="""
        x.index_add({dim}, torch.arange(y.shape[{dim}]) // 3, y)
        x.scatter_add({dim}, places(z, x.shape[{dim}]).expand_as(y), y)
        x.new_zeros(64).scatter_add(0, places(y, «1|5|64»).expand_as(x).flatten(), x.flatten())
        x.index_put((places(z, x.shape[0]).flatten()[:x.shape[0]],), y, accumulate=True)
        torch.segment_reduce(x, «'sum'|'mean'», offsets=offsets(y, «1|3|40», x.shape[0]), initial=«0|0.5»)
        places(y, 7).expand_as(x).flatten().bincount(x.detach().flatten().double(), «7|64»)
        grouped(x, torch.stack([y.mT, z.mT, -y.mT]), z) ~ grouped(torch.stack([x, y]), y.mT, z) ~ grouped(x.mT, y, z)
    """,
)
SELECTIONS = _family(
    chooses="""
        x.sort(dim={dim}, descending={keep}, stable=True).«values|values|indices» ~ x.argsort(dim={dim}, stable=True)
        first(x, «1|2|3|8|20», {dim}, {keep})[«0|0|1»] ~ x.«median|nanmedian»({dim}, {keep}).values
        x.detach().kthvalue(«1|2|7», {dim}, {keep}).values
    """,
)
MATRICES = _family(
    sums="""
        invertible(x, «1|2|3|5»).«inverse()|det()|slogdet().logabsdet»
        torch.linalg.solve(invertible(x, 3), finite(y)[..., :3«|, :|, None»])
        torch.linalg.solve_triangular(definite(x, 2), finite(y)[..., :2, :], upper={keep}, unitriangular=«False|True»)
        torch.linalg.cholesky(definite(x, «2|3|6»), upper={keep})
    """,
)
# The oracle is real, so each step makes its complex numbers and takes them apart.
COMPLEX = _family(
    moves="parts(«paired(x, y)|paired(x, y).conj()»«[{key}]|.mH|.flip({dims})|.flatten()»)",
    sums="""
        parts(paired(x, y) «*|+|-» paired(z, x)«|.conj()»)
        (paired(x, y).real.tanh() * «1j|(2 - 1j)|(s * 1j)»).exp().«real|imag»
        parts(paired(x, y) / paired(z.abs() + 0.5, x))
        paired(x, y).«abs|angle»()
        parts(torch.polar(paired(x, y).real.abs() + 0.25, paired(x, y).imag))
        parts(paired(x.tanh() + 1.5, y.tanh()).«log|sqrt|exp|sin|tanh|sigmoid|reciprocal|sgn»())
        parts(paired(x.abs() + 0.5, y) ** «2|3|-1|0.7|1j»)
        parts(paired(x, y).«sum|mean|cumsum»({dim}))
        parts((1 + paired(x.tanh(), y.tanh()) / 128).«prod|cumprod»({dim}))
        parts(paired(x, x.cos()) @ paired(y.sin(), y).«mT|mH») * 0.125
        parts(torch.view_as_complex(paired(x, x).real.unflatten(-1, (-1, 2)).contiguous()) * (1 + 2j)).flatten(-2)
        parts(added(paired(x, y), np.s_[{key}], paired(y, x)[{key}]))
    """,
)
# Where x is an argument, as it is after the updates so far, the op updates that very argument.
UPDATES = _family(
    moves="""
        changed(x, lambda t: t[{key}].«copy_(y[{key}])|fill_(1)|zero_()») ~ changed(x, lambda t: t.copy_(y))
        changed(x, lambda t: t.«select({dim}, 0)|narrow({dim}, 1, 1)|narrow({dim}, 0, 2)».copy_(y.narrow({dim}, 0, 1)))
        changed(x, lambda t: t.select({dim}, -1).copy_(y.select({dim}, 0)))
        changed(x, lambda t: t.copy_(x.flip({dims})))
        changed(x, lambda t: t.index_fill_({dim}, places(y, x.shape[{dim}]).flatten()[:«1|3|9»], 2))
        changed(x, lambda t: t.index_copy_({dim}, spread(z, x.shape[{dim}], 2), y.narrow({dim}, 0, 2)))
        changed(x, lambda t: t«|.transpose({dim}, 0)|[1:]».index_put_((spread(z, 5, «2|5»),), y.flatten()[0]))
        changed(x, lambda t: t.masked_fill_(y > 0.5, 0)) ~ changed(x, lambda t: t.detach()[{key}].zero_())
    """,
    computes="""
        changed(x, lambda t: t.«add|mul|sub»_(«y|{number}»)) ~ changed(x, lambda t: t[{key}].«add|mul»_(«y|z»[{key}]))
        changed(x, lambda t: t.select({dim}, 0).add_(y.select({dim}, -1))) ~ changed(x, lambda t: t.diagonal().mul_(2))
    """,
    sums="""
        changed(x, lambda t: t.lerp_(y, 0.25)) ~ changed(x, lambda t: t.sub_(y.mean({dims}, True)))
        changed(x, lambda t: t.index_add_({dim}, places(z, x.shape[{dim}]).flatten()[:2], y.narrow({dim}, 0, 2)))
        changed(x, lambda t: t.scatter_add_({dim}, places(z, x.shape[{dim}]).expand_as(y), y))
    """,
)

# The steps of loops, from the carry h and the row r. Each forgets or only adds, so no rounding error grows.
_ONE_CARRY = """
    twice(h * «0.5|s|r.sigmoid()|finite(y).sigmoid()» + r) ~ ((h * 0.75 + r).tanh(), h * «r|finite(y)»)
    (h + r.tanh(), «h|(h * r)».«sum|mean|logsumexp|softmax|cumsum»(«0|-1»))
    twice(torch.«logaddexp|maximum»(h - 0.25, r))
    twice(h * 0.25 + «h.mean(0, True)|h.mean(-1, True)|h.mean()|h.softmax(-1)|h.amax(-1, True)» * 0.5 + r)
    twice((h @ mixing(«r|finite(y)») + r).tanh())
    (h * 0.5 + r, «corner(h) @ corner(r).mT|corner(h).mT @ corner(r)|h @ finite(y)» * 0.125)
    twice(h * 0.25 + «shifted(h, 1)|shifted(h, -2)|h.roll(1, 0)|h.flip(-1)|h.mT|h[:1]» * 0.5 + r)
    twice(h.gather(«0|-1», places(r, min(h.shape[0], h.shape[-1]))) * 0.5 + r)
    (h * 0.5 + r, h.scatter_add(-1, places(r, h.shape[-1]), r)) ~ (updated(h * 0.5, 0, r[-1]), h * r)
    looped(lambda g, q: twice(g * 0.25 + q), torch.«cos|zeros_like», (h * 0.5 + r)[:9], {keep})[::-1]
"""
_TWO_CARRIES = """
    ((h[1], h[0] * 0.5 + r), h[0] * h[1]) ~ ((r + 0.5 * h[1], r.sin() - 0.5 * h[0]), h[0] + r)
    ((h[0] * 0.5 + r, h[1] + h[0].tanh() * r.cos()), h[1]) ~ ((r, h[1]), h[0] * h[1])
"""
_MATRIX_CARRY = """
    (h * r.sigmoid()[..., None] + r[..., None] * r.cos()[..., None, :3], (h * r[..., None]).sum(«-1|-2»))
    (h * 0.5 + r.tanh()[..., None] * (r[..., :3] - (h * r.cos()[..., None]).mean(-2) * 0.25)[..., None, :], h[..., 0])
"""
_LOOP = "looped(lambda h, r: {}, {}, rows(x, {{dim}}, «2|5|33|70|260»), «False|True»){}"
LOOPS = _family(
    sums="\n".join(
        _LOOP.format(step, start, result)
        for steps, start, result in [
            (_ONE_CARRY, "torch.«zeros_like|sin»", "[«1|1|0»]"),
            (_TWO_CARRIES, "lambda r: (r.sin(), r.«cos()|new_ones(r.shape)»)", "«[1]|[0][0]|[0][1]»"),
            (_MATRIX_CARRY, "lambda r: r[..., None] * r[..., None, :3].«sin|detach»()", "[«1|1|0»]"),
        ]
        for step in _entries(steps)
    )
)

# A family that is listed more often is drawn more often.
FAMILIES = [*[BINARY, UNARY, REDUCTIONS, VIEWS] * 3, *[PAIRS, WINDOWS, INDICES] * 2, TYPES, SCANS, FUNCTIONS, MATRICES]
FAMILIES += [COMPLEX, SELECTIONS]
FAMILIES += [UPDATES] * 3
FAMILIES += [LOOPS] * 2
