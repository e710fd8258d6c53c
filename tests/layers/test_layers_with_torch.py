"""Layers against PyTorch's of the same name: on its own `module_db` samples, and on random settings."""

import inspect
import itertools
import warnings
from functools import partial

import numpy as np
import pytest
from helpers import Formula, assert_close, leaves, needs, randomise

import fastops as fo
import fastops.functional as F

torch = needs("torch")
nn = torch.nn

LOSSES = {
    "CrossEntropyLoss": F.cross_entropy, "BCEWithLogitsLoss": F.bce_with_logits, "MSELoss": F.mse_loss,
    "L1Loss": F.l1_loss, "HuberLoss": F.huber_loss,
}  # fmt: skip
OTHER_NAMES = {
    "Linear": partial(fo.FC, in_num_col_dims=-1), "BatchNorm1d": fo.BatchNorm, "BatchNorm2d": fo.BatchNorm,
    "LocalResponseNorm": fo.LRN, "Softplus": lambda beta=1, threshold=20: fo.Softplus(beta, threshold),
}  # fmt: skip
ATTENDING = ["MultiheadAttention", "TransformerEncoderLayer"]


def on_arrays(function, thing):
    return mapped(lambda x: function(x) if isinstance(x, np.ndarray) else x, thing)


def mapped(function, thing):
    if isinstance(thing, dict):
        return {key: mapped(function, part) for key, part in thing.items()}
    return tuple(mapped(function, part) for part in thing) if type(thing) in (tuple, list) else function(thing)


def to_numpy(x):
    return x.detach().numpy() if torch.is_tensor(x) else x


def check_against(theirs, ours, arguments, dtype, rng, learned=None):
    """Outputs, state, and the gradients of the parameters and of the first `learned` arguments."""
    ours.dtype = dtype
    state = randomise(ours, rng).state_dict()
    theirs.double().load_state_dict(mapped(torch.tensor, state) if state else {}, strict=bool(state))
    assert not state or list(theirs.state_dict()) == list(state)
    arguments = on_arrays(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, arguments)
    tensors = on_arrays(lambda x: torch.tensor(x).double() if x.dtype.kind == "f" else torch.tensor(x), arguments)
    sources = [x.requires_grad_() for x in leaves(tensors)[:learned] if x.is_floating_point()]
    y, their_y = ours(*arguments), theirs(*tensors)
    dy = mapped(lambda each: rng.normal(size=each.shape).astype(dtype), y)
    torch.autograd.backward(leaves(their_y), [torch.tensor(each).double() for each in leaves(dy)])
    for each, expected in zip(leaves(y), leaves(their_y), strict=True):
        assert_close(each, to_numpy(expected), dtype, slack=2)
    gradients = [*leaves(ours.backward(dy))[: len(sources)], *(p.grad for p in ours.parameters())]
    for grad, source in zip(gradients, [*sources, *theirs.parameters()], strict=True):
        assert_close(grad, to_numpy(source.grad), dtype, slack=4, scale=1)
    for key, array in ours.state_dict().items():
        if key != "num_batches_tracked" or arguments[0].size:  # PyTorch counts an empty batch too
            assert_close(array, theirs.state_dict()[key])


def has_batch_and_few_axes(name, sample):
    x = [*sample.forward_input.args, *sample.forward_input.kwargs.values()][0]
    if not torch.is_tensor(x):  # a packed batch of sequences
        return True
    batched = 3 if name in ("LSTM", "GRU") else 2 + int(name[-2]) if "Pool" in name or "Conv" in name else 1
    return batched <= x.ndim <= 4 and "no_batch" not in sample.desc


def pytorchs_samples():
    needs("expecttest")  # PyTorch's test data imports it
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_modules import module_db
    torch.manual_seed(0)
    return module_db


@pytest.mark.parametrize("name", ATTENDING)
def test_pytorchs_own_samples_of_attention(dtype, rng, name):
    """In eval mode, since they have dropout."""
    (info,), passed = [each for each in pytorchs_samples() if each.module_cls.__name__ == name], 0
    for sample in info.module_inputs_func(info, "cpu", torch.float64, False, True):
        made, called = sample.constructor_input, sample.forward_input
        settings = mapped(lambda x: getattr(F, x.__name__) if callable(x) else x, (made.args, made.kwargs))
        ours, theirs = getattr(fo, name)(*settings[0], **settings[1]), info.module_cls(*made.args, **made.kwargs)
        bound = inspect.signature(theirs.forward).bind(*called.args, **called.kwargs)
        bound.apply_defaults()
        check_against(theirs.eval(), ours.eval(), mapped(to_numpy, bound.args), dtype, rng, 3 if "Multi" in name else 1)
        passed += 1
    assert passed >= 20


