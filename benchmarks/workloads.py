"""Nine blocks of several layers, in plain PyTorch. `WORK[name]` is (body, make), and `body(*make())` runs eagerly."""

import torch
import torch.nn.functional as F
from torch import rand, randint, randn

WORK = {}


def work(make):
    def add(body):
        WORK[body.__name__] = body, make
        return body

    return add


@work(lambda: (randn(4096, 3), randn(3, 64), randn(64, 64) / 8, randn(64, 64) / 8, randn(64, 1)))
def narrow_mlp(x, a, b, c, d):
    return (((x @ a).relu() @ b).relu() @ c).relu() @ d


@work(lambda: (randn(16, 1024, 3), randn(3, 64), randn(64, 128) / 8))
def point_net(x, a, b):
    return ((x @ a).relu() @ b).relu().amax(1)


@work(lambda: (randn(8, 3, 32, 32), randn(32, 3, 3, 3) / 5, randn(32, 32, 3, 3) / 17))
def two_convolutions(x, a, b):
    return F.conv2d(F.conv2d(x, a, padding=1).relu(), b, padding=1).relu().mean((2, 3))


@work(lambda: (randn(64, 3, 32, 32), randn(16, 3, 3, 3) / 5))
def convolve_norm_pool(x, w):
    return F.max_pool2d(F.group_norm(F.conv2d(x, w), 4), 2).clamp(-1, 1)


@work(lambda: (randn(16, 32, 32, 32), randn(64, 32, 3, 3) / 17, randn(64, 16, 4, 4) / 16))
def down_and_up(x, a, b):
    return F.conv_transpose2d(F.gelu(F.conv2d(x, a, stride=2, padding=1)), b, stride=2, padding=1).tanh()


@work(lambda: (randn(512, 16), randn(512, 16)))
def kernel_times_kernel(x, y):
    return ((x @ y.T).tanh() @ (y @ x.T).tanh()).sum(1)


@work(lambda: (randn(10000, 64), randn(64, 64) / 8, randint(10000, (100000,)), randint(10000, (100000,))))
def message_passing(x, w, source, target):
    return torch.zeros_like(x).index_add(0, target, ((x[source] - x[target]) @ w).relu())


@work(lambda: (randn(1024, 256), randn(8, 256, 256) / 16, rand(1024, 2), randint(8, (1024, 2))))
def mixture_of_experts(x, w, gate, choice):
    """Its rival is a loop over the experts, each multiplying its own rows."""
    return (torch.einsum("td,tkdf->tkf", x, w[choice]) * gate[..., None]).sum(1)


@work(lambda: (randn(2048, 512), randn(32000, 512) / 22, randint(32000, (2048,))))
def linear_cross_entropy(x, w, target):
    return F.cross_entropy(x @ w.T, target)
