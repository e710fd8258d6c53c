"""Groups, schedules, accumulation, the further functions and second derivatives follow PyTorch in float64."""

import math
from functools import partial

import numpy as np
import pytest
from helpers import Formula, assert_close, needs

import fastops as fo
import fastops.functional as F

torch = needs("torch")
TF, schedulers = torch.nn.functional, torch.optim.lr_scheduler

OPTIMIZERS = [
    ("SGD", dict(momentum=0.9), dict(momentum=0.5, nesterov=True)),
    ("Adam", dict(weight_decay=0.1), dict(betas=(0.5, 0.9), eps=1e-3)),
    ("AdamW", dict(weight_decay=0.3), dict(weight_decay=0)),
    ("RMSprop", {}, dict(alpha=0.8, weight_decay=0.1)),
    ("RMSprop", dict(momentum=0.7), dict(momentum=0, eps=1e-2)),
]


def warmed_up(optimizer, after):
    return schedulers.SequentialLR(optimizer, [schedulers.LambdaLR(optimizer, lambda n: n / 3), after], [3])


SCHEDULES = [
    (0.02, lambda o: schedulers.ConstantLR(o, 1)),
    (fo.schedules.cosine(0.02, 12, 3, 0.001), lambda o: warmed_up(o, schedulers.CosineAnnealingLR(o, 9, 0.001))),
    (fo.schedules.linear(0.02, 9, 3), lambda o: warmed_up(o, schedulers.LinearLR(o, 1, 0, 6))),
    (fo.schedules.step_decay(0.02, 4, 0.3), lambda o: schedulers.StepLR(o, 4, 0.3)),
    (lambda n: 0.02 / math.sqrt(n + 1), lambda o: schedulers.LambdaLR(o, lambda n: (n + 1) ** -0.5)),
]


@pytest.mark.parametrize("accumulate", [None, 1, 3], ids=["by_hand", "step", "accumulating"])
@pytest.mark.parametrize(("lr", "make_scheduler"), SCHEDULES)
@pytest.mark.parametrize(("name", "defaults", "own"), OPTIMIZERS)
def test_groups_and_schedules(rng, name, defaults, own, lr, make_scheduler, accumulate):
    def groups(model):
        parameters = list(model.parameters())
        return [{"params": parameters[::2]}, {"params": parameters[1::2], **own}]

    ours = fo.Sequential(fo.FC(5, 7), fo.Tanh(), fo.FC(7, 3), dtype=np.float64)
    theirs = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3)).double()
    theirs.load_state_dict({key: torch.tensor(array) for key, array in ours.state_dict().items()})
    optimizer = getattr(fo, name)(groups(ours), lr=lr, **defaults)
    scheduler = make_scheduler(twin := getattr(torch.optim, name)(groups(theirs), lr=0.02, **defaults))
    step = fo.train_step(lambda x, y: F.mse_loss(ours(x), y), optimizer, accumulate=accumulate or 1)
    for _ in range(12):
        assert optimizer.param_groups[1]["lr"] == pytest.approx(twin.param_groups[1]["lr"])
        twin.zero_grad()
        for rows in range(2, 2 + (accumulate or 1)):
            x, y = rng.normal(size=(rows, 5)), rng.normal(size=(rows, 3))
            (TF.mse_loss(theirs(torch.tensor(x)), torch.tensor(y)) / (accumulate or 1)).backward()
            if accumulate:
                step(x, y)
            else:
                ours.backward(fo.mse_loss(ours(x), y)[1])
                optimizer.step()
        twin.step(), scheduler.step()
        for key, array in ours.state_dict().items():
            assert_close(array, theirs.state_dict()[key], slack=100)


