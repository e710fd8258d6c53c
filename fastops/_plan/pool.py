"""Lowers pooling of channels-last images."""

from bisect import bisect_right
from typing import Any, NamedTuple

from fastops._plan.buffer import Buffer, ceil_div
from fastops._plan.builder import Builder
from fastops._plan.target import Target

# For each output: its first input, the input after its last, and an average's divisor.
Axis = tuple[tuple[int, int, int], ...]
LARGEST_WINDOW = 1 << 24  # a place in a window is stored as a float


def check_side(size: int) -> None:
    if size > LARGEST_WINDOW:  # the planner makes a table entry for every row and column
        raise ValueError(f"pooling and upsampling take images of at most 2**24 pixels a side, got {size}")


class Sliding(NamedTuple):
    """Windows along one axis, with padding `before` and `after` it."""

    kernel: int
    stride: int
    before: int = 0
    after: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far past the padding the last window may reach. It must start within the axis."""
        return min(self.stride - 1, self.span - 1 - self.after) if self.ceil_mode else 0

    def count(self, size: int) -> int:
        """Below 1 if the kernel does not fit."""
        return (size + self.before + self.after + self.overhang - self.span) // self.stride + 1

    def table(self, size: int, count_padding: bool) -> tuple[list[int], Axis]:
        """With a dilation, the inputs under each window in turn, and the windows over that list; else just windows."""
        inputs, axis, step = list[int](), [], self.dilation
        for start in range(-self.before, self.count(size) * self.stride - self.before, self.stride):
            taps = range(start % step if start < 0 else start, min(start + self.span, size), step)
            counted = range(start, min(start + self.span, size + self.after), step) if count_padding else taps
            first = taps.start if step == 1 else len(inputs)
            axis.append((first, first + len(taps), len(counted)))
            inputs += taps if step > 1 else ()
        return inputs, tuple(axis)


def divided_by(axis: Axis, divisor: int) -> Axis:
    return tuple((first, end, divisor) for first, end, _ in axis)


def adaptive(size: int, count: int) -> Axis:
    bounds = [(i * size // count, ceil_div((i + 1) * size, count)) for i in range(count)]
    return tuple((first, end, end - first) for first, end in bounds)


def _holders(axis: Axis, size: int) -> list[tuple[int, int]]:
    """For each input, the range of outputs whose windows hold it."""
    starts, ends = [window[0] for window in axis], [window[1] for window in axis]
    return [(bisect_right(ends, i), bisect_right(starts, i)) for i in range(size)]


class Windows(NamedTuple):
    down: Axis
    across: Axis

    @property
    def extent(self) -> tuple[int, int]:
        tallest, widest = (max((end - first for first, end, _ in axis), default=0) for axis in self)
        return tallest, widest

    def emit(self, b: Builder, kernel: str, big: Buffer, written: Buffer, **arguments: Any) -> None:
        (images, channels, height, width), (tallest, widest) = big.shape, self.extent
        visits = images * len(self.down) * len(self.across) * tallest * widest
        cycles = Target.POOL_CYCLES * visits * ceil_div(channels, b.table(big.dtype).lanes)
        rows = images * written.shape[2]
        block = b.block(rows, cycles)
        b.emit(
            kernel, big.dtype, ceil_div(rows, block), cycles, detail=f"{images}x{channels}x{height}x{width}",
            down=b.indices(self.down), across=b.indices(self.across), images=images, height=height, width=width,
            channels=channels, out_height=len(self.down), out_width=len(self.across), row_block=block, widest=widest,
            **arguments,
        )  # fmt: skip

    def grad(self, b: Builder, dy: Buffer, places: Buffer | None, dx: Buffer, **epilogue: Any) -> None:
        rows, columns = b.indices(_holders(self.down, dx.shape[2])), b.indices(_holders(self.across, dx.shape[3]))
        self.emit(b, "pool_grad", dx, dx, rows_over=rows, columns_over=columns, dy=dy, places=places, dx=dx, **epilogue)
