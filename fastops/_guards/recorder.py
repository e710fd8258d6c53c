"""Watches users' code while it is traced. As each function starts, its paths are followed into the outside state."""

from __future__ import annotations

import gc
import linecache
import sys
import weakref
from collections.abc import Callable
from importlib.util import resolve_name
from types import BuiltinFunctionType, CodeType, FrameType, TracebackType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastops._core import native
from fastops._core.native import ABSENT, Attention
from fastops._guards import bytecode, kinds
from fastops._guards.bytecode import ANY_NAME, APPENDING, UNKNOWN, Access, Lookup, Path, Use
from fastops._guards.state import Origin, State, owner_of

Result = TypeVar("Result")
LAYOUT_LOOKUPS = {Lookup("len"), *(Lookup("attribute", name) for name in ("dtype", "ndim", "shape", "size"))}
_ATTENTION: dict[Any, Attention] = {}  # by module


class Outside:
    """What one trace has read. Its guards hold while running the Python again would give the same graph."""

    def __init__(self, state: State) -> None:
        self.guards = native.Guards(state.guards)
        self._names = {id(guard): name for guard, name in state.guards.items()}
        # A layer owns the plan that owns these guards, which must not keep its parts alive in a cycle.
        layers = filter(kinds.is_layer, state.known.values())
        self._layers = [weakref.ref(layer, self.guards.clear) for layer in layers]
        self.unwatchable: str | None = None
        if state.unwatchable:
            self.give_up(state.unwatchable)

    def give_up(self, culprit: str) -> None:
        """The plan is right for the call that it was traced in, and for no other."""
        self.unwatchable = culprit
        self.guards.clear()

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        guard = self.guards.failed()
        return None if guard is None else self._names[id(guard)]


class _Loan(NamedTuple):
    """An outside array, or a view of it, that one instruction takes once. Its contents need no guard if that hands it
    to the trace, which reads it in every run, or to a watched function, whose own uses then count."""

    array: np.ndarray
    span: range
    origin: Origin


