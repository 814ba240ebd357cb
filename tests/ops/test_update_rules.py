"""Ops that write to their arguments follow PyTorch's rules for versions, leaves, views and overlap."""

import copy
import mmap
import multiprocessing
from contextlib import nullcontext

import pytest
import torch
from fuzz.guards import _protect, guarded
from needs import needs_fork
from oracle import formula, table
from torch import nn

import opwright as ow


@ow.op
def blend(average, x, rate=0.25):
    average.lerp_(x, rate)


@ow.op
def scale(x, gain):
    x.mul_(gain)
    return x.sin()


@ow.op
def write_rows(cache, rows, index):
    cache[index] = rows


def launches():
    return ow.cache_info().launches


def test_an_op_may_return_nothing():
    average, x = torch.zeros(5), torch.ones(5)
    before = launches()
    assert [blend(average, x, 0.5) for _ in range(3)] == [None] * 3
    assert average.tolist() == [0.875] * 5 and launches() == before + 3
    idle = ow.op(lambda x: None)
    assert idle(x) is None and idle(x) is None and launches() == before + 3


def test_an_updated_argument_is_returned_itself_and_a_view_of_it_as_a_copy():
    step, x = ow.op(lambda x: {"x": x.add_(1), "row": x[0], "again": x}), torch.zeros(2, 3)
    for count in (1, 2):
        result = step(x)
        assert result["x"] is x and result["again"] is x and result["row"].tolist() == [count] * 3
        assert result["row"].untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


@pytest.mark.parametrize("text", ["x.add_(1)", "x[0].zero_()", "x.detach().mul_(2)", "x.data.mul_(2)", "x + 1"])
def test_a_saved_tensor_is_stale_when_it_would_be_in_pytorch(text):
    def is_stale(function):
        weight, x = torch.ones(4, 3, requires_grad=True), torch.ones(4, 3)
        loss = (weight * x).sum()
        function(x)
        try:
            loss.backward()
        except RuntimeError as error:
            return "modified by an inplace operation" in str(error)
        return False

    op = ow.op(formula(text, "x"))
    assert is_stale(op) == is_stale(op) == is_stale(op.reference)


def _made_without_grad(x):
    with torch.no_grad():
        return x[:]


def _for_inference(x):
    with torch.inference_mode():
        return x.clone()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda leaf: leaf, "a leaf Variable"),
        (lambda leaf: leaf[:], "a view of a leaf"),
        (lambda leaf: (leaf * 1)[None].unbind()[0], "view"),
        (lambda leaf: _made_without_grad(leaf * 1), "view"),
        (lambda leaf: torch.ones(1).expand(4), "more than one element"),
        (_for_inference, "inference tensor"),
    ],
)
def test_a_refused_call_changes_nothing(target, message):
    op, gain = ow.op(lambda first, x, gain: (first.add_(1), x.mul_(gain))), torch.tensor(2.0, requires_grad=True)
    op(torch.ones(4), torch.ones(4, requires_grad=True) * 1, gain)  # the refused call may then look warm
    first, x = torch.ones(4), target(torch.ones(4, requires_grad=True))
    with pytest.raises(RuntimeError, match=message):
        op(first, x, gain)
    assert first.tolist() == x.tolist() == [1] * 4 and first._version == 0
    with pytest.raises(RuntimeError, match=message):
        op.reference(first, x, gain)


def test_freed_storage_is_found_before_anything_is_written():
    op, tensors = ow.op(lambda a, b: (a.add_(1), b.add_(1))), [torch.zeros(4), torch.zeros(9)]
    op(*tensors)
    tensors[1].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        op(*tensors)
    assert tensors[0].tolist() == [1] * 4


def test_a_leaf_is_updated_without_grad_inside_or_outside():
    weight, inside = torch.zeros(3, requires_grad=True), ow.op(torch.no_grad(blend.reference))
    for _ in range(2):
        with torch.no_grad():
            blend(weight, torch.ones(3), 0.5)
        inside(weight, torch.ones(3, requires_grad=True), 0.5)
        with pytest.raises(RuntimeError, match="leaf"):
            blend(weight, torch.ones(3), 0.5)
    assert weight.is_leaf and weight.tolist() == [0.9375] * 3


