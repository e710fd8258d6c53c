"""Thin wrappers over the C code: no arithmetic and no policy."""

import os

# By default libgomp's idle threads spin for milliseconds, which starves other thread pools. It reads this variable
# once, when it loads, so the variable is set only for that moment, and only if the user has made no choice.
_shorten_spin = "GOMP_SPINCOUNT" not in os.environ and "OMP_WAIT_POLICY" not in os.environ
if _shorten_spin:
    os.environ["GOMP_SPINCOUNT"] = "3000"
try:
    import fastops._core.native as native
except ModuleNotFoundError as error:
    if error.name != "fastops._core.native":
        raise
    raise ImportError(
        f"fastops was imported from a source folder that holds no compiled kernels ({os.path.dirname(__path__[0])}). "
        "Run `pip install .` and start Python in another folder, or run `pip install -e .` to work in the checkout."
    ) from None
finally:
    if _shorten_spin:
        del os.environ["GOMP_SPINCOUNT"]

__all__ = ["native"]
