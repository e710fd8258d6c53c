"""A traced call gives what its Python would give now, by whichever way that reaches a value."""

import collections
import contextlib
import contextvars
import cProfile
import dataclasses
import functools
import itertools
import logging
import operator
import os
import random
import secrets
import sys
import threading
import time
import traceback
import tracemalloc
import types
import warnings
import weakref

import numpy as np
import pytest
import settings_elsewhere
from helpers import Formula, assert_close, assert_same_state, kernels_of, needs

import fastops as fo
import fastops.functional as F
from fastops._guards import state as guarded

X = np.linspace(1, 2, 12).reshape(4, 3)
BETA = 1.0
WAYS = {}


def way(make):
    """`make()` gives a function of x that reads a factor of 1, and one that sets the factor."""
    WAYS[make.__name__] = make
    return make


def setter(thing, name="beta"):
    return functools.partial(setattr, thing, name)


def item_setter(thing, key):
    return functools.partial(operator.setitem, thing, key)


class Plain:
    def __init__(self):
        self.beta = 1.0

    def scaled(self, x):
        return x * self.beta


class Slotted:
    __slots__ = ("beta",)


@dataclasses.dataclass
class Config:
    beta: float = 1.0


class Dynamic:
    def __init__(self):
        self.values = {"beta": 1.0}

    def __getattr__(self, name):
        if name != "beta":
            raise AttributeError(name)
        return self.values[name]

    def __getitem__(self, key):
        return self.values[key]

    def __call__(self, x):
        return x * self.values["beta"]

    def __float__(self):
        return self.values["beta"]

    @property
    def doubled(self):
        return 2 * self.values["beta"]


class Intercepting(Plain):
    def __getattribute__(self, name):
        return object.__getattribute__(self, name)


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


def matched(c):
    match c:
        case Config(beta=beta):
            return beta


def in_a_local(c):
    alias = c
    return alias.beta


def rebinding(c, other=None):
    c = c or other
    return c.beta


def generated(c):
    yield c.beta


OF_OBJECTS = {
    "attribute": lambda c: c.beta,
    "getattr": lambda c: getattr(c, "beta", 7),
    "computed name": lambda c: getattr(c, "".join(["be", "ta"])),
    "attrgetter": lambda c: operator.attrgetter("beta")(c),
    "local": in_a_local,
    "rebound": rebinding,
    "generator": lambda c: next(generated(c)),
    "comprehension": lambda c: [each.beta for each in [c]][0],
    "conditional": lambda c: (c if X.size else None).beta,
    "format": lambda c: float("{0.beta}".format(c)),  # noqa: UP030, UP032
}
OF_CONFIGS = {
    "vars": lambda c: vars(c)["beta"],
    "dict": lambda c: c.__dict__["beta"],
    "asdict": lambda c: dataclasses.asdict(c)["beta"],
    "replace": lambda c: dataclasses.replace(c).beta,
    "copy": lambda c: __import__("copy").copy(c).beta,
    "match": matched,
}
OF_DICTS = {
    "item": lambda d: d["beta"],
    "get": lambda d: d.get("beta", 7),
    "key": lambda d, key="beta": d[key],
    "values": lambda d: sum(d.values()),
    "keywords": lambda d: (lambda beta: beta)(**d),
    "loop": lambda d: [d[key] for key in d][0],
}
OF_SEQUENCES = {
    "first": lambda s: s[0],
    "last": lambda s: s[-1],
    "sum": lambda s: sum(s),
    "array": lambda s: np.asarray(s),
    "starred": lambda s: max(0, *s),
}
OF_ARRAYS = {
    "itself": lambda a: a,
    "slice": lambda a: a[:1],
    "mean": lambda a: a.mean(),
    "function": lambda a: np.abs(a),
    "arithmetic": lambda a: a + 0,
    "chosen": lambda a: a[[0]],
    "F": lambda a: F.relu(a),
}


def slotted():
    thing = Slotted()
    thing.beta = 1.0
    return thing


def local():
    thing = threading.local()
    thing.beta = 1.0
    return thing


def a_module():
    module = types.ModuleType("settings")
    module.beta = 1.0
    return module