def test_updates_of_views_become_part_of_their_base_s_history():
    def loss(x, gain, scale):
        base = x * 1
        return (scale(base[0], gain) * scale(base[1:, ::2], base[0, ::2])[:, :1]).sum() + (base * base).sum()

    x, gain = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 4), (4,)])
    torch.testing.assert_close(loss(x, gain, scale), loss(x, gain, scale.reference))
    assert torch.autograd.gradcheck(loss, (x, gain, scale), check_forward_ad=True)


def test_a_cache_passes_gradients_back_through_earlier_steps():
    def total(keys, write):
        cache = torch.zeros(6, 2, dtype=keys.dtype)
        for step, key in enumerate(keys):
            write(cache, key[None], torch.tensor([step % 3]))
        return cache.cumsum(0).square().sum()

    keys = torch.randn(5, 2, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(total(keys, f), keys) for f in (write_rows, write_rows.reference)))


def test_transforms_see_the_update():
    def function(x, gain, scale):
        x = x * 1
        return (scale(x, gain) * x).sum()

    x, gain = torch.randn(3, 4), torch.randn(4)
    for transform in (lambda f: f, torch.func.grad):
        mapped = torch.func.vmap(transform(function), (0, None, None))
        torch.testing.assert_close(mapped(x, gain, scale), mapped(x, gain, scale.reference))


def _both(a, b):
    a.add_(1)
    b[0] *= 2
    return a * b


@pytest.mark.parametrize(
    ("views", "is_fused"),
    [
        (lambda m: (m, m), True),
        (lambda m: (m[1], m[1]), True),
        (lambda m: (m[:, 0], m[:, 1]), True),
        (lambda m: (m[1:], m[:-1]), False),
        (lambda m: (m, m.T), False),
    ],
)
def test_arguments_that_overlap_give_pytorch_s_result(views, is_fused):
    op, memory = ow.op(_both), torch.randn(4, 4)
    expected = memory.clone()
    op(*(torch.empty_strided(view.shape, view.stride()).zero_() for view in views(memory)))  # warm, for tensors apart
    before = launches()
    with nullcontext() if is_fused else pytest.warns(UserWarning, match="overlaps"):
        for _ in range(2):
            torch.testing.assert_close(op(*views(memory)), _both(*views(expected)))
    assert torch.equal(memory, expected) and (launches() > before) == is_fused
    a, b = (torch.empty_strided(view.shape, view.stride()).fill_(1) for view in views(memory))
    torch.testing.assert_close(_both(a.clone(), b.clone()), op(a, b))


def test_an_argument_may_be_a_captured_tensor_too():
    total = torch.zeros(3)
    add = ow.op(lambda x: total.add_(1) * x)
    assert [add(x)[0].item() for x in (torch.full((3,), 5.0), total, total, torch.ones(3))] == [5, 4, 9, 4]


def test_one_tensor_given_twice_has_one_gradient():
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: ow.op(_both)(*[x * 1] * 2), x)


_PARTS = table("""
    x[3] = y[0] ~ x[i] = y; z = x[i].sum(0) ~ x[3:5] += y ~ x.index_add_(0, i, y) ~ x[i] -= y * x[i]; x[4, :9] = 0
    z = x[i]; x.index_copy_(0, i, y); z = z + x[i] ~ x.T[:, i] = y.T ~ x.view(-1)[i + 3 * x.shape[1]] = 2
    x.data[3:][i - 3] = y ~ x.scatter_add_(0, i[:, None].expand_as(y), y)
""")


