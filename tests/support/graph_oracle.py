"""Runs a model file's graph in float64, by NumPy and fastops.reference, as docs/model-files.md describes it.

NaN stands for what it cannot know, which is noise, and a slope at a kink. Where an integer depends on such a
value, or a float overflows, it raises ArithmeticError.
"""

import math

import numpy as np
from scipy import sparse, special

from fastops import reference as ref


def known(x):
    if not np.isfinite(x).all():
        raise ArithmeticError("an integer has no NaN")
    return x


def condition(compare):
    return lambda a, b: np.where(np.isnan(a + 0.0 * b), np.nan, compare(a, b))


def padded(x, before, after, fill=0):
    return np.pad(x, [(0, 0), (0, 0), *zip(before, after)], constant_values=fill)


def conv_transpose2d(x, weight, stride, before, after, dilation, groups):
    axes = zip(x.shape[2:], weight.shape[2:], stride, dilation)
    sizes = [(size - 1) * step + (kernel - 1) * gap + 1 for size, kernel, step, gap in axes]
    y = ref.conv2d_grad(x, np.zeros((len(x), weight.shape[1] * groups, *sizes)), weight, stride, 0, dilation, groups)[0]
    y = padded(y, (0, 0), [max(-cut, 0) for cut in after])
    return y[:, :, before[0] : sizes[0] - after[0], before[1] : sizes[1] - after[1]]


def windows(size, kernel, stride, before, after, dilation, ceil_mode):
    """The places of each one, as far as the padding reaches."""
    span = (kernel - 1) * dilation + 1
    end = min(size, size + after - span + stride) if ceil_mode else size + after - span + 1
    return [np.arange(start, min(start + span, size + after), dilation) for start in range(-before, end, stride)]


def pool(x, kind, count_padding, divisor, **pairs):
    down, across = (windows(x.shape[2 + axis], **{key: pair[axis] for key, pair in pairs.items()}) for axis in (0, 1))
    y = np.empty((*x.shape[:2], len(down), len(across)))
    for i, j in np.ndindex(y.shape[2:]):
        rows, columns = (at[(at >= 0) & (at < size)] for at, size in zip((down[i], across[j]), x.shape[2:]))
        pixels = x[:, :, rows][:, :, :, columns]
        count = divisor or (down[i].size * across[j].size if count_padding else rows.size * columns.size)
        y[:, :, i, j] = pixels.max((2, 3), initial=-np.inf) if kind == "max" else pixels.sum((2, 3)) / count
    return y


def resample(x, kind, outputs, scale, coordinates, slope):
    assert (kind, coordinates) == (["linear"] * 2, ["half_pixel"] * 2)
    for axis, count, factor in zip((2, 3), outputs, scale):
        size = x.shape[axis]
        places = (np.arange(count) + 0.5) / (factor or count / size) - 0.5
        shares = np.array([np.interp(places, np.arange(size), unit) for unit in np.eye(size)])
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ shares, -1, axis)
    return x


def recurrence(gates, weight, bias, h, cell, kind, time_axis, reverse):
    way, steps = -1 if reverse else 1, np.moveaxis(gates, time_axis, 0)
    h, cell = (np.zeros((steps.shape[1], weight.shape[1])) if state is None else state for state in (h, cell))
    weights = np.eye(len(weight)), weight, None, bias
    y, *last = ref.lstm(steps[::way], h, cell, *weights) if kind == "lstm" else [ref.gru(steps[::way], h, *weights)]
    return np.moveaxis(y[::way], 0, time_axis), *last


def attention(q, k, v, terms, offsets, scale, causal):
    if offsets is None:
        return ref.attention(q, k, v, mask=terms, is_causal=causal, scale=scale)
    rows = (x[0].swapaxes(0, 1) for x in (q, k, v))
    return ref.attention(*rows, is_causal=causal, scale=scale, offsets=offsets).swapaxes(0, 1)[None]


def layer_norm(x, weight, bias, eps, centred):
    return ref.layer_norm(x, weight, bias, eps) if centred else ref.rms_norm(x, weight, eps) + bias


def lrn(x, before, after, gain, beta, k):
    sums = [(x[:, max(c - before, 0) : c + after + 1] ** 2).sum(1) for c in range(x.shape[1])]
    return x * (k + gain * np.stack(sums, 1)) ** -beta


def pad(x, axis, before, after):
    widths = [(0, 0)] * x.ndim
    widths[axis] = before, after
    return np.pad(x, widths)


def scan(a, b, axis, reverse):
    way, like = -1 if reverse else 1, b if a is None else a
    a, b, y = np.ones_like(like) if a is None else a, b, np.zeros_like(like)
    last = int(b is None)
    for place in range(like.shape[axis])[::way]:
        at = (*[slice(None)] * (axis % like.ndim), place)
        y[at] = last = a[at] * last + (0 if b is None else b[at])
    return y


