"""What cannot be traced fails at once, shows the user's line, says what to write, and changes nothing."""

import math
import traceback

import numpy as np
import pytest
from helpers import Formula, Scale, assert_close, assert_same_state
from scipy import special

import fastops as fo
import fastops.functional as F

X = np.linspace(-1, 1, 12).reshape(3, 4)
P, IMAGE = fo.Parameter(X), np.ones((1, 1, 3, 4))
CONV, NORM, CUSTOM, SERVED = fo.Conv2d(1, 1, 1), fo.LayerNorm(4), Scale(4), fo.freeze(fo.Sequential(Scale(4)))
DENSE = fo.FC(4, 2)


def assign_item(x):
    P[0] = x[0]


def assign_data(x):
    P.data = X


FORWARDS = [
    (lambda x: np.histogram(x), TypeError, "np.histogram cannot be traced.*custom_op.*docs/tracing.md"),
    (lambda x: np.spacing(x), TypeError, "np.spacing cannot be traced"),
    (lambda x: np.add.reduceat(x, [0]), TypeError, "np.add.reduceat cannot be traced"),
    (lambda x: special.logsumexp(x), TypeError, "SciPy's logsumexp cannot be traced.*F.logsumexp.*custom_op"),
    (lambda x: special.erfinv(x), TypeError, "erfinv cannot be traced.*custom_op"),
    (lambda x: x.tobytes(), TypeError, "ndarray.tobytes cannot be traced.*custom_op"),
    (lambda x: DENSE(x[None]), ValueError, "in_num_col_dims=-1"),
    (lambda x: np.add(x, 1, out=np.ones((3, 4))), TypeError, "out="),
    (lambda x: np.sum(x, where=X > 0), TypeError, "np.sum: .*'where'"),
    (lambda x: np.exp(x, where=X > 0), TypeError, "np.exp: .*'where'"),
    (lambda x: x if x.sum() > 0 else -x, TypeError, r"np\.where"),
    (lambda x: max(x[0, 0], 0), TypeError, r"np\.where"),
    (lambda x: float(x.sum()), TypeError, "Python number"),
    (lambda x: math.exp(x.sum()), TypeError, "Python number"),
    (lambda x: x.sum().item(), TypeError, "Python number"),
    (lambda x: x[: x.argmax()], TypeError, "Python number"),
    (lambda x: np.asarray(x), TypeError, "cannot become an array"),
    (lambda x: np.array([x, x]), TypeError, r"np\.stack"),
    (lambda x: x + np.asarray(P), TypeError, "cannot become an array"),
    (lambda x: X[x.argmax(0)], TypeError, r"F\.detach\(table\)"),
    (assign_item, TypeError, "Parameter"),
    (assign_data, TypeError, "cannot be assigned"),
    (lambda x: x[x], TypeError, "integers"),
    (lambda x: x.astype(np.float16), TypeError, "float16"),
    (lambda x: x * 1j, TypeError, "real numbers"),
    (lambda x: x + np.ones(3), ValueError, r"np.add: shapes \(3, 4\) and \(3,\) do not broadcast"),
    (lambda x: x @ x, ValueError, r"np.matmul: shapes \(3, 4\) and \(3, 4\)"),
    (lambda x: np.einsum("ij,jk", x, x), ValueError, "does not fit"),
    (lambda x: x.reshape(5, -1), ValueError, "cannot reshape"),
    (lambda x: x.sum(2), ValueError, "axis 2 is out of range"),
    (lambda x: x[:0].max(), ValueError, "empty"),
    (lambda x: np.concatenate([x, x.T]), ValueError, "agree on every axis"),
    (lambda x: np.broadcast_to(x, (2**40, 2**40, 3, 4)), ValueError, "too large"),
    (lambda x: x[3], IndexError, "index 3 is out of range for axis 0, of size 3"),
    (lambda x: x[:, [0, -5]], IndexError, "index -5 is out of range for axis 1"),
    (lambda x: x[0, 0, 0], IndexError, "at most 2 indices"),
    (lambda x: NORM(x.T), ValueError, r"LayerNorm.*end in \(4,\)"),
    (lambda x: fo.mse_loss(x, x), TypeError, "F.mse_loss"),
    (lambda x: fo.softplus(x, out=X), TypeError, "out="),
    (lambda x: setattr(NORM, "eps", 1), TypeError, "eps cannot be assigned"),
    (lambda x: NORM.eval(), TypeError, "training cannot be assigned"),
    (lambda x: F.grad(x.sum(), x[0]), ValueError, "nothing was computed from x"),
    (lambda x: F.grad(x, X), TypeError, "x must be a traced float"),
]  # fmt: skip


