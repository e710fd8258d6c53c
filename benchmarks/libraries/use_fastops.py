import tempfile
from functools import partial
from itertools import cycle
from operator import matmul
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import functions
import numpy as np
import programs
import scipy
import texts
import zoo
from cases import Case, Network
from models import MODELS
from networks import BY_NAME, initial_state

import fastops as fo
from libraries import Modes, in_turn

PRECISIONS = dict.fromkeys(["serve", "imported", "text"], ("int8", "bfloat16"))
PRECISIONS.update(dict.fromkeys(["train_step", "users_model", "network"], ("bfloat16",)))


def start(threads: int) -> str:
    fo.set_num_threads(threads)
    return f"{fo.__version__} ({fo.get_isa()})"


def skipped(step: Any) -> float:
    """The share of multiply-adds that some steps leave out, since a factor is zero."""
    with fo.profile() as report:
        for _ in range(6):
            step()
    return report.skipped


def _allowed(case: Case) -> dict[str, str]:
    """No keyword for float32, since an earlier release has none."""
    return {"precision": case.precision} if case.precision else {}


def build(network: Network, dtype: str) -> fo.Sequential:
    makers: dict[str, Any] = {
        "fc": fo.FC, "bn": fo.BatchNorm, "relu": fo.ReLU, "softplus": fo.Softplus, "maxpool": fo.MaxPool2d,
        "mean": fo.GlobalAvgPool2d, "flatten": fo.Flatten,
        "conv": lambda i, o, k, stride, groups: fo.Conv2d(i, o, k, stride, k // 2, groups=groups, bias=False),
        "add": lambda *branches: fo.Add(*(build(branch, dtype) for branch in branches)),
    }  # fmt: skip
    return fo.Sequential(*(makers[kind](*sizes) for kind, *sizes in network), dtype=dtype)


def model_of(case: Case) -> fo.Sequential:
    model = build(case.sizes[0], case.dtype)
    keys = [key for key in model.state_dict() if not key.endswith("tracked")]
    model.load_state_dict(dict(zip(keys, case.weights())))
    return model


def fc(case: Case) -> Modes:
    m, k, n = case.sizes
    x, w, bias = case.arrays((m, k), (n, k), (n,))
    yield "", lambda: fo.fc(x, w, bias), lambda: [fo.fc(x, w, bias)]


def fc_with_grad(case: Case) -> Modes:
    m, k, n = case.sizes
    x, w, bias, dy = case.arrays((m, k), (n, k), (n,), (m, n))

    def step() -> list[Any]:
        return [fo.fc(x, w, bias), *fo.fc_grad(dy, x, w)]

    yield "", step, step


def product(case: Case) -> Modes:
    side, part = case.sizes
    x, w, dy = case.arrays(*[(side, side)] * 3)
    layer = fo.FC(side, side, bias=False, dtype=case.dtype)
    layer.weight.data = w
    return _one_part(layer, x, dy, part)


def softplus(case: Case) -> Modes:
    x, out = case.arrays(case.sizes, case.sizes)
    yield "", lambda: fo.softplus(x, out=out), lambda: [fo.softplus(x, out=out)]


def softplus_grad(case: Case) -> Modes:
    x, out, dy = case.arrays(case.sizes, case.sizes, case.sizes)
    yield "", lambda: fo.softplus_grad(dy, x, out=out), lambda: [fo.softplus_grad(dy, x, out=out)]


def fsp(case: Case) -> Modes:
    n, cx, cy, side = case.sizes
    x, y, dout = case.arrays((n, cx, side, side), (n, cy, side, side), (n, cx, cy))

    def step() -> list[Any]:
        return [fo.fsp(x, y), *fo.fsp_grad(dout, x, y)]

    yield "", step, step


def convolution(case: Case) -> Modes:
    c, part = case.sizes
    layer = fo.Conv2d(c.x[1], c.outputs, *c[2:], bias=False, dtype=case.dtype)
    x, dy, layer.weight.data = case.convolution_arrays()
    return _one_part(layer, x, dy, part)


def _one_part(layer: Any, x: np.ndarray, dy: np.ndarray, part: str) -> Modes:
    """A backward needs a forward, so the step returns the seconds of its own part."""
    layer.weight.requires_grad = part == "dw"

    def results() -> list[Any]:
        y, dx = layer(x), layer.backward(dy)
        return [{"forward": y, "dx": dx, "dw": layer.weight.grad}[part]]

    def backward() -> dict[str, float]:
        layer(x)
        begin = perf_counter()
        layer.backward(dy, need_dx=part == "dx")
        return {"seconds": perf_counter() - begin}

    yield "", (lambda: layer(x)) if part == "forward" else backward, results


class _Formula(fo.Module):
    def __init__(self, formula: Any, dtype: str) -> None:
        super().__init__(dtype=dtype)
        self.formula = formula

    def forward(self, x: Any) -> Any:
        return self.formula(x)


def axis_work(case: Case) -> Modes:
    (work, with_gradient), dtype = case.sizes, case.dtype
    makers: dict[str, Any] = {
        "softmax": fo.Softmax, "max_pool": lambda sizes: fo.MaxPool2d(*sizes), "lrn": fo.LRN,
        "log_softmax": lambda axis: _Formula(lambda x: fo.functional.log_softmax(x, axis), dtype),
        "layer_norm": lambda axes: fo.LayerNorm(work.shape[-axes:], dtype=dtype),
        "batch_norm": lambda _: fo.BatchNorm(work.shape[1], dtype=dtype),
        "average_pool": lambda sizes: fo.AvgPool2d(*sizes), "global_pool": lambda _: fo.GlobalAvgPool2d(),
    }  # fmt: skip
    reduction = partial(getattr(np, work.operation, np.sum), axis=work.setting)
    layer = makers[work.operation](work.setting) if work.operation in makers else _Formula(reduction, dtype)
    x = work.laid_out(*case.arrays(work.shape))
    dy = case.gradient_for(layer(x).shape)

    def step() -> list[Any]:
        return [layer(x), layer.backward(dy)] if with_gradient else [layer(x)]

    yield "", step, step


def train(case: Case) -> Modes:
    model, (x, labels) = model_of(case), case.batch()
    optimizer = fo.Adam(model.parameters())

    def step() -> float:
        loss, grad = fo.cross_entropy(model(x), labels)
        model.backward(grad, need_dx=False)
        optimizer.step()
        return loss

    yield "", step, lambda: [[step(), step()]]


def train_step(case: Case) -> Modes:
    model, batches = model_of(case), cycle(case.batches())
    step = fo.train_step(
        lambda x, labels: fo.functional.cross_entropy(model(x), labels), fo.Adam(model.parameters()), **_allowed(case)
    )
    yield "", lambda: step(*next(batches)), lambda: [[step(*next(batches)) for _ in range(2)]]


def _ops() -> SimpleNamespace:
    F = fo.functional

    def derivatives(function: Any, x: Any, t: Any) -> list[Any]:
        u = function(x, t)
        return [u, F.grad(u, t), u_x := F.grad(u, x), F.grad(u_x, x)]

    return SimpleNamespace(
        **{name: getattr(F, name) for name in F.__all__}, derivatives=derivatives, rows=lambda table, i: table[i],
        **{name: getattr(np, name) for name in ["exp", "tanh", "concatenate", "take_along_axis", "minimum", "clip"]},
        summed_bce=lambda logits, x: F.bce_with_logits(logits, x, reduction="sum"), product=matmul, leaf=lambda x: x,
    )  # fmt: skip


def _steps(case: Case, loss: Any, arrays: list[np.ndarray], batches: list[Any]) -> Modes:
    ops, weights = _ops(), [fo.Parameter(array) for array in arrays]
    step = fo.train_step(lambda *batch: loss(ops, weights, *batch), fo.Adam(weights), **_allowed(case))
    run = in_turn(lambda batch: step(*batch), batches)
    yield "", run, lambda: [[run(), run()]]


def users_model(case: Case) -> Modes:
    model = (MODELS | programs.ODES | programs.CRITICS)[case.name]
    weights, batch = model.arrays(case.dtype)
    return _steps(case, model.loss, weights, [batch])


ode = critic = users_model


def plan_ode(case: Case) -> Modes:
    return _planning(case, ode)


def sparse_model(case: Case) -> Modes:
    model = programs.SPARSE_MODELS[case.name]
    return _steps(case, model.loss, *model.arrays(case.dtype))


def transcriber(case: Case) -> Modes:
    model = programs.TRANSCRIBER
    return _steps(case, model.loss, model.arrays(case.dtype)[0], programs.utterances(case.dtype))


def likelihood(case: Case) -> Modes:
    model = programs.LIKELIHOODS[case.name]
    names = SimpleNamespace(gammaln=scipy.special.gammaln, logsumexp=fo.functional.logsumexp)
    parameters, data = model.arrays(case.dtype)
    step = partial(fo.value_and_grad(partial(model.negative_log, np, names)), parameters, *data)
    yield "", step, lambda: [step()[0], *step()[1]]


def function(case: Case) -> Modes:
    f = functions.FUNCTIONS[case.table][case.name]
    step = partial(fo.jit(f), *functions.arguments(f, case.dtype))
    yield "", step, lambda: functions.results(step())


def network(case: Case) -> Modes:
    names = {name: getattr(module, name) for module in (fo, fo.functional) for name in module.__all__}
    names |= {"Linear": fo.FC, "BatchNorm2d": fo.BatchNorm}
    chosen = BY_NAME[case.name]
    model, batches = (
        chosen.build(SimpleNamespace(**names, concatenate=np.concatenate)),
        cycle(chosen.batches(case.dtype)),
    )
    model.dtype = case.dtype
    shapes = {key: p.shape for key, p in model.named_parameters()}
    model.load_state_dict(initial_state(shapes, case.dtype), strict=False)
    step = fo.train_step(model, fo.Adam(model.parameters()), **_allowed(case))
    yield "", lambda: step(*next(batches)), lambda: [[step(*next(batches)) for _ in range(2)]]


def estimator(case: Case) -> Modes:
    import fastops.sklearn  # only now, so that it does not count in other cases' memory

    return case.sizes[0].modes(fastops.sklearn)


def _planning(case: Case, modes: Any) -> Modes:
    """A new model's first step, less its second."""

    def first_step() -> dict[str, float]:
        (_, step, _), times = next(modes(case)), [perf_counter()]
        for _ in range(2):
            step()
            times.append(perf_counter())
        return {"seconds": (times[1] - times[0]) - (times[2] - times[1])}

    yield "", first_step, lambda: []


def plan(case: Case) -> Modes:
    return _planning(case, train)


def plan_step(case: Case) -> Modes:
    return _planning(case, train_step)


def plan_network(case: Case) -> Modes:
    return _planning(case, network)


def export(case: Case, path: str) -> None:
    fo.export(path, model_of(case), case.batch()[0])


def serve(case: Case, path: str | None = None) -> Modes:
    predict = fo.freeze(fo.load_model(path) if path else model_of(case), **_allowed(case))
    inputs = [x for x, _ in case.batches()]
    yield "", in_turn(predict, inputs), lambda: [*map(predict, inputs)]


class _Written(fo.Module):
    """An MLP as a user writes one, so that its loop, its settings and its globals are guarded."""

    def __init__(self, case: Case) -> None:
        super().__init__(dtype=case.dtype)
        self.layers, self.beta = list(model_of(case))[::2], 1.0

    def forward(self, x: Any) -> Any:
        for layer in self.layers[:-1]:
            x = fo.functional.softplus(layer(x), self.beta)
        return self.layers[-1](x)


def serve_module(case: Case) -> Modes:
    predict, x = fo.freeze(_Written(case)), case.batch()[0]
    yield "", lambda: predict(x), lambda: [predict(x)]


def module_step(case: Case) -> Modes:
    model, (x, labels) = _Written(case), case.batch()
    step = fo.train_step(lambda x, labels: fo.functional.cross_entropy(model(x), labels), fo.Adam(model.parameters()))
    yield "", lambda: step(x, labels), lambda: [[step(x, labels), step(x, labels)]]


def load(case: Case) -> Modes:
    """From the page cache, where a checksum's share is largest. The file lasts as long as the step."""
    model, file = model_of(case), tempfile.NamedTemporaryFile()  # noqa: SIM115
    fo.save(file.name, model)
    yield "", lambda: fo.load(file.name, model), lambda: [model.parameters()[-1].data]


def load_model(case: Case) -> Modes:
    export(case, (file := tempfile.NamedTemporaryFile()).name)  # noqa: SIM115
    yield "", lambda: fo.load_model(file.name), lambda: [fo.load_model(file.name)(case.batch()[0])]


def imported(case: Case) -> Modes:
    yield from serve(case, zoo.cached(case.name)) if case.dtype == "float32" else ()


class _Attention(fo.Module):
    def forward(self, q: Any, k: Any, v: Any, causal: bool) -> Any:
        return fo.functional.attention(q, k, v, is_causal=causal)


def attention(case: Case) -> Modes:
    (shape, causal, with_gradient), model = case.sizes, _Attention(dtype=case.dtype)
    *inputs, dy = case.arrays(*[shape] * 4)

    def step() -> list[Any]:
        if with_gradient:
            return [model(*inputs, causal), *model.backward(dy)]
        return [fo.functional.attention(*inputs, is_causal=causal)]

    yield "", step, step


def embedders(folder: str | None = None, precision: str | None = None, model: str = "MiniLM") -> dict[str, Any]:
    from fastops.text import freeze

    return {"": partial(freeze, folder or texts.checkpoint_folder(model), precision=precision)}


def text(case: Case) -> Modes:
    return case.sizes[0].modes(embedders(None, case.precision, case.sizes[0].model) if case.dtype == "float32" else {})
