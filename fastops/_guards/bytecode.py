"""Reads from a function's bytecode which values it reaches by name, such as `self.config["beta"]`, and what for.

It simulates the stack. Whatever it does not understand counts as a use of the whole value, so another version of
Python can cost precision, but not correctness.
"""

from __future__ import annotations

import dis
import re
from enum import Enum, auto
from functools import lru_cache
from inspect import CO_VARARGS, CO_VARKEYWORDS
from math import inf
from types import CodeType
from typing import Any, NamedTuple

UNKNOWN: Any = object()  # a key or a value that only running the code would tell
ANY_NAME = "*"
UNDERSTOOD_BUILTINS = frozenset({"getattr", "hasattr", "len"})
APPENDING = frozenset({"add", "append", "appendleft", "clear", "extend", "insert", "update"})  # they return nothing

_PREFIXES = {"CACHE", "EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "PRECALL", "RESUME"}  # of the next instruction
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NULL = object()  # the slot beside a callable


class Lookup(NamedTuple):
    kind: str  # "attribute", "item", "get" for the method, or "len"
    key: Any = UNKNOWN  # an int, a str or a Path

    def __str__(self) -> str:
        if self.kind == "attribute" and isinstance(self.key, str):
            return f".{self.key}"
        key = "..." if self.key is UNKNOWN else str(self.key) if isinstance(self.key, Path) else repr(self.key)
        return f"[{key}]" if self.kind in ("item", "get") else ""


class Path(NamedTuple):
    """It starts at a global, a free variable, or a parameter that is never assigned."""

    root: str
    is_global: bool
    steps: tuple[Lookup, ...] = ()

    def then(self, kind: str, key: Any = UNKNOWN) -> Path:
        return self._replace(steps=(*self.steps, Lookup(kind, key)))

    def __str__(self) -> str:
        return self.root + "".join(map(str, self.steps))


class Access(Enum):
    VALUE = auto()  # anything about it may matter
    CALL = auto()
    IDENTITY = auto()  # as in `is None`
    STORE = auto()
    TALLY = auto()  # as in `count += 1`: the old value goes only into the new one


class Use(NamedTuple):
    path: Path
    access: Access
    span: range  # the bytes of the instruction that takes the value
    line: int


class Analysis(NamedTuple):
    uses: list[Use]  # in the order of the code
    names: set[str]  # the attributes that it reads of values which have no path
    probed: set[str]  # the attributes that it may find missing
    imports: list[tuple[str, int]]  # each module's name and level
    jumps: list[tuple[int, int, bool]]  # from, to, and whether it is always taken

    def may_repeat(self, use: Use) -> bool:
        return any(target < use.span.stop and use.span.start <= start for start, target, _ in self.jumps)

    def may_reach(self, use: Use, barriers: list[Use]) -> bool:
        """Whether the code can get to a use without passing any of the barriers."""
        ends = [*(each.span.start for each in barriers), *(start for start, _, always in self.jumps if always)]
        starts = [0]
        for start in starts:
            end = min((end for end in ends if end >= start), default=inf)
            if start <= use.span.start <= end:
                return True
            starts += {target for at, target, _ in self.jumps if start <= at <= end} - set(starts)
        return False


def parameters(code: CodeType) -> tuple[str, ...]:
    starred = bool(code.co_flags & CO_VARARGS) + bool(code.co_flags & CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


@lru_cache(4096)
def analyse(code: CodeType, has_builtins: bool = True) -> Analysis:
    """`has_builtins` says that no global hides one of UNDERSTOOD_BUILTINS."""
    return _Simulation(code, has_builtins).run()


class _Constant(NamedTuple):
    value: Any


class _Updated(NamedTuple):
    """The result of an operator whose left operand has this path."""

    path: Path


class _Simulation:
    """A slot of the stack is a Path, a _Constant, an _Updated, _NULL, or None for any other value."""

    def __init__(self, code: CodeType, has_builtins: bool) -> None:
        self.code, self.has_builtins = code, has_builtins
        self.instructions = list(dis.get_instructions(code))
        self.found = Analysis([], set(), set(), [], [])
        self.stack: list[Any] = []
        self.span, self.line = range(0), code.co_firstlineno
        self.assigned = {
            name for each in self.instructions for verb, name in _variables(each) if verb in ("STORE", "DELETE")
        }

    def run(self) -> Analysis:
        lines, effect = dict(dis.findlinestarts(self.code)), 0
        ends = [*(each.offset for each in self.instructions[1:]), len(self.code.co_code)]
        for each, end in zip(self.instructions, ends):
            self.line = lines.get(each.offset) or self.line
            if each.is_jump_target:
                self.take(len(self.stack))
            effect += dis.stack_effect(each.opcode, each.arg)
            if each.opname not in _PREFIXES:
                self.span = range(self.span.stop, end)
                self.execute(each, effect)
                effect = 0
        if "AttributeError" in self.code.co_names:
            self.found.probed.update(self.code.co_names)
        if {"format", "format_map"}.intersection(self.code.co_names):  # as in "{0.beta}"
            texts = [each for each in self.code.co_consts if isinstance(each, str)]
            self.found.names.update(name for text in texts for name in re.findall(r"\.(\w+)", text))
        return self.found

    def execute(self, each: dis.Instruction, effect: int) -> None:
        name, stack = each.opname, self.stack
        if variables := _variables(each):
            if name == "LOAD_GLOBAL" and effect == 2:
                stack.append(_NULL)
            self.take(name.startswith("LOAD_FROM_DICT"))
            for verb, variable in variables:
                self.variable(verb, Path(variable, each.opcode in dis.hasname))
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(_Constant(each.argval))
        elif name == "PUSH_NULL":
            stack.append(_NULL)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [self.step(self.pop(1)[0], "attribute", _Constant(each.argval)), *[_NULL] * effect]
        elif name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name, each.argrepr) == ("BINARY_OP", "[]"):
            self.take(-effect - 1)  # a slice's end
            holder, key = self.pop(2)
            self.use(key if name == "BINARY_SLICE" else None)
            stack.append(self.step(holder, "item", None if name == "BINARY_SLICE" else key))
        elif name == "STORE_ATTR":
            value, holder = self.pop(2)
            self.store(holder.then("attribute", each.argval) if isinstance(holder, Path) else holder, value)
        elif name in ("STORE_SUBSCR", "STORE_SLICE"):
            if name == "STORE_SLICE":
                stack.append(self.take(2))
            value, holder, key = self.pop(3)
            self.store(self.step(holder, "item", key), value)
        elif name.startswith(("BINARY_", "INPLACE_")):
            left, right = self.pop(2)
            self.use(right)
            stack.append(_Updated(left) if isinstance(left, Path) and _is_in_place(each) else self.use(left))
        elif name.startswith("CALL") and "INTRINSIC" not in name:
            stack.append(self.call(*(slot for slot in self.pop(1 - effect) if slot is not _NULL)))
        elif name == "IS_OP":
            stack.append(self.take(2, Access.IDENTITY))
        elif each.opcode in _JUMPS:
            self.take(name.endswith("_NONE"), Access.IDENTITY)
            self.take(len(stack))
            self.found.jumps.append((each.offset, each.argval, name.startswith("JUMP") and "IF" not in name))
        elif not self.shuffle(name, each.arg or 0):
            self.other(each, effect)

    def other(self, each: dis.Instruction, effect: int) -> None:
        """It is taken to leave a result. If it leaves none, a further slot counts as used, which is safe."""
        if each.opname == "IMPORT_NAME":
            level = self.stack[-2].value if self.stack[:-1] and isinstance(self.stack[-2], _Constant) else 0
            self.found.imports.append((each.argval, level))
        elif each.opname == "MATCH_CLASS":
            self.found.names.add(ANY_NAME)
        elif each.opcode in dis.hasname:
            self.found.names.add(each.argval)
        self.take(max(1 - effect, 1))
        self.stack += [None] * max(1 + effect, 1)

    def shuffle(self, name: str, depth: int) -> bool:
        """The instructions that only copy or move slots, as in `totals[key] += 1`."""
        order = {
            "COPY": [*range(depth), 0], "SWAP": [depth - 1, *range(1, depth - 1), 0], "DUP_TOP": [0, 0],
            "DUP_TOP_TWO": [0, 1, 0, 1], "ROT_TWO": [1, 0], "ROT_THREE": [2, 0, 1],
        }.get(name)  # fmt: skip
        if order:
            slots = self.pop(max(order) + 1)
            self.stack += [slots[place] for place in order]
        elif name.startswith("ROT_"):
            self.take(len(self.stack))
        return bool(order) or name.startswith("ROT_")

    def variable(self, verb: str, path: Path) -> None:
        is_outer = path.is_global or path.root in self.code.co_freevars
        if verb == "STORE":
            self.store(path if is_outer else None, *self.pop(1))
        elif verb == "LOAD" and (is_outer or path.root in parameters(self.code)):
            self.stack.append(path if is_outer or path.root not in self.assigned else self.use(path))
        elif verb == "LOAD":
            self.stack.append(None)

    def step(self, holder: Any, kind: str, key: Any) -> Path | None:
        self.use(key)
        if isinstance(key, _Constant):
            key = key.value if type(key.value) in (int, str) else UNKNOWN
        elif not isinstance(key, Path):
            key = UNKNOWN
        if isinstance(holder, Path):
            return holder.then(kind, key)
        if kind == "attribute":
            self.found.names.add(key if isinstance(key, str) else ANY_NAME)
        return self.use(holder)

    def call(self, callee: Any = None, *arguments: Any) -> Path | None:
        is_builtin = isinstance(callee, Path) and callee.is_global and not callee.steps and self.has_builtins
        builtin = callee.root if is_builtin else ""
        if builtin == "len" and len(arguments) == 1:
            return self.step(arguments[0], "len", None)
        if builtin in ("getattr", "hasattr") and len(arguments) > 1:
            self.found.probed.update(key.value for key in arguments[1:2] if isinstance(key, _Constant))
            result, rest = self.step(arguments[0], "attribute", arguments[1]), arguments[2:]
        elif isinstance(callee, Path) and callee.steps[-1:] == (Lookup("attribute", "get"),) and arguments:
            result, rest = self.step(callee._replace(steps=callee.steps[:-1]), "get", arguments[0]), arguments[1:]
        else:
            result, rest = self.use(callee, Access.CALL), arguments
        for argument in rest:
            self.use(argument)
        return self.use(result, Access.IDENTITY) if builtin == "hasattr" else result

    def store(self, target: Any, value: Any) -> None:
        is_tally = isinstance(value, _Updated) and value.path == target
        if not is_tally:
            self.use(value)
        self.use(target, Access.TALLY if is_tally else Access.STORE)

    def pop(self, count: int) -> list[Any]:
        """Deepest first. Those from before a jump are no longer known."""
        return [self.stack.pop() if self.stack else None for _ in range(count)][::-1]

    def take(self, count: int, access: Access = Access.VALUE) -> Any:
        for slot in self.pop(count):
            self.use(slot, access)

    def use(self, slot: Any, access: Access = Access.VALUE) -> Any:
        """Gives None, the slot of what comes of the use."""
        if isinstance(slot, _Updated):
            slot, access = slot.path, Access.VALUE
        if isinstance(slot, Path):
            self.found.uses.append(Use(slot, access, self.span, self.line))


def _is_in_place(each: dis.Instruction) -> bool:
    return each.opname.startswith("INPLACE_") or each.argrepr.endswith("=")


def _variables(each: dis.Instruction) -> list[tuple[str, str]]:
    """What it does to which variables. Some instructions are two in one, as STORE_FAST_LOAD_FAST is."""
    words = each.opname.split("_")
    verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
    if {"FAST", "DEREF", "CLASSDEREF", "GLOBAL", "GLOBALS", "NAME"}.isdisjoint(words):
        return []
    return list(zip(verbs, each.argval if isinstance(each.argval, tuple) else [each.argval]))
