"""Each function of the array API standard is traced or refused for a reason, and the manual lists what is refused."""

import inspect
from operator import attrgetter

import numpy as np
import pytest
from helpers import ROOT, assert_like_numpy, needs

import fastops as fo
from fastops._trace import traced

array_api_strict = needs("array_api_strict")
pytestmark = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy lacks the standard's names"
)
SMALL, SQUARE = np.array([[3, 4, 1], [2, 0, 4], [1, 2, 3]]), np.array([[4.1, 0.3, -1], [0.3, 2.5, 0.6], [-1, 0.6, 3.2]])

# The array API standard's functions that no traced value reaches, or that are refused, each with the reason.
TAKE_NO_ARRAY = {"broadcast_shapes", "finfo", "iinfo", "isdtype"}
REFUSED = {
    "from_dlpack": "it shares the memory of a real array",
    "linalg.eig": "complex",
    "linalg.eigvals": "complex",
    **{f"fft.{name}": "complex" for name in array_api_strict.fft.__all__},
}
SECOND_ARGUMENTS = dict(
    astype=[np.float32], broadcast_to=[(2, 3, 3)], can_cast=[float], expand_dims=[0], full_like=[1], moveaxis=[0, 1],
    repeat=[2], reshape=[(9,)], roll=[1], take=[[0, 1]], take_along_axis=[SMALL % 3, 1], tile=[(2, 1)],
    clip=[0, 1], matrix_power=[2], permute_dims=[(1, 0)],
)  # fmt: skip
CALLS = dict(
    arange=lambda x: np.arange(3, like=x), asarray=lambda x: np.asarray(x, like=x), eye=lambda x: np.eye(3, like=x),
    empty=lambda x: np.empty(3, like=x).size, empty_like=lambda x: np.empty_like(x).size,
    full=lambda x: np.full(3, 2.0, like=x), ones=lambda x: np.ones(3, like=x), zeros=lambda x: np.zeros(3, like=x),
    concat=lambda x: np.concat([x, x]), stack=lambda x: np.stack([x, x]), where=lambda x: np.where(x > 1, x, 0),
    linspace=lambda x: np.linspace(x[0, 0], 2, 5), meshgrid=lambda x: np.meshgrid(x[0], x[1]),
    result_type=lambda x: np.result_type(x, np.float32).itemsize, outer=lambda x: np.linalg.outer(x[0], x[1]),
    searchsorted=lambda x: np.searchsorted(np.sort(x[0]), x), argsort=lambda x: np.argsort(x, stable=True),
    cumulative_sum=lambda x: np.cumulative_sum(x, axis=0), cumulative_prod=lambda x: np.cumulative_prod(x, axis=0),
    unique_values=lambda x: np.sort(np.unique_values(x)),
)  # fmt: skip


def functions_of_the_standard():
    for prefix, module in ("", array_api_strict), ("linalg.", array_api_strict.linalg), ("fft.", array_api_strict.fft):
        for name in module.__all__:
            if inspect.isfunction(getattr(module, name)) and "array_" not in name:
                yield prefix + name


@pytest.mark.parametrize("name", sorted(set(functions_of_the_standard()) - TAKE_NO_ARRAY))
def test_the_array_api_standard(name):
    home, _, short = name.rpartition(".")
    function = getattr(getattr(np, home) if home else np, short)
    if name in REFUSED:
        assert traced.rule_for(function) is None
        if not short.endswith("freq") and name != "from_dlpack":
            with pytest.raises(TypeError, match=rf"np\.{name} cannot be traced, since complex.*custom_op"):
                fo.jit(function)(SQUARE)
        return
    standard = inspect.signature(getattr(getattr(array_api_strict, home) if home else array_api_strict, short))
    second = SECOND_ARGUMENTS.get(short)
    takes_two = second is None and "x2" in standard.parameters
    call = CALLS.get(short) or (lambda x: function(x, x[::-1]) if takes_two else function(x, *second or ()))
    assert_like_numpy(call, SMALL if "bitwise" in name else SQUARE, tolerance=1e-6 if short == "astype" else 1e-11)


def test_what_the_manual_lists_is_refused():
    page = (ROOT / "docs/tracing.md").read_text(encoding="utf-8")
    table = page.partition("| Kind | Functions |")[2].partition("| Instead of")[0]
    names = " ".join(each for each in table.split("`")[1::2] if " " in each).split()
    assert len(names) > 50 and not [name for name in names if traced.rule_for(attrgetter(name)(np))]
