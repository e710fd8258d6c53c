"""Plain functions, traced and differentiated; and NumPy code inside a trace."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial, update_wrapper
from typing import Any

import numpy as np

from fastops._compile import casts
from fastops._compile.gradient import gradients_of_sum
from fastops._core import native
from fastops._graph.graph import Gradients, Node, NoDerivative
from fastops._graph.value import Value
from fastops._guards import kinds
from fastops._ops import elementwise as ew
from fastops._ops import host, shapes, sums
from fastops._ops.host import Results
from fastops._plan.pipeline import Pipeline
from fastops._plan.program import Program
from fastops._run import arguments, randomness
from fastops._run.arguments import Arrays, StaticArguments
from fastops._run.cache import Cache
from fastops._run.calls import CALLS, tracing
from fastops._run.eager import EagerCalls, eager_argument
from fastops._run.plan import Plan
from fastops._run.trace import Trace, trace
from fastops._run.words import Call
from fastops._support import checks
from fastops._support.arrays import FLOAT32, FLOAT64
from fastops._trace import structure, traced
from fastops._trace.hosts import UsersCall
from fastops._trace.traced import Traced
from fastops._trace.tracer import ACTIVE
from fastops.layers.watching import reporting_reads

ArgumentNumbers = int | Sequence[int]


def jit(f: Callable[..., Any]) -> "Jitted":
    """`f`, traced as a Module's forward is. It computes in float32 if all its float arrays are, and else in float64."""
    return Jitted(_function("jit", f))


def value_and_grad(f: Callable[..., Any], argnums: ArgumentNumbers = 0, has_aux: bool = False) -> "Jitted":
    """A traced function that gives the scalar `f(*args)`, and its gradient for the arguments at `argnums`.

    Those may be tuples, lists and dicts of arrays. With `has_aux`, `f` returns a pair (scalar, anything).
    """
    return _Differentiated(_function("value_and_grad", f), argnums, has_aux, with_value=True)


def grad(f: Callable[..., Any], argnums: ArgumentNumbers = 0, has_aux: bool = False) -> "Jitted":
    """As `value_and_grad`, without the value."""
    return _Differentiated(_function("grad", f), argnums, has_aux, with_value=False)


def _function(name: str, f: Any) -> Callable[..., Any]:
    if not callable(f):
        raise TypeError(f"{name}: it takes a function, got {type(f).__name__}")
    return f


def _name_of(f: Any) -> str:
    return getattr(f, "__name__", type(f).__name__)


class _FunctionPlan(Plan):
    def _results(self, trace: Trace) -> Sequence[Value | None]:
        return trace.outputs

    def run(self, arrays: Arrays, workspace: native.Workspace) -> Arrays:
        return self.program.run(self.convert_inputs(arrays), workspace)

    def pack(self, outputs: Arrays) -> Any:
        """One of shape () becomes a NumPy scalar."""
        outputs = self.convert_outputs(outputs) if self.output_dtypes else outputs
        return structure.build(self.structure, iter([y if y.ndim else y[()] for y in outputs]))


