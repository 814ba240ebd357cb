"""RoIAlign: the features under each box, resampled to a small square."""

import torch

import opwright as ow


@ow.op
def roi_align(features, items, boxes, side=7, samples=2):
    """features: (batch, channels, height, width); items: (boxes,), the image of each; boxes: (boxes, 4), in pixels.

    Each result is the mean of `samples` x `samples` bilinear samples.
    """
    steps = (torch.arange(side * samples) + 0.5) / (side * samples)

    def neighbours(start, end, extent):
        place = (start[:, None] + steps * (end - start)[:, None] - 0.5).clamp(0, extent - 1)
        low = place.floor()
        return (low.long(), 1 - (place - low)), ((low.long() + 1).clamp(max=extent - 1), place - low)

    pixels, sampled = features.permute(0, 2, 3, 1), 0
    for row, row_share in neighbours(boxes[:, 1], boxes[:, 3], features.shape[2]):
        for column, column_share in neighbours(boxes[:, 0], boxes[:, 2], features.shape[3]):
            share = row_share[:, :, None] * column_share[:, None]
            sampled = sampled + share[..., None] * pixels[items[:, None, None], row[:, :, None], column[:, None]]
    return sampled.unflatten(2, (side, samples)).unflatten(1, (side, samples)).mean((2, 4)).permute(0, 3, 1, 2)


def example(batch=2, channels=128, side=50, count=128):
    features = torch.randn(batch, channels, side, side).to(memory_format=torch.channels_last).requires_grad_()
    corners = torch.rand(count, 2, 2).sort(1).values * side
    return features, torch.randint(batch, (count,)), corners.flatten(1)


if __name__ == "__main__":
    ow.check(roi_align, *example())
    print(roi_align.explain(*example()))
