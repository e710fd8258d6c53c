"""What the property tests share. FASTOPS_EXAMPLES=3000 runs them at length."""

import os

import numpy as np
from helpers import LAYOUTS
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import fastops as fo

EXAMPLES = int(os.environ.get("FASTOPS_EXAMPLES", 150))
seeded = settings(
    max_examples=EXAMPLES, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
layouts = st.sampled_from(sorted(LAYOUTS)).map(LAYOUTS.get)
dtypes = st.sampled_from([np.float32, np.float64])


def choose_runtime(draw):
    fo.set_isa(draw(st.sampled_from(fo.available_isas())))
    fo.set_num_threads(draw(st.sampled_from([1, 2, 3])))
    fo.seed(seed := draw(st.integers(0, 1000)))
    return np.random.default_rng(seed)