class Jitted:
    """What `jit` returns. Many threads may call it at once."""

    def __init__(self, f: Callable[..., Any], name: str = "") -> None:
        update_wrapper(self, f, updated=())
        self._function, self._name = f, name or _name_of(f)
        self._cache: Cache[_FunctionPlan] = Cache(self._name)
        self._workspace = native.Workspace(256 << 20)
        self._last_program: Program | None = None
        self._noise = randomness.LazyNoise()

    @property
    def _runs_eagerly(self) -> bool:
        """A gradient needs a trace, and so may a function of ours."""
        return type(self) is Jitted and not kinds.is_ours(self._function)

    @property
    def pipeline(self) -> Pipeline:
        """The primitives of the last call."""
        return self._last_program.primitives if self._last_program else Pipeline()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method it has plans for each instance, since that is no array."""
        if instance is None:
            return self
        bound = vars(instance).setdefault("_jitted", {})
        return bound.get(self) or bound.setdefault(self, self._around(partial(self._function, instance)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get() is not None:
            return self._call_in_trace(args, kwargs)
        if isinstance(calls := CALLS.get(), EagerCalls) and self._runs_eagerly:
            dtype = _compute_dtype(*arguments.split(args, kwargs))
            args, kwargs = arguments.map_data((args, kwargs), partial(eager_argument, dtype=dtype))
            return calls.run_users_code(partial(self._function, *args, **kwargs), dtype, None)
        plan: Any = None if kwargs else self._cache.find((native.signature(args), None))
        if plan is None:
            with checks.blaming(self._name):
                args, static = arguments.split(args, kwargs)
            plan = self._plan_for(args, static)
        if plan.is_probe:
            run = partial(_FunctionPlan.run, workspace=self._workspace)
            plan, outputs, _ = plan.run_call(args, self._cache.find, partial(self._plan_for, args), run)
        else:
            outputs = plan.run(args, self._workspace)
        self._last_program = plan.program
        return plan.pack(outputs)

    def _around(self, f: Callable[..., Any]) -> "Jitted":
        return Jitted(f)

    def _plan_for(self, arrays: Arrays, static: StaticArguments | None) -> _FunctionPlan:
        return self._cache.plan((native.signature(arrays), static), arrays, self._trace, _FunctionPlan)

    def _dtype_for(self, call: Call) -> np.dtype:
        return _compute_dtype(call.arrays, call.static)

    def _trace(self, call: Call) -> Trace:
        dtype = self._dtype_for(call)

        def run(*args: Any, **kwargs: Any) -> Any:
            tracer = traced.active()
            with reporting_reads(), tracer.users_code(dtype, self._noise):
                return self._record(args, kwargs)

        inputs = [arguments.input_for(x, dtype) for x in call.arrays]
        made = trace(run, inputs, dtype, call.static, symbols=call.symbols, is_watched=call.is_watched)
        casts.hoist(made.graph, made.outputs, floats_too=False)
        return made

    def _call_in_trace(self, args: Arrays, kwargs: dict[str, Any]) -> Any:
        """Its arguments are its own, as a layer's are."""
        args, kwargs = structure.map_leaves((args, kwargs), traced.is_traced, lambda x: Traced(traced.lift(x).value))
        return self._record(args, kwargs)

    def _record(self, args: Arrays, kwargs: dict[str, Any]) -> Any:
        call = partial(self._function, *args, **kwargs)
        return tracing().run_users_code(call, f"{self._name}: its result", self._function)


def _compute_dtype(arrays: Arrays, static: StaticArguments | None) -> np.dtype:
    """The function rule. A single float follows the arrays."""
    singles = static.floats if static else [False] * len(arrays)
    floats = [(is_single, x.itemsize) for x, is_single in zip(arrays, singles) if x is not None and x.dtype.kind == "f"]
    widths = [width for is_single, width in floats if not is_single] or [width for _, width in floats]
    return FLOAT32 if max(widths, default=8) <= 4 else FLOAT64


class _Differentiated(Jitted):
    def __init__(self, f: Callable[..., Any], argnums: ArgumentNumbers, has_aux: bool, with_value: bool) -> None:
        super().__init__(f, f"{'value_and_grad' if with_value else 'grad'} of {_name_of(f)}")
        with checks.blaming(self._name):
            many = isinstance(argnums, (tuple, list))
            self._numbers = [checks.integer("argnums", each) for each in (argnums if many else [argnums])]  # type: ignore[union-attr]
            self._settings = argnums, checks.flag("has_aux", has_aux), with_value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function, *self._settings)

    def _around(self, f: Callable[..., Any]) -> Jitted:
        return _Differentiated(f, *self._settings)

    def _record(self, args: Arrays, kwargs: dict[str, Any]) -> Any:
        (argnums, has_aux, with_value), own = self._settings, list(args)
        with checks.blaming(self._name):
            if not all(-len(args) <= number < len(args) for number in self._numbers):
                raise TypeError(f"argnums={argnums} names no argument of the {len(args)} that were given by position")
            chosen = {number % len(args): _Sources(args[number]) for number in self._numbers}
        for number, sources in chosen.items():
            own[number] = sources.nested(sources.values)
        result = super()._record(tuple(own), kwargs)
        if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(f"{self._name}: with has_aux the function must return a pair, got {result}")
        y = result[0] if has_aux else result
        if not isinstance(y, Traced) or y.shape or y.dtype.kind != "f":
            raise TypeError(f"{self._name}: the function must return a float scalar, such as a sum; got {y}")
        values = [x for sources in chosen.values() for x in sources.values]
        found = dict(zip(values, gradients_of_sum(y.value, values)))
        each = [
            (sources := chosen[number % len(args)]).nested([*map(found.get, sources.values)])
            for number in self._numbers
        ]
        gradients = tuple(each) if isinstance(argnums, (tuple, list)) else each[0]
        if with_value:
            return result, gradients
        return (gradients, result[1]) if has_aux else gradients


