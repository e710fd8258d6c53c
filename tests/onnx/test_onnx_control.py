"""If, Loop and Scan, and shapes that depend on values, against ONNX Runtime."""

import pickle
import random

import numpy as np
import pytest
from changing import plans_in
from helpers import assert_close, finite_difference, kernels_of, run_python
from mutants import load_and_run, mutated_onnx
from onnx_graphs import check, check_calls, normal, onnx
from strategies import EXAMPLES

import fastops as fo
import fastops.functional as F

NUMBERS = dict(
    zero=np.array(0), one=np.array(1), first=np.array([0]), second=np.array([1]), yes=np.array(True),
    nought=np.float32(0), half=np.float32(0.5), bound=np.float32(20),
)  # fmt: skip


@pytest.fixture
def graph(write):
    return lambda text, **arrays: write(text, **{name: np.asarray(x) for name, x in (NUMBERS | arrays).items()})


def test_a_condition_on_sizes_costs_nothing(graph):
    path = graph("""(float[n, t] x) => (float[] y) { s = Shape<start=1>(x)  is_one = Equal(s, second)
        y = If(is_one) <then_branch = a () => (float[] z) { z = Squeeze(x, second) },
                        else_branch = b () => (float[] z) { z = Neg(x) }> }""")
    predict = check_calls(path, *((normal(3, t),) for t in (1, 4, 1, 7, 2)))
    assert kernels_of(predict.pipeline) == ["map"]


def test_a_condition_on_values_is_a_branch_of_the_plan(graph):
    path = graph(
        """(float[n, 3] x) => (float[n, 3] y) { total = ReduceSum<keepdims=0>(x)  up = Greater(total, nought)
        y = If(up) <then_branch = a () => (float[n, 3] z) { z = MatMul(x, w) },
                    else_branch = b () => (float[n, 3] z) <float[3] own = {1, 2, 3}> { far = Less(total, minus)
            z = If(far) <then_branch = c () => (float[n, 3] u) { u = Mul(x, own) },
                         else_branch = d () => (float[n, 3] u) { u = Identity(x) }> }> }""",
        w=normal(3, 3),
        minus=np.float32(-20),
    )
    calls = [(normal(2, 3) * 0.1 + shift,) for shift in (1, -1, -9)]
    assert "numpy" not in kernels_of(check_calls(path, *calls).pipeline)
    check(path, *calls[2])
    assert [p.shape for p in fo.load_model(path).parameters()] == [(3, 3), (3,)]


def test_branches_whose_shapes_differ_or_do_not_fit(graph):
    path = graph("""(float[n] x, bool[1] flag) => (float[] y) {
        y = If(flag) <then_branch = a () => (float[] z) { z = Concat<axis=0>(x, x) },
                      else_branch = b () => (float[] z) <int64[2] shape = {2, 2}> { z = Reshape(x, shape) }> }""")
    predict = check_calls(path, *((normal(n), np.array([flag])) for n, flag in [(3, True), (4, False), (5, True)]))
    with pytest.raises(ValueError, match="Reshape"):
        predict(normal(3), [False])


BODY = "body = b (int64 i, bool c, float[] h) => (bool d, float[] new{})"
COUNTED = f"""(float[t, 3] x) => (float[3] y, float[t, 3] all) {{ s = Shape(x)  trips = Gather(s, zero)
    y, all = Loop(trips, yes, start) <{BODY.format(", float[] row")} {{ d = Identity(c)  given = Gather(x, i)
        mixed = MatMul(h, w)  sum = Add(mixed, given)  new = Tanh(sum)  row = Neg(new) }}> }}"""
WHILE = f"""(float[3] x) => (float[3] y{{}}) {{{{ y{{}} = Loop(, yes, x) <{BODY} {{{{
    size = Abs(h)  new = Add(size, size)  total = ReduceSum<keepdims=0>(new)
    d = Less(total, bound)  row = Sin(new) }}}}> }}}}"""
PLAIN_WHILE, STACKING_WHILE = WHILE.format("", "", ""), WHILE.format(", float[?, 3] all", ", all", ", float[] row")


def test_a_counted_loop_has_one_plan_for_all_lengths(graph):
    path = graph(COUNTED, w=normal(3, 3), start=normal(3))
    predict = check_calls(path, *((normal(t, 3),) for t in (4, 6, 9, 1)))
    with fo.profile() as report:
        predict(normal(13, 3))
    assert not plans_in(report) and kernels_of(predict.pipeline).count("loop") == 1
    check(path, normal(5, 3))