def a_function():
    def function():
        pass

    function.beta = 1.0
    return function


def add_ways(readers, makers, make_setter):
    for (how, read), (what, make) in itertools.product(readers.items(), makers.items()):

        def both(read=read, make=make):
            thing = make()
            return lambda x: x * read(thing), make_setter(thing)

        WAYS[f"{how} of {what}"] = both


OBJECTS = {
    "plain": Plain, "slots": slotted, "dataclass": Config, "namespace": lambda: types.SimpleNamespace(beta=1.0),
    "class": lambda: type("Settings", (), {"beta": 1.0}), "module": a_module, "function": a_function, "local": local,
    "inherited": lambda: type("Settings", (), {"beta": 1.0})(), "layer": lambda: Formula(None, beta=1.0),
    "intercepting": Intercepting,
}  # fmt: skip
add_ways(OF_OBJECTS, OBJECTS, setter)
add_ways(OF_CONFIGS, {"dataclass": Config}, setter)
add_ways(
    OF_DICTS,
    {
        kind.__name__: lambda kind=kind: kind({"beta": 1.0})
        for kind in (dict, collections.OrderedDict, collections.UserDict, collections.ChainMap, collections.Counter)
    },
    lambda d: item_setter(d, "beta"),
)
add_ways(
    OF_SEQUENCES,
    {"list": lambda: [1.0], "deque": lambda: collections.deque([1.0]), "array": lambda: np.ones(1)},
    lambda s: item_setter(s, 0),
)
add_ways(
    OF_ARRAYS,
    {
        "float64": lambda: np.ones(3),
        "float32": lambda: np.ones(3, np.float32),
        "uint8": lambda: np.ones(3, np.uint8),
        "strided": lambda: np.ones((3, 5))[::-1, 2],
        "masked": lambda: np.ma.array(np.ones(3)),
    },
    lambda a: item_setter(a, ...),
)
add_ways(
    {"getattr": lambda c: c.beta, "item": lambda c: c["beta"], "float": float, "property": lambda c: c.doubled / 2},
    {"dynamic": Dynamic},
    lambda c: item_setter(c.values, "beta"),
)


@way
def a_global():
    globals()["BETA"] = 1.0
    return lambda x: x * BETA, item_setter(globals(), "BETA")


@way
def globals_by_name():
    return lambda x: x * globals()["BETA"], a_global()[1]


@way
def evaluated():
    return lambda x: x * eval("BETA"), a_global()[1]


@way
def a_closure():
    beta = 1.0

    def change(value):
        nonlocal beta
        beta = value

    return lambda x: (lambda: x * beta)(), change


@way
def a_helper_in_another_module():
    settings_elsewhere.beta = 1.0
    return lambda x: settings_elsewhere.scaled(x), setter(settings_elsewhere)


@way
def an_import_inside():
    def read(x):
        from settings_elsewhere import beta

        return x * beta

    return read, a_helper_in_another_module()[1]


@way
def a_bound_method():
    return (thing := Plain()).scaled, setter(thing)


@way
def a_callable_object():
    return (thing := Dynamic()), item_setter(thing.values, "beta")


@way
def a_class_behind_an_instance():
    kind = type("Settings", (type("Base", (), {"beta": 1.0}),), {})
    thing = kind()
    return lambda x: x * thing.beta, setter(kind.__base__)


@way
def a_class_that_is_instantiated():
    class Settings:
        beta = 1.0

        def scaled(self, x):
            return x * self.beta

    return lambda x: Settings().scaled(x), setter(Settings)


@way
def a_classmethod_and_super():
    class Base:
        beta = 1.0

        @classmethod
        def factor(cls):
            return cls.beta

    class Child(Base):
        @classmethod
        def factor(cls):
            return super().factor()

    return lambda x: x * Child().factor(), setter(Base)


@way
def a_replaced_method():
    kind = type("Settings", (), {"factor": lambda self: 1.0})
    thing = kind()
    return lambda x: x * thing.factor(), lambda value: setattr(kind, "factor", lambda self: value)


