"""The three solvers. Each follows scikit-learn's update rule, on fastops's optimizers or on SciPy's."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from scipy.sparse import issparse
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import ThreadpoolController

import fastops as fo
from fastops.sklearn._network import Objective
from fastops.sklearn._samples import Samples

INTERRUPTED = "Training interrupted by user."


class Descent:
    """A stochastic solver, with the state that `partial_fit` carries on."""

    def __init__(self, objective: Objective, optimizer: fo.SGD | fo.Adam) -> None:
        self.objective, self.optimizer, self.steps = objective, optimizer, 0
        self._step = fo.train_step(objective, optimizer)
        self._next_adjustment = 0.0  # the step before which `adjust` is due

    def run_epoch(self, samples: Samples, order: np.ndarray, batch_size: int) -> float:
        """The mean of the batches' losses."""
        total, sparse, step = 0.0, issparse(samples.x), self._step
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            self.steps += 1
            if self.steps >= self._next_adjustment:
                self._next_adjustment = self.adjust()
            if sparse:
                total += self.objective.differentiate(*samples.at(rows))[1] * len(rows)
                self.optimizer.step()
            else:
                total += step(*samples, rows)[1] * len(rows)  # the step gathers the batch itself
        return total / len(order)

    def adjust(self) -> float:
        """Sets what depends on the number of steps, and says when to do so again."""
        return np.inf

    def end_epoch(self, samples_seen: int) -> None:
        pass

    def slow_down(self) -> bool:
        """Called when the fit no longer improves. Says whether it goes on."""
        return False


class Momentum(Descent):
    """scikit-learn's velocity sums gradients times their own learning rates. So the rate scales the objective here."""

    SMALLEST_RATE, SLOWING = 1e-6, 5

    def __init__(
        self, objective: Objective, rate: float, schedule: str, power: float, momentum: float, nesterov: bool
    ) -> None:
        super().__init__(objective, fo.SGD(objective.parameters(), 1.0, momentum, nesterov=nesterov and momentum > 0))
        self.first_rate, self.schedule, self.power = rate, schedule, power
        self._set_rate(rate)

    def _set_rate(self, rate: float) -> None:
        self.rate = self.objective.scale[...] = rate

    def end_epoch(self, samples_seen: int) -> None:
        if self.schedule == "invscaling":
            self._set_rate(self.first_rate / (samples_seen + 1) ** self.power)

    def slow_down(self) -> bool:
        if goes_on := self.schedule == "adaptive" and self.rate > self.SMALLEST_RATE:
            self._set_rate(self.rate / self.SLOWING)
        return goes_on


class Adam(Descent):
    """scikit-learn adds epsilon before it corrects the second moment's bias, and fastops after."""

    def __init__(self, objective: Objective, rate: float, betas: tuple[float, float], epsilon: float) -> None:
        super().__init__(objective, fo.Adam(objective.parameters(), rate, betas, epsilon))
        self.epsilon, self.beta = epsilon, betas[1]

    def adjust(self) -> float:
        self.optimizer.eps = self.epsilon / (1 - self.beta**self.steps) ** 0.5
        # That costs as much as a small step. In float32, an epsilon that is up to 5% too large will do.
        return self.steps * (1.1 if self.objective.dtype == np.float32 else 1)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def lbfgs(
    objective: Objective, samples: Samples, options: dict[str, Any], on_iteration: Callable[[float], None]
) -> tuple[int, float]:
    """Leaves the last iterate in the network, and returns the number of iterations and its loss."""
    parameters: list[Any] = objective.parameters()
    ends = np.cumsum([p.size for p in parameters])[:-1]
    best, iterations = np.concatenate([p.data.ravel() for p in parameters], dtype=np.float64), 0

    def evaluate(point: np.ndarray) -> tuple[float, float]:
        for parameter, values in zip(parameters, np.split(point, ends)):
            parameter.data = values.reshape(parameter.shape)
        return objective.differentiate(*samples)

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        return evaluate(point)[0], np.concatenate([np.ravel(p.grad) for p in parameters], dtype=np.float64)

    def keep(intermediate_result: OptimizeResult) -> None:
        nonlocal best, iterations
        best, iterations = intermediate_result.x.copy(), iterations + 1
        on_iteration(intermediate_result.fun)

    try:
        with _thread_pools().limit(limits=1, user_api="blas"):  # its idle threads would spin on the cores
            result = minimize(value_and_gradient, best, method="L-BFGS-B", jac=True, callback=keep, options=options)
        # In float32, a line search that finds nothing lower has reached the loss's rounding error.
        if result.status == 1 or (result.status and not (iterations and objective.dtype == np.float32)):
            message = f"lbfgs failed to converge after {iterations} iteration(s): {result.message}"
            warnings.warn(f"{message}. Raise max_iter, or scale the data.", ConvergenceWarning, stacklevel=2)
    except KeyboardInterrupt:
        warnings.warn(INTERRUPTED, stacklevel=2)
    return iterations, evaluate(best)[1]
