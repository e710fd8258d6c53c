"""Users' layers that the pickles in fixtures/ name. They stand for users' code, so they never change."""

import numpy as np

import fastops as fo


class Mixer(fo.Layer):
    """A NumPy layer with a Parameter, a buffer, a child, a list of unregistered layers and its last batch."""

    def __init__(self, width):
        super().__init__(name="mixer")
        self.gain = fo.Parameter(np.linspace(0.5, 1.5, width))
        self.inner = fo.FC(width, width)
        self.unregistered = [fo.Tanh()]
        self.register_buffer("calls", np.zeros((), np.int64))

    def forward(self, x):
        self.x, self.calls = x, self.calls + 1
        return self.unregistered[0](self.inner(x * self.gain.data))

    def backward(self, dy, *, need_dx=True, accumulate=False):
        dy = self.inner.backward(self.unregistered[0].backward(dy))
        self.gain.grad = (dy * self.x).sum(0)
        return dy * self.gain.data


class Halved(fo.FC):
    """A NumPy layer that extends a built-in one."""

    def forward(self, x):
        return super().forward(x) / 2

    def backward(self, dy, **options):
        return super().backward(dy / 2, **options)


class ForwardOnly(fo.Layer):
    """Its branch on a value is one that only running it can follow."""

    def forward(self, x):
        return np.sort(x, axis=1) if x.sum() > 0 else x
