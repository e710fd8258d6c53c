import sklearn
from cases import Case
from sklearn import neural_network
from threadpoolctl import threadpool_limits

from libraries import Modes


def start(threads: int) -> str:
    global THREADS
    THREADS = threads
    return sklearn.__version__


def estimator(case: Case) -> Modes:
    """Small products are faster on one thread."""
    for _, fit, results in case.sizes[0].modes(neural_network):
        for threads in sorted({1, THREADS}):
            yield f"{threads} thread{'s' * (threads > 1)}", threadpool_limits.wrap(threads)(fit), results
