"""Print the coefficient tables of include/fastops/simd/math.h. Needs mpmath.

Each is a Chebyshev interpolant, which is within a small factor of the minimax polynomial.
"""

from collections.abc import Callable

import mpmath as mp

mp.mp.dps = 60
Function = Callable[[mp.mpf], mp.mpf]


def exp_tail(r: mp.mpf) -> mp.mpf:
    return (mp.expm1(r) - r) / r**2 if r else mp.mpf(0.5)


def log1p_tail(t: mp.mpf) -> mp.mpf:
    return (mp.log1p(t) - t) / t**2


def normal_tail(u: mp.mpf) -> mp.mpf:
    """Phi(-x) e^(x^2 / 2) / t, where t = 4 / (4 + x) and u = 2t - 1."""
    t = (u + 1) / 2
    x = 4 / t - 4
    return mp.ncdf(-x) * mp.exp(x**2 / 2) / t


def show(name: str, function: Function, interval: list[float], terms: int, digits: int) -> None:
    coefficients, error = mp.chebyfit(function, interval, terms, error=True)
    values = ", ".join(mp.nstr(c, digits) for c in coefficients)
    print(f"static const real {name}[] = {{{values}}}; // error {mp.nstr(error, 2)}")


if __name__ == "__main__":
    for digits, terms in (17, (11, 21, 24)), (9, (5, 9, 10)):
        show("EXP_TAIL", exp_tail, [-0.3466, 0.3466], terms[0], digits)
        show("LOG1P_TAIL", log1p_tail, [1e-20, 1], terms[1], digits)
        show("NORMAL_TAIL", normal_tail, [-0.82, 1], terms[2], digits)