@pytest.mark.parametrize(("forward", "error", "message"), FORWARDS, ids=map(str, range(len(FORWARDS))))
def test_the_message_and_the_users_line(forward, error, message):
    norm = fo.BatchNorm(4)
    model = fo.Sequential(norm, Formula(forward))
    before = model.state_dict()
    with pytest.raises(error, match=message) as caught:
        model(X)
    assert forward.__code__ in [frame.f_code for frame, _ in traceback.walk_tb(caught.tb)]
    assert_same_state(model.state_dict(), before)
    assert fo.Layer.__getattribute__ is object.__getattribute__ and P.data.shape == X.shape


@pytest.mark.parametrize(
    ("forward", "error", "message"),
    [
        (lambda x: x + np.random.normal(size=x.shape), TypeError, "F.randn_like"),
        (lambda x: x * np.random.random(), TypeError, "F.randn_like"),
        (lambda x: x[np.random.permutation(np.arange(300) % 3)], TypeError, "F.randn_like"),
        (lambda x: fo.FC(4, 4)(x), TypeError, "in __init__"),
        (lambda x: None, TypeError, "return missing"),
        (lambda x: (x, "text"), TypeError, "result of forward"),
    ],
)
def test_faults_of_the_whole_forward(forward, error, message):
    with pytest.raises(error, match=message):
        Formula(forward)(X)


def test_assigning_to_self_and_keeping_a_traced_value():
    class Keeps(fo.Module):
        def forward(self, x):
            self.x = x

    with pytest.raises(TypeError, match="Keeps: x cannot be assigned"):
        Keeps()(X)
    kept = []
    Formula(lambda x: kept.append(x) or x)(X)
    for use in lambda: kept[0] + 1, lambda: F.relu(kept[0]), lambda: Formula(lambda x: x + kept[0])(X):
        with pytest.raises(TypeError, match="after its trace"):
            use()


def test_other_mistakes():
    with pytest.raises(TypeError, match="Formula: mask must be an array of real numbers"):
        Formula(np.add)(X, mask=object())
    with pytest.raises(NotImplementedError, match="define forward"):
        fo.Module()(X)
    with pytest.raises(TypeError, match="backward is derived"):
        type("Own", (fo.Module,), {"backward": lambda self, dy: dy})
    with pytest.raises(TypeError, match="needs a trace"):
        F.grad(X, X)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("index", [3, -4, 2**62, -(2**63)])
def test_an_index_out_of_range_at_run_time(rng, threads, index):
    def forward(x, ids):
        return drop(norm(x))[:3][ids] * P[ids, 0][:, None]

    fo.set_num_threads(threads)
    norm, drop, x = fo.BatchNorm(4), fo.Dropout(), rng.normal(size=(50_000, 4))
    model = Formula(forward, norm=norm, drop=drop)
    fo.seed(0)
    expected = model.backward(model(x, [0, -3]))[0]
    fo.seed(0)
    y, before, masks = model(x, [0, -3]), model.state_dict(), drop._stream.snapshot()
    with pytest.raises(
        IndexError, match=rf"test_tracing_errors.py, line \d+: index {index} is out of range for axis 0"
    ):
        model(2 * x, [0, index])
    assert_same_state(model.state_dict(), before)
    assert drop._stream.snapshot() == masks
    assert_close(model.backward(y)[0], expected)


@pytest.mark.parametrize("layer", [fo.Dropout(0.5), fo.BatchNorm(4)])
def test_a_predictor_refuses_to_train_a_layer_outside_its_snapshot(layer):
    before = layer.state_dict()
    predict = fo.freeze(Formula(lambda x: layer(x), np.float32))
    with pytest.raises(TypeError, match="training mode.*through self"):
        predict(X)
    assert_same_state(layer.state_dict(), before)
    layer.eval()
    assert_close(predict(X), layer(X.astype(np.float32)))
