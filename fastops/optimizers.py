"""Optimizers and gradient clipping. A step is one C call, with one pass over each parameter."""

from collections.abc import Iterable, Mapping
from math import sqrt
from typing import Any, ClassVar

import numpy as np

from fastops import _checks
from fastops._core import native
from fastops._plan import moves
from fastops._plan.buffer import Buffer, aligned_copy, aligned_empty, ceil_div
from fastops._plan.builder import Builder
from fastops._plan.plan import remember
from fastops._plan.program import Program
from fastops._run.operation import Operation
from fastops.parameter import Parameter

KEPT_PROGRAMS = 4
SQUARES_RUN = 32  # the lanes of sum_squares, in fastops/kernels/reduce.c


def _parameter_list(params: Any) -> list[Parameter]:
    if isinstance(params, Parameter):
        return [params]
    if not isinstance(params, Iterable) or hasattr(params, "parameters"):
        raise TypeError(f"params must be a list of Parameters, such as model.parameters(); got {type(params).__name__}")
    params = list(params)
    for item in params:
        if not isinstance(item, Parameter):
            raise TypeError(f"params must hold Parameters, got {type(item).__name__}")
    if len(set(params)) < len(params):
        raise ValueError("params must hold each Parameter once, but one occurs twice")
    return params


def _betas(name: str, value: Any) -> tuple[float, float]:
    if np.shape(value) != (2,) or 1 in (betas := (_checks.fraction(name, value[0]), _checks.fraction(name, value[1]))):
        raise ValueError(f"{name} must be two numbers from 0 up to but not including 1, got {value!r}")
    return betas


