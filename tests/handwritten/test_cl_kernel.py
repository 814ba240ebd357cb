import pickle
import random
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

import opwright as ow

AXPY = ow.CLKernel("""
__kernel void impl(__global float* y, __global const float* x, float a) {
    size_t i = get_global_id(0);
    y[i] += a * x[i];
}""")
UNMARKED = ow.CLKernel("""
typedef float real;
__kernel void impl(__global real* out, __global real* in) {
    if (in[get_global_id(0)] >= 0) out[get_global_id(0)] = in[get_global_id(0)] + 1;  // in[0] = 0 would be a write
}""")
SCALARS = ow.CLKernel(
    """
typedef unsigned COUNT count;
typedef struct { int a; float b; } Pair;
__kernel void other(void) {}
__kernel void show(__global long* whole, __global float* real, char c, unsigned int u, long l, count n, float f,
                   float3 v, Pair p) {
    whole[0] = c; whole[1] = u; whole[2] = l; whole[3] = n; whole[4] = p.a;
    real[0] = f; real[1] = v.z; real[2] = p.b;
}""",
    name="show",
    options="-D COUNT=short",
)
GOOD = [-5, 2**32 - 1, -(2**62) - 1, 65535, 3, (1, 2, 0.5), struct.pack("if", 7, 0.25)]
ROW_SUMS = ow.CLKernel("""
__kernel void impl(__global int* sums, __global const int* x, __local int* row) {
    size_t i = get_local_id(0), n = get_local_size(0), r = get_global_id(1);
    row[i] = x[r * n + i];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (i == 0) for (size_t k = 0; k < n; k++) sums[r] += row[k];
}""")


def axpy(y, x, a=1.0):
    AXPY.run(y, x, a, global_shape=(y.numel(),), local_shape=(1,))


def random_view(rng, device):
    """A 2 x 3 x 4 view, and the tensor that it is cut from."""
    order, steps = rng.sample(range(3), 3), [rng.choice([1, 1, 2]) for _ in range(3)]
    starts = [rng.choice([0, 0, 1]) for _ in range(3)]
    whole = torch.randn([starts[d] + (2, 3, 4)[d] * steps[d] for d in order]).to(device)
    cut = tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))
    return lambda base: base.permute([order.index(d) for d in range(3)])[cut], whole


@pytest.mark.parametrize("seed", range(8))
def test_views_are_read_and_written_in_order_and_nothing_around_them(device, seed):
    rng = random.Random(seed)
    (view_y, y), (view_x, x) = random_view(rng, device), random_view(rng, device)
    expected, before = y.to("cpu", copy=True), ow.cache_info().launches
    view_y(expected).add_(view_x(x.cpu()), alpha=2)
    axpy(view_y(y), view_x(x), 2)
    assert torch.equal(y.cpu(), expected) and ow.cache_info().launches > before


def test_offsets_expansions_negations_and_cpu_tensors_are_inputs(device):
    y = torch.zeros(5, device=device)
    axpy(y[1:], torch.arange(6.0, device=device)[2:])
    axpy(y, torch.tensor(10.0, device=device).expand(5))
    axpy(y, torch.full((5,), 100j).conj().imag)
    axpy(y[4], torch.tensor(0.5))
    assert y.tolist() == [-90, -88, -87, -86, -84.5]


def test_one_tensor_may_be_given_twice_and_views_may_overlap(device):
    x = torch.tensor([1.0, 2, 3, 4], device=device)
    axpy(x[1:], x[1:])
    assert x.tolist() == [1, 4, 6, 8]
    UNMARKED.run(x[1:], x[:3], global_shape=1)
    assert x.tolist() == [1, 2, 6, 8]
    UNMARKED.run(x, x[1:], global_shape=1)
    assert x.tolist() == [3, 2, 6, 8]


def test_an_expanded_tensor_may_be_read_through_any_pointer_but_not_written(device):
    out, ones = torch.zeros(1, device=device), torch.ones(1, device=device).expand(3)
    UNMARKED.run(out, ones, global_shape=1)
    assert out.tolist() == [2]
    with pytest.raises(RuntimeError, match="expanded"):
        UNMARKED.run(ones, out, global_shape=1)