@pytest.mark.parametrize("text", [PLAIN_WHILE, STACKING_WHILE], ids=["plain", "stacking"])
def test_a_loop_that_ends_on_values(graph, text):
    path = graph(text)
    check_calls(path, *((normal(3) * scale,) for scale in (1, 0.01, 100, 0.1)))
    check(path, normal(3) / 10)


@pytest.mark.parametrize("text", [COUNTED, STACKING_WHILE], ids=["counted", "while"])
def test_loops_have_gradients(graph, text):
    model = fo.load_model(graph(text, w=normal(3, 3), start=normal(3)))
    model.dtype, x = np.float64, np.float64(normal(4, 3) if text is COUNTED else normal(3))
    slope = finite_difference(lambda x: sum(y.sum() for y in model(x)), [x], [np.ones_like(x)])
    assert model.backward(tuple(map(np.ones_like, model(x)))).sum() == pytest.approx(slope, rel=1e-5)


def test_tensorflows_loops_count_by_a_carry_and_carry_their_weights(graph):
    path = graph(
        """(float[t, 40] x) => (float[t, 40] all) { s = Shape(x)  t = Gather(s, zero)  any = Less(zero, t)
        n, y, kept, all = Loop(, any, zero, start, w) <body = b (int64 i, bool c, int64 at, float[] h, float[] m) => (
            bool d, int64 next, float[] new, float[] same, float[] row) { next = Add(at, one)  d = Less(next, t)
            given = Gather(x, at)  mixed = MatMul(h, m)  sum = Add(mixed, given)  new = Tanh(sum)
            same = Identity(m)  row = Identity(new) }> }""",
        w=normal(40, 40) / 9,
        start=normal(40),
    )
    predict = check_calls(path, *((normal(t, 40),) for t in (3, 5, 8)))
    assert "pack_filter" not in kernels_of(predict.pipeline)
    check(path, normal(6, 40))


@pytest.mark.parametrize(
    "nodes",
    [
        "new = Concat<axis=0>(h, x)  d = Identity(c)",
        "new = Concat<axis=0>(h, h)  total = ReduceL1<keepdims=0>(new)  d = Less(total, bound)",
        "at = Unsqueeze(i, first)  to = Add(at, second)  part = Slice(x, at, to)  new = Add(h, part)  d = Identity(c)",
        "up = Greater(h, nought)  kept = Compress(h, up)  s = ReduceSum(kept)  new = Sub(h, s)  d = Identity(c)",
    ],
    ids=["growing", "growing on values", "sliced by its counter", "masked"],
)
def test_loops_whose_shapes_change_are_unrolled(graph, nodes):
    path = graph(
        f"(float[3] x, int64 trips) => (float[?] y) {{ y = Loop(trips, yes, x) <{BODY.format('')} {{ {nodes} }}> }}"
    )
    check_calls(path, *((normal(3) * scale, np.array(trips)) for scale, trips in [(1, 3), (5, 2), (1, 0)]))


def test_nested_loops_read_outer_values(graph):
    path = graph("""(float[3] x) => (float[3] y, float[?, 3] all) <int64 three = {3}> {
        y, all = Loop(three, , x) <body = outer (int64 i, bool c, float[3] h) => (bool d, float[3] new, float[3] row) {
            d = Identity(c)  row = Identity(h)
            new = Loop(i, yes, h) <body = inner (int64 j, bool e, float[3] g) => (bool f, float[3] more) {
                f = Identity(e)  odd = Equal(j, one)
                more = If(odd) <then_branch = a () => (float[3] z) { z = Mul(g, x) },
                                else_branch = b () => (float[3] z) { z = Add(g, h) }> }> }> }""")
    check_calls(path, (normal(3),), (normal(3) + 1,))


def test_a_list_that_a_loop_fills(graph):
    path = graph("""(float[t, 2] x) => (float[?, 2] y) { s = Shape(x)  t = Gather(s, zero)  empty = SequenceEmpty()
        rows = Loop(t, yes, empty) <body = b (int64 i, bool c, seq(float[]) l) => (bool d, seq(float[]) more) {
            d = Identity(c)  row = Gather(x, i)  twice = Add(row, row)  more = SequenceInsert(l, twice, zero) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(rows) }""")
    check_calls(path, *((normal(t, 2),) for t in (3, 1, 4)))


