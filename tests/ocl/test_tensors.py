"""Tensors on the device behave as plain tensors do."""

import copy
import io
import pickle
import random
import warnings

import pytest
import torch
from torch import nn

import opwright as ow
from opwright.backends.opencl.torch_internals import CAN_SWAP_MEMORY

resizes_storages = pytest.mark.skipif(not CAN_SWAP_MEMORY, reason="this PyTorch cannot resize the device's storages")

DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.bool),
    *(torch.complex64, torch.complex128),
]


def numbered(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)


def assert_same(actual, expected):
    assert actual.device == torch.device("ocl:0")
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dense_copies_and_fills_of_every_dtype_need_no_kernel(dtype):
    x, before = numbered(3, 5).to(dtype), ow.cache_info()
    moved = x.to("ocl")
    assert type(moved) is torch.Tensor
    assert_same(moved.clone(), x)
    assert_same(moved.t()[1:, ::2], x.t()[1:, ::2])
    assert_same(torch.ones(7, dtype=dtype, device="ocl"), torch.ones(7, dtype=dtype))
    assert ow.cache_info() == before


def test_a_large_tensor_and_a_sparse_view_of_it_make_the_round_trip():
    x = numbered(600, 1000)
    moved = x.to("ocl")
    assert_same(moved, x)
    assert_same(moved[:, 7], x[:, 7])


def test_the_source_of_an_upload_may_change_at_once():
    x = torch.zeros(1000)
    moved = [x.add_(1).to("ocl", non_blocking=True) for _ in range(20)]
    assert [t[999].item() for t in moved] == list(range(1, 21))


def random_view(x, rng):
    for _ in range(rng.randrange(4)):
        dim = rng.randrange(x.ndim)
        start = rng.randrange(x.shape[dim])
        x = rng.choice([x.transpose(0, dim), x.movedim(dim, 0)[start :: rng.choice([1, 2])], x.narrow(dim, start, 1)])
    return x


@pytest.mark.parametrize("count", [3, pytest.param(60, marks=pytest.mark.slow)])
def test_writes_through_random_views_reach_the_base(count):
    for seed in range(count):
        bases = numbered(4, 5, 6), numbered(4, 5, 6).to("ocl")
        for base in bases:
            view = random_view(base, random.Random(seed))
            source = -numbered(*view.shape)
            [view.copy_, lambda s, v=view: v.add_(s.to(v.device)), lambda s, v=view: v.fill_(7)][seed % 3](source)
        assert_same(bases[1], bases[0])


def test_strides_and_memory_formats_survive_a_move():
    x = numbered(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    moved = x.to("ocl")
    assert moved.stride() == moved.clone().stride() == (moved + moved).stride() == moved.cpu().stride() == x.stride()


def test_fills_keep_the_sign_of_zero_and_refuse_overflow():
    x = torch.empty(3, device="ocl")
    assert [x.fill_(zero).cpu().signbit().all().item() for zero in (0.0, -0.0)] == [False, True]
    with pytest.raises(RuntimeError, match="overflow"):
        torch.empty(3, dtype=torch.int8, device="ocl").fill_(300)


def test_empty_tensors_pass_through_operators():
    x = torch.empty(0, 3, device="ocl")
    assert (x + 1).cpu().shape == (0, 3)
    assert x.sum(0).tolist() == [0, 0, 0]


def test_a_tensor_without_views_grows_on_every_release():
    assert numbered(4).to("ocl").resize_(3000)[:4].tolist() == [0, 1, 2, 3]


@resizes_storages
def test_resizing_keeps_the_data_and_the_views():
    x = numbered(4).to("ocl")
    view = x[1:3]
    x.resize_(3000)
    x[:2].fill_(9)
    assert (x[:4].tolist(), view.tolist()) == ([9, 9, 2, 3], [9, 2])
    assert torch.empty(0, device="ocl").set_(x).data_ptr() == x.data_ptr()
    assert x.set_().numel() == 0


@resizes_storages
def test_a_freed_storage_raises_and_can_be_restored():
    x = torch.ones(1000, device="ocl")
    x.untyped_storage().resize_(0)
    for use in (x.cpu, x.zero_, lambda: x + x):
        with pytest.raises(RuntimeError):
            use()
    x.untyped_storage().resize_(4000)
    assert x.fill_(2).tolist() == [2] * 1000


def test_storages_can_be_made_copied_and_indexed():
    storage = torch.UntypedStorage([1, 2, 3], device="ocl")
    assert storage.clone().tolist() == copy.deepcopy(storage).cpu().tolist() == [1, 2, 3]
    assert storage[1:].tolist() == [2, 3]
    storage[:2].byteswap(torch.int16)
    assert storage.tolist() == [2, 1, 3]
    assert storage.new().device == torch.UntypedStorage(8, device="ocl").device == torch.device("ocl:0")
    with pytest.raises(RuntimeError, match="-1 bytes"):
        torch.UntypedStorage(-1, device="ocl")


def test_bad_geometry_raises():
    x = torch.ones(4, device="ocl")
    for bad in (
        lambda: x.as_strided((5,), (1,)),
        lambda: x.resize_(-1),
        lambda: x.set_(torch.ones(4).untyped_storage()),
        lambda: torch.empty(-1, device="ocl"),
        lambda: torch.empty_strided((2,), (-1,), device="ocl"),
        lambda: torch.empty(1, device="ocl:7"),
    ):
        with pytest.raises(RuntimeError):
            bad()


def test_lazy_conjugates_and_negations_are_resolved(monkeypatch):
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "silent")
    z = torch.complex(numbered(4), numbered(4) + 1)
    moved = z.to("ocl")
    assert_same(moved.conj().clone(), z.conj().clone())
    assert_same(moved.conj(), z.conj())
    assert_same(z.conj().to("ocl"), z.conj())
    assert_same(moved.conj().imag.clone(), -z.imag)
    assert_same(moved.clone().conj().copy_(z), z)
    assert moved.conj()[1].item() == z.conj()[1].item()


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(5))
    model[1].weight = model[0].weight
    return model