def test_autograd_learns_of_a_write_but_not_of_a_read(device):
    x = torch.ones(1, device=device, requires_grad=True)
    y = x.exp()
    UNMARKED.run(torch.empty_like(y), y, global_shape=1)
    y.backward(retain_graph=True)
    UNMARKED.run(y, x, global_shape=1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.backward()


def test_every_plain_spelling_of_a_write_is_seen(capfd):
    kernel = ow.CLKernel("""
typedef struct { int unused; } Quiet;
__kernel void impl(__global int* a, __global int* b, __global int* c, __global int* d, __global Quiet* e) {
    a[d[0]]++; --b[0]; *c += *d + d[0] * *d; int k = *d++;
}""")
    tensors = [torch.zeros(1, dtype=torch.int32) for _ in range(5)]
    kernel.run(*tensors, global_shape=1)
    assert [tensor._version for tensor in tensors] == [1, 1, 1, 0, 0] and capfd.readouterr().err == ""


def test_inference_tensors_are_written(device):
    with torch.inference_mode():
        y = torch.zeros(4, device=device)
        axpy(y[::2], torch.ones(2, device=device))
    axpy(y[1::2], torch.ones(2, device=device), 2)
    assert y.tolist() == [1, 2, 1, 2]


def test_a_repeated_launch_still_tells_every_kind_of_argument_apart(device):
    y, x = torch.zeros(2, device=device), torch.arange(4.0, device=device)
    for view, factor in (x[:2], 1), (x[:2], 10), (x[2:], 100), (x[::2], 1000), (x[:2].cpu(), 10000), (x[:2], 1):
        axpy(y, view, factor)
    assert y.tolist() == [200, 12312]
    for args in (y, y.int(), 1), (y, 1, 1), (y, x[:2], "1"), (y, x[:2]):
        with pytest.raises(TypeError, match="takes"):
            AXPY.run(*args, global_shape=(2,), local_shape=(1,))


def test_empty_tensors_and_grids(device):
    y = torch.ones(0, device=device)
    axpy(y, y)
    AXPY.run(kept := torch.ones(2, device=device), kept, 1, global_shape=(2, 0))
    assert kept.tolist() == [1, 1]


def test_numbers_become_the_declared_types(device):
    whole, real = torch.zeros(5, dtype=torch.int64, device=device), torch.zeros(3, device=device)
    SCALARS.run(whole, real, *GOOD, global_shape=1)
    assert (whole.tolist(), real.tolist()) == ([-5, 2**32 - 1, -(2**62) - 1, 65535, 7], [3, 0.5, 0.25])
    SCALARS.run(whole, real, True, 4.0, np.int64(2**62 + 1), np.uint8(3), np.float64(1.5), *GOOD[5:], global_shape=1)
    assert (whole.tolist()[:4], real[0].item()) == ([1, 4, 2**62 + 1, 3], 1.5)


@pytest.mark.parametrize(
    ("place", "value", "error", "message"),
    [
        (0, 1.0, TypeError, r"`__global long\* whole` takes a tensor"),
        (0, None, TypeError, "takes a tensor"),
        (0, torch.zeros(5), TypeError, "torch.int64, but got torch.float32"),
        (0, torch.zeros(5, dtype=torch.int64, device="meta"), RuntimeError, "meta"),
        (0, torch.zeros(5, dtype=torch.int64).to_sparse(), ow.OpwrightError, "dense"),
        (2, 128, OverflowError, "`char c`"),
        (3, -1, OverflowError, "`uint u`"),
        (4, 2.5, TypeError, "whole number"),
        (5, 65536, OverflowError, "`count n`"),
        (6, "1", TypeError, "takes a number"),
        (6, torch.tensor(1.0), TypeError, r"\.item\(\)"),
        (7, (1, 2), TypeError, "3 numbers"),
        (8, 1, TypeError, "bytes"),
        (8, b"", TypeError, "takes 8 bytes"),
        (8, b"abcd", TypeError, "takes 8 bytes"),
    ],
)
def test_a_wrong_argument_is_refused_before_launch(place, value, error, message):
    args, before = [torch.zeros(5, dtype=torch.int64), torch.zeros(3), *GOOD], ow.cache_info().launches
    args[place] = value
    with pytest.raises(error, match=message):
        SCALARS.run(*args, global_shape=1)
    assert ow.cache_info().launches == before


def test_a_wrong_count_shows_the_declaration_and_a_typedef_is_seen_through():
    with pytest.raises(TypeError, match=r"impl\(__global float\* y, __global const float\* x, float a\) takes 3 .* 2"):
        AXPY.run(torch.ones(2), torch.ones(2), global_shape=2)
    with pytest.raises(TypeError, match=r"torch\.float32, but got torch\.int32"):
        UNMARKED.run(torch.ones(2).int(), torch.ones(2), global_shape=2)


def test_a_freed_storage_is_refused(device):
    x = torch.ones(4, device=device)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        axpy(torch.ones(4, device=device), x)


def test_groups_share_local_memory(device):
    x, sums = torch.arange(12, dtype=torch.int32).view(3, 4), torch.zeros(3, dtype=torch.int32, device=device)
    for _ in range(3):
        ROW_SUMS.run(sums, x := x.to(device), 4, global_shape=[4, 3], local_shape=(4, 1))
    assert sums.tolist() == [18, 66, 114]
    with pytest.raises(ValueError, match="local memory"):
        ROW_SUMS.run(sums, x, 2**40, global_shape=[4, 3], local_shape=(4, 1))


@pytest.mark.parametrize(
    ("items", "group", "message"),
    [
        ((), None, "one to three"),
        ((1, 1, 1, 1), None, "one to three"),
        (-1, None, "at least 0"),
        (2.0, None, "whole numbers"),
        (5, 2, "does not divide"),
        (4, (2, 2), "does not divide"),
        (4, 0, "at least 1"),
        (2**20, 2**20, "too large"),
    ],
)
def test_a_wrong_grid_is_refused(items, group, message):
    with pytest.raises((TypeError, ValueError), match=message):
        AXPY.run(torch.ones(5), torch.ones(5), 1, global_shape=items, local_shape=group)


def test_a_build_failure_shows_the_users_line():
    kernel = ow.CLKernel("__kernel void impl(__global float* x) {\n    x[0] = 1;\n    x[1] = missing;\n}")
    with pytest.raises(ow.OpwrightError, match=r"source:3:.*missing.*\n +3 \|     x\[1\] = missing;") as raised:
        kernel.run(torch.ones(2), global_shape=1)
    assert "x[0]" not in str(raised.value)


def test_a_missing_kernel_names_those_that_there_are():
    with pytest.raises(ow.OpwrightError, match=r"no kernel named 'main'\. It has impl"):
        ow.CLKernel(AXPY.source, "main").run(global_shape=1)


def test_a_kernel_in_a_body_points_to_register_kernel():
    with pytest.raises(ow.OpwrightError, match="register_kernel"):
        ow.op(lambda x: AXPY.run(x, x, 1, global_shape=1))(torch.ones(1))


def test_compiled_code_may_launch_a_kernel(device):
    def doubled(x):
        y = x + 1
        axpy(y, y)
        return y + 1

    assert torch.compile(doubled, backend="aot_eager")(torch.ones(2, device=device)).tolist() == [5, 5]


def test_a_second_process_loads_the_binary_and_cpu_tensors_register_no_device():
    axpy(torch.ones(1), torch.ones(1))
    script = """
import pickle, sys, torch, opwright as ow
y = torch.ones(2)
pickle.load(sys.stdin.buffer).run(y, y, 2, global_shape=2, local_shape=1)
assert y.tolist() == [3, 3] and not hasattr(torch, "ocl")
assert (ow.cache_info().compiles, ow.cache_info().disk_hits) == (0, 1)
"""
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(AXPY), check=True)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_an_input_in_read_only_memory_need_not_be_marked_const(tmp_path):
    np.arange(4, dtype=np.float32).tofile(tmp_path / "data")
    out = torch.zeros(4)
    UNMARKED.run(out, torch.from_numpy(np.memmap(tmp_path / "data", np.float32, "r")), global_shape=(4,))
    assert out.tolist() == [1, 2, 3, 4]


