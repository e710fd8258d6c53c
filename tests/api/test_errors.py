"""Bad input gets an error that names the cause, and changes nothing."""

import numpy as np
import pytest
from helpers import LAYOUTS, Scale, assert_close, assert_same_state, batches, small_cnn

import fastops as fo

X, W, IMAGE = np.ones((3, 4), np.float32), np.ones((5, 4), np.float32), np.ones((2, 3, 4, 4), np.float32)
P = [fo.Parameter([1.0])]
HUGE = np.broadcast_to(np.float32(1), (2**40, 1))

CALLS = [
    (lambda: fo.fc(X, W.T), ValueError, r"fc: x of shape \(3, 4\).*\(4, 5\).*weight_format='io' would fit"),
    (lambda: fo.fc(X[0], W), ValueError, r"at least 2 axes.*\(4,\)"),
    (lambda: fo.fc(X, W[0]), ValueError, "w must have 2 or 4 axes"),
    (lambda: fo.fc(X, W, np.ones(4)), ValueError, r"bias.*\(5,\).*\(4,\)"),
    (lambda: fo.fc(X, W, in_num_col_dims=2), ValueError, "in_num_col_dims.*got 2"),
    (lambda: fo.fc(X, W, in_num_col_dims=[1]), TypeError, "in_num_col_dims"),
    (lambda: fo.fc(X, W, weight_format="OI"), ValueError, "weight_format.*'OI'"),
    (lambda: fo.fc(X, W, activation="tanh"), ValueError, "activation.*'tanh'"),
    (lambda: fo.fc(X, None), TypeError, "w must be an array.*None"),
    (lambda: fo.fc(X * 1j, W), TypeError, "x.*complex64"),
    (lambda: fo.fc([["a"]], W), TypeError, "x.*U1"),
    (lambda: fo.fc([[1], [1, 2]], W), ValueError, "x is not an array"),
    (lambda: fo.fc(HUGE, HUGE), ValueError, "too large"),
    (lambda: fo.fc_grad(X, X, W), ValueError, r"dy.*\(3, 5\).*\(3, 4\)"),
    (lambda: fo.fc_grad(X @ W.T, X, W, activation="relu"), ValueError, "needs fc's result"),
    (lambda: fo.softplus(X, np.inf), ValueError, "beta.*inf"),
    (lambda: fo.softplus(X, "1"), TypeError, "beta"),
    (lambda: fo.softplus(X, np.ones(2)), TypeError, "beta"),
    (lambda: fo.softplus(X, threshold=np.nan), ValueError, "threshold.*nan"),
    (lambda: fo.softplus(X.astype(object)), TypeError, "object"),
    (lambda: fo.softplus_grad(X[:1], X), ValueError, r"dy.*\(3, 4\).*\(1, 4\)"),
    (lambda: fo.fsp(IMAGE, IMAGE[:, :, :2]), ValueError, "agree in N, H and W"),
    (lambda: fo.fsp_grad(X, IMAGE, IMAGE), ValueError, r"dout.*\(2, 3, 3\)"),
    (lambda: fo.cross_entropy(X, [0, 4, 1]), ValueError, "from 0 to 3.*got 4 in row 1"),
    (lambda: fo.cross_entropy(X, [0, 1, -1]), ValueError, "got -1 in row 2"),
    (lambda: fo.cross_entropy(X, np.full(3, 2**64 - 100, np.uint64)), ValueError, "labels"),
    (lambda: fo.cross_entropy(X, [0.0, 1.5, 2.0]), ValueError, "whole numbers, got 1.5 in row 1"),
    (lambda: fo.cross_entropy(X, [True, False, True]), TypeError, "labels must be integers"),
    (lambda: fo.mse_loss(X, X, reduction="batchmean"), ValueError, "reduction.*'batchmean'"),
    (lambda: fo.cross_entropy(X, [[0, 1, 2]]), ValueError, r"labels.*\(3,\).*\(1, 3\)"),
    (lambda: fo.cross_entropy(X, 0), ValueError, r"labels.*\(3,\)"),
    (lambda: fo.cross_entropy(X, [0, 1, 2], weight=[1]), ValueError, "weight"),
    (lambda: fo.cross_entropy(X, [0, 1, 2], label_smoothing=2), ValueError, "label_smoothing"),
    (lambda: fo.mse_loss(X[:, :1], X[:, 0]), ValueError, r"\(3, 1\).*\(3,\)"),
    (lambda: fo.bce_with_logits(X, X, pos_weight=[1, 2]), ValueError, "pos_weight"),
    (lambda: fo.kd_loss(X, X, temperature=0), ValueError, "temperature"),
    (lambda: fo.fsp_loss((IMAGE, IMAGE), (IMAGE, IMAGE[:, :2])), ValueError, r"\(2, 3, 3\).*\(2, 3, 2\)"),
    (lambda: fo.fsp_loss((IMAGE,), (IMAGE, IMAGE)), ValueError, "two feature maps"),
    (lambda: fo.FC(0, 3), ValueError, "FC: in_features.*0"),
    (lambda: fo.ReLU(nonsense=1), TypeError, r"^ReLU\(\) got an unexpected keyword argument 'nonsense'"),
    (lambda: fo.Identity(1), TypeError, r"^Identity\(\) takes"),
    (lambda: fo.MaxPool2d(), TypeError, r"^MaxPool2d\(\) missing"),
    (lambda: fo.Concat(fo.ReLU(), axis=1), TypeError, r"^Concat\(\) got an unexpected"),
    (lambda: Scale(1, nonsense=1), TypeError, r"^Scale\(\) got an unexpected"),
    (lambda: fo.FC(2.0, 3), TypeError, "in_features"),
    (lambda: fo.FC(2**31 - 1, 2**31 - 1), ValueError, "too large"),
    (lambda: fo.FC(2, 3, dtype=np.float16), TypeError, "float32 or float64"),
    (lambda: fo.Conv2d(4, 6, 3, groups=4), ValueError, "Conv2d: groups"),
    (lambda: fo.Conv2d(4, 6, (3, 3, 3)), ValueError, "kernel_size"),
    (lambda: fo.Conv2d(4, 6, 3, padding=-1), ValueError, "padding"),
    (lambda: fo.Conv2d(3, 6, 3, padding=2**30)(IMAGE), ValueError, "too large"),
    (lambda: fo.Conv2d(3, 6, 3, dilation=2)(IMAGE), ValueError, "spans 5x5"),
    (lambda: fo.MaxPool2d(2, padding=2), ValueError, "half"),
    (lambda: fo.AvgPool2d(5)(IMAGE), ValueError, "does not fit"),
    (lambda: fo.MaxPool2d(1)(HUGE[None, None]), ValueError, r"2\*\*24 pixels a side"),
    (lambda: fo.Layer()(X), NotImplementedError, "forward and backward"),
    (lambda: fo.BatchNorm(4)(X[:1]), ValueError, "more than one value"),
    (lambda: fo.LayerNorm(3)(X), ValueError, r"end in \(3,\)"),
    (lambda: fo.Softmax(2)(X), ValueError, "axis 2"),
    (lambda: fo.Dropout(1.5), ValueError, "p must.*1.5"),
    (lambda: fo.Softplus(inplace=True)(LAYOUTS["read_only"](X)), ValueError, "writable"),
    (lambda: fo.Softplus(inplace=True)([1.0]), TypeError, "inplace"),
    (lambda: fo.Sequential([fo.ReLU()]), TypeError, "unpack"),
    (lambda: fo.Sequential({"a.b": fo.ReLU()}), ValueError, "dot"),
    (lambda: fo.Add(), ValueError, "at least one"),
    (lambda: fo.Sequential({"res": fo.Add(fo.FC(4, 2), fo.Identity())})(X), ValueError, r"'res'.*\(3, 2\).*\(3, 4\)"),
    (lambda: fo.Sequential(fo.Concat(fo.MaxPool2d(2), fo.Identity()))(IMAGE), ValueError, "'0'.*every axis but"),
    (lambda: fo.Sequential({"a": fo.Sequential(fo.ReLU(), fo.Conv2d(2, 2, 1))})(IMAGE), ValueError,
     r"'a.1'.*\(N, 2, H, W\)"),
    (lambda: fo.Sequential(fo.ReLU())(X, taps=["1"]), KeyError, "no layer '1'.*'0'"),
    (lambda: fo.Sequential(fo.ReLU())(X, taps="0"), TypeError, "list of dotted keys"),
    (lambda: setattr(fo.FC(4, 5), "weight", W), TypeError, "weight.data"),
    (lambda: setattr(fo.FC(4, 5), "weight", fo.Parameter(X)), ValueError, r"\(5, 4\).*\(3, 4\)"),
    (lambda: setattr(fo.FC(4, 5).weight, "data", W[0]), ValueError, r"\(5, 4\).*\(4,\)"),
    (lambda: setattr(fo.BatchNorm(4), "running_mean", [1]), ValueError, "running_mean"),
    (lambda: fo.Adam(fo.FC(1, 1)), TypeError, r"model.parameters\(\)"),
    (lambda: fo.Adam([]), ValueError, "at least one"),
    (lambda: fo.Adam(P * 2), ValueError, "twice"),
    (lambda: fo.Adam(P, betas=(0.9, 1)), ValueError, "betas"),
    (lambda: fo.SGD(P, -1), ValueError, "lr"),
    (lambda: fo.SGD(P, 1, nesterov=True), ValueError, "momentum"),
    (lambda: setattr(fo.Adam(P), "lr", np.nan), ValueError, "lr"),
    (lambda: fo.Adam(P).load_state_dict(fo.SGD(P, 1).state_dict()), ValueError, "betas"),
    (lambda: fo.clip_grad_norm(P, -1), ValueError, "max_norm"),
    (lambda: fo.set_isa("sse"), ValueError, "'generic'.*'sse'"),
    (lambda: fo.set_num_threads(0), ValueError, "at least 1"),
    (lambda: fo.seed(-1), ValueError, "seed"),
    (lambda: fo.freeze(fo.FSP()), TypeError, "one input"),
]  # fmt: skip