@needs_fork
@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        *((text, torch.float32) for text in _PARTS),
        *(pytest.param(text, torch.bfloat16, marks=pytest.mark.thorough) for text in _PARTS),
        *((text, torch.float8_e4m3fn) for text in ("x[3] = y[0]", "x.T[:, i] = y.T", "x[3:][i - 3] = y")),
    ],
)
def test_a_write_to_a_part_touches_nothing_else(text, dtype):
    """All rows but two are on pages that cannot be read or written."""
    body, width = formula(f"z = None; {text}; z", "x, y, i"), mmap.PAGESIZE
    x = guarded((9, width), (width, 1), dtype, at_start=True).copy_(torch.randn(9, width))
    y, index, expected = torch.randn(2, width).to(dtype), torch.tensor([4, 3]), x.float().clone()

    def update():
        for rows in (x[:3], x[5:]):
            _protect(rows.data_ptr(), rows.nbytes, "")
        for function in (body, torch.no_grad(body)):
            got, wanted = (
                (ow.op(function)(x, y, index), x[3:5].float()),
                (body(expected, y.float(), index), expected[3:5]),
            )
            torch.testing.assert_close(got, wanted, rtol=0.03, atol=0.1, check_dtype=False)

    child = multiprocessing.get_context("fork").Process(target=lambda: (torch.set_num_threads(1), update()))
    child.start(), child.join()
    assert child.exitcode == 0


def test_a_bad_index_raises_and_is_not_written(device):
    if device == "cuda":
        pytest.skip("a failed check would end this process's use of the GPU")
    cache = torch.zeros(4, 20, device=device)
    with pytest.raises(IndexError):
        write_rows(cache, torch.ones(2, 20, device=device), torch.tensor([2, 4], device=device))
        cache.cpu()
    assert cache.cpu()[[0, 1, 3]].count_nonzero() == 0


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("history", torch.zeros(8, 4))

    def plain(self, x):
        y = self.norm(x)
        self.history[self.calls[None] % 8] = y.detach().amax(0)
        self.calls += 1
        return y.tanh() + self.history.sum(0)

    forward = ow.op(plain)


def assert_trains_like_pytorch(model, step):
    plain = copy.deepcopy(model)
    for count in (6, 6, 9):
        x = torch.randn(count, 4)
        got, wanted = step(x), plain.plain(x)
        got.square().sum().backward(), wanted.square().sum().backward()
        torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(model.norm.weight.grad, plain.norm.weight.grad, rtol=1e-4, atol=1e-4)


def test_a_method_updates_its_buffers_and_stays_warm():
    model = Tracker()
    calls = model.calls
    assert_trains_like_pytorch(model, model)
    assert model.calls is calls and len(model.forward.__func__._caller.recent) == 2


_BACK_ENDS = [
    *(pytest.param(name, marks=pytest.mark.thorough) for name in ("eager", "aot_eager")),
    "opwright",
    pytest.param("inductor", marks=pytest.mark.slow),
]


@pytest.fixture
def compiled(request):
    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, backend=request.param, fullgraph=True, **options)


@pytest.mark.parametrize("compiled", _BACK_ENDS, indirect=True)
def test_buffers_are_updated_in_a_compiled_model(compiled):
    model = Tracker()
    assert_trains_like_pytorch(model, compiled(model))


@pytest.mark.parametrize("compiled", _BACK_ENDS, indirect=True)
def test_arguments_are_updated_in_a_compiled_function(compiled):
    def step(cache, average, x, index, rate, ops):
        old = cache[index]
        ops[0](cache, x * 2, index)
        ops[1](average[1], cache.sum(0), rate)
        return ops[2](x, x) + old + average[1]

    function, tensors = compiled(step), [torch.randn(9, 4), torch.randn(2, 4), torch.randn(2, 4)]
    expected, ops = copy.deepcopy(tensors), (write_rows, blend, ow.op(_both))
    for count in range(3):
        settings, version = (torch.tensor([count, 7]), 0.1 * (count + 1)), tensors[0]._version
        got = function(*tensors, *settings, ops)
        torch.testing.assert_close(got, step(*expected, *settings, [op.reference for op in ops]))
        torch.testing.assert_close(tensors, expected)
        assert tensors[0]._version > version


@pytest.mark.parametrize("compiled", _BACK_ENDS, indirect=True)
def test_a_compiled_backward_reads_the_old_values(compiled):
    state, gain = torch.randn(5), torch.randn(5, requires_grad=True)
    old = state.clone()
    decay = ow.op(lambda state, gain: (state * gain + 0 * state.mul_(2).sum()).sum())
    compiled(lambda state, gain: decay(state, gain))(state, gain).backward()
    torch.testing.assert_close((gain.grad, state), (old, old * 2))


