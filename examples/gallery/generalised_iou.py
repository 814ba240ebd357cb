"""The generalised intersection over union of every pair of boxes."""

import torch

import opwright as ow


@ow.op
def generalised_iou(first, second):
    """first: (m, 4) and second: (n, 4), as left, top, right and bottom."""

    def area(start, end):
        sides = (end - start).clamp(min=0)
        return sides[..., 0] * sides[..., 1]

    a_start, a_end, b_start, b_end = first[:, None, :2], first[:, None, 2:], second[:, :2], second[:, 2:]
    shared = area(torch.maximum(a_start, b_start), torch.minimum(a_end, b_end))
    hull = area(torch.minimum(a_start, b_start), torch.maximum(a_end, b_end))
    union = area(a_start, a_end) + area(b_start, b_end) - shared
    return shared / union - (hull - union) / hull


def example(m=2000, n=1000):
    return tuple(torch.rand(count, 2, 2).sort(1).values.flatten(1).requires_grad_() for count in (m, n))


if __name__ == "__main__":
    ow.check(generalised_iou, *example())
    print(generalised_iou.explain(*example()))