@pytest.mark.parametrize(("call", "error", "message"), CALLS, ids=[str(index) for index in range(len(CALLS))])
def test_message(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_bad_out_is_refused_and_left_alone():
    memory = np.ones(40, np.float32)
    x = memory[:12].reshape(3, 4)
    fo.softplus(x, out=np.empty_like(x))  # so that the short path is tried first
    outs = [
        (memory[1:13].reshape(3, 4), ValueError, "partly overlap"),
        (x[::-1], ValueError, "partly overlap"),
        (LAYOUTS["read_only"](x), ValueError, "read-only"),
        (np.ones((4, 3), np.float32), ValueError, r"\(3, 4\).*\(4, 3\)"),
        (np.ones((3, 4)), TypeError, "float32.*float64"),
        (np.lib.stride_tricks.as_strided(memory[20:], (3, 4), (0, 4)), ValueError, "overlap itself"),
        ([1.0], TypeError, "ndarray"),
    ]
    for out, error, message in outs:
        with pytest.raises(error, match=message):
            fo.softplus(x, out=out)
        assert (memory == 1).all() and (np.asarray(out) == 1).all()
    with pytest.raises(ValueError, match="overlap x"):
        fo.fc(x, np.ones((4, 4), np.float32), out=x)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "read_only"])