def test_pytorchs_own_samples(dtype, rng):
    passed, refused = {True: 0, False: 0}, {True: [], False: []}  # by whether the sample counts
    for info, training in itertools.product(pytorchs_samples(), (True, False)):
        name = info.module_cls.__name__
        make = OTHER_NAMES.get(name) or getattr(fo, name, None)
        if name in ATTENDING or not (make or name in LOSSES) or not (training or info.train_and_eval_differ):
            continue
        for sample in info.module_inputs_func(info, "cpu", torch.float64, False, training):
            args, kwargs = sample.constructor_input.args, sample.constructor_input.kwargs
            counts = has_batch_and_few_axes(name, sample)
            theirs = info.module_cls(*args, **kwargs).train(training)
            arguments = mapped(to_numpy, (*sample.forward_input.args, *sample.forward_input.kwargs.values()))
            try:
                loss = name in LOSSES and partial(LOSSES[name], **mapped(to_numpy, kwargs))
                ours = (Formula(loss) if loss else make(*args, **kwargs)).train(training)
                fo.freeze(ours)(*arguments)
            except (TypeError, ValueError) as error:
                refused[counts].append(f"{name} {sample.desc}: {error}")
                continue
            check_against(theirs, ours, arguments, dtype, rng, learned=1 if loss else None)
            passed[counts] += 1
    print(f"passed: {passed}", *refused[True], *refused[False], sep="\n")
    assert passed[True] >= 183 and all("return_indices" in reason for reason in refused[True]), refused[True]


def check_twins(name, shape, dtype, rng, *args, **kwargs):
    """Both take the settings and the shape, or both refuse them."""
    x = rng.normal(size=shape)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (theirs := getattr(nn, name)(*args, **kwargs)).double()(torch.tensor(x))
    except (RuntimeError, ValueError):
        with pytest.raises(ValueError):
            getattr(fo, name)(*args, **kwargs)(x)
        return
    check_against(theirs, getattr(fo, name)(*args, **kwargs), (x,), dtype, rng)


def ints(rng, low, high, count):
    return tuple(rng.integers(low, high, count).tolist())


@pytest.mark.parametrize("axes", [1, 2])
def test_convolutions_with_every_kind_of_padding(isa, dtype, rng, axes):
    for _ in range(40):
        groups, (inputs, outputs) = int(rng.choice([1, 1, 3])), rng.choice([1, 2, 17, 40], 2).tolist()
        padding = ["same", "same", "valid", ints(rng, 0, 4, axes)][rng.integers(4)]
        mode = str(rng.choice(["zeros", "zeros", "zeros", "reflect", "replicate", "circular"]))
        shape = (int(rng.integers(1, 3)), groups * inputs, *ints(rng, 1 if mode == "zeros" else 7, 12, axes))
        stride = 1 if padding == "same" else ints(rng, 1, 4, axes)
        sizes = groups * inputs, groups * outputs, ints(rng, 1, 5, axes), stride, padding, ints(rng, 1, 4, axes)
        check_twins(f"Conv{axes}d", shape, dtype, rng, *sizes, groups, bool(rng.integers(2)), mode)


def test_transposed_convolutions(isa, dtype, rng):
    for _ in range(50):
        groups, (inputs, outputs) = int(rng.choice([1, 1, 3])), rng.choice([1, 2, 17], 2).tolist()
        kernel, stride, dilation = (ints(rng, 1, top, 2) for top in (5, 4, 4))
        extra = tuple(int(rng.integers(max(steps))) for steps in zip(stride, dilation))
        shape = (2, groups * inputs, *ints(rng, 3, 7, 2))
        sizes = groups * inputs, groups * outputs, kernel, stride, ints(rng, 0, 2, 2), extra
        check_twins("ConvTranspose2d", shape, dtype, rng, *sizes, groups, bool(rng.integers(2)), dilation)


@pytest.mark.parametrize("axes", [1, 2])
def test_pooling(dtype, rng, axes):
    for _ in range(40):
        shape, ceil_mode = (2, 3, *ints(rng, 5, 12, axes)), bool(rng.integers(2))
        windows = ints(rng, 2, 5, axes), ints(rng, 1, 4, axes), ints(rng, 0, 2, axes)
        check_twins(f"MaxPool{axes}d", shape, dtype, rng, *windows, ints(rng, 1, 4, axes), ceil_mode=ceil_mode)
        check_twins(f"AvgPool{axes}d", shape, dtype, rng, *windows, ceil_mode, bool(rng.integers(2)))
        check_twins("AdaptiveAvgPool2d", (2, 3, *ints(rng, 1, 9, 2)), dtype, rng, ints(rng, 1, 9, 2))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic"])
