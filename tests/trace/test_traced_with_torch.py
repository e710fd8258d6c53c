"""Traced models against PyTorch, in float64."""

import importlib

import numpy as np
import pytest
from functional_cases import ACTIVATIONS, loss_cases
from helpers import ROOT, Formula, assert_close, needs

import fastops.functional as F

torch = needs("torch")


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize(("suite", "index"), [("step", 0), ("step", 1), *(("models", index) for index in range(7))])
def test_the_benchmarks_models_follow_its_losses(benchmarks, suite, index):
    cases = benchmarks("cases")
    case = cases.Case(**{**vars(cases.SUITES[suite][index]), "dtype": "float64"})
    ours, theirs = (
        next(getattr(benchmarks(f"libraries.use_{name}"), case.kind)(case))[1] for name in ("fastops", "torch")
    )
    # PyTorch's softplus is linear above 20, which is off by e^-20.
    np.testing.assert_allclose([ours() for _ in range(25)], [theirs() for _ in range(25)], rtol=1e-8)


def compare(ours, theirs, *arrays):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    model, expected = Formula(ours, np.float64), theirs(*tensors)
    assert_close(model(*arrays), expected.detach().numpy())
    expected.sum().backward()
    gradients = model.backward(np.ones(expected.shape))
    for gradient, tensor in zip(gradients if len(arrays) > 1 else [gradients], tensors):
        assert_close(gradient, tensor.grad.numpy())


@pytest.mark.parametrize(("name", "options"), ACTIVATIONS)
def test_activations_at_their_kinks(name, options):
    keywords = {"approximate": options[0]} if name == "gelu" and options else {}
    their_options = () if keywords else options
    ours, theirs = getattr(F, name), getattr(torch.nn.functional, name)
    x = np.array([-4, -3, -1, 0, 1, 3, 4.0])
    if name == "hardsigmoid":  # PyTorch's slope is the float32 next to 1 / 6
        theirs = lambda x: torch.nn.functional.relu6(x + 3) / 6  # noqa: E731
    compare(lambda x: ours(x, *options), lambda x: theirs(x, *their_options, **keywords), x)


def test_gradients_at_ties_and_zeros():
    x, y = np.array([[0.0, 0, 0], [1, 2, 2]]), np.array([[0.0, 1, 2], [1, 0, 3]])
    compare(np.maximum, torch.maximum, x, y)
    compare(np.minimum, torch.minimum, x, y)
    compare(np.power, torch.pow, x, y)
    compare(lambda x: x.max(1), lambda x: x.amax(1), x)
    compare(lambda x: np.clip(x, 0, 1) + abs(x), lambda x: x.clamp(0, 1) + x.abs(), x)
    compare(lambda x: np.linalg.norm(x, axis=1) + x.std(1), lambda x: x.norm(dim=1) + x.std(1, correction=0), x)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses(rng, reduction):
    names = {"bce_with_logits": "binary_cross_entropy_with_logits"}
    for name, x, target, options in loss_cases(rng, np.float64):
        if name == "kd_loss" or target.shape[1:] == (1,):  # PyTorch has neither
            continue
        settings = {key: torch.tensor(v, dtype=torch.float64) if np.ndim(v) else v for key, v in options.items()}
        ours, theirs = getattr(F, name), getattr(torch.nn.functional, names.get(name, name))
        compare(
            lambda x: ours(x, target, **options, reduction=reduction),  # noqa: B023
            lambda x: theirs(x, torch.tensor(target), **settings, reduction=reduction),  # noqa: B023
            x,
        )
