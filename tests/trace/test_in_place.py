"""In-place operators in a trace give NumPy's result, or raise where a new value cannot."""

import copy

import numpy as np
import pytest
from helpers import Formula, assert_close, assert_same_state

import fastops as fo
import fastops.functional as F

X = np.linspace(1, 2, 12).reshape(3, 4)
OUTSIDE = np.zeros((3, 4))


def program(text):
    """A forward from lines that are joined by " | ". It has a layer `fc`, and a buffer `self.mask`."""
    scope = dict(np=np, F=F, copy=copy, OUTSIDE=OUTSIDE)
    exec("def forward(self, x):\n fc = self.fc\n " + text.replace(" | ", "\n "), scope)
    model = type("Program", (fo.Module,), {"forward": scope["forward"]})(dtype=np.float64)
    model.fc, model.inner = fo.FC(4, 4), Formula(doubles_its_argument)
    model.register_buffer("mask", np.ones(4))
    return model


def doubles_its_argument(x):
    x *= 2
    return x, x


@pytest.mark.parametrize(
    "text",
    [
        "x += 1 | x *= x | x -= 2 | x /= 3 | x **= 2 | return x",
        "y = x * 2 | z = y + 0 | y += x | return y * z",
        "hs = [x * 2, x * 3] | hs[0] += 5 | return sum(hs)",
        "q, k = np.split(x * 1, 2, 1) | q *= 3 | k += 1 | return q * k",
        "ys = [] | for t in range(4): |  y = x[:, t] |  y += t |  ys.append(y) | return np.stack(ys)",
        "even, odd = x.T[::2], x.reshape(-1)[1::2] | even += 1 | return even.sum() + odd",
        "y, z, w = x.copy(), x.flatten(), copy.deepcopy(x) | x += 1 | return x + y + w + z.sum()",
        "y, z = x[[0, 1]], x.astype(x.dtype) | x += 1 | return y.sum() + z",
        "y, z = np.pad(x, 0), x.clip(None, 9) | x += 1 | return y + z",
        "first = x[0, 0] | x += 1 | return first * x",
        "loss = old = F.mse_loss(x, 2 * x) | loss += x.sum() | return np.stack([loss, old])",
        "old = x | x += 1 | return x * old.shape[0] + np.zeros_like(old)",
        "a, b, c = np.zeros_like(x) | a += 1 | return a + b",
        "a, b = self.inner(x) | a += 1 | return x + a + b",
        "y, taps = self.inner(x, taps=[]) | return y[0] + x",
        "total = np.zeros((3, 4)) | for _ in range(3): |  total += x | return total",
        "w = fc.weight | w += 1 | return w + fc.weight",
        "keep = x > 1.2 | keep &= x < 1.8 | return keep",
    ],
)
def test_the_result_is_numpys(text):
    model, x = program(text), X.copy()
    with fo.eager():
        expected = model(x)
    assert_close(model(x) * 1.0, expected * 1.0)
    assert np.array_equal(x, X)


@pytest.mark.parametrize(
    ("text", "write", "read"),
    [
        ("hs = [x * 2, x * 3] | for h in hs: |  h += 5 | return sum(hs)", 5, 6),
        ("y = x * 1 | for row in y: |  row /= row.sum() | return y * 1", 5, 6),
        ("skip = x | x += 1 | return fc(x) + skip", 4, 5),
        ("y = x.T | x -= 1 | return F.relu(y)", 4, 5),
        ("y = x.reshape(-1)[3:] | z = x[0] | z *= 2 | return y.sum()", 5, 6),
        ("y = np.flip(x)[0] | z = x[2, :1] | z *= 2 | return fc(y[None])", 5, 6),
        ("y = np.broadcast_to(x[0], (2, 4)) | x += 1 | return y[[0]]", 4, 5),
        ("y = np.einsum('ij->ji', x) | y += 1 | return x + 0", 4, 5),
        ("y = x.astype(x.dtype, copy=False) | y += 1 | return x[0, 0]", 4, 5),
        ("a = b = np.zeros((3, 4)) | a += x | return a + b.sum()", 4, 5),
        ("rows = np.zeros((2, 4)) | row = rows[0] | row += x[0] | return x + rows.sum()", 5, 6),
    ],
)
def test_reading_the_old_value_raises_with_both_lines(text, write, read):
    with pytest.raises(TypeError, match=rf"line {write} changes an array in place.*line {read}\..*Write y = x \+ 1"):
        program(text)(X)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("y = x | x += 1 | return y", TypeError, "line 4 changes an array in place"),
        ("hs = [np.zeros((3, 4))] | for h in hs: |  h += x | return sum(hs)", TypeError, "line 5 changes"),
        ("w = fc.weight.data | w *= 2 | return x @ w", TypeError, "line 4.*would change a Parameter"),
        ("w = fc.weight[0] | w *= 2 | return x * w", TypeError, "would change a Parameter"),
        ("mask = self.mask | mask *= 2 | return x * mask", TypeError, "would change a buffer"),
        ("total = OUTSIDE | total += x | return total", TypeError, "would change an array from outside"),
        ("y = x[0] * 1 | y += x | return y", ValueError, r"\(3, 4\) cannot go into an array of \(4,\)"),
        ("y = x.argmax(0) | y /= 2 | return y", TypeError, "float64 cannot go into an array of int64"),
    ],
)
def test_other_refusals_change_nothing(text, error, message):
    before = (model := program(text)).state_dict()
    with pytest.raises(error, match=message):
        model(X)
    assert_same_state(model.state_dict(), before)
    assert not OUTSIDE.any()


def test_a_tap_is_the_layers_own_result():
    model = program("y = fc(x) | y += 1 | return y")
    with fo.eager():
        eager = model(X, taps=["fc"])
    for y, taps in model(X, taps=["fc"]), eager:
        assert_close(taps["fc"], y - 1)