def test_upsampling(dtype, rng, mode):
    for _ in range(60):
        axes = {"linear": 1, "bilinear": 2, "bicubic": 2}.get(mode, int(rng.integers(1, 3)))
        factors = tuple(rng.choice([0.5, 0.7, 1, 1.1, 1.5, 2, 2.3, 3], axes).tolist())
        options = [dict(size=ints(rng, 1, 30, axes)), dict(scale_factor=factors)][rng.integers(2)]
        if "scale_factor" in options and rng.integers(3) == 0:
            options["recompute_scale_factor"] = True
        if "linear" in mode or mode == "bicubic":
            options["align_corners"] = bool(rng.integers(2))
        check_twins("Upsample", (2, 3, *ints(rng, 1 + (mode == "area"), 15, axes)), dtype, rng, mode=mode, **options)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("name", "options"), [("GRU", {}), ("LSTM", {}), ("LSTM", dict(proj_size=4))])
def test_recurrent_layers(dtype, rng, name, options):
    for layers, batch_first, both, given in itertools.product([1, 3], *[[False, True]] * 3):
        steps, samples, hidden = int(rng.integers(1, 9)), int(rng.integers(1, 6)), int(rng.choice([5, 16, 37]))
        sizes = 7, hidden, layers, bool(rng.integers(3)), batch_first, 0.0, both
        h, c = (rng.normal(size=(layers * (1 + both), samples, n)) for n in (options.get("proj_size", hidden), hidden))
        x = rng.normal(size=(samples, steps, 7) if batch_first else (steps, samples, 7))
        arguments = (x, (h, c) if name == "LSTM" else h)[: 1 + given]
        check_against(getattr(nn, name)(*sizes, **options), getattr(fo, name)(*sizes, **options), arguments, dtype, rng)


@pytest.mark.parametrize("padding_idx", [None, 0, -2])
def test_embedding(dtype, rng, padding_idx):
    for shape in (), (0,), (300,), (4, 5, 2):
        twins = (kind.Embedding(6, 19, padding_idx) for kind in (nn, fo))
        check_against(*twins, (np.array(rng.integers(0, 6, shape)),), dtype, rng)


def test_sparse_steps_follow_sparse_adam(rng):
    ours, theirs = fo.Embedding(50, 5, 3, sparse=True, dtype=np.float64), nn.Embedding(50, 5, 3, sparse=True).double()
    theirs.load_state_dict(mapped(torch.tensor, ours.state_dict()))
    optimizer = torch.optim.SparseAdam(theirs.parameters(), 0.1, eps=1e-30)  # the two add eps at different points
    step = fo.train_step(lambda ids: np.exp(ours(ids)).sum(), fo.Adam(ours.parameters(), 0.1, eps=1e-30))
    for ids in rng.integers(0, 50, (10, 20)):
        step(ids)
        optimizer.zero_grad()
        theirs(torch.tensor(ids)).exp().sum().backward()
        optimizer.step()
    assert_close(ours.weight.data, to_numpy(theirs.weight))


@pytest.mark.parametrize("name", ["ReLU6", "Hardswish", "Hardsigmoid", "LeakyReLU", "SiLU"])
def test_activations_at_their_kinks(isa, dtype, rng, name):
    x = np.array([-7, -3, -1, 0, 1, 3, 5, 6, 7], float)
    check_against(getattr(nn, name)(), getattr(fo, name)(), (x,), np.float32 if name == "Hardsigmoid" else dtype, rng)


def test_other_options(dtype, rng):
    check_twins("GELU", (3, 7), dtype, rng, approximate="tanh")
    check_twins("RMSNorm", (3, 7), np.float64, rng, 7)
    for start, end in itertools.product([0, 1, 2, -1], [1, -2, -1]):
        check_twins("Flatten", (2, 3, 4, 5), dtype, rng, start, end)


@pytest.mark.parametrize(
    "name", sorted({*fo.__all__} & {*dir(nn)} - {"Module", "Parameter", "Sequential", "functional", "grad"})
)
def test_defaults_are_pytorchs(name):
    ours = inspect.signature(getattr(fo, name)).parameters
    theirs = inspect.signature(nn.RNNBase if name in ("LSTM", "GRU") else getattr(nn, name)).parameters
    differing = {key for key in ours.keys() & theirs.keys() if ours[key].default != theirs[key].default}
    assert differing == {"Softplus": {"threshold"}, "TransformerEncoderLayer": {"activation"}}.get(name, set())  # a str
