"""Optimizers and gradient clipping. A step is one C call, with one pass over each parameter."""

from collections.abc import Iterable, Mapping
from functools import partial
from math import sqrt
from typing import Any, ClassVar

import numpy as np

from fastops._core import native
from fastops._disk.loading import copying
from fastops._graph.graph import Graph, current
from fastops._graph.schema import INTERNAL
from fastops._graph.value import Value
from fastops._ops import shapes, updates
from fastops._ops.updates import Gradient
from fastops._run.cache import Cache
from fastops._run.function import Function
from fastops._run.plan import Plan
from fastops._run.randomness import NoiseStream
from fastops._run.trace import Trace, trace
from fastops._support import checks, clock, foreign_options, migrations
from fastops._support.arrays import FLOAT32, aligned_copy, aligned_empty
from fastops._support.changes import Change, commit
from fastops.parameter import Parameter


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
    if np.shape(value) != (2,) or 1 in (betas := (checks.fraction(name, value[0]), checks.fraction(name, value[1]))):
        raise ValueError(f"{name} must be two numbers from 0 up to but not including 1, got {value!r}")
    return betas


def _step_count(value: Any) -> float:
    step = np.zeros(())
    copying("step", step, value)()
    return checks.number("step", step, 0, 2**62)


class Optimizer:
    """Its settings, such as `lr`, are attributes, and may be changed between steps."""

    _settings: ClassVar[dict[str, checks.Check]]
    _moments: ClassVar[tuple[str, ...]]  # the arrays that it keeps for each parameter
    _derived = ("_gate", "_workspace", "_cache", "_version")  # the attributes that copies and pickles leave out
    _training = True  # plans watch it as they do a layer, but it has no modes
    _version: int
    lr: float
    weight_decay: float

    def __init__(self, params: Iterable[Parameter], **settings: Any) -> None:
        with checks.blaming(type(self).__name__):
            self._params = _parameter_list(params)
            if not self._params:
                raise ValueError("params must hold at least one Parameter, got none")
            vars(self).update(self._checked_settings(settings))
        self._state: dict[int, dict[str, np.ndarray]] = {}  # by position; made at a parameter's first step
        self._steps = np.zeros(len(self._params), np.int64)
        self._stream = NoiseStream()  # for noise that a train_step draws outside any layer
        self._start_afresh()

    def step(self) -> None:
        """Updates every parameter whose `grad` is not None."""
        # A program keeps its gradients' memory alive, so those ids stand for it. New weights come with new memory.
        key = (native.signature(()), None, *[p._grad is not None and id(p._storage) for p in self._params])
        with self._gate:
            plan = self._cache.find(key) or self._cache.plan(key, (), self._trace_step, Plan)
            plan.program.run((), self._workspace)

    def zero_grad(self) -> None:
        """Sets the parameters' `grad` to None."""
        for parameter in self._params:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and of each parameter's state, laid out as in PyTorch."""
        state = {i: {name: array.copy() for name, array in arrays.items()} for i, arrays in self._live_state().items()}
        group = {**self._current_settings(), **self._fixed_options(), "params": list(range(len(self._params)))}
        return {"state": state, "param_groups": [group]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes over the result of `state_dict`, or PyTorch's, all or none. An option that it cannot follow raises."""
        with checks.blaming(f"{type(self).__name__}.load_state_dict"):
            changes = self._loading(state)
        commit(*changes)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._settings:
            object.__setattr__(self, name, value)
            return
        try:  # a schedule comes here at every step, and `blaming` takes as long as the rest
            settings = {name: self._settings[name](name, value)}
            self._check_together({**vars(self), **settings})
        except (TypeError, ValueError):
            with checks.blaming(type(self).__name__):
                raise
        commit(partial(self._take_settings, settings, self._form()))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in self._derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.optimizer(state, len(self._moments), NoiseStream))
        self._steps = self._steps.copy()  # a pickle may hand over read-only or shared memory
        self._state = {
            index: {name: aligned_copy(array, array.dtype) for name, array in arrays.items()}
            for index, arrays in self._state.items()
        }
        self._start_afresh()

    _counts_steps: ClassVar[bool] = False

    def _rate_values(self) -> list[float]:
        """The `rates` of fastops/kernels/optim.c."""
        raise NotImplementedError

    def _form(self) -> Any:
        """What a plan depends on of the settings."""

    def _add_updates(self, graph: Graph, gradients: dict[int, Gradient]) -> None:
        """Adds the nodes that update the parameters at these positions by these gradients, which are dense."""
        raise NotImplementedError

    def _fixed_options(self) -> dict[str, Any]:
        """PyTorch's options that are no settings here, but that PyTorch needs to find in a state."""
        raise NotImplementedError

    def _take_settings(self, settings: dict[str, Any], earlier_form: Any) -> None:
        vars(self).update(settings)
        self._rates[:] = self._rate_values()
        if self._form() != earlier_form:
            self._end_plans()

    def _start_afresh(self) -> None:
        self._gate, self._workspace = native.Gate(type(self).__name__), native.Workspace()
        self._rates = np.array(self._rate_values())
        self._end_plans()

    def _end_plans(self) -> None:
        self._cache: Cache[Plan] = Cache(type(self).__name__)
        self._version = clock.tick()

    def _trace_step(self, _: object) -> Trace:
        def update() -> list[Value]:
            graph, stepping = current(), {index: p for index, p in enumerate(self._params) if p._grad is not None}
            self._add_updates(graph, {index: Gradient(graph.hold(p._grad_storage())) for index, p in stepping.items()})
            return []

        return trace(update, (), FLOAT32)

    def _weights_and_moments(self, graph: Graph, index: int, with_moments: bool = True) -> list[Value]:
        """A parameter's values for an update. Its moments are made now if it has none in its present dtype."""
        moments = self._memory_for_moments(index) if with_moments else {}
        for name, moment in moments.items():
            if moment is not (earlier := self._state.get(index, {})).get(name):
                moment[...] = earlier.get(name, 0)
        if with_moments:
            self._state[index] = moments  # only now, so that it is whole
        return [graph.hold(array) for array in (self._params[index]._data, *moments.values())]

    def _checked_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        checked = {name: check(name, settings[name]) for name, check in self._settings.items()}
        self._check_together(checked)
        return checked

    def _check_together(self, settings: Mapping[str, Any]) -> None:
        """Checks how settings fit together, once each has been checked alone."""

    def _memory_for_moments(self, index: int) -> dict[str, np.ndarray]:
        """A parameter's moments, with an unfilled array for each that it does not have yet in its present dtype."""
        data, known = self._params[index]._data, self._state.get(index, {})
        kept = {name: array for name, array in known.items() if array.dtype == data.dtype}
        return {name: kept[name] if name in kept else aligned_empty(data.shape, data.dtype) for name in self._moments}

    def _current_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._settings}

    def _live_state(self) -> dict[int, dict[str, np.ndarray]]:
        return {
            index: arrays | ({"step": np.array(self._steps[index])} if self._counts_steps else {})
            for index, arrays in sorted(self._state.items())
        }

    def _check_options(self, group: Mapping[str, Any]) -> None:
        foreign_options.check(group, [*self._settings, "params"])

    def _loading(self, state: Any) -> list[Change]:
        """Checks a state dict, whose arrays may still be in a file, and returns what takes it over."""
        try:
            groups, entries = state["param_groups"], state["state"].items()
            if len(groups) != 1:
                raise ValueError(
                    f"the state has {len(groups)} param_groups, but an optimizer takes one; use one for each"
                )
            settings, count = self._checked_settings(groups[0]), len(groups[0]["params"])
            self._check_options(groups[0])
            if count != len(self._params):
                raise ValueError(f"the state is for {count} parameters, but this optimizer has {len(self._params)}")
            moments, steps, copies = {}, np.zeros_like(self._steps), []
            for key, entry in entries:
                index = checks.integer("a parameter's index", key, 0, count - 1)
                given = {name: value for name, value in entry.items() if value is not None}
                if given and self._counts_steps:
                    steps[index] = _step_count(given["step"])
                if given.keys() >= set(self._moments) or steps[index]:  # else it has not been updated yet
                    moments[index] = arrays = self._memory_for_moments(index)
                    copies += [copying(f"{name} of parameter {index}", arrays[name], given[name]) for name in arrays]
                elif given and not self._counts_steps:
                    raise KeyError(*self._moments)
        except (KeyError, AttributeError) as error:
            raise ValueError(f"the state is incomplete, or not {type(self).__name__}'s: it lacks {error}") from None
        # Plans hold the addresses of the moments, and last while those stay.
        old, new = (
            {id(array) for each in state.values() for array in each.values()} for state in (self._state, moments)
        )
        copies += partial(np.copyto, self._steps, steps), partial(vars(self).update, _state=moments)
        copies.append(partial(self._take_settings, settings, self._form()))
        return copies if old == new else [*copies, self._end_plans]


