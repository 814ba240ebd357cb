import pytest
import torch
from distributed.ranks import on_ranks

from opwright.sharded import ring_reduce, rowcolrow_sharded_matmul


def peak_bytes(function):
    """The most tensor memory that `function` holds at once, from the allocator's own record."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@on_ranks(2, 4)
def test_a_chunked_product_holds_at_most_four_pieces_of_y(size):
    x, y = torch.randn(1, 256, requires_grad=True), torch.randn(512, 256).T.requires_grad_()
    small = 4 * (x.nbytes + size * y[0].nbytes)  # Room for the result, and for the gradients of it and of x.
    for num_chunks in 4, 16:
        piece = y.nbytes // num_chunks

        def forward(num_chunks=num_chunks):
            return rowcolrow_sharded_matmul(x, y, size, num_chunks)

        assert piece <= peak_bytes(forward) <= 4 * piece + small
        assert peak_bytes(lambda: torch.autograd.grad(forward().sum(), (x, y))) <= y.nbytes + 4 * piece + small


@pytest.mark.parametrize("combine", ["sum", "max"])
@on_ranks(6)
def test_a_longer_ring_needs_no_more_memory(size, combine):
    x, y = torch.randn(64, 256, requires_grad=True), torch.randn(256, 256, requires_grad=True)

    def f(x, y):
        pairs = (x @ y.T).tanh()
        return pairs.sum(1) if combine == "sum" else pairs.amax(1)

    def peak(group):
        return peak_bytes(lambda: torch.autograd.grad(ring_reduce(f, x, y, combine=combine, group=group).sum(), (x, y)))

    # Four ranks are the fewest with a step that both receives shards and passes gradients on.
    four = torch.distributed.new_group([0, 1, 2, 3])
    with_six = peak(None)
    if torch.distributed.get_rank() < 4:
        assert with_six < peak(four) + y.nbytes / 4
