"""Hypothesis writes short programs that mix calls at several shapes with changes of outside state."""

import contextlib
import types
import warnings

import numpy as np
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from strategies import seeded

import fastops as fo
import fastops.functional as F

OUTSIDE = """
import dataclasses

@dataclasses.dataclass
class Config:
    beta: float = 1.0
    shared = 1.0

    @property
    def doubled(self):
        return 2 * self.beta

def helper(x, box=[1.0]):
    return x * box[0]

def closure(beta):
    return lambda: beta

beta, options, items, config, get = 1.0, {"beta": 1.0}, [1.0, 1.0], Config(), closure(1.0)
vector, scalar, matrix = np.ones(3), np.array(1.0), np.eye(3)
"""
READS = [
    "beta", "options['beta']", "sum(options.values())", "items[-1]", "len(items)", "config.beta", "config.doubled",
    "config.shared", "get()", "helper(1.0)", "other.beta", "vector", "vector[::-1]", "vector.max()", "scalar",
    "matrix[0]", "matrix.sum(0)", "self.gain", "self.gains[0]", "self.mask",
]  # fmt: skip
CHANGES = [
    "beta = {}", "options['beta'] = {}", "options['more'] = {}", "items[-1] = {}", "items.append({})",
    "config.beta = {}", "config = Config({})", "Config.shared = {}", "get.__closure__[0].cell_contents = {}",
    "helper.__defaults__[0][0] = {}", "other.beta = {}", "vector[0] = {}", "vector = vector * {}", "scalar[...] = {}",
    "matrix[0, 1] = {}", "model.gain = {}", "model.gains[0] = {}", "model.mask[1] = {}",
]  # fmt: skip
NAMES, VALUES = st.sampled_from("abc"), st.sampled_from([0.5, 1.0, 2.0, -1.5])
OPERANDS = st.one_of(NAMES, st.sampled_from(READS))
STATEMENTS = st.one_of(
    st.builds("{} = {} {} {}".format, NAMES, NAMES, st.sampled_from("+-*"), OPERANDS),
    st.builds("{} {}= {}".format, NAMES, st.sampled_from("+-*"), OPERANDS),
    st.builds("{} = {}{}".format, NAMES, NAMES, st.sampled_from(["", "[::-1]", ".T.T", ".copy()", " @ matrix"])),
    st.builds("{} = {}({})".format, NAMES, st.sampled_from(["helper", "np.tanh", "F.relu", "self.fc"]), NAMES),
    st.builds("for each in [{}, {}]: each *= {}".format, NAMES, NAMES, OPERANDS),
    st.builds(
        "left, right = {}[:, :1], {}[:, 1:]; left += 1; c = np.concatenate([left, right], 1)".format, NAMES, NAMES
    ),
    st.builds("if np.sum({}) > 1.2: {} = -{}".format, st.sampled_from(READS[:-1]), NAMES, NAMES),
)
EVENTS = st.one_of(st.integers(1, 3), st.builds(str.format, st.sampled_from(CHANGES), VALUES))


@seeded
@given(st.lists(STATEMENTS, min_size=1, max_size=6), st.lists(NAMES, min_size=1, max_size=3), st.lists(EVENTS))
def test_a_traced_call_equals_the_eager_one_or_raises(statements, results, events):
    scope = dict(np=np, F=F, other=types.ModuleType("other"), __name__=__name__)
    body = ["a, b, c = x, x * 2, x - 1", *statements, f"return {' + '.join(results)}"]
    exec(OUTSIDE + "def forward(self, x):\n    " + "\n    ".join(body), scope)
    scope["model"] = model = type("Program", (fo.Module,), {"forward": scope["forward"]})(dtype=np.float64)
    scope["other"].beta, model.gain, model.gains, model.fc = 1.0, 1.0, [1.0], fo.FC(3, 3)
    model.register_buffer("mask", np.ones(3))
    step = fo.train_step(lambda x: ((y := model(x)).sum() + model.fc.bias.sum(), y), fo.SGD(model.parameters(), 0.0))
    has_in_place = any(operator in statement for statement in statements for operator in ("+=", "-=", "*="))
    for event in [2, *events, 1, 2, 3]:
        if isinstance(event, str):
            exec(event, scope)
            continue
        x = np.linspace(-1, 1, 3 * event).reshape(event, 3)
        with fo.eager():
            expected = model(x)
        for run in model, lambda x: step(x)[1]:
            with warnings.catch_warnings(), contextlib.suppress(Refused):
                warnings.simplefilter("ignore", fo.PerformanceWarning)
                assert_close(refusing_in_place(run, x) if has_in_place else run(x), expected, slack=100, scale=1)


class Refused(Exception):
    pass


def refusing_in_place(run, x):
    try:
        return run(x)
    except TypeError as error:
        assert "changes an array in place" in str(error)
        raise Refused from None