def test_a_pointer_to_bool_takes_only_bool():
    with pytest.raises(TypeError, match=r"torch\.bool"):
        ow.CLKernel("kernel void impl(global bool* a) { a[0] = true; }").run(torch.zeros(1), global_shape=(1,))


def test_a_kernel_that_declares_too_much_local_memory_is_refused():
    source = "kernel void impl(global int* a) { local int b[1 << 26]; b[a[0]] = 1; barrier(1); a[0] = b[a[1]]; }"
    with pytest.raises(ow.OpwrightError, match="local"):
        ow.CLKernel(source).run(torch.zeros(2, dtype=torch.int32), global_shape=(1,))


def test_the_only_kernel_is_used_whatever_its_name(device):
    source = "__kernel void twice(__global float* x) { x[get_global_id(0)] *= 2; }"
    kernel, x = ow.CLKernel(source), torch.ones(3, device=device)
    kernel.run(x, global_shape=3)
    pickle.loads(pickle.dumps(kernel)).run(x, global_shape=3)
    assert x.tolist() == [4, 4, 4]
    with pytest.raises(TypeError, match=r"twice\(.*takes 1 arguments"):
        kernel.run(global_shape=3)
    with pytest.raises(ow.OpwrightError, match="no kernel named 'thrice'"):
        ow.CLKernel(source, "thrice").run(x, global_shape=3)
    with pytest.raises(TypeError, match="shapes to run"):
        ow.CLKernel(source, (3,))


def test_a_build_error_names_the_option_for_float_literals_if_that_would_help(device):
    source = "__kernel void impl(__global float* I) { size_t i = get_global_id(0); I[i] = max(I[i], 0.0); }"
    x = torch.tensor([-1.0, 2.0], device=device)
    with pytest.raises(ow.OpwrightError, match="-cl-single-precision-constant"):
        ow.CLKernel(source).run(x, global_shape=2)
    ow.CLKernel(source, options=["-cl-single-precision-constant"]).run(x, global_shape=2)
    assert x.tolist() == [0, 2]
    with pytest.raises(ow.OpwrightError) as raised:
        ow.CLKernel(source.replace("0.0", "zero")).run(x, global_shape=2)
    assert "precision" not in str(raised.value)
