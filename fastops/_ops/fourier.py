"""The discrete Fourier transform, as a host node that runs NumPy's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastops._graph.graph import Gradients, Node
from fastops._graph.schema import FLOAT
from fastops._graph.value import Value
from fastops._ops import elementwise as ew
from fastops._ops.host import Host
from fastops._support import checks, symbolic


class Fourier(Host):
    """Of (..., n, 2), whose last axis has the real and the imaginary parts. The inverse divides by n."""

    name = "fourier"
    inputs = dict(x=FLOAT)
    attributes = dict(inverse=checks.flag)

    def infer(self, x: Value, *, inverse: bool) -> Value:
        if x.ndim < 2 or not symbolic.agree(x.shape[-1], 2) or symbolic.same(x.shape[-2], 0):
            raise ValueError(f"it takes (..., n, 2) with n > 0, got shape {x.shape}")
        return Value(x.shape, x.dtype)

    def compute(self, *arrays: Any, **attributes: Any) -> Any:
        x = np.ascontiguousarray(arrays[0]).view(f"c{2 * arrays[0].itemsize}")[..., 0]
        with np.errstate(all="ignore"):
            y = np.fft.ifft(x) if attributes["inverse"] else np.fft.fft(x)
        return np.stack([y.real, y.imag], -1)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        scale = ew.divide if node.attributes["inverse"] else ew.multiply
        return [scale(self(dy, inverse=not node.attributes["inverse"]), dy.shape[-2])]


fourier = Fourier()
