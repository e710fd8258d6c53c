"""Comparisons, awkward arrays, small models and subprocesses that the tests share."""

import contextlib
import ctypes
import importlib.util
import itertools
import linecache
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import pytest

import fastops as fo
from fastops._core import native

ROOT = Path(__file__).resolve().parents[2]
threaded = pytest.mark.skipif(not native.openmp_version(), reason="built without OpenMP")
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
PATIENCE = 10 if SANITIZED else 1  # time limits only catch hangs, and sanitizers slow the kernels many times over
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, affinity masks or Linux's resource limits")
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, FIFOs, or POSIX's signals or permissions")
on_windows = pytest.mark.skipif(os.name != "nt", reason="needs Windows")


def unavailable(reason):
    """Skips a test for want of something optional. CI provides it all, and sets FASTOPS_TEST_ALL to fail instead."""
    if os.environ.get("FASTOPS_TEST_ALL"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def needs(module, in_this_process=True):
    if importlib.util.find_spec(module) is None:
        unavailable(f"needs {module}")
    return importlib.import_module(module) if in_this_process else None


def needs_skl2onnx():
    """It is sometimes behind scikit-learn, as 1.20 is behind 1.10."""
    try:
        return needs("skl2onnx")
    except ImportError as error:
        unavailable(f"needs a skl2onnx for this scikit-learn: {error}".partition(" (")[0])


def link(path, target):
    """Windows allows links only with a privilege, and wine pretends to make them."""
    with contextlib.suppress(OSError):
        path.symlink_to(target)
    if os.name == "nt" and not path.is_symlink():
        pytest.skip("needs symbolic links")
    assert path.is_symlink()


def write_files(folder, files):
    """Each with one line."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(f"{text}\n".encode())


def count_threads():
    """Those of this process, on Linux or Windows."""
    if sys.platform != "win32":
        return len(os.listdir("/proc/self/task"))
    system, entry = ctypes.WinDLL("kernel32"), (ctypes.c_uint32 * 7)(28)  # a THREADENTRY32, with its size
    snapshot, owners = system.CreateToolhelp32Snapshot(4, 0), []
    while (system.Thread32Next if owners else system.Thread32First)(snapshot, entry):
        owners.append(entry[3])
    system.CloseHandle(snapshot)
    return owners.count(os.getpid())


def mpiexec(ranks):
    """The launcher for so many ranks; the mpich wheel puts it beside Python."""
    needs("mpi4py", in_this_process=False)
    program = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    return [program or unavailable("needs mpiexec"), "-n", str(ranks)]


def assert_close(actual, expected, dtype=None, slack=1.0, scale=0.0):
    """Within rounding of the largest expected value, or of `scale` where terms that large have cancelled."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    tolerance = slack * (1e-12 if (dtype or actual.dtype) == np.float64 else 1e-5)
    largest = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), scale)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def assert_same_state(first, second):
    assert list(first) == list(second)
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key, strict=True)


def small_integers(rng, shape, dtype):
    """Sums of their products are exact, so results can be compared exactly."""
    return rng.integers(-3, 4, shape).astype(dtype)


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1) if x.ndim > 2 else x.copy()


def _gapped(x):
    wide = np.full([2 * size + 1 for size in x.shape], 77, x.dtype)
    view = wide[(*(slice(1, None, 2) for _ in x.shape), ...)]
    view[...] = x
    return view


def _unaligned(x):
    view = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


# Each makes an array that equals its argument.
LAYOUTS = {
    "plain": np.copy,
    "fortran": lambda x: x.copy(order="F"),
    "channels_last": channels_last,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "gapped": _gapped,
    "unaligned": _unaligned,
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "read_only": _read_only,
}


def randomise(model, rng):
    """Moves the normalisations' parameters and statistics off their initial ones and zeros, which hide mistakes."""
    state = model.state_dict()
    for key, array in state.items():
        if array.dtype.kind == "f" and np.isin(array, (0, 1)).all():
            state[key] = rng.uniform(0.5, 1.5, array.shape) if array.any() else rng.normal(0, 0.5, array.shape)
    model.load_state_dict(state)
    return model