@way
def a_replaced_dict():
    thing = Plain()
    return lambda x: x * thing.beta, lambda value: setattr(thing, "__dict__", {"beta": value})


@way
def a_default():
    def read(x, beta=1.0):
        return x * beta

    return read, lambda value: setattr(read, "__defaults__", (value,))


@way
def a_mutable_default():
    box = [1.0]
    return lambda x, box=box: x * box[0], item_setter(box, 0)


@way
def a_keyword_default():
    def read(x, *, beta=1.0):
        return x * beta

    return read, item_setter(read.__kwdefaults__, "beta")


@way
def a_partial():
    read = functools.partial(lambda x, beta: x * beta, beta=1.0)
    return read, item_setter(read.keywords, "beta")


@way
def a_decorated_function():
    read, change = a_closure()
    return np.errstate(all="ignore")(read), change


@way
def a_context_manager():
    thing = Plain()

    @contextlib.contextmanager
    def factor():
        yield thing.beta

    def read(x):
        with factor() as beta:
            return x * beta

    return read, setter(thing)


@way
def a_cached_object():
    settings = functools.lru_cache(Plain)
    return lambda x: x * settings().beta, lambda value: setattr(settings(), "beta", value)


@way
def nested_containers():
    thing = {"a": [(Config(),)]}
    return lambda x: x * thing["a"][0][0].beta, setter(thing["a"][0][0])


@way
def a_list_that_grows():
    items = [0]
    return lambda x: x * len(items), lambda value: operator.setitem(items, slice(None), [0] * int(value))


@way
def a_set():
    flags = {1.0}
    return lambda x: x * min(flags), lambda value: (flags.clear(), flags.add(value))


@way
def a_key_that_appears():
    options = {}
    return lambda x: x * options.get("beta", 1.0), item_setter(options, "beta")


@way
def an_attribute_that_appears():
    things = [types.SimpleNamespace()]
    return lambda x: x * [getattr(each, "beta", 1.0) for each in things][0], setter(things[0])


@way
def a_dict_with_attributes():
    thing = AttributeDict(beta=1.0)
    return lambda x: x * thing.beta, item_setter(thing, "beta")


@way
def an_array_without_axes():
    beta = np.array(1.0)
    return lambda x: x * beta, item_setter(beta, ...)


@way
def an_array_that_is_also_summed():
    w = np.ones(3)
    return lambda x: x * w * w.mean() / w, item_setter(w, ...)


@way
def an_array_that_one_line_reads_in_two_ways():
    w = np.ones(3)

    def times(a):
        return a * w

    return lambda x: times(x) * times(np.ones(3)) / w, item_setter(w, ...)


@way
def an_array_in_a_loop():
    w = np.ones(3)

    def read(x):
        results = []
        for each in np.ones(3), x:
            results.append(each * w)
        return results[0] * results[1] / w

    return read, item_setter(w, ...)


@way
def a_bytearray():
    memory = bytearray([1])
    return lambda x: x * memory[0], lambda value: operator.setitem(memory, 0, int(value))


@way
def the_environment():
    os.environ["FASTOPS_TEST_BETA"] = "1"
    return lambda x: x * float(os.getenv("FASTOPS_TEST_BETA")), lambda v: os.environ.update(FASTOPS_TEST_BETA=str(v))


@way
def a_context_variable():
    beta = contextvars.ContextVar("beta", default=1.0)
    return lambda x: x * beta.get(), beta.set


@way
def a_weak_reference():
    reference = weakref.ref(thing := Plain())
    return lambda x: x * reference().beta, setter(thing)


@way
def an_optimizers_rate():
    optimizer = fo.SGD([fo.Parameter(1.0)], 1.0)
    return lambda x: x * optimizer.lr, setter(optimizer, "lr")


@way
def a_childs_settings():
    model = fo.Sequential(Formula(None, config=Config()))
    return lambda x: x * model[0].config.beta, setter(model[0].config)


@way
def a_current_object_that_the_code_sets():
    holder, first, second = types.SimpleNamespace(), Config(), Config()
    holder.current = second

    def use(config):
        holder.current = config

    def read(x):
        use(first)
        y = x * holder.current.beta
        use(second)
        return y

    return read, setter(first)


