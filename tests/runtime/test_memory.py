import pickle

import pytest
import torch

import opwright as ow
from opwright.backends.cpu import memory

ONES, TWOS = torch.ones(600, 601), torch.full((600, 601), 2.0)


@pytest.fixture(autouse=True)
def _nothing_kept(monkeypatch):
    monkeypatch.setattr(memory, "_kept", [])


def test_a_dead_results_memory_is_used_again():
    address = ow.cube(ONES).data_ptr()
    other = torch.empty_like(ONES)  # would take that memory, had it been freed
    assert ow.cube(TWOS).data_ptr() == address != other.data_ptr()


HOLDERS = {
    "a view": (lambda y: y[5], lambda held: held),
    "an array": (lambda y: y.numpy(), torch.from_numpy),
    "a storage": (lambda y: y.untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "a DLPack capsule": (lambda y: y.__dlpack__(), torch.from_dlpack),
    "a graph": (lambda y: y * torch.ones((), requires_grad=True), lambda held: held.grad_fn._saved_self),
    "a lazy clone": (torch._lazy_clone, lambda held: held),
    "a pickle": (pickle.dumps, pickle.loads),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_memory_is_not_used_again_while_held_by(name):
    hold, read = HOLDERS[name]
    held = hold(ow.cube(ONES))
    assert [ow.cube(TWOS).min().item() for _ in range(3)] == [8] * 3
    assert read(held).max().item() == 1


def test_memory_that_was_shared_or_resized_is_not_used_again():
    ow.cube(ONES).share_memory_()
    assert not ow.cube(TWOS).is_shared()
    ow.cube(ONES).untyped_storage().resize_(0)
    assert ow.cube(TWOS).min().item() == 8


def test_the_memory_kept_is_bounded():
    for rows in range(2000, 2040):
        ow.cube(torch.ones(rows, 1000))
    assert 0 < sum(block.storage.nbytes() for block in memory._kept) <= 64 << 20
