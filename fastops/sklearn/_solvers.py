"""The three solvers. Each follows scikit-learn's update rule, on fastops's optimizers or on SciPy's."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from scipy.sparse import issparse
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import ThreadpoolController

from fastops.sklearn._samples import Samples
from fastops.sklearn._trainers import Trainer

INTERRUPTED = "Training interrupted by user."


class Descent:
    """A stochastic solver's state, which `partial_fit` carries on. It is plain data, apart from any trainer."""

    solver: ClassVar[str]

    def __init__(self, factor: float, **settings: Any) -> None:
        self.factor, self.steps = factor, 0  # the gradients are multiplied by that factor
        self._settings, self._moments = settings, [dict[int, dict[str, np.ndarray]]()] * 2
        self._next_adjustment = 0.0  # the step before which `_adjust` is due

    @contextmanager
    def running_on(self, trainer: Trainer) -> Iterator[None]:
        for optimizer, moments in zip(trainer.optimizers, self._moments):
            state = optimizer.state_dict()
            if not moments:  # a new fit; the optimizer may hold another's
                moments = {
                    key: {name: np.zeros_like(x) for name, x in each.items()} for key, each in state["state"].items()
                }
            group = state["param_groups"][0] | self._settings
            optimizer.load_state_dict({"state": moments, "param_groups": [group]})
        try:
            yield
        finally:
            self._moments = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]

    def run_epoch(self, trainer: Trainer, samples: Samples, order: np.ndarray, batch_size: int) -> float:
        """The mean of the batches' losses."""
        total, sparse, step = 0.0, issparse(samples.x), trainer.step
        for start, share in zip(range(0, len(order), batch_size), samples.shares(order, batch_size)):
            rows = order[start : start + batch_size]
            self.steps += 1
            if self.steps >= self._next_adjustment:
                self._next_adjustment = self._adjust(trainer)
            trainer.scale_gradients(self.factor * share)
            # The step gathers a dense batch itself.
            _, reported = step(*samples.at(rows), None) if sparse else step(*samples, rows)
            total += reported * share * len(rows)
        return total / len(order)

    def _adjust(self, trainer: Trainer) -> float:
        """Sets what follows the number of steps, and says when to do so again."""
        return np.inf

    def end_epoch(self, samples_seen: int) -> None:
        pass

    def slow_down(self) -> bool:
        """Called when the fit no longer improves. Says whether it goes on."""
        return False


class Momentum(Descent):
    """scikit-learn's velocity sums gradients times their own learning rates. So here the rate is their factor."""

    solver = "sgd"
    SMALLEST_RATE, SLOWING = 1e-6, 5

    def __init__(self, rate: float, schedule: str, power: float, momentum: float, nesterov: bool) -> None:
        super().__init__(rate, momentum=momentum, nesterov=nesterov and momentum > 0)
        self.first_rate, self.schedule, self.power = rate, schedule, power

    def end_epoch(self, samples_seen: int) -> None:
        if self.schedule == "invscaling":
            self.factor = self.first_rate / (samples_seen + 1) ** self.power

    def slow_down(self) -> bool:
        if goes_on := self.schedule == "adaptive" and self.factor > self.SMALLEST_RATE:
            self.factor /= self.SLOWING
        return goes_on


class Adam(Descent):
    """scikit-learn adds epsilon before it corrects the second moment's bias, and fastops after."""

    solver = "adam"

    def __init__(self, rate: float, betas: tuple[float, float], epsilon: float) -> None:
        super().__init__(1.0, lr=rate, betas=betas, eps=epsilon)
        self.epsilon, self.beta = epsilon, betas[1]

    def _adjust(self, trainer: Trainer) -> float:
        self._settings["eps"] = self.epsilon / (1 - self.beta**self.steps) ** 0.5
        for optimizer in trainer.optimizers:
            optimizer.eps = self._settings["eps"]
        # That is a large part of a small step. In float32, an epsilon that is up to 5% too large will do.
        return self.steps * (1.1 if trainer.design.dtype == np.float32 else 1)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def lbfgs(
    trainer: Trainer, samples: Samples, options: dict[str, Any], on_iteration: Callable[[float], None]
) -> tuple[int, float]:
    """Leaves the last iterate in the network, and returns the number of iterations and its loss."""
    objective, count = trainer.objective, len(samples.targets)
    parameters: list[Any] = objective.parameters()
    ends, (share,) = np.cumsum([p.size for p in parameters])[:-1], samples.shares(np.arange(count), count)
    penalised, decay = sum(w.size for w in trainer.network.coefs), trainer.alpha * share  # they come first
    objective.scale[...] = share
    best, iterations = np.concatenate([p.data.ravel() for p in parameters], dtype=np.float64), 0

    def evaluate(point: np.ndarray) -> tuple[float, float]:
        for parameter, values in zip(parameters, np.split(point, ends)):
            parameter.data = values.reshape(parameter.shape)
        return objective.differentiate(*samples)

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        (value, reported), coefs = evaluate(point), point[:penalised]
        gradient = np.concatenate([p.grad.ravel() for p in parameters], dtype=np.float64)
        gradient[:penalised] += decay * coefs
        return value + decay / 2 * (coefs @ coefs) if objective.output == "identity" else reported * share, gradient

    def keep(intermediate_result: OptimizeResult) -> None:
        nonlocal best, iterations
        best, iterations = intermediate_result.x.copy(), iterations + 1
        on_iteration(intermediate_result.fun)

    try:
        with _thread_pools().limit(limits=1, user_api="blas"):  # its idle threads would spin on the cores
            result = minimize(value_and_gradient, best, method="L-BFGS-B", jac=True, callback=keep, options=options)
        if result.status:
            message = f"lbfgs failed to converge after {iterations} iteration(s): {result.message}"
            warnings.warn(f"{message}. Raise max_iter, or scale the data.", ConvergenceWarning, stacklevel=2)
    except KeyboardInterrupt:
        warnings.warn(INTERRUPTED, stacklevel=2)
    return iterations, evaluate(best)[1] * share