def as_step(read):
    weight = fo.Parameter(np.ones(()))
    step = fo.train_step(lambda x: (weight * 1, read(x)), fo.SGD([weight], 0.0))
    return lambda x: step(x)[1]


FRONT_ENDS = {
    "Module": lambda read: Formula(read, np.float64),
    "step": as_step,
    "predictor": lambda read: fo.freeze(fo.Sequential(Formula(lambda x: read(x), np.float64))),
}


@pytest.mark.filterwarnings("ignore::fastops.PerformanceWarning")
@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("name", WAYS)
def test_a_change_shows_in_the_next_call_at_every_shape(name, front_end):
    read, change = WAYS[name]()
    run = FRONT_ENDS[front_end](read)
    for beta, rows in (1, [4, 4, 4, 2]), (3.0, [4, 3, 2]), (2.0, [2, 4]), (3.0, [4]):
        if beta != 1:
            change(beta)
        for count in rows:
            assert_close(run(X[:count]), beta * X[:count])


def test_a_modules_own_attributes_and_class():
    class Model(fo.Module):
        shift = 0.0

        def __init__(self):
            super().__init__(dtype=np.float64)
            self.gains, self.mask, self.config = [1.0], np.ones(3), Config()

        def forward(self, x):
            return x * self.gains[0] * self.mask * self.config.beta + self.shift

    model = Model()
    assert_close(model(X), X)
    for change, expected in [
        (lambda: model.gains.insert(0, 2.0), 2 * X),
        (lambda: model.mask.fill(3), 6 * X),
        (lambda: setattr(model.config, "beta", 0.5), 3 * X),
        (lambda: setattr(Model, "shift", 1.0), 3 * X + 1),
        (lambda: vars(model).update(shift=2.0), 3 * X + 2),
        (lambda: setattr(Model, "forward", lambda self, x: -x), -X),
    ]:
        change()
        assert_close(fo.Sequential(model)(X), expected)
        assert_close(model(X), expected)


def test_a_built_in_layers_function():
    read, change = a_closure()
    layer, x = fo.TransformerEncoderLayer(4, 1, 4, dropout=0, activation=read), np.arange(8.0).reshape(2, 1, 4)
    before = layer(x)
    change(5.0)
    with fo.eager():
        expected = layer(x)
    assert_close(layer(x), expected)
    assert not np.allclose(before, expected)


@pytest.mark.filterwarnings("ignore::fastops.PerformanceWarning")
@pytest.mark.parametrize("in_place", [False, True])
def test_a_loss_trains_on_the_batch_that_its_closure_holds_now(rng, in_place):
    models, batch = [fo.FC(3, 1, dtype=np.float64) for _ in range(2)], X.copy()
    models[1].load_state_dict(models[0].state_dict())
    closed = fo.train_step(lambda: (models[0](batch) ** 2).mean(), fo.SGD(models[0].parameters(), 0.1))
    passed = fo.train_step(lambda x: (models[1](x) ** 2).mean(), fo.SGD(models[1].parameters(), 0.1))
    for _ in range(5):
        batch = batch if in_place else np.empty_like(batch)
        batch[...] = rng.normal(size=batch.shape)
        assert closed() == pytest.approx(passed(batch))


