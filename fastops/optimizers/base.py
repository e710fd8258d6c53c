"""What all optimizers share: settings, groups, state, and the plan of a step."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fastops._core import native
from fastops._disk.loading import copying
from fastops._graph.graph import Graph, current
from fastops._graph.value import Value
from fastops._ops.updates import Gradient
from fastops._run.cache import Cache
from fastops._run.plan import Plan
from fastops._run.randomness import NoiseStream
from fastops._run.trace import Trace, trace
from fastops._support import checks, clock, foreign_options, migrations
from fastops._support.arrays import FLOAT32, aligned_copy, aligned_empty
from fastops._support.changes import Change, commit
from fastops.optimizers import groups
from fastops.optimizers.accumulation import Accumulation
from fastops.optimizers.groups import ParamGroup
from fastops.parameter import Parameter

Params = Iterable[Parameter] | Iterable[Mapping[str, Any]]  # or groups of them
Settings = dict[str, Any]


def _step_count(value: Any) -> float:
    step = np.zeros(())
    copying("step", step, value)()
    return checks.number("step", step, 0, 2**62)


class Optimizer:
    """Its settings, such as `lr`, are attributes, and may be changed between steps. A group may have its own."""

    _settings: ClassVar[dict[str, checks.Check]]
    _moments: ClassVar[tuple[str, ...]]  # the arrays that it may keep for each parameter
    _counts_steps: ClassVar[bool] = False
    # The attributes that copies and pickles leave out.
    _derived = ("_gate", "_workspace", "_cache", "_version", "_rates", "_schedules", "_planned_moments")
    _training = True  # plans watch it as they do a layer, but it has no modes
    _version: int
    lr: Any
    weight_decay: float

    def __init__(self, params: Params, **settings: Any) -> None:
        with checks.blaming(type(self).__name__):
            self._params, self._places, self._own = groups.grouped(params, self._settings)
            defaults = self._checked_settings(settings)
            if len(self._own) == 1:  # the attributes and the one group are then the same
                defaults |= {key: self._own[0].pop(key) for key in defaults.keys() & self._own[0].keys()}
            for own in self._own:
                self._check_together(defaults | own)
            vars(self).update(defaults)
        self._state: dict[int, dict[str, np.ndarray]] = {}  # by position; made at a parameter's first step
        self._steps = np.zeros(len(self._params), np.int64)
        self._updates = [0]  # so far; in a list, since assigning an attribute is slow here
        self._accumulation = Accumulation()
        self._stream = NoiseStream()  # for noise that a train_step draws outside any layer
        self._start_afresh()

    @property
    def param_groups(self) -> list[ParamGroup]:
        """As in PyTorch. The "lr" of a schedule is the number that the next update will take."""
        return [ParamGroup(partial(self._group, n), partial(self._assign, group=n)) for n in range(len(self._own))]

    def step(self) -> None:
        """Updates every parameter whose `grad` is not None."""
        # A program keeps its gradients' memory alive, so those ids stand for it. New weights come with new memory.
        key = (native.signature(()), None, *[p._grad is not None and id(p._storage) for p in self._params])
        with self._gate:
            if self._schedules:
                self._follow_schedules()
            plan = self._cache.find(key) or self._cache.plan(key, (), self._trace_step, Plan)
            self._updates[0] += 1
            plan.program.run((), self._workspace)

    def zero_grad(self) -> None:
        """Sets the parameters' `grad` to None."""
        for parameter in self._params:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and of each parameter's state, laid out as in PyTorch."""
        state = {i: {name: array.copy() for name, array in arrays.items()} for i, arrays in self._live_state().items()}
        listed = [
            {**self._group(n), **self._fixed_options(), "params": [*places]} for n, places in enumerate(self._places)
        ]
        counts = self._counts() if self._schedules or self._accumulation.calls else {}
        return {"state": state, "param_groups": listed, **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes over the result of `state_dict`, or PyTorch's, all or none. An option that it cannot follow raises."""
        with checks.blaming(f"{type(self).__name__}.load_state_dict"):
            changes = self._loading(state)
        commit(*changes)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._settings:
            self._assign(name, value)
        else:
            object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in self._derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.optimizer(state, len(self._moments), NoiseStream, Accumulation))
        self._steps, self._updates = self._steps.copy(), [*self._updates]  # a pickle may hand over shared memory
        self._state = {
            index: {name: aligned_copy(array, array.dtype) for name, array in arrays.items()}
            for index, arrays in self._state.items()
        }
        self._start_afresh()

    # What each kind defines.

    def _rate_values(self, settings: Settings) -> list[float]:
        """The `rates` of fastops/kernels/optim.c."""
        raise NotImplementedError

    def _moments_for(self, settings: Settings) -> tuple[str, ...]:
        """Those that these settings need. One that a parameter has, it keeps."""
        return self._moments

    def _add_group_updates(self, graph: Graph, rates: Value, gradients: dict[int, Gradient]) -> None:
        """Adds the nodes that update the parameters at these positions by these gradients, which are dense."""
        raise NotImplementedError

    def _fixed_options(self) -> dict[str, Any]:
        """PyTorch's options that are no settings here, but that PyTorch needs to find in a state."""
        raise NotImplementedError

    def _check_together(self, settings: Mapping[str, Any]) -> None:
        """Checks how settings fit together, once each has been checked alone."""

    def _check_options(self, group: Mapping[str, Any]) -> None:
        foreign_options.check(group, [*self._settings, "params"])

    # Settings.

    def _given_settings(self, group: int) -> Settings:
        attributes = vars(self)
        return {name: attributes[name] for name in self._settings} | self._own[group]

    def _group(self, group: int) -> Settings:
        settings = self._given_settings(group)
        if callable(settings["lr"]):
            settings["lr"] = self._scheduled_rate(settings["lr"])
        return {"params": [self._params[index] for index in self._places[group]], **settings}

    def _checked_settings(self, settings: Mapping[str, Any]) -> Settings:
        return {name: check(name, settings[name]) for name, check in self._settings.items()}

    def _assign(self, name: str, value: Any, group: int | None = None) -> None:
        """To one group, or to all that have no such setting of their own."""
        try:  # this may be called at every step, and `blaming` takes as long as the rest
            item, own = {name: groups.checked_item(self._settings, name, value)}, self._own
            if group is not None and (len(own) > 1 or name in groups.LABELS):
                item, own = {}, [each | item if number == group else each for number, each in enumerate(own)]
            elif all([name in each for each in own]):
                raise ValueError(f"each group has its own {name}; assign it in param_groups")
            settings = [{**vars(self), **item, **each} for each in own]
            for each in settings:
                self._check_together(each)
        except (TypeError, ValueError):
            with checks.blaming(type(self).__name__):
                raise
        commit(partial(self._take_settings, {**item, "_own": own}, settings))

    def _take_settings(self, attributes: Settings, settings: list[Settings]) -> None:
        """The second has all of each group's."""
        vars(self).update(attributes)
        schedules, moments = [], [*map(self._moments_for, settings)]
        for rates, each in zip(self._rates, settings):
            if callable(each["lr"]):
                schedules.append((rates, each["lr"]))
            rates[:] = self._rate_values(each | {"lr": 0} if callable(each["lr"]) else each)
        if any([not {*new} <= {*old} for new, old in zip(moments, self._planned_moments)]):
            self._end_plans()
        vars(self)["_schedules"] = schedules

    def _scheduled_rate(self, schedule: Any) -> float:
        rate = schedule(self._updates[0])
        if type(rate) is float and 0 <= rate < np.inf:
            return rate
        return checks.non_negative(f"{type(self).__name__}: the schedule's lr for update {self._updates[0]}", rate)

    def _follow_schedules(self) -> None:
        for rates, schedule in self._schedules:
            rates[0] = self._scheduled_rate(schedule)

    # Plans.

    def _start_afresh(self) -> None:
        settings = [*map(self._given_settings, range(len(self._own)))]
        self._gate, self._workspace = native.Gate(type(self).__name__), native.Workspace()
        self._rates = [np.zeros(len(self._rate_values(each))) for each in settings]
        self._schedules: list[tuple[np.ndarray, Any]] = []  # each group's that has one, with its rates
        self._end_plans()
        self._take_settings({}, settings)

    def _end_plans(self) -> None:
        self._cache: Cache[Plan] = Cache(type(self).__name__)
        self._planned_moments = [self._moments_for(self._given_settings(group)) for group in range(len(self._own))]
        self._version = clock.tick()

    def _trace_step(self, _: object) -> Trace:
        def update() -> list[Value]:
            graph, stepping = current(), {index: p for index, p in enumerate(self._params) if p._grad is not None}
            self._add_updates(graph, {index: Gradient(graph.hold(p._grad_storage())) for index, p in stepping.items()})
            return []

        return trace(update, (), FLOAT32)

    def _add_updates(self, graph: Graph, gradients: dict[int, Gradient]) -> None:
        for places, rates in zip(self._places, self._rates):
            if own := {index: gradients[index] for index in places if index in gradients}:
                self._add_group_updates(graph, graph.hold(rates), own)

    def _weights_and_moments(self, graph: Graph, index: int) -> list[Value]:
        """A parameter's values for an update. Its moments are made now if it has none in its present dtype."""
        group, earlier = next(n for n, places in enumerate(self._places) if index in places), self._state.get(index, {})
        moments = self._memory_for_moments(index, {*self._planned_moments[group], *earlier})
        for name, moment in moments.items():
            if moment is not earlier.get(name):
                moment[...] = earlier.get(name, 0)
        if moments:
            self._state[index] = moments  # only now, so that it is whole
        return [graph.hold(array) for array in (self._params[index]._data, *moments.values())]

    def _memory_for_moments(self, index: int, names: Iterable[str]) -> dict[str, np.ndarray]:
        """These moments of a parameter, with an unfilled array for each that it lacks in its present dtype."""
        data, known = self._params[index]._data, self._state.get(index, {})
        kept = {name: array for name, array in known.items() if array.dtype == data.dtype}
        wanted = [name for name in self._moments if name in names]
        return {name: kept[name] if name in kept else aligned_empty(data.shape, data.dtype) for name in wanted}

    # State.

    def _counts(self) -> dict[str, int]:
        return {"updates": self._updates[0], "accumulated": self._accumulation.calls}

    def _live_state(self) -> dict[int, dict[str, np.ndarray]]:
        state = {
            index: arrays | ({"step": np.array(self._steps[index])} if self._counts_steps else {})
            for index, arrays in self._state.items()
        }
        sums = self._accumulation.live_state()
        return {index: state.get(index, {}) | sums.get(index, {}) for index in sorted({*state, *sums})}

    def _loading(self, state: Any) -> list[Change]:
        """Checks a state dict, whose arrays may still be in a file, and returns what takes it over."""
        try:
            taking_settings = self._loading_settings(state["param_groups"])
            moments, steps, copies, entries = {}, np.zeros_like(self._steps), [], {}
            for key, entry in state["state"].items():
                index = checks.integer("a parameter's index", key, 0, len(self._params) - 1)
                entries[index] = {name: value for name, value in entry.items() if value is not None}
                given = {name: value for name, value in entries[index].items() if name not in Accumulation.FIELDS}
                if given and self._counts_steps:
                    steps[index] = _step_count(given["step"])
                names = {*self._moments_for({"momentum": 0}), *given.keys() & self._moments}  # a velocity is optional
                if (names and given.keys() >= names) or steps[index]:  # else it has not been updated yet
                    moments[index] = arrays = self._memory_for_moments(index, names)
                    copies += [copying(f"{name} of parameter {index}", arrays[name], given[name]) for name in arrays]
                elif given and not self._counts_steps:
                    raise KeyError(*self._moments)
        except (KeyError, AttributeError) as error:
            raise ValueError(f"the state is incomplete, or not {type(self).__name__}'s: it lacks {error}") from None
        updates = checks.integer("updates", state.get("updates", steps.max()), 0)
        sums, summing = Accumulation.loading(state.get("accumulated", 0), entries, self._params)
        # Plans hold the addresses of the moments and the sums, and last while those stay.
        old, new = (
            {id(array) for each in arrays.values() for array in each.values()} for arrays in (self._state, moments)
        )
        taken: dict[str, Any] = dict(_state=moments, _updates=[updates])
        if keeps_sums := not sums.calls:
            summing.append(self._accumulation.clear)
        else:
            taken["_accumulation"] = sums
        copies += *summing, partial(np.copyto, self._steps, steps), partial(vars(self).update, taken), taking_settings
        return copies if old == new and keeps_sums else [*copies, self._end_plans]

    def _loading_settings(self, listed: Any) -> Change:
        """A schedule stays, since a state has only the number that it gave."""
        if len(listed) != len(self._places):
            raise ValueError(f"the state has {len(listed)} param_groups, but this optimizer has {len(self._places)}")
        settings, defaults = [*map(self._checked_settings, listed)], dict[str, Any]()
        for number, (group, each, places) in enumerate(zip(listed, settings, self._places)):
            self._check_together(each)
            self._check_options(group)
            if len(group["params"]) != len(places):
                whose = f"group {number} of this optimizer" if len(listed) > 1 else "this optimizer"
                raise ValueError(f"the state is for {len(group['params'])} parameters, but {whose} has {len(places)}")
            if callable(schedule := self._given_settings(number)["lr"]):
                each["lr"] = schedule
            defaults = {name: value for name, value in each.items() if name not in self._own[number]} | defaults
        own = [
            earlier | {name: value for name, value in each.items() if name in earlier or value != defaults[name]}
            for earlier, each in zip(self._own, settings)
        ]
        return partial(self._take_settings, {**defaults, "_own": own}, settings)
