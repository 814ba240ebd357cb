"""Trains an MLP whose hidden layer is split between processes, and shows that it follows the unsplit model.

torchrun --nproc-per-node 2 examples/tensor_parallel_mlp.py
"""

import torch
import torch.distributed as dist
from torch import nn

from opwright.sharded import ColumnParallelLinear, RowParallelLinear

FEATURES, HIDDEN, SAMPLES, STEPS = 16, 240, 256, 100


def train(model, inputs, targets):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    torch.manual_seed(0)  # Every rank needs the same batch, and the same weights to take its slice from.
    inputs = torch.randn(SAMPLES, FEATURES)
    targets = torch.sin(inputs @ torch.randn(FEATURES, 4) / FEATURES**0.5)
    whole = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, 4))
    split = nn.Sequential(
        ColumnParallelLinear.from_linear(whole[0], ranks), nn.GELU(), RowParallelLinear.from_linear(whole[2], ranks)
    )

    losses = train(split, inputs, targets)
    if dist.is_initialized():
        dist.destroy_process_group()
    if rank == 0:
        expected = train(whole, inputs, targets)
        print(f"step  {f'split {ranks} ways':>14}  {'one process':>14}")
        for step in (*range(0, STEPS, 10), STEPS - 1):
            print(f"{step:>4}  {losses[step]:>14.6f}  {expected[step]:>14.6f}")
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
        print("The loss curves agree.")


if __name__ == "__main__":
    main()