@pytest.mark.filterwarnings("ignore::fastops.PerformanceWarning")
def test_code_that_changes_what_it_reads_runs_once_for_each_call(tmp_path):
    count, items, history, lengths = 0, iter([1, 1, 2, 1, 1, 1]), [], {}

    def threshold():
        return 1 if count < 3 else 2

    def counting(x):
        nonlocal count
        count += 1
        return x * threshold()

    def logged(x):
        history.append(0)
        return x * (lambda: len(history) // 3)()

    def cached(x):
        if len(x) not in lengths:
            lengths[len(x)] = np.full(3, 2.0)
        return x * lengths[len(x)]

    for function, factors in [
        (counting, [1, 1, 2, 2]),
        (lambda x: x * next(items), [1, 1, 2, 1]),
        (logged, [0, 0, 1, 1]),
        (cached, [2, 2, 2, 2]),
    ]:
        model = Formula(function, np.float64)
        assert [model(X)[0, 0] for _ in factors] == factors
    path = tmp_path / "beta.txt"
    reading, timed = Formula(lambda x: x * np.loadtxt(path)), Formula(lambda x: x * (time.time() > deadline))
    deadline = time.time() + 0.5
    for beta in 1, 1, 2:
        path.write_text(str(beta))
        assert reading(X)[0, 0] == beta
    timed(X)
    time.sleep(0.5)
    assert timed(X).all()


def test_what_is_not_read_costs_no_trace(capsys):
    options, trainer, data, table = {"beta": 2.0, "step": 0}, Plain(), np.zeros((50, 3)), np.ones((9, 3))
    log, calls, totals, rng = [], 0, collections.Counter(), np.random.default_rng(0)

    def forward(x, noisy=False):
        nonlocal calls
        calls += 1
        totals["traces"] += 1
        log.append(x.shape)
        print("traced", file=sys.stderr)
        logging.getLogger("user").warning("traced")
        x = x + rng.normal() * time.time() if noisy else x
        return trainer.scaled(x) * options["beta"] / len(data) * data.shape[0] * F.detach(table)[:4].T.T

    model = Formula(forward, np.float64)
    for step in range(1, 4):
        options["step"], trainer.step, data[...], table[...] = step, step, step, step
        log.append(rng.normal())
        assert_close(model(X), 2 * step * X)
    assert calls == totals["traces"] == 2


def test_a_float_that_changes_in_every_call_warns_once_and_stays_right():
    trainer, weight = Plain(), fo.Parameter(np.ones(()))
    step = fo.train_step(lambda x: trainer.scaled(x).sum() * weight, fo.SGD([weight], 0.0))
    with pytest.warns(
        fo.PerformanceWarning, match=r"self\.beta \(.*test_outside_state.py, line \d+\).*argument"
    ) as caught:
        for trainer.beta in np.arange(40.0):
            assert step(X) == pytest.approx(trainer.beta * X.sum())
    assert [each.filename for each in caught] == [__file__]


def test_other_recurring_traces_warn_too():
    counted, timed, norm = (
        Formula(lambda x, step: x * len(step)),
        Formula(lambda x: x + time.time() * 0),
        fo.LayerNorm(3),
    )
    for run, culprit in [
        (lambda i: counted(X, step=str(i)), "step keeps changing.*number"),
        (lambda i: timed(X), r"time\(\) \(.*line \d+\) cannot be watched"),
        (lambda i: (setattr(norm, "eps", i + 1), norm(X)), "attribute of a LayerNorm"),
    ]:
        with pytest.warns(fo.PerformanceWarning, match=culprit) as caught:
            for i in range(30):
                run(i)
        assert len(caught) == 1


def test_a_change_in_each_epoch_and_new_shapes_do_not_warn():
    trainer = Plain()
    model = Formula(trainer.scaled)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for trainer.beta in range(20):
            for rows in [4] * 12 + [3]:
                model(X[:rows])
        for rows in range(20):
            model(np.ones(rows))


PYTHONS, NUMPYS, LEGACY = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
DRAWS = [
    lambda x: x if random.random() < 0.1 else x * 2,
    lambda x: x * (random.randint(1, 5) > 0),
    lambda x: x + 0 * PYTHONS.gauss(0, 1),
    lambda x: x + 0 * np.random.rand(),
    lambda x: x + 0 * NUMPYS.normal(),
    lambda x: x + 0 * LEGACY.normal(),
    lambda x: x + 0 * np.random.default_rng().normal(),
    lambda x: x + 0 * secrets.randbelow(5),
    lambda x: x + 0 * sum(each.random() for each in [NUMPYS]),
    lambda x, draw=NUMPYS.random: x + 0 * draw(),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_random_numbers_are_refused_whatever_comes_of_them(draw):
    model = fo.Sequential(fo.BatchNorm(3), Formula(draw))
    optimizer, before = fo.Adam(model.parameters()), model.state_dict()
    for run in model, fo.freeze(model), fo.train_step(lambda x: model(x).sum(), optimizer):
        for _ in range(3):
            with pytest.raises(TypeError, match=r"test_outside_state.py, line \d+.*F\.randn_like") as caught:
                run(X)
    assert draw.__code__ in [frame.f_code for frame, _ in traceback.walk_tb(caught.tb)]
    assert_same_state(model.state_dict(), before)
    assert not optimizer.state_dict()["state"]


def test_another_threads_draws_and_a_fixed_seed_are_no_fault():
    def forward(x):
        drawing.set()
        drawn.wait()
        return x * np.random.default_rng(0).normal()

    drawing, drawn = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (drawing.wait(), np.random.rand(), random.random(), drawn.set()))
    thread.start()
    assert_close(Formula(forward, np.float64)(X), X * np.random.default_rng(0).normal())
    thread.join()


def test_an_array_that_traced_code_uses_as_scratch():
    scratch = np.zeros(3)

    def fill(value):
        scratch[:] = value

    def before_each_use(x):
        fill(2)
        y = x * scratch
        fill(3)
        return y * scratch

    model = Formula(before_each_use, np.float64)
    for _ in range(3):
        assert_close(model(X), 6 * X)
    with pytest.raises(TypeError, match=r"line \d+.*changes an array after"):
        Formula(lambda x: (x * scratch, fill(5))[0])(X)


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_matrix_in_many_products_is_held_once(tmp_path, made_inside):
    matrix, x = np.eye(1024, dtype=np.float32), np.ones((1, 1024), np.float32)

    def forward(x):
        own = matrix * 1 if made_inside else matrix
        for _ in range(100):
            x = x @ own
        return x

    model = Formula(forward)
    tracemalloc.start()
    model.backward(model(x))
    fo.freeze(model)(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * matrix.nbytes
    for name in "model.safetensors", "model.onnx":
        if name.endswith("onnx"):
            needs("onnx")
        fo.export(tmp_path / name, model, x)
        assert (tmp_path / name).stat().st_size < 1.1 * matrix.nbytes


def test_a_large_table_is_neither_copied_nor_compared_nor_converted(monkeypatch):
    monkeypatch.setattr(guarded, "MOST_COMPARED_BYTES", 100)
    table, traces = np.ones((5000, 8)), []
    model = Formula(lambda ids: traces.append(0) or F.detach(table)[ids])
    for value in 1, 2:
        table[7] = value
        assert model([7, 8]).tolist() == [[value] * 8, [1] * 8]
    assert len(traces) == 2 and kernels_of(model.pipeline_fwd) == ["check_indices", "take", "convert"]
    summed = Formula(lambda x: x * table.sum())
    for table[0, 0] in 1, 9:
        assert summed(np.ones(1)) == table.sum()


def test_a_profiler_keeps_working_and_a_hidden_trace_stays_right():
    read, change = a_closure()
    with cProfile.Profile() as profiler:
        Formula(read)(X)
    assert read.__code__ in [entry.code for entry in profiler.getstats()]
    model, results = Formula(read), []

    def at_a_prompt(*_):
        sys.settrace(None)
        for beta in 1.0, 2.0:
            change(beta)
            results.append(model(X)[0, 0])

    earlier = sys.gettrace()
    sys.settrace(at_a_prompt)
    (lambda: None)()
    sys.settrace(earlier)
    assert results == [1, 2]


def test_lazy_modules_are_not_asked_for_names_that_the_code_reads_elsewhere(monkeypatch):
    class Lazy(types.ModuleType):
        def __getattr__(self, name):
            raise RuntimeError(f"there is no {name}")

    monkeypatch.setitem(sys.modules, "lazy", lazy := Lazy("lazy"))
    settings = [types.SimpleNamespace(beta=2), lazy]

    def forward(x):
        first, _ = settings
        return x * getattr(first, "beta", 1) if len(x) else lazy.missing

    for model in Formula(forward), Formula(lambda x: forward(x) * bool(sys.modules["".join("sys")])):
        for settings[0].beta in 2, 3:
            assert model(np.ones(1)) == settings[0].beta
