import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest

# `python -m pytest` puts the checkout first on the path, where its uncompiled folder would hide the installed package.
# pytest adds this folder too, where `onnx` and `sklearn` would pass for packages that are not installed.
TESTS = Path(__file__).resolve().parent
sys.path[:] = [entry for entry in sys.path if Path(entry or os.getcwd()).resolve() not in (TESTS, TESTS.parent)]

import narrow_forms  # noqa: E402

import fastops as fo  # noqa: E402
from fastops._plan import forms  # noqa: E402
from fastops._plan.target import Target  # noqa: E402


@pytest.fixture(autouse=True)
def _fresh_runtime():
    isa, threads = fo.get_isa(), fo.get_num_threads()
    fo.seed(0)
    yield
    fo.set_isa(isa)
    fo.set_num_threads(threads)


@pytest.fixture(params=fo.available_isas())
def isa(request):
    fo.set_isa(request.param)
    return request.param


@pytest.fixture(params=[np.float32, np.float64], ids=["f32", "f64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def use_form(monkeypatch, tmp_path_factory):
    """A function that makes the narrow form of this name, and any others, the only ones."""
    base = tmp_path_factory.getbasetemp()

    def use(*names):
        found = [
            narrow_forms.find(name, base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) for name in names
        ]
        monkeypatch.setattr(forms, "named", found)
        fo.set_isa(found[0].isa)
        return found[0]

    return use


@pytest.fixture(params=narrow_forms.NAMES)
def form(request, use_form):
    return use_form(request.param)


@pytest.fixture(params=narrow_forms.INT16)
def int16_form(request, use_form):
    return use_form(request.param, narrow_forms.INT16[request.param])


@pytest.fixture
def any_size(monkeypatch):
    """Products of any size take the lower precision."""
    for name in "SMALLEST_FOURFOLD", "SMALLEST_TWOFOLD", "SMALLEST_REQUANTISED":
        monkeypatch.setattr(Target, name, (1, 1))
    for name in "FEWEST_QUANTISED_CHANNELS", "FEWEST_INT16_CHANNELS":
        monkeypatch.setattr(Target, name, 1)
    monkeypatch.setattr(Target, "FEWEST_USES", 0)


@pytest.fixture
def write(tmp_path):
    """Saves a graph in ONNX's text form, with arrays as initializers."""
    import onnx

    def written(text, opset=20, functions="", **arrays):
        header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1, "com.microsoft": 1, "ai.onnx.ml": 3]>'
        model = onnx.parser.parse_model(f"{header} model {text} {functions}")
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
        onnx.save(model, tmp_path / "model.onnx")
        return str(tmp_path / "model.onnx")

    return written


def pytest_collection_finish():
    """Each full collection of garbage would otherwise go through all that has been imported, and every test's item."""
    gc.freeze()
