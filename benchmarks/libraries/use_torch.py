from functools import partial
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import programs
import torch
from cases import Case, Network
from models import MODELS
from networks import BY_NAME, SPARSE, initial_state
from torch import nn
from torch.nn import functional as F

from libraries import Modes, in_turn

PRECISIONS = {"train_step": ("bfloat16",)}


def start(threads: int) -> str:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # as fastops does; Adam's moments decay when a batch is repeated
    return torch.__version__


class Add(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self[0](x) + self[1](x)


def build(network: Network) -> nn.Module:
    makers: dict[str, Any] = {
        "fc": nn.Linear, "bn": nn.BatchNorm2d, "relu": lambda: nn.ReLU(inplace=True), "softplus": nn.Softplus,
        "maxpool": nn.MaxPool2d, "mean": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        "flatten": nn.Flatten,
        "conv": lambda i, o, k, stride, groups: nn.Conv2d(i, o, k, stride, k // 2, groups=groups, bias=False),
        "add": lambda *branches: Add(map(build, branches)),
    }  # fmt: skip
    return nn.Sequential(*(makers[kind](*sizes) for kind, *sizes in network))


def model_of(case: Case) -> nn.Module:
    model = build(case.sizes[0]).to(getattr(torch, case.dtype))
    keys = [key for key in model.state_dict() if not key.endswith("tracked")]
    model.load_state_dict(dict(zip(keys, map(torch.from_numpy, case.weights()))), strict=False)
    return model


def _tensors(case: Case, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    return [torch.from_numpy(array).clone() for array in case.arrays(*shapes)]  # in PyTorch's own aligned memory


def fc(case: Case) -> Modes:
    m, k, n = case.sizes
    x, w, bias = _tensors(case, (m, k), (n, k), (n,))
    yield "", lambda: F.linear(x, w, bias), lambda: [F.linear(x, w, bias)]


def fc_with_grad(case: Case) -> Modes:
    m, k, n = case.sizes
    x, w, bias, dy = _tensors(case, (m, k), (n, k), (n,), (m, n))

    def step() -> list[Any]:
        return [F.linear(x, w, bias), dy @ w, dy.T @ x, dy.sum(0)]

    yield "no autograd", step, step


def product(case: Case) -> Modes:
    side, part = case.sizes
    x, w, dy = _tensors(case, *[(side, side)] * 3)
    step = partial(torch.mm, *{"forward": (x, w.T), "dx": (dy, w), "dw": (dy.T, x)}[part])
    yield "", step, lambda: [step()]


def softplus(case: Case) -> Modes:
    x, out = _tensors(case, case.sizes, case.sizes)
    yield "", lambda: F.softplus(x, out=out), lambda: [F.softplus(x, out=out)]


def softplus_grad(case: Case) -> Modes:
    x, out, dy = _tensors(case, case.sizes, case.sizes, case.sizes)
    step = partial(torch.ops.aten.softplus_backward.grad_input, dy, x, 1, 20, grad_input=out)
    yield "aten", step, lambda: [step()]
    yield "sigmoid", lambda: torch.sigmoid(x, out=out).mul_(dy), lambda: [torch.sigmoid(x, out=out).mul_(dy)]


def fsp(case: Case) -> Modes:
    n, cx, cy, side = case.sizes
    x, y, dout = _tensors(case, (n, cx, side, side), (n, cy, side, side), (n, cx, cy))

    def step() -> list[Any]:
        a, b, d = x.flatten(2), y.flatten(2), dout / side**2
        return [torch.bmm(a, b.mT).div_(side**2), torch.bmm(d, b).view_as(x), torch.bmm(d.mT, a).view_as(y)]

    yield "", step, step


def convolution(case: Case) -> Modes:
    c, part = case.sizes
    geometry = c.stride, c.padding, c.dilation, False, [0, 0], c.groups

    def step(x: torch.Tensor, dy: torch.Tensor, w: torch.Tensor) -> list[Any]:
        if part == "forward":
            return [torch.convolution(x, w, None, *geometry)]
        return [
            torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, [part == "dx", part == "dw", False])[
                part == "dw"
            ]
        ]

    for name, layout in ("channels-last", torch.channels_last), ("NCHW", torch.contiguous_format):
        operands = [torch.from_numpy(array).clone(memory_format=layout) for array in case.convolution_arrays()]
        yield name, partial(step, *operands), partial(step, *operands)


def axis_work(case: Case) -> Modes:
    (work, with_gradient), setting = case.sizes, case.sizes[0].setting
    makers: dict[str, Any] = {
        "softmax": nn.Softmax, "log_softmax": nn.LogSoftmax, "lrn": nn.LocalResponseNorm,
        "layer_norm": lambda axes: nn.LayerNorm(work.shape[-axes:], dtype=getattr(torch, case.dtype)),
        "batch_norm": lambda _: (nn.BatchNorm2d if len(work.shape) == 4 else nn.BatchNorm1d)(
            work.shape[1], dtype=getattr(torch, case.dtype)
        ),
        "max_pool": lambda sizes: nn.MaxPool2d(*sizes), "average_pool": lambda sizes: nn.AvgPool2d(*sizes),
        "global_pool": lambda _: build([("mean",)]), "max": lambda axes: partial(torch.amax, dim=axes),
        "sum": lambda axes: partial(torch.sum, dim=axes), "mean": lambda axes: partial(torch.mean, dim=axes),
        "var": lambda axes: partial(torch.var, dim=axes, correction=0),
    }  # fmt: skip
    layer = makers[work.operation](setting)
    x = torch.from_numpy(work.laid_out(*case.arrays(work.shape))).clone()
    dy = torch.from_numpy(case.gradient_for(tuple(layer(x).shape))).clone()
    leaves = [x.requires_grad_(with_gradient), *(layer.parameters() if isinstance(layer, nn.Module) else ())]

    def step() -> list[Any]:
        with torch.set_grad_enabled(with_gradient):
            y = layer(x)
        if not with_gradient:
            return [y]
        dx = torch.autograd.grad(y, leaves, dy)[0]
        # A sum's gradient is only a view of dy here. `backward` would spell it out like this for `x.grad`.
        return [y.detach(), torch.empty_like(x).copy_(dx) if 0 in dx.stride() else dx]

    yield "", step, step


def _in_layout(case: Case, model: nn.Module) -> tuple[nn.Module, list[tuple[torch.Tensor, torch.Tensor]]]:
    """The model, and the case's batches."""
    layout = torch.contiguous_format if len(case.sizes[1]) == 2 else torch.channels_last
    batches = [(torch.from_numpy(x).clone(memory_format=layout), torch.tensor(y)) for x, y in case.batches()]
    return model.to(memory_format=layout), batches


def _training(make: Any, can_compile: bool = True, sparse: int = 0) -> Modes:
    """`make()` gives a function for the loss, its parameters and, if it takes any, an iterator of its arguments.

    So many of the first parameters have `sparse` gradients.
    """

    def step(loss_of: Any, optimizers: list[Any], batches: Any = None) -> float:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = loss_of(*next(batches)) if batches else loss_of()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss.item()

    for name, prepare in [("eager", lambda f: f), ("compiled", torch.compile)][: 1 + can_compile]:
        loss_of, (*parameters,), *batches = make()
        optimizers = [torch.optim.Adam(parameters[sparse:], fused=True)]
        optimizers += [torch.optim.SparseAdam(parameters[:sparse])] if sparse else []
        run = partial(step, prepare(loss_of), optimizers, *batches)
        yield name, run, lambda run=run: [[run(), run()]]
    torch.compiler.reset()


def train(case: Case) -> Modes:
    def make() -> tuple[Any, Any, Any]:
        model, batches = _in_layout(case, model_of(case))

        def loss(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            return F.cross_entropy(model(x), labels)

        return (
            torch.autocast("cpu", torch.bfloat16)(loss) if case.precision else loss,
            model.parameters(),
            cycle(batches),
        )

    return _training(make)


train_step = train


def _derivatives(function: Any, x: torch.Tensor, t: torch.Tensor) -> list[torch.Tensor]:
    u = function(x.requires_grad_(), t.requires_grad_())
    u_t, u_x = torch.autograd.grad(u.sum(), [t, x], create_graph=True)
    return [u, u_t, u_x, *torch.autograd.grad(u_x.sum(), x, create_graph=True)]


OPS = SimpleNamespace(
    **{name: getattr(F, name) for name in ["linear", "relu", "silu", "softplus", "cross_entropy", "normalize"]},
    **{name: getattr(F, name) for name in ["leaky_relu", "conv2d", "ctc_loss"]}, product=torch.sparse.mm,
    leaf=torch.Tensor.requires_grad_, grad=lambda y, x: torch.autograd.grad(y.sum(), x, create_graph=True)[0],
    **{name: getattr(torch, name) for name in ["exp", "tanh", "sigmoid", "concatenate", "minimum", "clip"]},
    log_softmax=partial(F.log_softmax, dim=-1), take_along_axis=lambda x, index, axis: x.gather(axis, index),
    summed_bce=partial(F.binary_cross_entropy_with_logits, reduction="sum"), derivatives=_derivatives,
    rows=lambda table, index: F.embedding(index, table),
)  # fmt: skip


def users_model(case: Case) -> Modes:
    model = MODELS[case.name]

    def make() -> tuple[Any, Any]:
        weights, batch = ([torch.from_numpy(x).clone() for x in arrays] for arrays in model.arrays(case.dtype))
        return lambda: model.loss(OPS, weights, *batch), [w.requires_grad_() for w in weights]

    return _training(make, can_compile=model.loss.__name__ != "burgers")  # it cannot compile a second backward


def _steps(
    loss: Any, arrays: list[Any], batches: list[Any], tensor: Any = torch.tensor, compiles: bool = True
) -> Modes:
    def make() -> tuple[Any, Any, Any]:
        weights = [tensor(w).requires_grad_() for w in arrays]
        return partial(loss, OPS, weights), weights, cycle([[*map(tensor, batch)] for batch in batches])

    return _training(make, compiles)


def sparse_model(case: Case) -> Modes:
    """The matrices are converted beforehand. torch.compile takes no sparse tensors."""

    def tensor(layout: torch.layout, x: Any) -> torch.Tensor:
        return torch.tensor(x.toarray()).to_sparse(layout=layout) if hasattr(x, "nnz") else torch.tensor(x)

    model = programs.SPARSE_MODELS[case.name]
    for name, layout in ("CSR", torch.sparse_csr), ("COO", torch.sparse_coo):
        for _, *mode in _steps(model.loss, *model.arrays(case.dtype), partial(tensor, layout), compiles=False):
            yield name, *mode


def critic(case: Case) -> Modes:
    """torch.compile has no double backward."""

    def tensor(layout: torch.memory_format, x: Any) -> torch.Tensor:
        return torch.tensor(x).clone(memory_format=layout) if x.ndim == 4 else torch.tensor(x)

    model = programs.CRITICS[case.name]
    weights, batch = model.arrays(case.dtype)
    for name, layout in ("channels-last", torch.channels_last), ("NCHW", torch.contiguous_format):
        for _, *mode in _steps(model.loss, weights, [batch], partial(tensor, layout), compiles=False):
            yield name, *mode


def transcriber(case: Case) -> Modes:
    model = programs.TRANSCRIBER
    return _steps(model.loss, model.arrays(case.dtype)[0], programs.utterances(case.dtype))


def network(case: Case) -> Modes:
    chosen, sparse = BY_NAME[case.name], case.name in SPARSE
    arrays = chosen.batches(case.dtype)
    names = SimpleNamespace(**vars(nn), concatenate=torch.cat, cross_entropy=F.cross_entropy, mse_loss=F.mse_loss)

    def make(layout: torch.memory_format) -> tuple[Any, ...]:
        model = chosen.build(names).to(getattr(torch, case.dtype), memory_format=layout)
        state = initial_state({key: tuple(p.shape) for key, p in model.named_parameters()}, case.dtype)
        model.load_state_dict({key: torch.from_numpy(array) for key, array in state.items()}, strict=False)
        tensors = [[torch.from_numpy(x).clone() for x in batch] for batch in arrays]
        batches = cycle([[x.to(memory_format=layout) if x.ndim == 4 else x for x in batch] for batch in tensors])
        return model, model.parameters(), batches

    layouts = {"": torch.contiguous_format, ", channels-last": torch.channels_last}
    for suffix, layout in list(layouts.items())[: 1 + (arrays[0][0].ndim == 4)]:
        for name, step, results in _training(partial(make, layout), not sparse, 2 * sparse):
            yield name + suffix, step, results


def export(case: Case, path: str) -> None:
    torch.save(model_of(case).state_dict(), path)


def serve(case: Case, path: str | None = None) -> Modes:
    model = build(case.sizes[0]) if path else model_of(case)
    if path:
        model.load_state_dict(torch.load(path))
    model, batches = _in_layout(case, model.eval())
    inputs = [x for x, _ in batches]

    def mode(name: str, network: Any) -> tuple[str, Any, Any]:
        def predict(x: torch.Tensor) -> torch.Tensor:
            with torch.no_grad():
                return network(x)

        return name, in_turn(predict, inputs), lambda: [*map(predict, inputs)]

    yield mode("eager", model)
    with torch.no_grad():
        frozen = torch.jit.optimize_for_inference(torch.jit.trace(model, inputs[0]))
    yield mode("jit, frozen", frozen)
    torch.compiler.reset()
    yield mode("compiled, frozen", torch.compile(model, options={"freezing": True}))


def attention(case: Case) -> Modes:
    shape, causal, with_gradient = case.sizes
    *inputs, dy = (torch.from_numpy(x).clone().requires_grad_(with_gradient) for x in case.arrays(*[shape] * 4))

    def step() -> list[Any]:
        y = F.scaled_dot_product_attention(*inputs, is_causal=causal)
        return [y.detach(), *(torch.autograd.grad(y, inputs, dy.detach()) if with_gradient else ())]

    yield "", step, step
