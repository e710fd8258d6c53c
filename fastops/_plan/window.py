"""The geometry of a convolution, and blocks of its output pixels; see fastops/kernels/window.h."""

from math import prod
from operator import mul
from typing import Any, NamedTuple

from fastops._plan.buffer import Buffer
from fastops._plan.target import Target
from fastops._support.arrays import Shape
from fastops._support.symbolic import cached, ceil_div, clipped, even_block, maximum, minimum, select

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
        if padding <= 0 and (self.reach(axis, outputs) - padding <= inputs) is True:
            return outputs * self.taps[axis]
        starts = (padding - tap * dilation for tap in range(self.taps[axis]))
        return sum(
            maximum(0, minimum(outputs, ceil_div(inputs + at, stride)) - maximum(0, ceil_div(at, stride)))
            for at in starts
        )

    def stretches(self, axis: int, inputs: int, outputs: int) -> int:
        """At most so many runs of outputs differ in which taps those are."""
        overhangs = self.padding[axis], self.reach(axis, outputs) - self.padding[axis] - inputs
        taps = (clipped(ceil_div(each, self.dilation[axis]), 0, self.taps[axis]) for each in overhangs)
        return minimum(1 + sum(taps), outputs)


@cached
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
    detail = "{}x{}x{}x{} to {}, {}x{}", *x, y[1], *g.taps
    return dict(detail=detail, flops=2 * visits(x, y, g) * y[1] * x[1] // g.groups)


class Blocks(NamedTuple):
    number: int
    pixels: int  # at most, in one block
    parts: int  # likewise
    box: Shape  # the images, rows and columns of the input under it
    arguments: dict[str, Any]  # the kernels' `window`, without x and the output's strides

    def scratch(self, steps: int) -> list[int]:
        return [8 * self.pixels, 8 * self.pixels, 8 * steps, PART_BYTES * self.parts]


@cached
def cut(x: Shape, y: Shape, g: Geometry, pixel_bytes: int, most_pixels: int, copied: bool) -> Blocks:
    """Cuts y into blocks of whole images, or of whole rows, or of parts of a row. One that is `copied` takes room
    for the gaps in its box too."""
    (images, channels, height, width), totals, block = x, (y[0], *y[2:]), [1, 1, 1]

    def box(block: list[int]) -> Shape:
        return block[0], *(minimum(g.reach(axis, block[1 + axis]), x[2 + axis]) for axis in (0, 1))

    def fitting(axis: int) -> int:
        """How far the block can grow along an axis, until the input under it is larger than BLOCK_BYTES."""
        touched = block[0], block[1] * g.taps[0], block[2] * g.taps[1]
        spans = [*(box(block) if copied else map(minimum, box(block), touched))]
        room = Target.BLOCK_BYTES // maximum(prod(spans[:axis] + spans[axis + 1 :]) * pixel_bytes, 1)
        if axis == 0:
            return room
        count = (room - g.reach(axis - 1, 1)) // g.stride[axis - 1] + 1
        return select(x[1 + axis] <= room, totals[axis], count if copied else maximum(count, room // g.taps[axis - 1]))

    is_whole = True  # along the faster axes
    for axis in 2, 1, 0:
        most = clipped(most_pixels // prod(block), 1, totals[axis])
        least = minimum(ceil_div(Target.FEWEST_PIXELS, prod(block)), most)
        block[axis] = select(is_whole, even_block(totals[axis], clipped(fitting(axis), least, most)), 1)
        is_whole &= block[axis] >= totals[axis]
    # Few blocks divide evenly among threads and splits only if they are a power of two.
    evened = ceil_div(images, 1 << (ceil_div(images, block[0]) - 1).bit_length())
    block[0] = select((block[0] > 1) & (block[0] < images), maximum(evened, 1), block[0])
    parts = prod(minimum(g.stretches(axis, x[2 + axis], y[2 + axis]), block[1 + axis]) for axis in (0, 1))
    arguments = dict(
        images=images, height=height, width=width, channels=channels, groups=g.groups, out_height=y[2], out_width=y[3],
        block_images=block[0], block_height=block[1], block_width=block[2], most_parts=parts, **describe(x, y, g),
    )  # fmt: skip
    for name, pair in ("taps", g.taps), ("stride", g.stride), ("dilation", g.dilation), ("pad", g.padding):
        arguments[f"{name}_y"], arguments[f"{name}_x"] = pair
    return Blocks(prod(map(ceil_div, totals, block)), prod(block), parts, box(block), arguments)