def test_a_list_is_built_read_and_shortened(graph):
    path = graph("""(float[n] x) => (float[n] y, float[?] rest) { a = Neg(x)  b = Exp(x)  l = SequenceConstruct(x, a, b)
        shorter = SequenceErase(l, one)  y = SequenceAt(shorter, one)  rest = ConcatFromSequence<axis=0>(shorter) }""")
    check_calls(path, (normal(3),), (normal(5),))


def test_scan_follows_its_axes_and_directions(graph):
    path = graph("""(float[2, t, 3] x, float[t] g) => (float[2, 3] y, float[2, 3, t] all) {
        s = ReduceMean<keepdims=0>(x, second)
        y, all = Scan(s, x, g) <num_scan_inputs=2, scan_input_axes=[1, 0], scan_input_directions=[1, 0],
            scan_output_axes=[-1], scan_output_directions=[1],
            body = b (float[2, 3] h, float[2, 3] row, float gain) => (float[2, 3] new, float[2, 3] out) {
                scaled = Mul(h, gain)  new = Add(scaled, row)  out = Mul(new, s) }> }""")
    check(path, normal(2, 5, 3), normal(5))


def test_our_own_loops_and_masks_come_back(tmp_path):
    class Model(fo.Module):
        def forward(self, x):
            last, rows = F.scan(lambda c, row: (F.cond(row[0] > 0, np.sin, np.cos, c + row), c * row), x[0], x)
            return last, np.cumprod(rows, 1), x[x > 0]

    fo.export(path := str(tmp_path / "model.onnx"), Model(), normal(4, 3))
    check_calls(path, (normal(4, 3),), (normal(7, 3),))


def test_a_loop_that_never_ends_stops_on_ctrl_c(graph):
    path = graph(PLAIN_WHILE)
    run_python(f"""
        import os, signal, threading, numpy as np, fastops as fo
        predict = fo.freeze(fo.load_model({path!r}))
        before = predict(np.ones(3, np.float32))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        try:
            predict(np.zeros(3, np.float32))
        except KeyboardInterrupt:
            assert (predict(np.ones(3, np.float32)) == before).all()
        else:
            raise SystemExit("it ended")
    """, timeout=60)  # fmt: skip


def test_an_unrolled_loop_has_a_limit(graph, monkeypatch):
    monkeypatch.setattr("fastops.files.onnx.control.MOST_UNROLLED", 50)
    nodes = "new = Concat<axis=0>(h, x)  d = Identity(c)"
    with pytest.raises(ValueError, match="at most 50 iterations"):
        fo.load_model(graph(f"(float[3] x) => (float[?] y) {{ y = Loop(, yes, x) <{BODY.format('')} {{ {nodes} }}> }}"))


def nested(depth, nodes):
    other = "else_branch = b () => (float[3] y) { y = Identity(x) }"
    return (
        nested(depth - 1, f"y = If(flag) <then_branch = a () => (float[3] y) {{ {nodes} }}, {other}>")
        if depth
        else nodes
    )


def test_nesting_has_a_limit(write):
    def text(depth):
        return f"(float[3] x, bool flag) => (float[3] y) {{ {nested(depth, 'y = Neg(x)')} }}"

    assert_close(fo.load_model(write(text(16)))(normal(3), np.array(True)), -normal(3))
    with pytest.raises(ValueError, match="nest more than 16 deep, which is the limit"):
        fo.load_model(path := write(text(17)))
    model = onnx.load(path)  # and far past what protobuf parses
    innermost = model.graph
    for _ in range(60):
        innermost = (innermost.node[0].attribute or [innermost.node[0].attribute.add()])[0].g
        innermost.node.add(op_type="If")
    with open(path, "wb") as file:
        file.write(model.SerializeToString())
    with pytest.raises(ValueError, match="nest more than 16 deep, which is the limit"):
        fo.load_model(path)


def test_what_subgraphs_lack_is_named_at_once(write):
    inner = nested(2, "a = own.Inner(x)  b = LpPool<kernel_shape=[1]>(a)  y = Relu<slope=1.0>(b)")
    outer = "u = own.Outer<g = g () => (float[3] v) { v = Shrink(x) }>(x)"
    text = f"(float[3] x, bool flag) => (float[3] y) {{ {outer}  {inner} }}"
    with pytest.raises(ValueError, match="support Shrink; own.Outer; own.Inner; LpPool; Relu with slope") as caught:
        fo.load_model(write(text))
    assert "damaged" not in str(caught.value)


