"""Lowers pooling of channels-last images."""

from typing import Any, NamedTuple

from fastops._plan.buffer import Buffer
from fastops._plan.builder import Builder
from fastops._plan.pipeline import dimensions
from fastops._plan.target import Target
from fastops._support.arrays import INT64
from fastops._support.symbolic import ceil_div, holds, minimum

LARGEST_WINDOW = 1 << 24  # a place in a window is stored as a float


def check_sides(*sizes: int) -> None:
    for size in sizes:
        if not holds(size <= LARGEST_WINDOW):  # a table has an entry for every row and column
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
        return minimum(self.stride - 1, self.span - 1 - self.after) if self.ceil_mode else 0

    def count(self, size: int) -> int:
        """Below 1 if the kernel does not fit."""
        return (size + self.before + self.after + self.overhang - self.span) // self.stride + 1

    def windows(self, size: int, count_padding: bool) -> "Axis":
        return Axis(size, self.count(size), *self[:5], count_padding)


class Axis(NamedTuple):
    """The arguments of the kernel `pool_windows`, which says what they mean."""

    size: int
    count: int  # type: ignore[assignment]
    kernel: int = 0
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1
    count_padding: bool = False
    divisor: int = 0

    @property
    def widest(self) -> int:
        """No window has more inputs."""
        adaptive = ceil_div(self.size, self.count) + minimum(self.size % self.count, 1)
        return self.kernel if self.dilation > 1 else minimum(self.kernel or adaptive, self.size)

    def table(self, b: Builder) -> Buffer:
        return b.tables("pool_windows", INT64, dict(y=(3 * self.count, INT64)), **self._asdict())[0]


class Windows(NamedTuple):
    down: Axis
    across: Axis

    def emit(self, b: Builder, kernel: str, big: Buffer, written: Buffer, **arguments: Any) -> None:
        (images, channels, height, width), (down, across) = big.shape, self
        visits = images * down.count * across.count * down.widest * across.widest
        cycles = Target.POOL_CYCLES * visits * ceil_div(channels, b.table(big.dtype).lanes)
        rows, tables = images * written.shape[2], dict(down=down.table(b), across=across.table(b))
        if kernel == "pool_grad":
            for name, windows, size in zip(("rows_over", "columns_over"), [*tables.values()], (height, width)):
                holders = dict(y=(2 * size, INT64))
                (tables[name],) = b.tables(
                    "pool_holders", INT64, holders, windows=windows, count=windows.size // 3, size=size
                )
        block = b.block(rows, cycles)
        b.emit(
            kernel, big.dtype, ceil_div(rows, block), cycles, detail=dimensions(*big.shape), images=images,
            height=height, width=width, channels=channels, out_height=down.count, out_width=across.count,
            row_block=block, widest=across.widest, **tables, **arguments,
        )  # fmt: skip