def assert_alike(ours, theirs, arrays, rng, dtype=np.float64, slack=10):
    model = Formula(ours, dtype)
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    y, expected = model(*arrays), theirs(*tensors)
    assert_close(y, expected.detach(), slack=slack)
    expected.backward(torch.tensor(dy := rng.normal(size=y.shape)))
    gradients = model.backward(dy)
    for dx, x in zip(gradients if len(arrays) > 1 else [gradients], tensors):
        if x.grad is not None:
            assert_close(dx, x.grad, slack=slack, scale=1e-3)


IMAGE = (2, 4, 7, 6)
FUNCTIONS = [
    ("conv1d", [(2, 4, 9), (6, 2, 3), (6,)], dict(stride=2, padding=1, dilation=2, groups=2)),
    ("conv2d", [IMAGE, (5, 4, 3, 3), (5,)], dict(stride=2, padding=1)),
    ("conv2d", [IMAGE, (4, 1, 3, 2)], dict(groups=4, dilation=(1, 2))),
    ("max_pool2d", [IMAGE], dict(kernel_size=3, stride=2, padding=1, ceil_mode=True)),
    ("avg_pool2d", [IMAGE], dict(kernel_size=(3, 2), padding=1, count_include_pad=False)),
    ("interpolate", [IMAGE], dict(scale_factor=2)),
    ("interpolate", [IMAGE], dict(size=(4, 11), mode="bilinear", align_corners=True)),
    ("interpolate", [(2, 3, 5)], dict(scale_factor=1.7, mode="linear")),
    ("layer_norm", [IMAGE], dict(normalized_shape=(7, 6))),
    ("rms_norm", [IMAGE], dict(normalized_shape=(6,), eps=1e-3)),
    ("cosine_similarity", [IMAGE, (4, 1, 6)], dict(dim=1)),
    ("kl_div", [(3, 5), (3, 5)], dict(reduction="batchmean", log_target=True)),
]


@pytest.mark.parametrize(("name", "shapes", "options"), FUNCTIONS)
def test_functions(isa, dtype, rng, name, shapes, options):
    ours, theirs = (partial(getattr(module, name), **options) for module in (F, TF))
    assert_alike(ours, theirs, arrays := [rng.normal(size=shape) for shape in shapes], rng, dtype)
    assert_close(ours(*arrays), theirs(*map(torch.tensor, arrays)))


def test_one_hot_dropout_and_zero_targets(rng):
    labels, target = np.array([[2, 0], [3, 3]]), np.array([[0, 0.3, 0.7]])
    for run in F.one_hot, fo.jit(F.one_hot):
        np.testing.assert_array_equal(run(labels), TF.one_hot(torch.tensor(labels)), strict=True)
        assert run(labels, 6).shape == (2, 2, 6)
        with pytest.raises((IndexError, ValueError), match="3"):
            run(labels, 3)
    assert_close(F.kl_div(-target, target), TF.kl_div(torch.tensor(-target), torch.tensor(target)))
    for run in F.dropout, fo.jit(F.dropout):
        first, second = run(np.ones(9000), 0.2), run(np.ones(9000), 0.2)
        assert set(first) == {0, 1.25} and abs(first.mean() - 1) < 0.03 and not np.array_equal(first, second)
        assert (run(np.ones(9), 0.2, False) == 1).all()


def twins(name, *sizes, their_name=None, **options):
    ours, theirs = getattr(fo, name)(*sizes, **options), getattr(torch.nn, their_name or name)(*sizes, **options)
    ours.dtype = np.float64
    theirs.double().load_state_dict({key: torch.tensor(array) for key, array in ours.state_dict().items()})
    return ours, theirs