def scatter(x, updates, indices, kind):
    y, key = x.copy(), (slice(None), indices)
    if kind == "set":
        y[key] = updates
    else:
        dict(add=np.add, max=np.maximum, min=np.minimum)[kind].at(y, key, updates)
    return y


def csr_product(x, values, indices, starts, width, transposed):
    matrix = sparse.csr_matrix((values, indices, starts), (len(starts) - 1, width))
    return (matrix.T if transposed else matrix) @ x


def ctc_loss(log_probs, targets, frames, counts, blank, zero_infinity):
    rows = targets if targets.ndim == 2 else np.split(targets, np.cumsum(counts))
    losses = np.array(
        [ref.ctc_loss(log_probs[: frames[n], n], rows[n][:count], blank) for n, count in enumerate(counts)]
    )
    return np.where(zero_infinity & np.isinf(losses), 0, losses)


def lapack(function, **fixed):
    def run(*arrays, **options):
        y = function(*map(known, arrays), **fixed, **options)
        return tuple(y) if isinstance(y, tuple) else y

    return run


ACTIVATIONS = [
    "relu",
    "softplus",
    "sigmoid",
    "gelu",
    "silu",
    "hardsigmoid",
    "hardswish",
    "elu",
    "softmax",
    "log_softmax",
]
OPERATIONS = {
    **{name: getattr(ref, name) for name in ACTIVATIONS},
    **{name: condition(getattr(np, name)) for name in ("less", "less_equal", "equal")},
    **dict.fromkeys(["alias", "detach", "check_offsets"], lambda x, **_: x),
    "axis": lambda x, a: x.shape[a],
    "require": lambda a, b: (),
    "+": lambda a, b: a + b,
    "*": lambda a, b: a * b,
    "//": lambda a, b: a // b,
    "/": lambda a, b: np.divide(a, b),
    "**": lambda a, b: math.pow(a, b),
    "least": lambda a, b: min(a, b),
    "most": lambda a, b: max(a, b),
    "floor": lambda a, b: math.floor(a),
    "number": lambda value, dtype: np.array(value, int if dtype == "int64" else float),
    "uniform": lambda shape, dtype: np.full(shape, np.nan),
    "root": np.sqrt,
    "erf": np.vectorize(math.erf, [float]),
    "whole_labels": lambda x: known(x).astype(int),
    "scaled_softplus": lambda x, alpha, threshold: ref.softplus(x, alpha, threshold),
    "weighted": lambda a, b: np.where(a == 0, 0, a * b),
    "at_least": np.maximum,
    "at_most": np.minimum,
    "capped": np.minimum,
    "where": lambda chosen, a, b: np.where(chosen, a, b) + (0 * chosen if np.isnan(chosen).any() else 0),
    "binary_cross_entropy": lambda x, on, off: on * ref.softplus(-x) + off * ref.softplus(x),
    "cast": lambda x, dtype: known(x).astype(int) if dtype == "int64" else x.astype(float),
    "reshape": lambda x, shape: x.reshape(shape),
    "broadcast": np.broadcast_to,
    "slice": lambda x, axis, start, count, step: x.take([start + step * place for place in range(count)], axis),
    "pad": pad,
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
    "sum": lambda x, axes, keepdims: x.sum(tuple(axes), keepdims=keepdims),
    "max": lambda x, axes, keepdims: x.max(tuple(axes), keepdims=keepdims),
    "min": lambda x, axes, keepdims: x.min(tuple(axes), keepdims=keepdims),
    "argmax": lambda x, **options: known(x).argmax(**options),
    "argmin": lambda x, **options: known(x).argmin(**options),
    "total": lambda x, scale: scale * x.sum(),
    "places": lambda size, before, after, mode: np.pad(np.arange(size), (before, after), mode),
    "check_indices": lambda indices, axis, size: np.where(indices < 0, indices + size, indices),
    "take": lambda x, indices: x[:, indices],
    "embedding": lambda table, indices, padding, sparse: table[indices],
    "matmul": lambda left, right, bias, scale: scale * (left @ right) + (0 if bias is None else bias),
    "conv2d": lambda x, w, bias, before, after, **options: ref.conv2d(padded(x, before, after), w, bias, **options),
    "conv_transpose2d": conv_transpose2d,
    "batch_norm": lambda x, w, b, *running, eps: ref.batch_norm(x, w, b, None if running[0] is None else running, eps),
    "group_norm": lambda x, w, b, groups, eps: ref.group_norm(x, groups, w, b, eps) if x.size else x,
    "layer_norm": layer_norm,
    "lrn": lrn,
    "pool": pool,
    "adaptive_pool": lambda x, size, kind: (ref.max_pool2d if kind == "max" else ref.avg_pool2d)(
        x, ref.adaptive_windows(x.shape, size)
    ),
    "resample": resample,
    "recurrence": recurrence,
    "attention": attention,
    "sequence_positions": lambda offsets, rows: ref.sequence_positions(range(rows), offsets),
    "sequence_pool": ref.sequence_pool,
    "cross_entropy": lambda logits, labels, weight, smoothing, **options: ref.cross_entropy(
        logits, labels, weight=weight, label_smoothing=smoothing, **options
    )[0],
    **{
        name: lapack(getattr(np.linalg, name))
        for name in ["inv", "cholesky", "det", "slogdet", "eigh", "eigvalsh", "qr", "pinv", "solve"]
    },
    "svd": lapack(np.linalg.svd, full_matrices=False),
    "full_svd": lapack(np.linalg.svd),
    "svdvals": lapack(np.linalg.svd, compute_uv=False),
    "complete_qr": lapack(np.linalg.qr, mode="complete"),
    "size_of": lambda count, a: max(int(count), 0),
    "round_down": np.floor,
    "erfc": special.erfc,
    "gammaln": special.gammaln,
    "polygamma": lambda x, alpha: special.polygamma(alpha, x) if alpha % 1 == 0 else np.nan * x,
    "scaled_log": lambda x, alpha: alpha * np.log(x),
    "prod": lambda x, axes, keepdims: x.prod(tuple(axes), keepdims=keepdims),
    "argsort": lambda x: np.argsort(known(x), kind="stable"),
    "argpartition": lambda x, kth: np.argsort(known(x), kind="stable"),  # as it is for a short row
    "searchsorted": lambda table, x, right: np.searchsorted(table, known(x), "right" if right else "left"),
    "nonzero": lambda x, count: np.append(np.flatnonzero(x), np.zeros(count, int))[:count],
    "scan": scan,
    "scatter": scatter,
    "csr_product": csr_product,
    "ctc_loss": ctc_loss,
    "kd_loss": lambda student, teacher, **options: ref.kd_loss(student, teacher, **options)[0],
}


