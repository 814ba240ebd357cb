"""Whether a block's result and gradients are eager PyTorch's, as far as float32 can tell."""

import torch


def trainable(arguments):
    return [argument.detach().requires_grad_(argument.is_floating_point()) for argument in arguments]


def result_and_gradients(function, arguments, cotangent):
    result = function(*arguments)
    inputs = [argument for argument in arguments if argument.requires_grad]
    return [result.detach(), *torch.autograd.grad(result, inputs, cotangent.to(result.dtype))]


def disagreement(actual, reference, arguments, cotangent):
    """What is wrong with `actual`, a list from `result_and_gradients`, or None.

    Errors are measured by their norms, since rounding can move single elements across the kink of a ReLU or a maximum.
    Where they are large, the block may be ill-conditioned, so float64 says whether eager itself does any better.
    """
    eager = result_and_gradients(reference, arguments, cotangent)
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in eager]:
        return "the shapes differ"
    # A gradient that cancels to zero, as that of a bias before a norm does, is all rounding error.
    noise = 1e-5 * max(gradient.norm() for gradient in eager[1:])
    allowed = [1e-4 * eager[0].norm(), *(5e-3 * gradient.norm() + noise for gradient in eager[1:])]
    if all((a - e).norm() <= limit for a, e, limit in zip(actual, eager, allowed, strict=True)):
        return None
    doubles = trainable(argument.double() if argument.is_floating_point() else argument for argument in arguments)
    exact = result_and_gradients(reference, doubles, cotangent)
    for position, (a, e, truth, limit) in enumerate(zip(actual, eager, exact, allowed, strict=True)):
        if not (error := (a - truth).norm()) <= limit + 10 * (e - truth).norm():
            return f"{f'gradient {position - 1}' if position else 'the result'} is off by {error / truth.norm():.2g}"
    return None