LABELS = np.array([0, 3, 1])
TWICE = [
    *((partial(getattr(F, name), **o), partial(getattr(TF, name), **o), shapes) for name, shapes, o in FUNCTIONS),
    (*twins("BatchNorm", 4, their_name="BatchNorm2d"), [IMAGE]),
    (*twins("GroupNorm", 2, 4), [IMAGE]),
    (*twins("LayerNorm", 6), [IMAGE]),
    (*twins("ConvTranspose2d", 4, 3, 3, stride=2), [IMAGE]),
    (*twins("AdaptiveAvgPool2d", 3), [IMAGE]),
    (*twins("LRN", 3, their_name="LocalResponseNorm", alpha=0.5), [IMAGE]),
    (partial(F.cross_entropy, labels=LABELS), partial(TF.cross_entropy, target=torch.tensor(LABELS)), [(3, 5)]),
    (
        partial(F.attention, is_causal=True),
        lambda q, k, v: (q @ k.mT / 6**0.5 + torch.full((7, 7), -math.inf).triu(1)).softmax(-1) @ v,
        [IMAGE] * 3,
    ),
]


@pytest.mark.parametrize(("ours", "theirs", "shapes"), TWICE)
def test_a_gradient_penalty(rng, ours, theirs, shapes):
    def their_slope(*tensors):
        return torch.autograd.grad(theirs(*tensors).sin().sum(), tensors[0], create_graph=True)[0]

    slope = lambda *xs: F.grad(np.sin(ours(*xs)), xs[0])  # noqa: E731
    assert_alike(slope, their_slope, [rng.normal(size=shape) for shape in shapes], rng, slack=100)


def test_what_has_no_second_derivative_says_so():
    gru = fo.GRU(3, 3)
    with pytest.raises(TypeError, match="cannot be differentiated again"):
        fo.jit(lambda x: F.grad(F.grad(gru(x)[0], x), x))(np.ones((2, 1, 3), np.float32))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("blank", "joined"), [(0, False), (4, True)])
def test_ctc_loss(isa, dtype, rng, reduction, blank, joined):
    options = dict(blank=blank, reduction=reduction, zero_infinity=True)
    for frames, longest in (9, 4), (70, 33), (3, 5):  # the last has targets that do not fit
        lengths, counts = rng.integers(frames // 2, frames + 1, 5), np.array([0, longest, *rng.integers(1, longest, 3)])
        targets = (rng.integers(1, 5, (5, longest)) + blank) % 5
        targets = targets[np.arange(longest) < counts[:, None]] if joined else targets
        assert_alike(
            lambda x, *rest: F.ctc_loss(F.log_softmax(x), *rest, **options),
            lambda x, *rest: TF.ctc_loss(x.log_softmax(2), *rest, **options),
            [3 * rng.normal(size=(frames, 5, 5)), targets, lengths, counts], rng, dtype,
        )  # fmt: skip


@pytest.mark.parametrize(
    ("targets", "lengths", "counts"), [([[5]], [2], [1]), ([[1]], [3], [1]), ([[1]], [2], [2]), ([[1]], [-1], [1])]
)
def test_ctc_loss_checks_its_integers(targets, lengths, counts):
    with pytest.raises((ValueError, IndexError), match="ctc_loss"):
        F.ctc_loss(np.zeros((2, 1, 5)), targets, lengths, counts)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("options", [{}, dict(bidirectional=True, num_layers=2, batch_first=True)])
def test_lengths_are_packed_sequences(rng, name, options):
    (ours, theirs), rnn, first = twins(name, 3, 4, **options), torch.nn.utils.rnn, bool(options)

    def flat(module, y, states):
        return module.concatenate([x.reshape(-1) for x in (y, *(states if name == "LSTM" else [states]))])

    def packed(x, lengths):
        y, states = theirs(rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False))
        return flat(torch, rnn.pad_packed_sequence(y, first, total_length=6)[0], states)

    arrays = [rng.normal(size=(4, 6, 3) if first else (6, 4, 3)), np.array([2, 6, 1, 4])]
    assert_alike(lambda x, lengths: flat(np, *ours(x, lengths=lengths)), packed, arrays, rng)
    with pytest.raises((ValueError, IndexError), match="length"):
        ours(arrays[0], lengths=[2, 7, 1, 4])
