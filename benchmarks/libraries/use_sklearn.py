import sklearn
from cases import Case
from sklearn import neural_network
from threadpoolctl import threadpool_limits

from libraries import Modes


def start(threads: int) -> str:
    return sklearn.__version__


def estimator(case: Case) -> Modes:
    """Small products may be faster on one thread than on all of the process's cores."""
    for _, fit, results in case.sizes[0].modes(neural_network):
        yield "all threads", fit, results
        yield "one thread", threadpool_limits.wrap(1)(fit), results
