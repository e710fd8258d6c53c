"""Users' layers that the pickles in tests/fixtures/ name. They stand for users' code, so they never change."""

import numpy as np

import fastops as fo
import fastops.functional as F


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


class Tagger(fo.Module):
    """A Module with children in a list and a dict, a tie, a buffer, settings and noise. It takes (batch, steps) ids."""

    def __init__(self):
        super().__init__(name="tagger")
        self.words, self.lstm = fo.Embedding(7, 4, sparse=True), fo.LSTM(4, 2, batch_first=True, bidirectional=True)
        self.blocks = [fo.TransformerEncoderLayer(4, 2, 8, batch_first=True), fo.RMSNorm(4)]
        self.heads = {name: fo.FC(4, 4, in_num_col_dims=-1) for name in ("first", "tied")}
        self.heads["tied"].weight = self.heads["first"].weight
        self.temperature = 2.0
        self.register_buffer("offset", np.linspace(0, 1, 4, dtype=np.float32))

    def forward(self, ids):
        x = self.lstm(self.words(ids))[0]
        for block in *self.blocks, *self.heads.values():
            x = block(x)
        x = x.mean(1) / self.temperature + self.offset
        return x + 0.1 * F.randn_like(x) if self.training else x


class Trainer:
    """It holds a step whose loss is its own method."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer
        self.step = fo.train_step(self.loss, optimizer, clip_norm=1.0)

    def loss(self, ids, labels):
        return F.cross_entropy(self.model(ids), labels)