class _Sources:
    """One argument's arrays, each as a new value: the function may also reach them in another way."""

    def __init__(self, argument: Any) -> None:
        leaves: list[Any] = []
        self.form = structure.flatten(argument, leaves, lambda x: isinstance(x, int) or arguments.is_data(x))
        found = [traced.lift(x) for x in leaves]
        if odd := [x for x in found if x.dtype.kind != "f"]:
            raise TypeError(f"only floats have gradients, but the argument holds {odd[0].dtype}; write 1.0 for 1")
        self.values = [shapes.alias(x.value) for x in found]

    def nested(self, values: Sequence[Any]) -> Any:
        return structure.build(self.form, map(Traced, values))


def custom_op(forward: Callable[..., Any], backward: Callable[..., Any] | None = None) -> "CustomOp":
    """A function that runs `forward` on real arrays, also inside a trace.

    `backward(dy, y, *inputs)` returns a tuple with a gradient, or None, for each input.
    """
    return CustomOp(_function("custom_op", forward), backward and _function("custom_op", backward))


class CustomOp:
    def __init__(self, forward: Callable[..., Any], backward: Callable[..., Any] | None) -> None:
        update_wrapper(self, forward, updated=())
        self._functions = forward, backward
        if (tracer := ACTIVE.get()) is not None and (symbols := tracer.graph.symbols):
            for size in symbols.sizes[:]:  # its closure may hold any of them, and is run with plain numbers
                if size.symbol == "word":
                    symbols.fix(size)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (tracer := ACTIVE.get()) is None:
            return self._functions[0](*args, **kwargs)
        call = tracer.recorder.unwatched(_CustomCall, *self._functions, args, kwargs)
        if tracer.graph.for_file:
            raise TypeError(f"export: {call.name} is Python code, which a file cannot hold; write it as a formula")
        dtype = traced.float_dtype(call.operands)  # like a constant, NumPy code never widens a value
        return call.nested([Traced(ew.cast(y.value, dtype)) if y.dtype.kind == "f" else y for y in call.add_node()])


class _CustomCall(UsersCall):
    def __init__(self, forward: Any, backward: Any, args: Arrays, kwargs: dict[str, Any]) -> None:
        super().__init__(f"custom_op {_name_of(forward)}", args, kwargs)
        self._forward, self._backward = forward, backward

    def identity(self) -> Hashable:
        return super().identity(), self._forward, self._backward

    def __call__(self, *arrays: np.ndarray) -> Results:
        args, kwargs = structure.build(self.form, iter(self.own_copies(arrays)))
        results = self.results_of(
            self._forward(*args, **kwargs),
            lambda x: x is None or arguments.is_data(x) or isinstance(x, (int, np.generic)),
        )
        return results._replace(arrays=[y.copy(order="K") for y in results.arrays])  # it may use its arrays again

    def vjp(self, node: Node, wanted: Sequence[bool], *gradients: Value | None) -> Gradients:
        if self._backward is None:
            raise NoDerivative(
                f"{self.name} has no backward, but a gradient has reached it. Give it one, or F.detach it"
            )
        seeds = sums.or_zeros(gradients, node.outputs)
        return host.BACKWARD(*seeds, *node.outputs, *node.inputs, callee=self, like=node.inputs)

    def backward(self, wanted: Sequence[bool], *arrays: np.ndarray) -> list[np.ndarray | None]:
        assert self.kinds is not None and self.form.parts is not None
        count, positional = len(self.kinds.dtypes), self.form.parts[0]
        dy, inputs = [x.copy() for x in arrays[:count]], self.own_copies(arrays[2 * count :])
        y = [x.astype(dtype) for x, dtype in zip(arrays[count:], self.kinds.dtypes)]
        args, kwargs = structure.build(self.form, iter(inputs))
        result = self._backward(self.nested(dy), self.nested(y), *args, **kwargs)
        with checks.blaming(self.name):
            result = result if isinstance(result, (tuple, list)) or len(args) != 1 else (result,)
            if not isinstance(result, (tuple, list)) or len(result) != len(args):
                given = f"{len(result)}" if isinstance(result, (tuple, list)) else f"a {type(result).__name__}"
                raise TypeError(f"backward must return a tuple of {len(args)}, one for each input; got {given}")
            found = structure.match(positional, result, "the result of backward")
            if any(wanted[len(found) :]):
                raise TypeError("an input that takes a gradient must be given by position")
        found += [("", None)] * (len(inputs) - len(found))
        return [
            self.checked_gradient(dx, x.shape, "its input") if want and dx is not None else None
            for (_, dx), x, want in zip(found, inputs, wanted)
        ]