class SGD(Optimizer):
    """Stochastic gradient descent, with momentum and L2 weight decay as in PyTorch."""

    _settings = {
        "lr": checks.non_negative,
        "momentum": checks.non_negative,
        "weight_decay": checks.non_negative,
        "nesterov": checks.flag,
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

    def _check_together(self, settings: Mapping[str, Any]) -> None:
        if settings["nesterov"] and not settings["momentum"]:
            raise ValueError("nesterov=True needs a momentum above 0, got 0")

    def _rate_values(self) -> list[float]:
        return [self.lr, self.weight_decay, self.momentum, self.nesterov]

    def _form(self) -> Any:
        return self.momentum > 0 or bool(self._state)  # whether there are velocities

    def _fixed_options(self) -> dict[str, Any]:
        return {"dampening": 0}

    def _add_updates(self, graph: Graph, gradients: dict[int, Gradient]) -> None:
        for index, grad in gradients.items():
            updates.sgd(graph.hold(self._rates), None, *grad, *self._weights_and_moments(graph, index, self._form()))


class Adam(Optimizer):
    """Adam; `weight_decay` is added to the gradient."""

    _settings = {
        "lr": checks.non_negative,
        "betas": _betas,
        "eps": checks.non_negative,
        "weight_decay": checks.non_negative,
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

    def _fixed_options(self) -> dict[str, Any]:
        return {"decoupled_weight_decay": self._decoupled}

    def _check_options(self, group: Mapping[str, Any]) -> None:
        options = dict(group)
        decoupled = bool(options.pop("decoupled_weight_decay", self._decoupled))
        if decoupled != self._decoupled and group["weight_decay"]:
            raise ValueError(
                f"the state has decoupled_weight_decay={decoupled}; load it into {'AdamW' if decoupled else 'Adam'}"
            )
        super()._check_options(options)
        if "foreach" in group and "amsgrad" not in group:  # nothing else tells these from PyTorch's Adam
            raise ValueError("the state is PyTorch's but lacks amsgrad, so it is RAdam's or Adamax's, not Adam's")

    def _add_updates(self, graph: Graph, gradients: dict[int, Gradient]) -> None:
        rates = graph.hold(self._rates)
        corrections = updates.adam_advance(rates, graph.hold(self._steps), active=tuple(gradients))
        for row, (index, grad) in enumerate(gradients.items()):
            own = shapes.cut(corrections, 0, range(row, row + 1))
            updates.adam(rates, own, *grad, *self._weights_and_moments(graph, index), decoupled=self._decoupled)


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
    with checks.blaming("clip_grad_norm"):
        grads = [p._storage for p in _parameter_list(params) if p._grad is not None]
        limit = np.array(checks.number("max_norm", max_norm, 0, finite=False))
    return sqrt(_CLIP.run((), (limit, *grads))[0].item())


_CLIP = Function("clip_grad_norm", updates.clip, dict(grad=INTERNAL))
