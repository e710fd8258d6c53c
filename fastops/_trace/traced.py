"""The traced value, and the array interface that it shares with Parameter."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partialmethod, reduce
from importlib import import_module
from math import prod
from opcode import opname
from operator import is_
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast
from weakref import ref

import numpy as np

from fastops._graph.value import Value
from fastops._guards.recorder import quote
from fastops._guards.state import owner_of
from fastops._ops import elementwise as ew
from fastops._ops import shapes
from fastops._support import checks, symbolic
from fastops._support.arrays import BOOL, FLOAT64, INT64, Shape
from fastops._trace.aliases import Memory
from fastops._trace.structure import Composite
from fastops._trace.tracer import ACTIVE, Tracer, users_frame

Rule = TypeVar("Rule", bound=Callable[..., Any])
FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # what each of NumPy's functions does in a trace
OPERATORS = dict(
    add=np.add, sub=np.subtract, mul=np.multiply, truediv=np.divide, floordiv=np.floor_divide, mod=np.remainder,
    pow=np.power, matmul=np.matmul, xor=np.bitwise_xor, lshift=np.left_shift, rshift=np.right_shift,
    **{"and": np.bitwise_and, "or": np.bitwise_or},
)  # fmt: skip
ONE_WAY_OPERATORS = dict(
    lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal,
    neg=np.negative, pos=np.positive, abs=np.absolute, invert=np.invert,
)  # fmt: skip
METHODS = (
    "all any argmax argmin argpartition argsort conj copy cumprod cumsum diagonal dot max mean min nonzero prod ravel "
    "repeat round searchsorted squeeze std sum swapaxes take trace var"
)
# The modules with the rules that most models never use. They are imported when a function is first not found.
FURTHER_RULES = ("special", "joining", "summaries", "ordering", "linalg")
ONLY_MULTIPLIED = "a sparse matrix can only be multiplied, as in A @ x, x @ A, FC and F.linear"
IS_NUMPY_1 = np.__version__.startswith("1.")  # whose `solve` and `unique` have other rules for shapes
SPARSE_PRODUCTS = ("_matmul_dispatch", "_mul_dispatch")  # SciPy's methods, since and before 1.13
SCIPY_UFUNCS: dict[str, Callable[..., Any]] = {}  # by their names in scipy.special


def implements(*functions: Any) -> Callable[[Rule], Rule]:
    """A name such as "np.linalg.vecdot" stands for a function that an older NumPy may lack."""

    def register(rule: Rule) -> Rule:
        for each in functions:
            is_name = isinstance(each, str) and each.startswith("np.")
            FUNCTIONS[
                reduce(lambda at, name: getattr(at, name, each), each.split(".")[1:], np) if is_name else each
            ] = rule
        return rule

    return register


def rule_for(function: Any) -> Callable[..., Any] | None:
    if function not in FUNCTIONS:
        for name in FURTHER_RULES:
            import_module(f"fastops._trace.{name}")
        if getattr(sys.modules.get("scipy.special"), name := function.__name__, None) is function:
            return SCIPY_UFUNCS.get(name)
    return FUNCTIONS.get(function)


Array = Any  # a traced value that NumPy's functions have made, whose stubs know only of ndarrays
if TYPE_CHECKING:  # for the methods and operators that are added below, and for those stubs
    _ArrayLike: Any
else:
    _ArrayLike = object


class Operand(_ArrayLike):
    """Something that NumPy's functions hand over to FUNCTIONS while a trace is recorded."""

    __slots__ = ()
    shape: Shape
    dtype: np.dtype

    def _in_trace(self, tracer: Tracer) -> Traced:
        raise NotImplementedError

    def _outside_trace(self) -> np.ndarray:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Any:
        return _call(np.real, self)

    @property
    def imag(self) -> Any:
        return _call(np.imag, self)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return np

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a value of shape () has no length")
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        if ACTIVE.get() is None:
            return self._outside_trace()[key]
        return FUNCTIONS["index"](self, key)

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        return _call(np.reshape, self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Any) -> Any:
        return _call(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Any:
        return self.reshape(-1).copy()

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _call(np.clip, self, min, max)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if ACTIVE.get() is None:
            return self._outside_trace().astype(dtype)
        return FUNCTIONS["astype"](self, dtype, copy)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return _call(function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ACTIVE.get() is not None and method == "at" and not isinstance(inputs[0], Operand):
            raise TypeError(
                f"{_name_of(ufunc.at)}: it can only write to a traced value, such as np.zeros(shape, like=x)"
            )
        if ACTIVE.get() is not None and "out" in kwargs:
            caller = sys._getframe(1)
            # `array += x` rebinds the name, so its result may be a new value. A call with `out=` would lose it.
            if opname[caller.f_code.co_code[caller.f_lasti]].startswith(("BINARY_OP", "INPLACE_")):
                return _overwrite_plain(ufunc, *inputs)
        return _call(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if ACTIVE.get() is None:
            return np.array(self._outside_trace(), dtype) if copy else np.asarray(self._outside_trace(), dtype)
        if sys._getframe(1).f_code.co_name in SPARSE_PRODUCTS:  # SciPy then leaves `matrix @ x` to __rmatmul__
            return np.empty((), object)
        if function := _scipys_function(sys._getframe(1)):
            advice = f"Write F.{function}, or wrap" if function in ("logsumexp", "softmax", "log_softmax") else "Wrap"
            raise TypeError(f"SciPy's {function} cannot be traced. {advice} the code that needs it in fo.custom_op")
        raise TypeError(
            "a traced value has no contents yet, so it cannot become an array. Use it as it is, and join several with "
            "np.stack. To index a plain array by it, write F.detach(table)[index], and to write it into one, make that "
            "with np.zeros(shape, like=x). For code that needs real arrays there is fo.custom_op, and to look at "
            "values, fo.eager()"
        )


def _scipys_function(frame: FrameType | None) -> str:
    """The one that users' code has called, if the frame lies inside it."""
    name = ""
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(("scipy.", "numpy.")):
        name = frame.f_code.co_name if module.startswith("scipy.") and "._lib." not in module else name
        frame = frame.f_back
    return name


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if ACTIVE.get() is None:
        return function(*_plain(args), **{name: _plain(value) for name, value in kwargs.items()})
    name = _name_of(function)
    if (rule := rule_for(function)) is None:
        raise _untraceable(function)
    if kwargs.pop("out", None) is not None:
        raise TypeError(f"{name}: out= cannot be traced; use the result instead, as in y = {name}(...)")
    with checks.blaming(name):
        try:
            return rule(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:  # the rule has no such argument
                raise TypeError(f"cannot be traced with these arguments; it {str(error).partition('() ')[2]}") from None
            raise


def _name_of(function: Any) -> str:
    owner, module = getattr(function, "__self__", None), str(getattr(function, "__module__", ""))
    if isinstance(owner, np.ufunc):
        return f"{_name_of(owner)}.{function.__name__}"
    if isinstance(function, np.ufunc) and getattr(np, function.__name__, None) is not function:
        return function.__name__  # SciPy's
    return next((f"np.{part}." for part in ("linalg", "fft") if part in module), "np.") + function.__name__


def _untraceable(function: Any) -> TypeError:
    name = _name_of(function)
    is_complex = name.startswith("np.fft.") or name in ("np.linalg.eig", "np.linalg.eigvals")
    return TypeError(
        f"{name} cannot be traced{', since complex numbers cannot' if is_complex else ''}. Wrap the NumPy code that "
        "needs it in fo.custom_op, or write it with other functions; docs/tracing.md lists what is not taken"
    )


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value._outside_trace() if isinstance(value, Operand) else value


def _add_methods() -> None:
    def method(function: Any) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: _call(function, self, *args, **kwargs)

    for name, function in OPERATORS.items():
        setattr(Operand, f"__{name}__", method(function))
        setattr(Operand, f"__r{name}__", lambda self, other, function=function: _call(function, other, self))
    for name, function in ONE_WAY_OPERATORS.items():
        setattr(Operand, f"__{name}__", method(function))
    for name in METHODS.split():
        setattr(Operand, name, method(getattr(np, name)))


_add_methods()


class Traced(Operand):
    """Stands for an array in a trace."""

    __slots__ = ("memory", "origin", "scope", "seen", "value")

    def __init__(self, value: Value, owner: str = "") -> None:
        """`owner` names what it is, if NumPy would write into state that outlives the call."""
        self.value, self.scope = value, active().scope
        self.memory = Memory(value, owner) if owner else None  # otherwise made when it is first shared or written
        self.seen = 0  # of that memory's writes, which are known not to have made it stale
        self.origin: tuple[Value, Any] | None = None  # what it is an item of, and under which key

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.value.shape

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.value.dtype

    def view(self, value: Value) -> Traced:
        """Another value that in NumPy would share this one's memory. One of shape () is a scalar there, and a copy."""
        self.memory = self.memory or Memory(self.value)
        other = Traced(value)
        other.memory, other.seen = self.memory, self.seen
        return other if value.shape else Traced(lift(other).value)

    def _overwrite(self, other: Any, *, ufunc: np.ufunc) -> Traced:
        result = _call(ufunc, self, other)
        if not self.shape:  # NumPy's scalars never change
            return result
        self.memory = self.memory or Memory(self.value)
        if self.memory.owner and not (self.origin and active().is_buffer(self.origin[0])):
            raise _writes_outside(self.memory.owner)
        result = _fitted(result, self)
        self.memory.writes.append((self.value, _users_line()))
        self.memory.pending = self.origin and (result.value, *self.origin)
        return result

    def assign(self, new: Value, written: Value | None = None) -> None:
        """Gives it a new value, which differs from the old one in the view `written`, or anywhere."""
        tracer = active()
        if self.scope is not tracer.scope:
            raise TypeError("the body of F.scan or F.cond cannot write to what was made outside it; return or carry it")
        if self.memory is not None:
            if self.memory.owner and not tracer.is_buffer(self.value):
                raise _writes_outside(self.memory.owner)
            if self.memory.owner and tracer.graph.is_serving:
                raise TypeError(
                    f"{_users_line()}: a predictor or a file cannot change a buffer; write only if self.training"
                )
            new = shapes.distinct(new)
            self.memory.successors[new] = self.memory.successors.get(self.value, self.value)
            self.memory.writes.append((written or self.value, _users_line()))
            self.seen, self.memory.pending = len(self.memory.writes), None
        self.value, self.origin = new, None

    def take_back(self, key: Any, item: Any) -> None:
        """`x[key] += y` marks the item as overwritten, and then assigns it, which makes x whole again."""
        pending = self.memory and isinstance(item, Traced) and self.memory.pending
        if self.memory and pending and all(map(is_, pending, (item.value, self.value, key))):
            self.memory.writes.pop()

    def _in_trace(self, tracer: Tracer) -> Traced:
        if self.scope not in tracer.open_scopes:
            self._outside_trace()
        return self

    def _outside_trace(self) -> NoReturn:
        raise TypeError(
            "a traced value was used after its trace had ended, or outside the F.scan or F.cond that made it. "
            "Return it from the traced function instead"
        )

    def __iter__(self) -> Iterator[Traced]:
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> Any:
        return False if other is None else _call(np.equal, self, other)

    def __ne__(self, other: object) -> Any:
        return True if other is None else _call(np.not_equal, self, other)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value has no contents yet, so `if`, `while`, `and` and `or` cannot follow it. "
            "Write np.where(condition, a, b) or F.cond, or pass the choice in as a bool or an int"
        )

    def __float__(self) -> NoReturn:
        raise TypeError(
            "a traced value has no contents yet, so it cannot become a Python number. Keep computing with it, "
            "with NumPy's functions rather than math's, or return it. To write it into an array, make that with "
            "np.zeros(shape, like=x). To look at values, use fo.eager()"
        )

    __int__ = __index__ = __complex__ = item = tolist = __float__

    def __round__(self, digits: int | None = None) -> Any:
        return self.item() if digits is None else _call(np.round, self, digits)

    def __divmod__(self, other: Any) -> Any:
        return _call(np.divmod, self, other)

    def __setitem__(self, key: Any, value: Any) -> None:
        if ACTIVE.get() is None:
            self._outside_trace()
        self.take_back(key, value)
        FUNCTIONS["write"](self, key, value)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, kind: str | None = None) -> None:
        self[...] = _call(np.sort, self, axis, kind)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced value has no attribute {name!r}")
        raise UntraceableAttribute(
            f"ndarray.{name} cannot be traced. Wrap the NumPy code that needs it in fo.custom_op"
        )

    def __deepcopy__(self, _: object = None) -> Traced:
        return self if ACTIVE.get() is None else Traced(lift(self).value)

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"Traced(shape={self.shape}, dtype={self.dtype})"

    def __format__(self, _: str) -> str:
        return repr(self)


for _name, _ufunc in OPERATORS.items():
    setattr(Traced, f"__i{_name}__", partialmethod(Traced._overwrite, ufunc=_ufunc))


def _users_line() -> str:
    frame = users_frame()
    return quote(frame, frame.f_lineno)


def _fitted(result: Traced, target: Traced | np.ndarray) -> Traced:
    """The result of an in-place operator, which must fit where NumPy would put it."""
    advice = "NumPy refuses that too; write x = x + y for x += y"
    if not symbolic.agree(result.shape, target.shape):
        raise ValueError(f"a result of shape {result.shape} cannot go into an array of {target.shape}. {advice}")
    if result.dtype.kind != target.dtype.kind.replace("u", "i"):
        raise TypeError(f"a result of dtype {result.dtype} cannot go into an array of {target.dtype}. {advice}")
    return Traced(ew.cast(result.value, target.dtype)) if isinstance(target, Traced) else result


def _writes_outside(owner: str) -> TypeError:
    return TypeError(
        f"{_users_line()}: an in-place operator would change {owner}, which traced code cannot do. "
        "For a new value write x = x + y. To keep it, return it; or for a buffer write self.name[...] = x"
    )


def _overwrite_plain(ufunc: np.ufunc, array: np.ndarray, other: Any) -> Traced:
    if active().recorder.is_outside(array):
        raise _writes_outside("an array from outside the trace")
    result = _fitted(_call(ufunc, array, other), array)
    active().overwritten.append((ref(owner_of(array)), _users_line(), users_frame()))
    return result


def check_overwritten(tracer: Tracer) -> None:
    """Plain NumPy's reads cannot be seen, so after `array += x` nothing may still refer to the array."""
    overwritten, tracer.overwritten = tracer.overwritten, []
    for array, line, frame in overwritten:  # the frame keeps its variables, even if it has returned
        _ = frame.f_locals  # up to Python 3.12, this renews a copy of them
        if array() is not None:
            raise _stale(line, "another name, a list or a view still holds its old value at")


def _stale(write: str, how: str) -> TypeError:
    return TypeError(
        f"{write} changes an array in place, and {how} {_users_line()}. NumPy would show the change there, and a "
        "trace cannot. Write y = x + 1 for x += 1, or write to y = x.copy(), and go on with y wherever you mean the "
        "new value"
    )


class UntraceableAttribute(TypeError, AttributeError):
    """`hasattr` still says no."""


def active() -> Tracer:
    tracer = ACTIVE.get()
    assert tracer is not None
    return tracer


def is_traced(x: Any) -> bool:
    return isinstance(x, Traced)


def holds_operands(x: Any) -> bool:
    return isinstance(x, (Operand, symbolic.Size)) or (type(x) in (list, tuple) and any(map(holds_operands, x)))


class Number:
    """A symbolic size as an operand. Like a plain number, it is a constant of shape () that takes the others' dtype."""

    shape, ndim, size = (), 0, 1

    def __init__(self, number: Any) -> None:
        self.number, self.dtype = number, FLOAT64 if isinstance(number, float) else INT64

    def item(self) -> Any:
        return self.number


def operand(x: Any, name: str = "an operand") -> Traced | np.ndarray:
    """A traced value, or the array that is to become a constant."""
    if (tracer := active()).overwritten:
        check_overwritten(tracer)
    if isinstance(x, Operand):
        x = x._in_trace(tracer)
        if x.memory and x.seen < len(x.memory.writes):
            if write := x.memory.last_write(x.value, x.seen):
                raise _stale(write, "its old value is read through another name, a list or a view at")
            x.seen = len(x.memory.writes)
        return x
    if isinstance(x, symbolic.Size):
        return np.array(bool(x)) if isinstance(x, bool) else cast(np.ndarray, Number(x))
    if type(x) is Number:
        return cast(np.ndarray, x)
    if holds_operands(x):
        parts = alike(x)
        stacked = shapes.concatenate(*(shapes.reshape(part.value, (1, *part.shape)) for part in parts), axis=0)
        return Traced(stacked)
    if isinstance(x, Composite) or checks.is_sparse(x):
        raise TypeError(ONLY_MULTIPLIED)
    return checks.real_array(name, x)


def as_dtype(x: Traced | np.ndarray, dtype: np.dtype) -> Value:
    if isinstance(x, Traced):
        return ew.cast(x.value, dtype)
    return active().constant(x, dtype) if x.ndim else active().graph.number(_number(x, dtype), dtype)


def _number(x: np.ndarray, dtype: np.dtype) -> Any:
    return (
        checks.integers("an integer", x).item()
        if dtype == INT64 and x.dtype != INT64 and type(x) is not Number
        else x.item()
    )


def float_dtype(operands: Sequence[Traced | np.ndarray]) -> np.dtype:
    """The dtype of the widest traced float, or else the trace's: a constant never widens."""
    floats = [x.dtype for x in operands if isinstance(x, Traced) and x.dtype.kind == "f"]
    return max(floats, key=lambda dtype: dtype.itemsize, default=active().dtype)


def floats(things: Sequence[Any]) -> list[Value]:
    operands = [operand(x) for x in things]
    dtype = float_dtype(operands)
    return [as_dtype(x, dtype) for x in operands]


def alike(things: Sequence[Any], bools: bool = True) -> list[Traced]:
    """The operands in their common dtype. Unless `bools` is set, bools count as integers."""
    operands = [operand(x) for x in things]
    kinds = {x.dtype.kind for x in operands}
    dtype = float_dtype(operands) if "f" in kinds else BOOL if bools and kinds == {"b"} else INT64
    return [Traced(as_dtype(x, dtype)) for x in operands]


def lift(x: Any) -> Traced:
    found = operand(x)
    return found if isinstance(found, Traced) else alike([found])[0]


def unread(x: Any) -> Traced:
    """As `lift`, for taking a view: only a use of that reads any elements."""
    return x._in_trace(active()) if isinstance(x, Operand) else lift(x)


def condition(x: Any) -> Value:
    """True where x is not 0."""
    x = lift(x)
    return x.value if x.dtype == BOOL else ew.logical_not(ew.equal(x.value, 0))