def test_out_may_have_any_layout_and_be_an_operand(rng, layout):
    x, dy = rng.normal(size=(2, 2, 3, 4, 5))
    for _ in range(2):  # the long path, and then the short one
        for function, operands in (fo.softplus, [x]), (fo.softplus_grad, [dy, x]):
            for index in range(len(operands)):
                given = list(operands)
                given[index] = LAYOUTS[layout](given[index])
                assert function(*given, out=given[index]) is given[index]
                assert np.array_equal(given[index], function(*operands))
        out = LAYOUTS[layout](np.zeros((2, 3, 3)))
        assert fo.fsp(x, dy, out=out) is out and np.array_equal(out, fo.fsp(x, dy))
    interleaved = np.zeros(10)
    fo.softplus(interleaved[::2], out=interleaved[1::2])
    assert_close(interleaved, [0, np.log(2)] * 5)


def test_a_rejected_call_changes_nothing():
    model, ((x, _),) = small_cnn(dropout=0), batches(1)
    expected = model.backward(model(x))
    y, before = model(x), model.state_dict()
    wrong = {**{key: array + 1 for key, array in before.items()}, "head.4.bias": np.ones(2)}
    calls = [
        lambda: model(x[:, :, :8]), lambda: model(x, taps=["nothing"]), lambda: model["stem"](x[:, :2]),
        lambda: model.backward(y[:1]), lambda: model.backward(None), lambda: model.backward(y, taps={"stem": y}),
        lambda: model.load_state_dict(wrong), lambda: model.load_state_dict({}),
        lambda: model.convert_weights_from_paddle(wrong), lambda: setattr(model["pool"], "stride", 0),
    ]  # fmt: skip
    for call in calls:
        with pytest.raises((ValueError, TypeError, KeyError)):
            call()
        assert_same_state(model.state_dict(), before)
    assert model.ih == 12 and np.array_equal(model.backward(y), expected)


def test_statistics_are_put_back_when_a_layer_after_a_custom_one_objects():
    model = fo.Sequential(fo.BatchNorm(4), Scale(4), fo.FC(3, 2))
    before = model.state_dict()
    with pytest.raises(ValueError, match="layer '2'"):
        model(X)
    assert_same_state(model.state_dict(), before)
    assert model.size_info().startswith("Sequential: bs: 0")


def test_settings_that_contradict_the_weights_are_caught():
    layer = fo.Conv2d(3, 2, 1)
    layer.kernel_size = 3
    with pytest.raises(ValueError, match=r"weight.*\(2, 3, 3, 3\)"):
        layer(IMAGE)