class Recorder(native.Watcher):
    def __init__(self) -> None:
        super().__init__(_ATTENTION)
        self._state, self._is_running = State(), False
        self.is_on = True
        self.has_lent = False  # an outside array, for the graph to read in place
        self._loans: dict[int, _Loan] = {}  # those that are still open, by id
        self._loans_of: dict[int, list[_Loan]] = {}  # by the id of each watched frame
        self._held: dict[native.Guard, Origin] = {}  # the checksums of the arrays that the graph reads in place
        self._nested: set[int] = set()  # the code of the functions that the traced code can make
        self._imports: list[tuple[str, Origin]] = []
        self._followed: set[tuple[str, ...]] = set()  # the names along each path
        self._assigned: set[str] = set()
        self._draw: Origin | None = None

    def watch(self, function: Callable[[], Result], callee: Any, *also_called: Any) -> Result:
        """Runs a function that calls `callee`: a Module, the class of one that was made in the trace, or a loss."""
        if not self.is_on:
            return function()
        kind = callee if isinstance(callee, type) else type(callee)
        self._state.origin = Origin(kind.__name__)  # in a variable, the state would make a cycle with this frame
        self._state.class_attribute(kind, "forward")
        self._call(self._state.know(callee))
        self._state.escape(*also_called)
        if self._is_running:
            return function()
        self._is_running = True
        try:
            result, saw_all = self.run(function)
        finally:
            self._is_running = False
        if not saw_all:
            self._state.give_up("what it reads under this debugger or profiler")
        return result

    def trust(self, arrays: frozenset[int]) -> None:
        """The arrays with these ids never change."""
        self._state.unchanging |= arrays

    def is_outside(self, thing: Any) -> bool:
        return self._state.is_outside(thing)

    def read_whole(self, thing: Any) -> None:
        """Guards all attributes of an object, which our own code reads."""
        if self._is_running and self._state.is_outside(thing):
            self._state.escape_whole(thing)

    def may_hold(self, array: np.ndarray) -> bool:
        """Whether the graph may read an array in place, which the running line is handing to the trace."""
        if not self._is_running:
            return False
        state, frame = self._state, self._watched_frame(sys._getframe())
        if id(owner_of(array)) in state.compared_owners or not self._settle(frame, array):
            return False
        self._held.setdefault(state.note(native.ChecksumGuard, array), Origin("an array", frame, frame.f_lineno))
        self.has_lent = True
        return True

    def finish(self) -> Outside:
        """Raises TypeError for what no plan could follow."""
        state = self._state
        for name, state.origin in self._imports:
            state.escape(sys.modules.get(name), sys.modules.get(name.partition(".")[0]))
        for names in self._followed:  # a path may have led elsewhere by the time that the code took it
            moved = [place for place, name in enumerate(names) if name in self._assigned]
            state.read_names(names[moved[0] + 1 :] if moved else ())
        for array, _, state.origin in self._loans.values():
            state.compare(array)
        for generator, before, origin in state.generators.values():
            if kinds.generator_state(generator) != before:
                self._draw = self._draw or origin
        if self._draw:
            raise _refusal(
                self._draw,
                "traced code cannot draw random numbers from Python or NumPy, since a plan would repeat them. "
                "Use F.randn_like or F.rand_like, or draw them outside and pass them in",
            )
        for checksum, origin in self._held.items():
            may_be_written = state.unwatchable or id(owner_of(checksum.holder)) in state.compared_owners
            if may_be_written and checksum.fetch() != checksum.expected:
                raise _refusal(origin, "traced code changes an array after this line has used it; pass a copy of it")
        return Outside(state)

    def close(self) -> None:
        """Lets go of the frames, which refer back to the trace."""
        self._state, self._draw = State(), None
        self._loans, self._loans_of, self._held, self._imports = {}, {}, {}, []

    # What native.Watcher calls.

    def attention_for(self, frame: FrameType) -> Attention:
        module = frame.f_globals.get("__name__")
        return _ATTENTION.setdefault(module, kinds.attention_for(module, frame.f_code))

    def entered(self, frame: FrameType) -> Attention:
        code, state = frame.f_code, self._state
        if state.unwatchable and kinds.is_installed(code):  # no guard is needed now, and a package has thousands
            return Attention.BUILTINS
        variables = dict(frame.f_locals)
        arguments: list[Any] = [variables.get(name) for name in bytecode.parameters(code)]
        if _is_incidental(code, arguments):
            return Attention.MUTED
        analysis = bytecode.analyse(code, frame.f_globals.keys().isdisjoint(bytecode.UNDERSTOOD_BUILTINS))
        state.origin = _origin(frame, code.co_name, code.co_firstlineno)
        is_known = state.enter(code) or id(code) in self._nested or kinds.is_standard(code)
        if not is_known and set(code.co_freevars) - {"__class__"}:
            state.give_up(f"the closure of {code.co_name}")
        self._nested.update(id(each) for each in code.co_consts if isinstance(each, CodeType))
        self._loans_of[id(frame)] = []
        for argument in arguments:
            if issubclass(type(argument), np.ndarray) and frame.f_back:
                self._settle(frame.f_back, argument)
        if "__class__" in code.co_freevars and arguments and state.is_outside(arguments[0]):  # for super()
            state.escape(arguments[0])
        state.read_names(analysis.names, analysis.probed)
        for name, level in analysis.imports:
            package = frame.f_globals.get("__package__")
            self._imports.append((resolve_name("." * level + name, package) if package else name, state.origin))
        for use in analysis.uses:
            state.origin = _origin(frame, str(use.path), use.line)
            self._use(frame, variables, use, analysis)
        return Attention.WATCHED

    def called_builtin(self, frame: FrameType, builtin: Any) -> None:
        if type(builtin) is BuiltinFunctionType and kinds.is_impure(builtin):
            frame = self._watched_frame(frame)
            self._state.origin = origin = _origin(frame, f"{builtin.__name__}()", frame.f_lineno)
            self._state.give_up()
            if builtin.__name__ == "urandom":  # as a generator without a seed calls it
                self._draw = self._draw or origin

    # Following paths.

    def _use(self, frame: FrameType, variables: dict[str, Any], use: Use, analysis: bytecode.Analysis) -> None:
        state, (path, access, span, _) = self._state, use
        names = path.root, *(step.key for step in path.steps if isinstance(step.key, str))
        appends = access is Access.CALL and bool(path.steps) and names[-1] in APPENDING
        writes = appends or access in (Access.STORE, Access.TALLY)
        if writes:
            self._assigned.update(names[-2:] if appends else names[-1:])
        else:
            self._followed.add(names)
        if writes and not path.steps:
            if access is Access.TALLY:
                self._tally(self._variable(frame, variables, path))
            return
        way = path._replace(steps=path.steps[:-1]) if writes else path
        value, rest = self._follow(frame, variables, way)
        if value is UNKNOWN:
            state.read_names(_attribute_names(rest if access is Access.STORE else rest + path.steps[len(way.steps) :]))
        elif writes:
            self._write(value, path.steps[-1], access, self._key(frame, variables, path.steps[-1]))
        elif type(value) is np.ndarray and id(value) not in state.unchanging:
            state.require(state.note(native.LayoutGuard, value))
            step = next((each for each in rest if each.kind != "item" and each.key != "T"), None)
            if step is None and access is Access.VALUE and not analysis.may_repeat(use):
                state.note_contents(value)
                loan = _Loan(value, span, state.origin)
                self._loans[id(loan)] = loan
                self._loans_of[id(frame)].append(loan)
            elif step not in LAYOUT_LOOKUPS and (rest or access is not Access.IDENTITY):
                state.escape(value)
        elif access is Access.CALL:
            self._call(value)
        elif access is Access.VALUE:
            state.escape(value)

    def _follow(self, frame: FrameType, variables: dict[str, Any], path: Path) -> tuple[Any, tuple[Lookup, ...]]:
        """The value at its end, or else an array or UNKNOWN on the way; and the steps that are left."""
        state, value = self._state, UNKNOWN
        if guards := self._variable(frame, variables, path):
            for guard in guards:
                state.require(guard)
            value = state.know(guards[-1].fetch())
        elif type(given := variables.get(path.root, UNKNOWN)) in kinds.CONSTANTS or state.is_outside(given):
            value = given
        for place, step in enumerate(path.steps):
            if value is UNKNOWN or value is ABSENT or type(value) in (np.ndarray, *kinds.CONSTANTS):
                return value if type(value) is np.ndarray else UNKNOWN, path.steps[place:]
            key = self._key(frame, variables, step)
            value = state.attribute(value, key) if step.kind == "attribute" else state.item(value, key, step.kind)
        return UNKNOWN if value is ABSENT else value, ()

    def _key(self, frame: FrameType, variables: dict[str, Any], step: Lookup) -> Any:
        if not isinstance(step.key, Path):
            return step.key
        key, _ = self._follow(frame, variables, step.key)
        return key if type(key) in (int, str) else UNKNOWN

    def _variable(self, frame: FrameType, variables: dict[str, Any], path: Path) -> list[native.Guard]:
        """The guards on a global or a closure's variable, not yet required. The last one has its value."""
        state, name, guards = self._state, path.root, []
        if not path.is_global:
            cells = state.cells.get(name, ()) if name in frame.f_code.co_freevars else ()
            guards = [state.note(native.CellGuard, cell) for cell in cells]
            return [guard for guard in guards if guard.fetch() is variables.get(name, ABSENT)]
        for scope in frame.f_globals, getattr(frame.f_globals, "outer", None), frame.f_builtins:
            if scope is not None and not (guards and guards[-1].fetch() is not ABSENT):
                guards.append(state.note(native.ItemGuard, scope, name))
        return guards

    def _call(self, callee: Any) -> None:
        if type(callee) is BuiltinFunctionType and kinds.is_impure(callee):
            return  # that counts only if it runs
        if not (kinds.is_layer(callee) and kinds.is_fixed(native.class_attribute(type(callee), "__call__"))):
            self._state.escape(callee)

    def _write(self, holder: Any, step: Lookup, access: Access, key: Any) -> None:
        """A write reads nothing, so a log or a count of traces ends no plan. If other code reads what was written,
        its guard has the value from before the trace, and fails."""
        state, own = self._state, native.instance_dict(holder)
        is_plain = type(holder).__module__ in ("builtins", "collections") and isinstance(holder, kinds.COLLECTIONS)
        if is_plain and (access is Access.CALL or step.kind == "item"):
            state.note(native.ContentsGuard, holder), state.note(native.CallGuard, holder, len)
            if access is Access.TALLY and isinstance(holder, dict) and key is not UNKNOWN:
                self._tally([state.note(native.ItemGuard, holder, key)])
            elif access is Access.TALLY and not all(type(each) in kinds.CONSTANTS for each in holder):
                state.escape(holder)
        elif access is Access.TALLY and step.kind == "attribute" and own is not None and key in own:
            is_class = isinstance(holder, type)
            self._tally(
                [state.note(native.ClassGuard, holder, key) if is_class else state.note(native.ItemGuard, own, key)]
            )
        elif access is not Access.STORE and step.kind == "attribute":
            state.escape(state.attribute(holder, key))
        elif step.kind == "item" or type(holder) is np.ndarray:
            state.escape(holder)

    def _tally(self, guards: list[native.Guard]) -> None:
        for value in [guard.fetch() for guard in guards]:
            if type(value) is list:
                self._state.note(native.ContentsGuard, value), self._state.note(native.CallGuard, value, len)
            else:
                self._state.escape(value)

    def _watched_frame(self, frame: FrameType) -> FrameType:
        while frame.f_back and _ATTENTION.get(frame.f_globals.get("__name__")) != Attention.WATCHED:
            frame = frame.f_back
        return frame

    def _settle(self, frame: FrameType, array: np.ndarray) -> bool:
        """Closes the loans of an array's memory to the instruction that the frame is at."""
        loans = [loan for loan in self._loans_of.get(id(frame), ()) if frame.f_lasti in loan.span]
        loans = [loan for loan in loans if owner_of(loan.array) is owner_of(array)]
        for loan in loans:
            self._loans.pop(id(loan), None)
        return bool(loans)


