"""A fused optimizer: AdamW, which reads and writes each parameter and its two averages once."""

import torch

import opwright as ow


@ow.op
@torch.no_grad()
def adamw(weights, gradients, averages, squares, step, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    """Four lists of tensors. `step` counts from 1, and is a float so that a new value compiles nothing."""
    first, second = betas
    rate, root = lr / (1 - first**step), (1 - second**step) ** -0.5
    for weight, gradient, average, square in zip(weights, gradients, averages, squares, strict=True):
        average.lerp_(gradient, 1 - first)
        square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
        weight.mul_(1 - lr * weight_decay).addcdiv_(average, square.sqrt() * root + eps, value=-rate)


class AdamW(torch.optim.Optimizer):
    """Every parameter must have a gradient at every step."""

    def __init__(self, parameters, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        super().__init__(parameters, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "step": 0.0})

    def step(self):
        for group in self.param_groups:
            weights, group["step"] = group["params"], group["step"] + 1
            states = [self.state[weight] for weight in weights]
            for weight, state in zip(weights, states, strict=True):
                if not state:
                    state.update(average=torch.zeros_like(weight), square=torch.zeros_like(weight))
            averages, squares = [state["average"] for state in states], [state["square"] for state in states]
            settings = [group[name] for name in ("step", "lr", "betas", "eps", "weight_decay")]
            adamw(weights, [weight.grad for weight in weights], averages, squares, *settings)


def example(shapes=((768, 768), (768,), (3072, 768))):
    weights, gradients, averages = ([torch.randn(shape) for shape in shapes] for _ in range(3))
    return weights, gradients, averages, [torch.rand(shape) for shape in shapes], 3.0


if __name__ == "__main__":
    ow.check(adamw, *example())
    print(adamw.explain(*example()))