def small_cnn(dtype=None, dropout=0.25, width=12):
    """For (N, 3, 12, 12) images and 5 classes."""

    def unit(inputs, outputs, **options):
        return fo.Sequential(fo.Conv2d(inputs, outputs, 3, padding=1, bias=False, **options), fo.BatchNorm(outputs))

    layers = {
        "stem": fo.Sequential(unit(3, width), fo.ReLU()),
        "block": fo.Add(fo.Sequential(unit(width, width), fo.ReLU(), unit(width, width, groups=width)), fo.Identity()),
        "relu": fo.ReLU(),
        "pool": fo.MaxPool2d(2),
        "head": fo.Sequential(fo.Flatten(), fo.Dropout(dropout), fo.FC(width * 36, 20), fo.LayerNorm(20), fo.FC(20, 5)),
    }
    return fo.Sequential(layers, dtype=dtype)


def batches(count, rows=8, seed=1):
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=(rows, 3, 12, 12)), rng.integers(0, 5, rows)) for _ in range(count)]


def train(model, optimizer, data):
    losses = []
    for x, labels in data:
        loss, grad = fo.cross_entropy(model(x), labels)
        model.backward(grad, need_dx=False)
        optimizer.step()
        losses.append(loss)
    return losses


class Several:
    """Optimizers that step as one."""

    def __init__(self, members):
        self.step = lambda: [member.step() for member in members]


def run_python(code, *, env=None, launcher=(), check=True, timeout=180):
    """Runs code in a new interpreter that can import this module. A value of None in `env` removes the variable."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests/support"), **(env or {})}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(textwrap.dedent(code), encoding="utf-8")
        result = subprocess.run(
            [*launcher, sys.executable, "script.py"], cwd=folder, capture_output=True, text=True,
            timeout=timeout * PATIENCE, env={name: value for name, value in environment.items() if value is not None},
        )  # fmt: skip
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def interruptions(make, act):
    """Yields `make()` after a Ctrl-C in `act` on it, for each line of fastops at which that can come."""
    package = os.path.dirname(fo.__file__)
    for allowed in itertools.count():
        subject, lines = make(), itertools.count()

        def trace(frame, event, _, allowed=allowed, lines=lines):
            if not frame.f_code.co_filename.startswith(package):
                return None
            # A `with` line is traced again as its block ends, where Python lets no signal in.
            leaves_block = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
            if event == "line" and not leaves_block and next(lines) == allowed:
                raise KeyboardInterrupt
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            act(subject)
        except KeyboardInterrupt:
            pass
        else:
            if next(lines) <= allowed:
                assert allowed > 0
                return
        finally:
            sys.settrace(earlier)
        yield subject


class Formula(fo.Module):
    """Runs a function as its forward, with `parts` as its attributes."""

    def __init__(self, function, dtype=None, **parts):
        super().__init__(dtype=dtype)
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def leaves(thing):
    """What is in nested tuples and lists, in order."""
    return [leaf for part in thing for leaf in leaves(part)] if isinstance(thing, (tuple, list)) else [thing]


def kernels_of(pipeline):
    return [primitive.kernel for primitive in pipeline]


def finite_difference(function, arrays, directions, step=1e-6):
    """The slope of a scalar function of arrays along the directions."""
    ahead, behind = (function(*(x + sign * step * d for x, d in zip(arrays, directions))) for sign in (1, -1))
    return (ahead - behind) / (2 * step)


class Scale(fo.Layer):
    """A user's layer: one learned factor for each of axis 1's entries."""

    def __init__(self, channels, **keywords):
        super().__init__(**keywords)
        self.factor = fo.Parameter(np.linspace(0.5, 1.5, channels, dtype=self.dtype))

    def forward(self, x):
        self.x = x
        return x * self.factor.data.reshape(-1, *[1] * (x.ndim - 2))

    def backward(self, dy, *, need_dx=True, accumulate=False):
        grad = (dy * self.x).sum((0, *range(2, dy.ndim)))
        self.factor.grad = grad + self.factor.grad if accumulate and self.factor.grad is not None else grad
        return dy * self.factor.data.reshape(-1, *[1] * (dy.ndim - 2)) if need_dx else None


def assert_like_numpy(function, *arrays, tolerance=1e-13):
    with np.errstate(all="ignore"):
        expected = function(*(x.copy() for x in arrays))
    found = fo.jit(function)(*arrays)
    pairs = zip(found, expected, strict=True) if isinstance(expected, (tuple, list)) else [(found, expected)]
    for y, wanted in pairs:
        assert (y.shape, y.dtype.kind) == (np.shape(wanted), np.asarray(wanted).dtype.kind)
        if y.dtype.kind == "f":
            np.testing.assert_allclose(y, wanted, rtol=tolerance, atol=tolerance / 1e3)
        else:
            np.testing.assert_array_equal(y, wanted)
