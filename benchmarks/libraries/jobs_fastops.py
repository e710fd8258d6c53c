"""The models of jobs.py in fastops."""

from collections.abc import Callable
from typing import Any

import gpt as gpt_example
import graphs
import jobs
import numpy as np
import onnx  # noqa: F401 (no library's import is timed)

import fastops as fo
import fastops.functional as F

Run = Callable[..., Any]


def _with_weights(model: Any) -> Any:
    model.load_state_dict(jobs.weights_for({key: array.shape for key, array in model.state_dict().items()}))
    return model


def _training(model: fo.Module, loss: Run) -> Run:
    optimizer = fo.Adam(_with_weights(model).parameters(), 1e-4)
    return fo.train_step(lambda *batch: loss(model(*batch[:-1]), batch[-1]), optimizer)


def _serving(model: fo.Module) -> Run:
    """It is frozen in its first call, which is timed."""
    frozen: list[Run] = []
    _with_weights(model)

    def run(*arguments: Any) -> Any:
        if not frozen:
            frozen.append(fo.freeze(model))
        return frozen[0](*arguments)

    return run


def graph_network() -> Run:
    return _training(graphs.Network(), F.mse_loss)


class Encoder(fo.Module):
    def __init__(self, counts: bool) -> None:
        super().__init__()
        self.words, self.positions, self.counts = fo.Embedding(jobs.WORDS, 128), fo.Embedding(128, 128), counts
        self.blocks = [fo.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2)]
        self.head = fo.FC(128, jobs.CLASSES)

    def forward(self, ids: Any) -> Any:
        places = np.arange(ids.shape[1]) if self.counts else np.arange(ids.shape[1], like=ids)
        x = self.words(ids) + self.positions(places)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1))


def encoder() -> Run:
    return _training(Encoder(counts=False), F.cross_entropy)


def encoder_that_counts() -> Run:
    return _training(Encoder(counts=True), F.cross_entropy)


def gpt() -> Run:
    predict = _serving(gpt_example.GPT(jobs.CHARACTERS, jobs.CONTEXT))
    return jobs.generating(lambda token, _, cache: predict(token, cache), None)


class Listener(fo.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = fo.Conv1d(jobs.BANDS, 64, 5, 2, 2), fo.Conv1d(64, 96, 3, 1, 1)
        self.pool, self.gru = fo.MaxPool1d(2), fo.GRU(96, 96, batch_first=True, bidirectional=True)
        self.head = fo.FC(192, 30, in_num_col_dims=-1)

    def forward(self, x: Any) -> Any:
        x = self.pool(F.relu(self.second(F.relu(self.first(x)))))
        return F.log_softmax(self.head(self.gru(x.swapaxes(1, 2))[0]), -1)


def listener() -> Run:
    return _serving(Listener())


def onnx_file(path: str) -> Run:
    return fo.freeze(fo.load_model(path))


def with_past(path: str) -> Run:
    predict, empty = onnx_file(path), np.zeros((1, jobs.GPT2_HEADS, 0, jobs.GPT2_FEATURES), np.float32)

    def run(token: np.ndarray, position: int, cache: Any) -> Any:
        logits, *cache = predict(token, np.array([[position]]), *cache)
        return logits, cache

    return jobs.generating(run, [empty] * 2 * jobs.GPT2_BLOCKS)