def test_a_functions_subgraph_has_its_own_names(write):
    function = f"""<domain: "own", opset_import: ["": 20]> f (x, flag) => (y) {{ {nested(1, "y = Add(x, x)")} }}"""
    text = "(float[3] x, bool flag) => (float[3] y) { a = own.f(x, flag)  y = own.f(a, flag) }"
    assert_close(fo.load_model(write(text, functions=function))(normal(3), np.array(True)), 4 * normal(3))


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        (COUNTED, [normal(4, 3)]),
        (STACKING_WHILE.replace("Loop(,", "Loop(nine,"), [normal(3)]),  # so that it ends, whatever is changed
        (f"(float[3] x, bool flag) => (float[3] y) {{ {nested(3, 'y = Neg(x)')} }}", [normal(3), np.array(True)]),
    ],
    ids=["counted", "while", "if"],
)
def test_mutated_files_load_or_raise(graph, text, inputs):
    path, loaded = graph(text, w=normal(3, 3), start=normal(3), nine=np.array(9)), []
    for seed in range(EXAMPLES):
        model = mutated_onnx(onnx.load(path), random.Random(seed))
        if all(node.input[0] for node in model.graph.node if node.op_type == "Loop"):
            onnx.save(model, path + ".mutated.onnx")
            loaded.append(load_and_run(path + ".mutated.onnx", inputs))
    assert 0 < sum(loaded) < len(loaded)


# Shapes that depend on values.

DETECTOR = """(float[1, n, 8] x) => (float[?, 4] found, float[?] best, int64[?] ranks)
    <int64[1] most = {5}, int64[1] two = {2}, int64 third = {2}, int64[2] parts = {4, 1}, int64[2] flat = {-1, 4}> {
    h = MatMul(x, w)  boxes, logits = Split<axis=2>(h, parts)  chances = Sigmoid(logits)
    scores = Transpose<perm=[0, 2, 1]>(chances)  kept = NonMaxSuppression(boxes, scores, most, half, half)
    places = Gather<axis=1>(kept, third)  rows = Reshape(boxes, flat)  found = Gather(rows, places)
    own = GatherND(scores, kept)  count = Shape(own)  k = Min(count, two)  best, ranks = TopK(own, k) }"""


def test_a_predictor_runs_nothing_twice_before_a_shape_that_it_learns(graph):
    predict = check_calls(graph(DETECTOR, w=normal(8, 5)), *((normal(1, n, 8),) for n in (9, 3, 30, 1, 12)))
    assert not any(kernel.startswith("gemm") for kernel in kernels_of(predict.pipeline))
    assert_close(pickle.loads(pickle.dumps(predict))(normal(1, 9, 8))[0], predict(normal(1, 9, 8))[0])


def test_values_before_such_a_shape_can_be_tapped(graph):
    predict, x = fo.freeze(fo.load_model(graph(DETECTOR, w=normal(8, 5)))), normal(1, 9, 8)
    (found, *_), taps = predict(x, taps=["h"])
    assert_close(taps["h"], x @ normal(8, 5))
    assert_close(found, predict(x)[0])


def test_a_length_that_follows_from_values_needs_no_plan_for_each(graph):
    path = graph("""(float[1, 3] x) => (float[?] y) { up = Ceil(x)  length = ReduceSum<keepdims=0>(up)
        places = Range(nought, length, half)  y = Mul(places, length) }""")
    predict = check_calls(path, *((np.full((1, 3), n, np.float32),) for n in (2, 5, 7)))
    with fo.profile() as report:
        assert [len(predict(np.full((1, 3), n, np.float32))) for n in (3, 11)] == [18, 66]
    assert not plans_in(report)


def test_noise_goes_on_across_a_learned_shape(graph):
    path = graph("""(float[n] x) => (float[n] a, float[n] b, int64[1, ?] places) {
        a = RandomNormalLike(x)  up = Greater(a, nought)  places = NonZero(up)  b = RandomNormalLike(x) }""")
    for run in fo.load_model(path), fo.freeze(fo.load_model(path)):
        (a, b, places), again = run(normal(50)), run(normal(50))
        np.testing.assert_array_equal(places[0], np.flatnonzero(a > 0))
        assert len({x.tobytes() for x in (a, b, *again[:2])}) == 4
