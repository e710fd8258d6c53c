"""The geometry of a convolution, and blocks of its output pixels; see fastops/kernels/window.h."""

from bisect import bisect_left
from functools import lru_cache, partial
from math import prod
from operator import mul
from typing import Any, NamedTuple

from fastops._plan.buffer import Buffer, ceil_div, even_block
from fastops._plan.target import Target
from fastops._support.arrays import Shape

Pair = tuple[int, int]
PART_BYTES = 56  # of a `block_part`


class Geometry(NamedTuple):
    taps: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    surplus: Pair = (0, 0)  # the padding after the image, less that before it

    def reach(self, axis: int, outputs: int) -> int:
        """The inputs that so many neighbouring outputs span."""
        return (outputs - 1) * self.stride[axis] + (self.taps[axis] - 1) * self.dilation[axis] + 1

    def visits(self, axis: int, inputs: int, outputs: int) -> int:
        """The pairs of an output and a tap that fall inside the image."""
        stride, padding, dilation = self.stride[axis], self.padding[axis], self.dilation[axis]
        if padding <= 0 and self.reach(axis, outputs) - padding <= inputs:
            return outputs * self.taps[axis]
        starts = (padding - tap * dilation for tap in range(self.taps[axis]))
        return sum(max(0, min(outputs, ceil_div(inputs + at, stride)) - max(0, ceil_div(at, stride))) for at in starts)

    def stretches(self, axis: int, inputs: int, outputs: int) -> int:
        """At most so many runs of outputs differ in which taps those are."""
        overhangs = self.padding[axis], self.reach(axis, outputs) - self.padding[axis] - inputs
        taps = (min(max(ceil_div(each, self.dilation[axis]), 0), self.taps[axis]) for each in overhangs)
        return min(1 + sum(taps), outputs)


@lru_cache(256)
def visits(x: Shape, y: Shape, g: Geometry) -> int:
    """How often a tap meets a pixel, in all images. Each visit takes one multiplication for a pair of channels."""
    return x[0] * prod(g.visits(axis, x[2 + axis], y[2 + axis]) for axis in (0, 1))


def pixel_stride(image: Buffer) -> int:
    """The elements from one pixel to the next. The strides of axes of one element mean nothing."""
    return next((image.strides[axis] for axis in (3, 2, 0) if image.shape[axis] > 1), image.shape[1])


def patches(x: Buffer, y: Shape, g: Geometry) -> Buffer:
    """A view of x as (images, rows of y, columns of y, channels, taps_y, taps_x). There must be no padding."""
    shape, (image, channel, *pixel) = (x.shape[0], *y[2:], x.shape[1], *g.taps), x.strides
    strides = image, *map(mul, pixel, g.stride), channel, *map(mul, pixel, g.dilation)
    # A stride or a dilation that is never taken may be too large for an index.
    return x._replace(shape=shape, strides=tuple(stride * (size > 1) for size, stride in zip(shape, strides)))


def describe(x: Shape, y: Shape, g: Geometry) -> dict[str, Any]:
    """What a pipeline shows of this convolution."""
    detail = f"{'x'.join(map(str, x))} to {y[1]}, {g.taps[0]}x{g.taps[1]}"
    return dict(detail=detail, flops=2 * visits(x, y, g) * y[1] * x[1] // g.groups)


class Blocks(NamedTuple):
    number: int
    pixels: int  # at most, in one block
    parts: int  # likewise
    box: Shape  # the images, rows and columns of the input under it
    arguments: dict[str, Any]  # the kernels' `window`, without x and the output's strides

    def scratch(self, steps: int) -> list[int]:
        return [8 * self.pixels, 8 * self.pixels, 8 * steps, PART_BYTES * self.parts]


@lru_cache(256)  # a network repeats its layers
def cut(x: Shape, y: Shape, g: Geometry, pixel_bytes: int, most_pixels: int, copied: bool = False) -> Blocks:
    """Cuts y into blocks of whole images, or of whole rows, or of parts of a row. One that is `copied` takes room
    for the gaps in its box too."""
    (images, channels, height, width), totals, block = x, (y[0], *y[2:]), [1, 1, 1]

    def box(block: list[int]) -> Shape:
        return block[0], *(min(g.reach(axis, block[1 + axis]), x[2 + axis]) for axis in (0, 1))

    def overflows(axis: int, count: int) -> bool:
        wider = [*block[:axis], count, *block[axis + 1 :]]
        spans = box(wider) if copied else map(min, box(wider), (wider[0], wider[1] * g.taps[0], wider[2] * g.taps[1]))
        return prod(spans) * pixel_bytes > Target.BLOCK_BYTES

    for axis in 2, 1, 0:
        most = max(min(totals[axis], most_pixels // prod(block)), 1)
        least = min(ceil_div(Target.FEWEST_PIXELS, prod(block)), most)
        too_many = bisect_left(range(most + 1), True, least + 1, key=partial(overflows, axis))
        block[axis] = even_block(totals[axis], too_many - 1)
        if block[axis] < totals[axis]:
            break
    if 1 < block[0] < images:  # few blocks divide evenly among threads and splits only if they are a power of two
        block[0] = ceil_div(images, 1 << (ceil_div(images, block[0]) - 1).bit_length())
    parts = prod(min(g.stretches(axis, x[2 + axis], y[2 + axis]), block[1 + axis]) for axis in (0, 1))
    arguments = dict(
        images=images, height=height, width=width, channels=channels, groups=g.groups, out_height=y[2], out_width=y[3],
        block_images=block[0], block_height=block[1], block_width=block[2], most_parts=parts, **describe(x, y, g),
    )  # fmt: skip
    for name, pair in ("taps", g.taps), ("stride", g.stride), ("dilation", g.dilation), ("pad", g.padding):
        arguments[f"{name}_y"], arguments[f"{name}_x"] = pair
    return Blocks(prod(map(ceil_div, totals, block)), prod(block), parts, box(block), arguments)