def _is_incidental(code: CodeType, arguments: list[Any]) -> bool:
    """Printing, and what the garbage collector may start at any time."""
    if code.co_name == "__del__" or any(getattr(each, "__code__", None) is code for each in gc.callbacks):
        return True
    return code.co_name in ("write", "flush") and bool(arguments) and kinds.is_output(arguments[0])


def _origin(frame: FrameType, text: str, line: int) -> Origin:
    """In the standard library, it is the user's line that counts."""
    while frame.f_back and kinds.is_standard(frame.f_code):
        text, frame = f"what {frame.f_code.co_name}() reads", frame.f_back
        line = frame.f_lineno
    return Origin(text, frame, line)


def _attribute_names(steps: tuple[Lookup, ...]) -> list[str]:
    keys = ["get" if step.kind == "get" else step.key for step in steps if step.kind in ("attribute", "get")]
    return [key if isinstance(key, str) else ANY_NAME for key in keys]


def quote(frame: FrameType, line: int) -> str:
    source = linecache.getline(frame.f_code.co_filename, line, frame.f_globals).strip()
    return f"{frame.f_code.co_filename}, line {line}" + (f" (`{source}`)" if source else "")


def _refusal(origin: Origin, message: str) -> TypeError:
    """It is raised after the user's function has returned, so that frame is put back into the traceback."""
    if origin.frame is None:
        return TypeError(message)
    error = TypeError(f"{quote(origin.frame, origin.line)}: {message}")
    return error.with_traceback(TracebackType(None, origin.frame, -1, origin.line))
