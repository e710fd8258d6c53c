import os
import sys
from pathlib import Path

import numpy as np
import pytest

# `python -m pytest` puts the checkout first on the path, where its uncompiled folder would hide the installed package.
ROOT = Path(__file__).resolve().parents[1]
sys.path[:] = [entry for entry in sys.path if Path(entry or os.getcwd()).resolve() != ROOT]

import fastops as fo  # noqa: E402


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