def test_moving_a_module_keeps_ties_and_optimizers():
    model = tied()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for device in ("ocl", "cpu"):
        model.to(device)
        assert model[1].weight is model[0].weight is optimizer.param_groups[0]["params"][0]
        assert model[1].weight.device.type == device


def saved_and_loaded(value, legacy=False, **options):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=not legacy)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda value: saved_and_loaded(value, legacy=True)]
)
def test_duplicates_keep_sharing_among_themselves(duplicate):
    x = numbered(2, 3).to("ocl")
    whole, row = duplicate([x, x[1]])
    row.zero_()
    assert whole.device == x.device
    assert (whole.tolist(), x.tolist()) == ([[0, 1, 2], [0, 0, 0]], [[0, 1, 2], [3, 4, 5]])


def test_models_are_copied_and_pickled():
    model = tied().to("ocl")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin[1].weight is twin[0].weight
        assert twin[0].weight.data_ptr() != model[0].weight.data_ptr()
        assert_same(twin[0].weight, model[0].weight.cpu())


@pytest.mark.parametrize("legacy", [False, True])
def test_map_location_works_both_ways(legacy):
    x = numbered(2, 3)
    assert_same(saved_and_loaded(x, legacy, map_location="ocl"), x)
    assert_same(saved_and_loaded(x, legacy, map_location=lambda storage, location: storage.ocl()), x)
    assert torch.equal(saved_and_loaded(x.to("ocl"), legacy, map_location="cpu"), x)


def test_printing_is_the_cpus_with_the_device_named_and_runs_no_kernel():
    x, before = torch.randn(40, 40), ow.cache_info()
    assert repr(x.to("ocl")).split() == repr(x).replace("]])", "]], device='ocl:0')").split()
    assert repr(nn.Parameter(torch.ones(1, device="ocl"))).endswith("([1.], device='ocl:0', requires_grad=True)")
    assert f"{torch.full((), 0.5, device='ocl'):.2f}" == "0.50"
    assert ow.cache_info() == before


def test_data_can_be_assigned():
    parameter = nn.Parameter(torch.zeros(2, device="ocl"))
    parameter.data = torch.ones(3, device="ocl")
    assert parameter.tolist() == [1, 1, 1]


def test_pinning_and_non_blocking_copies_work():
    x = numbered(5)
    assert torch.equal(x.pin_memory().to("ocl", non_blocking=True).to("cpu", non_blocking=True), x)
    with warnings.catch_warnings(action="error"):
        (batch,) = torch.utils.data.DataLoader(x, batch_size=5, pin_memory=True)
    assert torch.equal(batch, x)


def test_the_default_device_can_be_ocl():
    with torch.device("ocl"):
        x = torch.tensor([1.0, 2.0]) + torch.ones(2)
    assert_same(x, torch.tensor([2.0, 3.0]))
