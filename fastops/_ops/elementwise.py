"""Arithmetic, elementary functions, comparisons and casts. fastops/kernels/operations.h computes them."""

import operator
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import numpy as np

from fastops._graph import schema
from fastops._graph.graph import Gradients, Node, Op, current
from fastops._graph.schema import ANY, FLOAT, NUMBER, Input
from fastops._graph.value import Value
from fastops._ops import shapes, sums
from fastops._ops.lowering import Lowering
from fastops._plan import maps, moves
from fastops._plan.buffer import Buffer
from fastops._plan.target import Target
from fastops._support import checks, symbolic
from fastops._support.arrays import BOOL, FLOAT64, INT64
from fastops._support.checks import Check

# One operand's gradient, from (dy, y, *operands, **attributes); None where there is none.
Rule = Callable[..., Value] | None
CHEAP, COSTLY = Target.CHEAP_CYCLES, Target.COSTLY_CYCLES
FLOAT_UFUNCS: dict[np.ufunc, Op] = {}


class Elementwise(Op):
    """Its operands broadcast and have one dtype, which Python numbers among them take. It has a rule for each.

    It is lowered as an instruction of a `Map`, under its name or that of `computed_as`.
    """

    def __init__(
        self,
        name: str,
        cycles: float,
        *rules: Rule,
        takes: Input | None = FLOAT,
        computed_as: str = "",
        formula: Callable[..., Value] | None = None,
        ufunc: np.ufunc | None = None,
        **attributes: Check,
    ) -> None:
        """`takes` is None for one that no file holds. `formula` is its decomposition.

        `ufunc` is NumPy's name for it, if that turns integers into floats.
        """
        if ufunc is not None:
            FLOAT_UFUNCS[ufunc] = self
        if takes is not None:
            self.inputs = self.inputs or dict.fromkeys("abc"[: len(rules)] if rules[1:] else "x", takes)
            self.attributes = attributes
        super().__init__(name)
        self.cycles, self.rules, self.is_differentiable = cycles, rules, any(rules)
        self.computed_as, self.formula = computed_as or name, formula

    def __call__(self, *operands: Value | float, **attributes: float) -> Value:
        graph = current()
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Value))
        inputs = [x if isinstance(x, Value) else graph.number(x, dtype) for x in operands]
        if not graph.simplifying:
            return self.node(*inputs, **attributes)
        # A gradient that a sum has spread out is worked on before it is spread.
        shape = sums.broadcast_shapes(*(x.shape for x in inputs))
        inputs = [spread.inputs[0] if (spread := graph.made_by(x, sums.broadcast)) else x for x in inputs]
        return sums.broadcast(self.shortcut(*inputs) or self.node(*inputs, **attributes), shape)

    def decompose(self, *inputs: Value, **attributes: float) -> Value | None:
        return self.formula(*inputs, **attributes) if self.formula else None

    def shortcut(self, *inputs: Value) -> Value | None:
        """The result, if it takes no work."""
        return None

    def infer(self, *inputs: Value, **attributes: float) -> Value:
        return Value(sums.broadcast_shapes(*(x.shape for x in inputs)), inputs[-1].dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [
            sums.sum_to(rule(dy, *node.outputs, *node.inputs, **node.attributes), x.shape) if rule and want else None
            for x, rule, want in zip(node.inputs, self.rules, wanted)
        ]

    def keeps_samples_apart(self, node: Node, batched: Sequence[bool]) -> bool:
        rank = node.outputs[0].ndim
        return all(
            x.ndim == rank if rows else x.ndim < rank or x.shape[0] == 1 for x, rows in zip(node.inputs, batched)
        )


class Arithmetic(Elementwise):
    """In a gradient it folds numbers, and leaves out a factor of 1."""

    FOLDS: dict[str, Callable[..., float]] = {
        "multiply": operator.mul,
        "divide": operator.truediv,
        "negative": operator.neg,
    }

    def shortcut(self, *inputs: Value) -> Value | None:
        numbers = [current().numbers.get(x) for x in inputs]
        if all(number is not None for number in numbers) and not (self is divide and symbolic.same(numbers[1], 0)):
            return current().number(self.FOLDS[self.name](*numbers), inputs[0].dtype)
        ones = [number is not None and symbolic.same(number, 1) for number in numbers]
        return inputs[1 - ones.index(True)] if self is multiply and any(ones) else None


class Chained(Elementwise):
    """A step of the chain rule: dy times or over something. Where dy is 0 it stays so, even beside NaN.

    That keeps the branch that `where` did not take out of the gradient.
    """

    def __init__(self, plain: Elementwise, *rules: Rule) -> None:
        super().__init__(f"chain_{plain.name}", plain.cycles + CHEAP, *rules, takes=None)
        self.plain = plain

    def shortcut(self, *inputs: Value) -> Value | None:
        dy, other = (current().numbers.get(x) for x in inputs)
        if current().for_file and symbolic.is_symbolic(dy, other):  # either may be 0
            return None
        return self.plain(*inputs) if dy or (other and abs(other) < inf) else None


class Comparison(Elementwise):
    def infer(self, *inputs: Value, **attributes: float) -> Value:
        return Value(sums.broadcast_shapes(*(x.shape for x in inputs)), BOOL)


class Where(Elementwise):
    """Its condition is a bool or, as in files, a float that is 0 or 1."""

    inputs = dict(condition=ANY, yes=NUMBER, no=NUMBER)

    def __call__(self, *operands: Any, **attributes: float) -> Value:
        condition, *branches = operands
        if condition.dtype != BOOL:
            dtype = next((x.dtype for x in branches if isinstance(x, Value)), condition.dtype)
            condition = cast(condition, dtype if dtype.kind == "f" else FLOAT64)
        return super().__call__(condition, *branches)


class Map(Op):
    """Elementwise nodes that a pass has joined; the attributes are those of `maps.emit`."""

    def lower(self, b: Lowering, node: Node, *inputs: Buffer) -> list[Buffer | None]:
        steps, constants, results = (node.attributes[name] for name in ("steps", "constants", "results"))
        first = node.outputs[0]
        order = maps.best_order(inputs, first.shape)
        outputs = [b.temp(y.shape, BOOL, order) if y in b.bools else b.output(y, order) for y in node.outputs]
        dtype = FLOAT64 if first.dtype == INT64 else first.dtype
        maps.emit(b, dtype, steps, inputs, constants, dict(zip(results, outputs)))
        return [*outputs]


class Cast(Op):
    """Only a float that is 0 or 1 may become a bool."""

    name = "cast"
    inputs = dict(x=ANY)
    attributes = dict(dtype=schema.dtype)
    is_samplewise = True

    def __call__(self, x: Value, dtype: np.dtype) -> Value:
        if x.dtype == dtype:
            return x
        if x in current().numbers and dtype.kind == "f":
            return current().number(current().numbers[x], dtype)
        if x.dtype == BOOL and (spread := current().made_by(x, sums.broadcast)):  # attention looks for a mask's source
            return sums.broadcast(self(spread.inputs[0], dtype), x.shape)
        return self.node(x, dtype=dtype)

    def infer(self, x: Value, *, dtype: np.dtype) -> Value:
        return Value(x.shape, dtype)

    def vjp(self, node: Node, wanted: Sequence[bool], dy: Value) -> Gradients:
        return [cast(dy, node.inputs[0].dtype)]

    def lower(self, b: Lowering, node: Node, x: Buffer) -> Buffer:
        converted = moves.cast(b, moves.unrepeated(x), node.outputs[0].dtype)  # a broadcast stays one
        return converted if converted.shape == x.shape else converted.broadcast_to(x.shape)


class Number(Op):
    """A single constant, or a symbolic size. The graph holds those itself, so only a file has such a node."""

    name = "number"
    attributes = dict(value=lambda name, value: value, dtype=schema.dtype)

    def __call__(self, *, value: Any, dtype: np.dtype) -> Value:
        number = checks.size("value", value, -(2**63)) if dtype == INT64 else schema.real("value", value)
        return current().number(number, dtype)


class Detach(shapes.Alias):
    """Within a chain of elementwise nodes it is an instruction, which keeps the chain whole. Elsewhere it is a view."""

    name = "detach"
    is_differentiable = False

    def __call__(self, x: Value) -> Value:
        producer = current().producers.get(x)
        return DETACH_IN_CHAIN(x) if producer and isinstance(producer.op, Elementwise) else self.node(x)


MAP, cast, number, detach = Map(), Cast(), Number(), Detach()


def instruction_of(node: Node, operands: tuple[int, ...]) -> maps.Instruction:
    """An elementwise node in a `Map`, where its operands have these numbers."""
    op = node.op
    assert isinstance(op, Elementwise)
    on_integers = all(x.dtype == INT64 for x in node.inputs) and op is not DETACH_IN_CHAIN
    name = f"integer_{op.computed_as}" if on_integers else op.computed_as
    return maps.Instruction(name, operands * 2 if op is square else operands, op.cycles, **node.attributes)


def passed(dy: Value, *_: Any) -> Value:
    return dy


def _power_for_base(dy: Value, y: Value, a: Value, b: Value) -> Value:
    return chain(dy, chain(b, power(a, subtract(b, 1))))  # 0 ** 0 has the slope 0


def _weighted_share(dy: Value, weight: Value) -> Value:
    return weighted(weight, dy) if weight in current().numbers else chain(dy, weight)


def _root_grad(dy: Value, y: Value, x: Value) -> Value:
    at_zero = equal(y, 0)
    return where(at_zero, 0, chain_divide(dy, where(at_zero, 1, add(y, y))))


less, less_equal, equal = (
    Comparison(name, CHEAP, None, None, takes=NUMBER) for name in ("less", "less_equal", "equal")
)
# fmt: off
add: Elementwise = Elementwise("add", CHEAP, passed, passed, takes=NUMBER)
subtract: Elementwise = Elementwise("subtract", CHEAP, passed, lambda dy, y, a, b: negative(dy), takes=NUMBER)
negative: Elementwise = Arithmetic("negative", CHEAP, lambda dy, y, x: negative(dy))
multiply: Elementwise = Arithmetic(
    "multiply", CHEAP, lambda dy, y, a, b: chain(dy, b), lambda dy, y, a, b: chain(dy, a), takes=NUMBER)
square: Elementwise = Elementwise(
    "square", CHEAP, lambda dy, y, x: chain(multiply(dy, 2), x), takes=NUMBER, computed_as="multiply",
    formula=lambda x: multiply(x, x))
# a * b, where an `a` of 0 gives 0 for an infinite b too.
weighted: Elementwise = Elementwise(
    "weighted", 4, lambda dy, y, a, b: chain(dy, b), lambda dy, y, a, b: _weighted_share(dy, a))
divide: Elementwise = Arithmetic(
    "divide", 6, lambda dy, y, a, b: chain_divide(dy, b), lambda dy, y, a, b: negative(chain(chain_divide(dy, b), y)),
    ufunc=np.divide)
chain: Elementwise = Chained(multiply, lambda g, y, dy, b: chain(g, b), lambda g, y, dy, b: chain_both(g, dy))
chain_divide: Elementwise = Chained(
    divide, lambda g, y, dy, b: chain_divide(g, b), lambda g, y, dy, b: negative(chain_divide(chain_both(g, y), b)))
# The product of two gradients, in a second derivative. A 0 in either stays.
chain_both: Elementwise = Elementwise(
    "chain_both", 2 * CHEAP, lambda g, y, a, b: chain_both(g, b), lambda g, y, a, b: chain_both(g, a), takes=None)
floor_divide: Elementwise = Elementwise("floor_divide", 200, None, None, takes=NUMBER)
remainder: Elementwise = Elementwise(
    "remainder", 200, passed, lambda dy, y, a, b: negative(chain(dy, floor_divide(a, b))), takes=NUMBER)
absolute: Elementwise = Elementwise("absolute", CHEAP, lambda dy, y, x: chain(dy, sign(x)))
sign: Elementwise = Elementwise("sign", 4, None)
# Equal operands share the gradient.
maximum: Elementwise = Elementwise(
    "maximum", CHEAP,
    lambda dy, y, a, b: weighted(larger_share(a, b), dy), lambda dy, y, a, b: weighted(larger_share(b, a), dy))
minimum: Elementwise = Elementwise(
    "minimum", CHEAP,
    lambda dy, y, a, b: weighted(larger_share(b, a), dy), lambda dy, y, a, b: weighted(larger_share(a, b), dy))
larger_share: Elementwise = Elementwise("larger_share", 3, None, None, takes=None)
# max(x, bound) and min(x, bound), where x keeps the whole gradient at the bound.
at_least: Elementwise = Elementwise(
    "at_least", CHEAP, lambda dy, y, x, bound: where(less(x, bound), 0, dy),
    lambda dy, y, x, bound: where(less(x, bound), dy, 0), computed_as="maximum")
at_most: Elementwise = Elementwise(
    "at_most", CHEAP, lambda dy, y, x, bound: where(less(bound, x), 0, dy),
    lambda dy, y, x, bound: where(less(bound, x), dy, 0), computed_as="minimum")
where: Elementwise = Where(
    "where", 3, None, lambda dy, y, c, a, b: where(c, dy, 0), lambda dy, y, c, a, b: where(c, 0, dy))
sqrt: Elementwise = Elementwise("sqrt", 8, lambda dy, y, x: chain_divide(dy, add(y, y)), ufunc=np.sqrt)
# The square root in a norm, whose gradient at 0 is taken to be 0.
root: Elementwise = Elementwise("root", 8, _root_grad, computed_as="sqrt")
exp: Elementwise = Elementwise("exp", COSTLY, lambda dy, y, x: chain(dy, y), ufunc=np.exp)
expm1: Elementwise = Elementwise("expm1", COSTLY, lambda dy, y, x: chain(dy, exp(x)), ufunc=np.expm1)
log: Elementwise = Elementwise("log", COSTLY, lambda dy, y, x: chain_divide(dy, x), ufunc=np.log)
log1p: Elementwise = Elementwise("log1p", 2 * COSTLY, lambda dy, y, x: chain_divide(dy, add(x, 1)), ufunc=np.log1p)
arctanh: Elementwise = Elementwise(
    "arctanh", 4 * COSTLY, lambda dy, y, x: chain_divide(dy, multiply(subtract(1, x), add(x, 1))), ufunc=np.arctanh,
    takes=None, formula=lambda x: multiply(subtract(log1p(x), log1p(negative(x))), 0.5))
power: Elementwise = Elementwise(
    "power", 3 * COSTLY, _power_for_base, lambda dy, y, a, b: chain(dy, multiply(y, log(where(equal(a, 0), 1, a)))))
sin: Elementwise = Elementwise("sin", 2 * COSTLY, lambda dy, y, x: chain(dy, cos(x)), ufunc=np.sin)
cos: Elementwise = Elementwise("cos", 2 * COSTLY, lambda dy, y, x: chain(dy, negative(sin(x))), ufunc=np.cos)
DETACH_IN_CHAIN = Elementwise("detach_in_chain", CHEAP, None, takes=None, computed_as="copy", formula=detach.node)
# fmt: on
add.commutes = multiply.commutes = equal.commutes = True


def logical_not(condition: Value) -> Value:
    return subtract(1, condition)


def clip(x: Value, low: Value | float, high: Value | float) -> Value:
    return at_most(at_least(x, low), high)
