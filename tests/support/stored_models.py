"""Models that take every operation of a model file, and a way to edit such a file's graph."""

import json

import numpy as np
from scipy import sparse, special

import fastops as fo
import fastops.functional as F
from fastops._ops.activations import erf
from fastops._trace.traced import Traced


class Everything(fo.Module):
    def __init__(self):
        super().__init__(name="everything")
        self.images = fo.Sequential(
            fo.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), fo.BatchNorm(4), fo.ReLU6(), fo.LRN(3),
            fo.ConvTranspose2d(4, 4, 3, 2, 1, 1), fo.GroupNorm(2, 4), fo.MaxPool2d(2, dilation=2, ceil_mode=True),
            fo.Upsample(scale_factor=1.5, mode="bilinear"), fo.AvgPool2d(2, 1, 1), fo.AdaptiveAvgPool2d((2, 3)),
        )  # fmt: skip
        self.embed, self.lstm, self.gru = fo.Embedding(9, 4), fo.LSTM(4, 3, batch_first=True), fo.GRU(3, 3)
        self.norm, self.fc, self.tied = fo.LayerNorm(3), fo.FC(3, 3), fo.FC(3, 3)
        self.tied.weight = self.fc.weight
        self.gain = fo.Parameter(np.float32([1, 2, 3]), requires_grad=False)
        self.register_buffer("keep", np.array([True, False, True]))

    def forward(self, x, ids):
        maps, (y, (_, cell)) = self.images(x), self.lstm(self.embed(ids))
        rows = self.tied(self.fc(self.norm(self.gru(y.swapaxes(0, 1))[0][-1] + cell[0]))) * self.gain
        size = abs(rows) + 0.5
        terms = [F.gelu(rows), F.silu(rows), F.elu(rows), F.hardswish(rows), F.hardsigmoid(rows), F.sigmoid(rows)]
        terms += [F.softplus(rows), F.softplus(rows, 2.0), F.leaky_relu(rows), F.softmax(rows), F.log_softmax(rows)]
        terms += [np.exp(-size), np.expm1(-size), np.log(size), np.log1p(size), np.sqrt(size), size**rows, size // 0.3]
        terms += [np.sin(rows), np.cos(rows), np.tanh(rows), np.sign(rows), np.logaddexp(rows, size), size % 0.3]
        terms += [np.maximum(rows, 0), np.minimum(rows, 0), rows.clip(-1, 1), F.normalize(rows), (rows <= 0) * 1.0]
        terms += [F.grad(np.tanh(rows * rows), rows), 0 * F.randn_like(rows), np.where(self.keep, F.detach(rows), 0)]
        terms += [Traced(erf(rows.value)), +rows * np.maximum(x.shape[0], 3) ** 0.5, rows + x[:, 0, 0, :3]]
        labels, picked = rows.argmax(1), np.take_along_axis(rows, rows.argmin(1)[:, None], 1)
        loss = F.cross_entropy(rows, labels * 1.0) + F.kd_loss(rows, size) + F.bce_with_logits(rows, F.sigmoid(size))
        flat = np.pad(maps.reshape(x.shape[0], -1), [(0, 0), (1, 2)])[:, 1::2] / (x.shape[0] + x.shape[2] // 2)
        flat = flat - np.broadcast_to(flat.max(0) - flat.min(), flat.shape)
        return np.stack(terms, 1) + picked[..., None], flat, loss, labels == 1


def inputs_for_everything(rows=2, side=5, steps=3):
    x = np.sin(np.arange(rows * 2 * side * 6, dtype=np.float32)).reshape(rows, 2, side, 6)
    return x, np.arange(rows * steps).reshape(rows, steps) % 9


def export_everything(path):
    with fo.seeded(0):
        model = Everything().eval()
    fo.export(path, model, *inputs_for_everything(), dynamic=[(0, 2), (0, 1)])
    return model


class Attending(fo.Module):
    def __init__(self):
        super().__init__(name="attending")
        self.layer = fo.TransformerEncoderLayer(4, 2, 6)

    def forward(self, x, offsets):
        ragged = self.layer(x + F.sequence_positions(x, offsets)[:, None] / 4, offsets=offsets)
        return F.sequence_pool(ragged + self.layer(x, None, x[:, 0] > 0.5, True), offsets)


def inputs_for_attending(rows=7):
    return np.sin(np.arange(rows * 4, dtype=np.float32)).reshape(rows, 4), np.array([0, 0, rows // 2, rows])


def export_attending(path):
    with fo.seeded(0):
        model = Attending().eval()
    fo.export(path, model, *inputs_for_attending())
    return model


def solving(x, ids):
    """Of (rows, 3) and (rows,). Only squares of LAPACK's vectors count, since their signs are free."""
    unit, a = np.tanh(x) * 0.9, x.T @ x + np.diag([1.0, 2, 4])
    terms = [
        np.floor(x),
        np.rint(x),
        np.exp2(x),
        np.arcsin(unit),
        np.arccos(unit),
        np.sinh(x),
        np.cosh(x),
        np.arcsinh(x),
    ]
    terms += [np.arccosh(x + 3), special.erfc(x), special.gammaln(x + 2), special.digamma(x + 2), np.log2(x + 2)]
    terms += [np.copysign(unit, -x), np.nextafter(x, unit), np.hypot(x, 1), np.arctan2(x, 0.3), np.cumsum(x, 0)]
    terms += [np.cumprod(x, 1), np.sort(x), np.argsort(x), np.searchsorted([-0.5, 0.1], x), x * x.prod(1)[:, None]]
    terms += [
        np.argpartition(x, 1),
        np.cbrt(x),
        x @ sparse.csr_matrix(np.tri(3)),
        x + ((ids & 5 | 1) ^ (ids << 2 >> 1))[:, None],
    ]
    la, (u, s, vh) = np.linalg, np.linalg.svd(a[:2], False)
    parts = [la.inv(a), la.cholesky(a), la.det(a), F.grad(la.det(a), a), *la.slogdet(a), la.eigh(a)[1] ** 2, u**2, s]
    parts += [
        la.eigvalsh(a),
        vh**2,
        la.svd(a[:2])[2] ** 2,
        la.svd(a, compute_uv=False),
        la.qr(a)[0] ** 2,
        la.pinv(a[:2]),
    ]
    parts += [la.qr(a[:, :2], "complete")[0] ** 2, la.solve(a, a[0] + 1), np.convolve(a.ravel(), a[0])]
    np.maximum.at(largest := a.copy(), ids % 3, x)
    last, rows = F.scan(lambda c, row: (F.cond(row[0] > 0, np.sin, np.cos, c + row), c * row), a[0], x, reverse=True)
    loss = F.ctc_loss(F.log_softmax(a)[:, None], [[1, 2]], [3], [2])
    return np.stack([*terms, rows]), np.hstack([each.ravel() for each in (*parts, largest, last, loss, x[x > 0.2])])


def inputs_for_solving(rows=4):
    return np.sin(np.arange(1, rows * 3 + 1.0)).reshape(rows, 3), np.arange(rows) * 3 % 7


class Solving(fo.Module):
    def forward(self, x, ids):
        return solving(x, ids)


def export_solving(path):
    fo.export(path, Solving(dtype=np.float64), *inputs_for_solving())


HEARING = """<ir_version: 10, opset_import: ["": 20]> hearing (float[n, 6, 2] x) => (float[n, 6, 2] y)
    <bool yes = {1}, float bound = {900}> { spectrum = DFT(x)
    y = Loop(, yes, spectrum) <body = b (int64 i, bool c, float[n, 6, 2] h) => (bool d, float[n, 6, 2] new) {
        new = Add(h, h)  size = ReduceL1<keepdims=0>(new)  d = Less(size, bound) }> }"""


class Deployed(fo.Module):
    """Of (rows, 6, 2) and (rows,). `path` is the file of HEARING. Its weights are large enough for int8."""

    def __init__(self, path):
        super().__init__()
        self.hearing, self.words, self.fc = fo.load_model(path), fo.Embedding(9, 128), fo.FC(128, 128)
        self.fc.weight.data[:, 5] /= 100

    def forward(self, x, ids):
        y = self.hearing(x)[None] / 100
        return F.attention(y, y, y, window=2, relative_bias=x[:, :3, 0]), self.fc(self.words(ids))


def split(content):
    """A model file's header, its graph, and the tensors' bytes."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    return header, json.loads(header["__metadata__"]["fastops_graph"]), content[end:]


def joined(header, graph, tensors):
    text = graph if isinstance(graph, str) else json.dumps(graph)
    encoded = json.dumps({**header, "__metadata__": {**header["__metadata__"], "fastops_graph": text}}).encode()
    return len(encoded).to_bytes(8, "little") + encoded + tensors