class Optimizer:
    """Its settings, such as `lr`, are attributes, and may be changed between steps."""

    _settings: ClassVar[dict[str, _checks.Check]]
    _moments: ClassVar[tuple[str, ...]]  # the arrays that it keeps for each parameter
    lr: float
    weight_decay: float

    def __init__(self, params: Iterable[Parameter], **settings: Any) -> None:
        with _checks.blaming(type(self).__name__):
            self._params = _parameter_list(params)
            if not self._params:
                raise ValueError("params must hold at least one Parameter, got none")
            vars(self).update(self._checked_settings(settings))
        self._state: dict[int, dict[str, np.ndarray]] = {}  # by position; made at a parameter's first step
        self._steps = np.zeros(len(self._params), np.int64)
        self._start_afresh()

    def step(self) -> None:
        """Updates every parameter whose `grad` is not None."""
        with self._gate:
            # A program keeps its gradients alive, so their ids stand for them.
            key = (native.signature(()), *[id(p._grad) for p in self._params])
            program = self._programs.get(key)
            if program is None:
                program = self._plan()
                remember(self._programs, key, program, KEPT_PROGRAMS)
            program.run((), self._workspace)

    def zero_grad(self) -> None:
        """Sets the parameters' `grad` to None."""
        for parameter in self._params:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and of each parameter's state, laid out as in PyTorch."""
        state = {index: {name: array.copy() for name, array in arrays.items()} for index, arrays in self._state.items()}
        for index, arrays in state.items() if self._counts_steps else ():
            arrays["step"] = np.array(self._steps[index])
        group = {name: getattr(self, name) for name in self._settings}
        return {
            "state": dict(sorted(state.items())),
            "param_groups": [{**group, "params": list(range(len(self._params)))}],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes over the result of `state_dict`, all or none."""
        with _checks.blaming(f"{type(self).__name__}.load_state_dict"):
            checked = self._checked_state(state)
        self._take_state(checked)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._settings:
            object.__setattr__(self, name, value)
            return
        with _checks.blaming(type(self).__name__):
            settings = self._checked_settings({**vars(self), name: value})
        form = self._form()
        vars(self).update(settings)
        self._rates[:] = self._rate_values()
        if form != self._form():
            self._programs.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_gate", "_workspace", "_programs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._steps = self._steps.copy()  # a pickle may hand over read-only or shared memory
        self._state = {
            i: {name: aligned_copy(a, a.dtype) for name, a in arrays.items()} for i, arrays in self._state.items()
        }
        self._start_afresh()

    _counts_steps: ClassVar[bool] = False

    def _rate_values(self) -> list[float]:
        """The `rates` of fastops/kernels/optim.c."""
        raise NotImplementedError

    def _form(self) -> Any:
        """The settings that are built into a program."""

    def _lower(self, b: Builder, active: list[int]) -> None:
        raise NotImplementedError

    def _start_afresh(self) -> None:
        self._gate, self._workspace = native.Gate(type(self).__name__), native.Workspace()
        self._programs: dict[Any, Program] = {}
        self._rates = np.array(self._rate_values())

    def _plan(self) -> Program:
        b = Builder()
        self._lower(b, [index for index, p in enumerate(self._params) if p.grad is not None])
        return b.assemble([])

    def _update(self, b: Builder, kernel: str, index: int, fields: dict[str, str], **arguments: Any) -> None:
        """Emits one parameter's update. `fields` maps the kernel's arguments to this optimizer's moments."""
        data, grad = self._params[index].data, self._params[index]._grad_storage()
        for field, name in fields.items():
            arrays = self._state.setdefault(index, {})
            if name not in arrays or arrays[name].dtype != data.dtype:
                moment = aligned_empty(data.shape, data.dtype)
                moment[...] = arrays.get(name, 0)
                arrays[name] = moment
            arguments[field] = b.fixed(arrays[name])
        w = b.fixed(data)
        b.emit_flat(kernel, w, 8 + 5 * len(fields), w=w, grad=b.fixed(grad), rates=b.fixed(self._rates), **arguments)

    def _checked_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {name: check(name, settings[name]) for name, check in self._settings.items()}

    def _checked_state(self, state: Any) -> Any:
        try:
            (group,), entries = state["param_groups"], state["state"].items()
            settings, count = self._checked_settings(group), len(group["params"])
            if count != len(self._params):
                raise ValueError(f"the state is for {count} parameters, but this optimizer has {len(self._params)}")
            arrays, steps = {}, np.zeros_like(self._steps)
            for index, entry in entries:
                data = self._params[_checks.integer("a parameter's index", index, 0, count - 1)].data
                arrays[index] = {
                    name: aligned_copy(
                        _checks.shaped_array(f"{name} of parameter {index}", entry[name], data.shape, data.dtype),
                        data.dtype,
                    )
                    for name in self._moments
                }
                if self._counts_steps:
                    steps[index] = _checks.number("step", np.asarray(entry["step"]), 0, 2**62)
        except (KeyError, AttributeError) as error:
            raise ValueError(f"the state is not that of an {type(self).__name__} optimizer: it lacks {error}") from None
        return settings, arrays, steps

    def _take_state(self, checked: Any) -> None:
        settings, self._state, self._steps = checked
        vars(self).update(settings)
        self._start_afresh()


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum and L2 weight decay as in PyTorch."""

    _settings = {
        "lr": _checks.non_negative,
        "momentum": _checks.non_negative,
        "weight_decay": _checks.non_negative,
        "nesterov": _checks.flag,
    }
    _moments = ("momentum_buffer",)
    momentum: float
    nesterov: bool

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)

    def _checked_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        checked = super()._checked_settings(settings)
        if checked["nesterov"] and not checked["momentum"]:
            raise ValueError("nesterov=True needs a momentum above 0, got 0")
        return checked

    def _rate_values(self) -> list[float]:
        return [self.lr, self.weight_decay, self.momentum]

    def _form(self) -> Any:
        return self.momentum > 0, self.nesterov

    def _lower(self, b: Builder, active: list[int]) -> None:
        for index in active:
            self._update(
                b, "sgd", index, {"velocity": "momentum_buffer"} if self.momentum else {}, nesterov=self.nesterov
            )


class Adam(Optimizer):
    """Adam; `weight_decay` is added to the gradient."""

    _settings = {
        "lr": _checks.non_negative,
        "betas": _betas,
        "eps": _checks.non_negative,
        "weight_decay": _checks.non_negative,
    }
    _moments = ("exp_avg", "exp_avg_sq")
    _counts_steps = True
    _decoupled: ClassVar[bool] = False
    betas: tuple[float, float]
    eps: float

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _rate_values(self) -> list[float]:
        return [self.lr, self.weight_decay, *self.betas, self.eps]

    def _lower(self, b: Builder, active: list[int]) -> None:
        corrections = b.temp((len(active), 2), moves.FLOAT64)
        b.emit(
            "adam_advance", moves.FLOAT64, steps=b.fixed(self._steps), active=b.indices(active), count=len(active),
            corrections=corrections, rates=b.fixed(self._rates),
        )  # fmt: skip
        fields = dict(zip(("mean", "square"), self._moments))
        for row, index in enumerate(active):
            self._update(b, "adam", index, fields, corrections=corrections.slice(0, row, 1), decoupled=self._decoupled)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    _decoupled = True

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)


def clip_grad_norm(params: Iterable[Parameter], max_norm: float) -> float:
    """Scales all gradients alike so that their joint L2 norm is at most `max_norm`. Returns the norm from before."""
    with _checks.blaming("clip_grad_norm"):
        grads = [p._grad for p in _parameter_list(params) if p._grad is not None]
        limit = np.array(_checks.number("max_norm", max_norm, 0, finite=False))
    return sqrt(_CLIP.run((), (limit, *grads))[0].item())


def _lower_clip(b: Builder, max_norm: Buffer, *grads: Buffer) -> list[Buffer]:
    cycles = [grad.size / b.table(grad.dtype).lanes * 2 * moves.PASS_CYCLES for grad in grads]
    blocks = [b.slab(grad.size, work, 8, 256, run=SQUARES_RUN) for grad, work in zip(grads, cycles)]
    counts = [ceil_div(grad.size, block) for grad, block in zip(grads, blocks)]
    partials, start = b.temp((sum(counts),), moves.FLOAT64), 0
    for grad, work, block, count in zip(grads, cycles, blocks, counts):
        b.emit(
            "sum_squares",
            grad.dtype,
            count,
            work,
            x=grad,
            partials=partials.slice(0, start, count),
            size=grad.size,
            block=block,
        )
        start += count
    total = moves.sum_partials(b, partials)
    for grad in grads:
        b.emit_flat("clip", grad, moves.PASS_CYCLES, grad=grad, squared_norm=total, max_norm=max_norm)
    return [total]


_CLIP = Operation("clip_grad_norm", None, _lower_clip)