@pytest.mark.parametrize("compiled", _BACK_ENDS[2:], indirect=True)
def test_a_compiled_write_to_a_cache_copies_none_of_it(compiled):
    read = ow.op(lambda cache, rows, index: cache.index_copy_(0, index, rows)[index - 1] * rows)

    @compiled
    def step(caches, rows, index):
        scratch = torch.zeros(3, 64)
        write_rows(scratch, rows, index % 3)
        return read(caches[0], read(caches[1], rows + 1, index), index) + scratch.sum(0)

    caches, rows = torch.ones(2, 4096, 64), torch.ones(1, 64)
    step(caches, rows, torch.tensor([5]))
    with torch.profiler.profile(profile_memory=True) as profiler:
        result = step(caches, rows, torch.tensor([6]))
    assert result.unique().tolist() == [9] and caches[:, 4:8, 0].tolist() == [[1, 2, 4, 1], [1, 2, 2, 1]]
    assert max(event.cpu_memory_usage for event in profiler.events()) < caches[0].nbytes


def test_an_exported_model_updates_its_buffers():
    model = Tracker()
    exported = torch.export.export(copy.deepcopy(model), (torch.randn(6, 4),)).module()
    for x in torch.randn(2, 6, 4):
        torch.testing.assert_close(exported(x), model.plain(x))
    torch.testing.assert_close(dict(exported.state_dict()), dict(model.state_dict()))


def test_an_exported_update_has_its_gradient():
    class Scaling(nn.Module):
        def forward(self, x, gain):
            return scale(x * 1, gain)

    x, gain = (torch.randn(5, requires_grad=True) for _ in range(2))
    results = torch.export.export(Scaling(), (x, gain)).module()(x, gain), (x * gain).sin()
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (x, gain)) for result in results))


def test_a_backward_or_a_kernel_of_the_user_s_cannot_update():
    count = torch.zeros(())
    op = ow.op(lambda x: x * 2)
    op.register_backward(lambda grad, x: grad * count.add_(1))
    with pytest.raises(ow.TraceError, match="a backward cannot write"):
        op(torch.ones(3))
    op = ow.op(lambda x: x.mul_(2))
    op.register_kernel("cpu", lambda x: x)
    with pytest.raises(ow.OpwrightError, match="registered kernel"):
        op(torch.ones(3))
    op.register_backward(lambda grad, x: grad)
    with pytest.raises(ow.TraceError, match="leave its arguments alone"):
        op(torch.ones(3))


@pytest.mark.thorough
def test_check_explain_and_profile_change_nothing():
    model, x = Tracker(), torch.randn(6, 4)
    state = copy.deepcopy(model.state_dict())
    ow.check(model.forward, x)
    assert "self.history in place" in model.forward.explain(x) and "self.calls in place" in model.forward.profile(x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(buffer._version == 0 for buffer in (model.history, model.calls))

    given = [torch.randn(5, requires_grad=True), torch.randn(5)]
    before = copy.deepcopy(given)
    for op, arguments in ((scale, given), (blend, given[::-1]), (ow.op(_both), given[1:] * 2)):
        ow.check(op, *arguments)
    assert scale.profile(*given) and scale.source(*given)
    torch.testing.assert_close(given, before, rtol=0, atol=0)
    assert "a copy of the old x" in scale.explain(given[0], given[0] * 1)


def test_check_finds_a_wrong_update():
    differs = ow.op(lambda cache: cache[0].add_(1 if type(cache) is torch.Tensor else 2).sum() * 0)
    with pytest.raises(ow.CheckError, match="what it leaves in `cache`"):
        ow.check(differs, torch.zeros(4, 3))


def test_a_buffer_that_is_assigned_its_own_update_stays_real():
    layer, x = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), torch.randn(3, 4)
    plain, op = copy.deepcopy(layer), ow.op(lambda x: layer(x))
    ow.check(op, x)
    for _ in range(3):
        torch.testing.assert_close(op(x), plain(x))
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())


def test_a_complex_update_is_checked():
    ow.check(
        write_rows, torch.randn(5, 3, dtype=torch.cfloat), torch.randn(1, 3, dtype=torch.cfloat), torch.tensor([2])
    )
