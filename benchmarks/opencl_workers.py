"""One rival of `opencl.py` on one case. It names its device, and answers each line of input with a step's seconds."""

import ctypes
import ctypes.util
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from opwright.backends.opencl import drivers

SIDE = 1024
BATCHES = {"cnn": ((64, 1, 28, 28), 10), "resnet": ((8, 3, 224, 224), 1000)}  # the images' shape, and the classes
STAGES = [
    (64, 64, 1),
    (64, 64, 1),
    (64, 128, 2),
    (128, 128, 1),
    (128, 256, 2),
    (256, 256, 1),
    (256, 512, 2),
    (512, 512, 1),
]


def batch(case):
    shape, classes = BATCHES[case]
    return torch.randn(shape), torch.randint(classes, shape[:1])


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first, self.second = normalised(inputs, outputs, 3, stride), normalised(outputs, outputs, 3, 1)
        self.shortcut = normalised(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.second(self.first(x).relu_())
        y += self.shortcut(x)
        return y.relu_()


def normalised(inputs, outputs, size, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


def pytorch_step(case, device):
    if case == "matmul":
        a, b = torch.randn(2, SIDE, SIDE).to(device)
        return lambda: a @ b
    if case == "gpt":
        from transformers import GPT2Config, GPT2LMHeadModel

        model, tokens = (
            GPT2LMHeadModel(GPT2Config(n_layer=6)).eval().to(device),
            torch.randint(50257, (1, 128)).to(device),
        )
        return torch.no_grad()(lambda: model(tokens))
    if case == "cnn":
        layers = [nn.Conv2d(1, 32, 3), nn.MaxPool2d(2), nn.LeakyReLU(), nn.Conv2d(32, 64, 3), nn.MaxPool2d(2)]
        layers += [nn.LeakyReLU(), nn.Flatten(), nn.Linear(1600, 256), nn.LeakyReLU(0.005), nn.Linear(256, 10)]
    else:
        layers = [normalised(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1), *(Block(*s) for s in STAGES)]
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    model = nn.Sequential(*layers).to(device)
    parameters = model.parameters()
    optimizer = torch.optim.Adam(parameters) if case == "cnn" else torch.optim.SGD(parameters, 1e-3, momentum=0.9)
    images, labels = (tensor.to(device) for tensor in batch(case))

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def native(case):
    return "host", pytorch_step(case, "cpu"), lambda: None


def ours(case):
    import opwright.ocl  # noqa: F401

    device = drivers.visible()[0]
    return f"{device.name} {device.version}", pytorch_step(case, "ocl"), torch.ocl.synchronize


def tinygrad_layers(case):
    from tinygrad import Tensor, nn

    class Block:
        def __init__(self, inputs, outputs, stride):
            self.first, self.second = normalised(inputs, outputs, 3, stride), normalised(outputs, outputs, 3, 1)
            self.shortcut = normalised(inputs, outputs, 1, stride) if stride > 1 else []

        def __call__(self, x):
            return (x.sequential(self.first).relu().sequential(self.second) + x.sequential(self.shortcut)).relu()

    def normalised(inputs, outputs, size, stride):
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm(outputs)]

    if case == "cnn":
        pooled = [Tensor.max_pool2d, Tensor.leaky_relu]
        layers = [nn.Conv2d(1, 32, 3), *pooled, nn.Conv2d(32, 64, 3), *pooled, lambda x: x.flatten(1)]
        return [*layers, nn.Linear(1600, 256), lambda x: x.leaky_relu(0.005), nn.Linear(256, 10)]
    stem = [*normalised(3, 64, 7, 2), lambda x: x.relu().max_pool2d(3, stride=2, padding=1)]
    return [*stem, *(Block(*stage) for stage in STAGES), lambda x: x.mean((2, 3)), nn.Linear(512, 1000)]


def tinygrad(case):
    from tinygrad import Context, Device, Tensor, TinyJit, nn

    device = Device["CL"]
    if case == "matmul":
        inputs = [Tensor(x.numpy()).realize() for x in torch.randn(2, SIDE, SIDE)]
        step = TinyJit(lambda a, b: (a @ b).realize())
    else:
        layers, inputs = tinygrad_layers(case), [Tensor(x.numpy()).realize() for x in batch(case)]
        parameters = nn.state.get_parameters(layers)
        optimizer = nn.optim.Adam(parameters) if case == "cnn" else nn.optim.SGD(parameters, 1e-3, momentum=0.9)
        Tensor.realize(*nn.state.get_parameters(optimizer))

        @TinyJit
        def step(images, labels):
            with Context(TRAINING=1):
                optimizer.zero_grad()
                images.sequential(layers).sparse_categorical_crossentropy(labels).backward()
                optimizer.step()

    return f"{device.device_name} {device.driver_version}", lambda: step(*inputs), device.synchronize


def clblast(case):
    cl, device = drivers.bindings(), drivers.visible()[0]
    context = cl.Context([device.handle])
    queue, flags = cl.CommandQueue(context), cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(context, flags, hostbuf=np.random.rand(SIDE, SIDE).astype(np.float32)) for _ in range(3)]
    size, pointer = ctypes.c_size_t, ctypes.c_void_p
    sgemm = ctypes.CDLL(ctypes.util.find_library("clblast")).CLBlastSgemm
    row_major, plain = 101, 111

    def step():
        a, b, c = ((pointer(buffer.int_ptr), size(0), size(SIDE)) for buffer in buffers)
        operands = ctypes.c_float(1), *a, *b, ctypes.c_float(0), *c
        status = sgemm(
            row_major, plain, plain, *[size(SIDE)] * 3, *operands, ctypes.byref(pointer(queue.int_ptr)), None
        )
        assert status == 0, f"CLBlast's status is {status}"

    return f"{device.name} {device.version}", step, queue.finish


def main(rival, case):
    torch.manual_seed(0)
    name, step, wait = {"Opwright": ours, "native": native, "tinygrad": tinygrad, "CLBlast": clblast}[rival](case)
    wait()
    print(name, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        step()
        wait()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
