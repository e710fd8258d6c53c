"""Skipping zeros changes no bit."""

import numpy as np
import pytest
import sparse_cases
from guard_pages import forget_plans
from helpers import assert_close
from sparse_cases import CONVOLUTIONS, PRODUCTS, convolution_arrays, convolutions, product_arrays, products, with_zeros

import fastops as fo
from fastops import reference

KINDS = {
    "products": (PRODUCTS, product_arrays, products),
    "convolutions": (CONVOLUTIONS, convolution_arrays, convolutions),
}


@pytest.fixture
def both_ways(monkeypatch):
    def compare(run, arrays):
        """Checks the bytes. Returns the results, and the profile of the run that skips."""
        results, reports = [], []
        for skips in False, True:
            sparse_cases.choose(monkeypatch, skips)
            with fo.profile() as report:
                results.append(run(**arrays))
            reports.append(report)
        for index, (dense, sparse) in enumerate(zip(*results, strict=True)):
            assert dense.tobytes() == sparse.tobytes(), index
        assert reports[0].skipped == 0
        return results[1], reports[1]

    yield compare
    forget_plans()


@pytest.mark.parametrize("kind", KINDS)
def test_every_density_gives_the_dense_bits(isa, dtype, rng, both_ways, kind):
    cases, make, run = KINDS[kind]
    skipping = set()
    for case, density in zip(cases * 2, [0.5, 0.03, 0.3, 0.8, 0.15, 0.4, 0, 1, 0.6, 0.97, 0.01, 0.2]):
        report = both_ways(run, make(rng, dtype, density, *case))[1]
        assert (report.skipped > 0) == (density < 1)
        skipping |= {timing.primitive.kernel for timing in report.timings if timing.skipped}
    assert skipping >= ({"gemm"} if kind == "products" else {"conv", "conv_filter_grad"})


def test_every_width_of_a_tile(isa, dtype, rng, both_ways):
    for n in range(5, 215, 7):
        x, w = with_zeros(rng, (15, 70), dtype, 0.4), rng.normal(size=(70, n)).astype(dtype)
        (y,), _ = both_ways(lambda x, w: [fo.fc(x, w, weight_format="io")], dict(x=x, w=w))
        assert_close(y, reference.fc(x, w.T))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("operand", ["x", "w", "dy"])
def test_infinities_and_nan_on_either_side(isa, dtype, rng, both_ways, kind, operand):
    cases, make, run = KINDS[kind]
    for case in cases[1:4]:
        arrays = make(rng, dtype, 0.2, *case)
        spoilt = arrays[operand]
        places = [(-1,) * spoilt.ndim, *(tuple(rng.integers(spoilt.shape)) for _ in range(2))]
        for place, value in zip(places, [np.inf, -np.inf, np.nan]):
            spoilt[place] = value
        results, report = both_ways(run, arrays)
        assert report.skipped and any(np.isnan(result).any() for result in results)


@pytest.mark.parametrize("kind", KINDS)
def test_sums_that_underflow_keep_the_sign_of_their_zero(isa, dtype, rng, both_ways, kind):
    cases, make, run = KINDS[kind]
    for case in cases[1:4]:
        arrays = make(rng, dtype, 0.1, *case)
        for name in "x", "w", "dy":
            arrays[name] *= np.finfo(dtype).tiny ** 0.5 * 0.7
        arrays["bias"][:] = -0.0
        results, _ = both_ways(run, arrays)
        assert any(np.signbit(result[result == 0]).any() for result in results)


def test_subnormal_elements_count_as_they_do_in_dense_tiles(isa, dtype, rng, both_ways):
    arrays = product_arrays(rng, dtype, 0.3, *PRODUCTS[1])
    arrays["x"] *= np.finfo(dtype).tiny
    arrays["w"] *= 1e30
    assert both_ways(products, arrays)[1].skipped


def test_each_task_chooses_from_its_own_data(isa, rng):
    fo.set_num_threads(2)
    predict = fo.freeze(fo.FC(256, 512))
    shares = []
    for densities in (1, 1), (1, 0.05), (0.05, 0.05):
        x = np.concatenate([with_zeros(rng, (1024, 256), np.float32, density) for density in densities])
        with fo.profile() as report:
            predict(x)
        shares.append(report.skipped)
    assert shares == pytest.approx([0, 0.475, 0.95], abs=0.01)
    (timing,) = report.timings
    assert timing.skipped == report.skipped and f"{timing.skipped:.0%}  gemm(" in str(report)