def decoded(attribute, values):
    if isinstance(attribute, list):
        return [decoded(each, values) for each in attribute]
    if isinstance(attribute, dict):
        return values[attribute["size"]]
    return float(attribute) if attribute in ("inf", "-inf", "nan") else attribute


def loop(nodes, values):
    """The first node is the loop, and the last its end."""
    head, *body, end = nodes
    count, length, reverse = (decoded(head["attributes"][name], values) for name in ("carries", "length", "reverse"))
    flag, *operands = (None if x is None else values[x] for x in head["inputs"])
    carries, stacks, rows, way = operands[:count], operands[count:], [], -1 if reverse else 1
    for place in range(length if flag is None or flag else 0)[::way]:
        inner = run(body, values | dict(zip(head["outputs"], [*carries, *(x[place] for x in stacks)])))
        carries = [inner[y] for y in end["inputs"][:count]]
        rows.append([inner[y] for y in end["inputs"][count:]])
    if not rows and end["inputs"][count:]:
        raise ArithmeticError("only an iteration tells the shapes of its rows")
    return *carries, *map(np.stack, zip(*rows[::way]))


def run(nodes, values):
    depth = 0
    for index, node in enumerate(nodes):
        if node["op"] == "loop" and not depth:
            first = index
        if depth := depth + (node["op"] == "loop") - (node["op"] == "end_loop"):
            continue
        if node["op"] == "end_loop":
            results = loop(nodes[first : index + 1], values)
        elif node["op"] == "grad":
            results = slopes(nodes[:index], values, *node["inputs"])
        else:
            function = OPERATIONS.get(node["op"]) or getattr(np, node["op"])
            attributes = {name: decoded(each, values) for name, each in node["attributes"].items()}
            results = function(*(None if x is None else np.asarray(values[x]) for x in node["inputs"]), **attributes)
        values.update(zip(node["outputs"], results if isinstance(results, tuple) else [results], strict=True))
    return values


def slopes(nodes, values, y, x, step=1e-6):
    """Of y's sum, by finite differences to both sides."""
    moving, path = {x}, []
    for node in nodes:
        if node["op"] not in ("detach", "axis") and moving & {*node["inputs"]}:
            moving.update(each for each in node["outputs"] if np.asarray(values[each]).dtype.kind == "f")
            path.append(node)

    def rise(place, distance):
        moved = np.array(values[x], float)
        moved[place] += distance
        return np.sum(run(path, {**values, x: moved})[y] - values[y]) / distance

    shape = np.shape(values[x])
    ahead, behind = (np.reshape([rise(at, way * step) for at in np.ndindex(shape)], shape) for way in (1, -1))
    return np.where(np.isclose(ahead, behind, 1e-3, 1e-3), (ahead + behind) / 2, np.nan)


def outputs_of(graph, tensors, inputs):
    """`tensors` are the file's arrays, by key."""
    values = {each["value"]: tensors[each["keys"][0]] for each in graph["tensors"]}
    values |= {port["value"]: x.astype(port["dtype"]) for port, x in zip(graph["inputs"], inputs, strict=True)}
    widened = {key: x.astype(int if x.dtype.kind in "iu" else float) for key, x in values.items()}
    with np.errstate(all="ignore", over="raise"):
        values = run(graph["nodes"], widened)
    return [np.asarray(values[port["value"]]) for port in graph["outputs"]]
