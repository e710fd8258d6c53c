"""Stores all that a user can store, with what the installed fastops computes from it, for tests/files/test_fixtures.py.

Run it against a release, once: python tools/write_fixtures.py tests/fixtures/<commit>
"""

import copy
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

import fastops as fo
from fastops import text
from fastops.sklearn import MLPClassifier, MLPRegressor

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
from checkpoints import write_tiny  # noqa: E402
from stored_layers import ForwardOnly, Halved, Mixer, Tagger, Trainer  # noqa: E402

rng = np.random.default_rng(0)
IMAGE, ROWS, LABELS = rng.normal(size=(3, 4, 5, 5)), rng.normal(size=(3, 4)), np.array([0, 1, 1])
STEPS, IDS = rng.normal(size=(3, 4, 4)), rng.integers(0, 7, (3, 5))
TEXTS = ["one more word", "", "A b, 東" * 30]


def cnn() -> fo.Sequential:
    body = fo.Sequential(fo.Conv2d(4, 4, 3, padding=1, bias=False), fo.BatchNorm(4))
    head = fo.Sequential(fo.GlobalAvgPool2d(), fo.Dropout(0.25), fo.FC(4, 2))
    return fo.Sequential({"block": fo.Add(body, fo.Identity()), "relu": fo.ReLU(), "head": head}, name="réseau")


def with_numpy_layers() -> fo.Sequential:
    return fo.Sequential(fo.FC(4, 3), Mixer(3), fo.Dropout(0.25), Halved(3, 2))


def layers() -> dict[str, tuple[fo.Layer, tuple[np.ndarray, ...]]]:
    on_images = [
        fo.FC(5, 2, bias=False, in_num_col_dims=-1), fo.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2),
        fo.MaxPool2d(3, 2, 1, ceil_mode=True), fo.AvgPool2d(2, 2, 1, ceil_mode=True, count_include_pad=False),
        fo.GlobalAvgPool2d(), fo.BatchNorm(4, 1e-3, None), fo.LayerNorm((5, 5), 1e-3), fo.LRN(3, 0.2, 0.6, 2),
        fo.Softplus(2, 1, inplace=True), fo.ReLU(name="named"), fo.Tanh(dtype=np.float32), fo.Sigmoid(), fo.ELU(0.5),
        fo.GELU(), fo.Softmax(1), fo.Dropout(0.3), fo.Flatten(), fo.Identity(), cnn(),
        fo.Add(fo.Conv2d(4, 4, 1), fo.BatchNorm(4).eval(), dtype=np.float64),
        fo.Concat({"a": fo.Tanh(), "b": fo.Conv2d(4, 1, 1)}), fo.ReLU6(), fo.LeakyReLU(0.3), fo.SiLU(), fo.Hardswish(),
        fo.Hardsigmoid(), fo.ConvTranspose2d(4, 2, 3, 2, 1, 1), fo.Upsample(scale_factor=1.5, mode="bilinear"),
        fo.AdaptiveAvgPool2d((2, 3)), fo.GroupNorm(2, 4), fo.RMSNorm(5),
    ]  # fmt: skip
    on_steps = [
        fo.Conv1d(4, 2, 3, padding=1, padding_mode="reflect"), fo.MaxPool1d(2), fo.AvgPool1d(3, 1, 1),
        fo.LSTM(4, 3, 2, dropout=0.25, bidirectional=True), fo.GRU(4, 3, batch_first=True),
        fo.TransformerEncoderLayer(4, 2, 8, norm_first=True),
    ]  # fmt: skip
    made = {type(layer).__name__: (layer, (IMAGE,)) for layer in on_images}
    made |= {type(layer).__name__: (layer, (STEPS,)) for layer in on_steps}
    made |= {"Embedding": (fo.Embedding(7, 3, padding_idx=1), (IDS,)), "Module": (Tagger(), (IDS,))}
    made |= {"MultiheadAttention": (fo.MultiheadAttention(4, 2, 0.25), (STEPS, STEPS, STEPS))}
    partly_frozen = fo.Sequential(fo.FC(4, 3), fo.FC(3, 2, dtype=np.float64))
    partly_frozen[0].weight.requires_grad = False
    on_rows = {"partly frozen": partly_frozen, "NumPy layer": Mixer(4), "with NumPy layers": with_numpy_layers()}
    return made | {name: (layer, (ROWS,)) for name, layer in on_rows.items()} | {"FSP": (fo.FSP(), (IMAGE, IMAGE))}


def noise_like(y):
    return tuple(map(noise_like, y)) if isinstance(y, tuple) else y if y is None else rng.normal(size=y.shape)


def layer_case(layer: fo.Layer, inputs: tuple[np.ndarray, ...]) -> dict:
    layer.backward(layer(*map(np.copy, inputs)))  # leaves gradients, statistics and a drawn mask
    twin = copy.deepcopy(layer)
    y = twin(*map(np.copy, inputs))
    dy = noise_like(y)
    return dict(
        layer=layer, inputs=inputs, text=repr(layer), state=layer.state_dict(), y=y, dy=dy, dx=twin.backward(dy),
        stored_grads=[copy.copy(p.grad) for p in layer.parameters()], grads=[p.grad for p in twin.parameters()],
        next_state=twin.state_dict(),
    )  # fmt: skip


def train(model: fo.Layer, optimizer, x: np.ndarray, steps: int) -> list[float]:
    losses = []
    for _ in range(steps):
        loss, grad = fo.cross_entropy(model(x), LABELS)
        model.backward(grad)
        optimizer.step()
        losses.append(loss)
    return losses


def training_case(model: fo.Layer, optimizer, x: np.ndarray) -> dict:
    losses = train(*copy.deepcopy((model, optimizer)), x, 3)
    return dict(model=model, optimizer=optimizer, x=x, labels=LABELS, state=optimizer.state_dict(), losses=losses)


def optimizer_cases() -> dict[str, dict]:
    makers = {
        "SGD": lambda params: fo.SGD(params, 0.1),
        "SGD with momentum": lambda params: fo.SGD(params, 0.1, 0.9, 0.01, True),
        "Adam": lambda params: fo.Adam(params, 0.02, (0.8, 0.9), 1e-4, 0.1),
        "AdamW": lambda params: fo.AdamW(params, 0.02, weight_decay=0.3),
    }
    cases = {}
    for name, make in makers.items():
        for suffix, model, x in ("", cnn(), IMAGE), (", NumPy layers", with_numpy_layers(), ROWS):
            model.dtype, model.parameters()[1].requires_grad = np.float64, False
            optimizer = make(model.parameters())
            train(model, optimizer, x, 2)
            cases[name + suffix] = training_case(model, optimizer, x)
    return cases


def interrupted_case(path: Path) -> dict:
    """Ctrl-C comes while Adam's first step makes the second moment of the first parameter."""
    model, allocations = fo.Sequential(fo.FC(4, 2), dtype=np.float64), []
    optimizer = fo.Adam(model.parameters(), 0.1)
    model.backward(model(ROWS))

    def interrupt(frame, event, _):
        allocations.extend([frame] * (frame.f_code.co_name == "aligned_empty"))
        if len(allocations) == 2:
            raise KeyboardInterrupt

    sys.settrace(interrupt)
    try:
        optimizer.step()
    except KeyboardInterrupt:
        fo.save(path, model, optimizer)
    return training_case(model, optimizer, ROWS)


def predictor_case(model: fo.Layer, x: np.ndarray, taps: list[str], winograd: bool) -> dict:
    model(x)
    predict = fo.freeze(model, winograd=winograd)
    return dict(predict=predict, x=x, taps=taps, result=predict(x, taps=taps))


def narrow_cases() -> dict[str, dict]:
    """A first call rounds the weights, and drops the floats."""
    cases, x = {}, rng.normal(size=(64, 128)).astype(np.float32)
    for precision, used in ("int8", False), ("int8", True), ("bfloat16", True):
        model = fo.FC(128, 128)
        predict = fo.freeze(model, precision=precision)
        if used:
            predict(x)
        cases[precision + ", used" * used] = dict(predict=predict, x=x, exact=model(x))
    return cases


def module_case(folder: Path) -> dict:
    """With its checkpoint, its two model files, and what they load as."""
    model = Tagger()
    trainer = Trainer(model, fo.AdamW(model.parameters(), 0.02))
    trainer.step(IDS, LABELS)
    fo.save(folder / "checkpoint.safetensors", model, trainer.optimizer, extra={"epoch": 1})
    twin, served = copy.deepcopy(trainer), [fo.freeze(model)]
    for name in "model.safetensors", "model.onnx":
        fo.export(folder / name, model, IDS)
        served += [loaded := fo.load_model(folder / name), fo.freeze(loaded)]
    y, *_ = [each(IDS) for each in served]
    losses = [twin.step(IDS, LABELS) for _ in range(3)]
    return dict(trainer=trainer, served=served, ids=IDS, labels=LABELS, y=y, losses=losses)


def text_case(folder: Path, architecture: str) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        model = text.load(write_tiny(Path(scratch), architecture))
    model.save_pretrained(folder / architecture)
    predictors = [text.freeze(model), text.freeze(model, precision="int8")]
    return dict(model=model, predictors=predictors, texts=TEXTS, results=[each(TEXTS) for each in predictors])


def estimator_case(estimator, y: np.ndarray) -> dict:
    x = np.random.default_rng(0).normal(size=(len(y), 3))
    estimator.set_params(hidden_layer_sizes=(5,), max_iter=3, batch_size=8, random_state=0).fit(x, y)
    later = None if estimator.solver == "lbfgs" else copy.deepcopy(estimator).partial_fit(x, y).coefs_
    return dict(estimator=estimator, x=x, y=y, predictions=estimator.predict(x), later_coefs=later)


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir()  # fixtures are never written anew
    fo.seed(0)
    stored = {
        "layers": {name: layer_case(*case) for name, case in layers().items()},
        "optimizers": optimizer_cases() | {"interrupted": interrupted_case(folder / "interrupted.safetensors")},
        "predictors": {
            "Winograd": predictor_case(cnn(), IMAGE, ["block.0.0"], True),
            "direct": predictor_case(cnn(), IMAGE, [], False),
            "NumPy layers": predictor_case(fo.Sequential(with_numpy_layers(), ForwardOnly()), ROWS, ["0.1"], True),
            "one NumPy layer": predictor_case(Mixer(4), ROWS, [], True),
        },
        "narrow": narrow_cases(),
        "modules": {"Tagger": module_case(folder)},
        "text": {name: text_case(folder, name) for name in ("BertModel", "RobertaForSequenceClassification")},
        "estimators": {
            "Adam": estimator_case(MLPClassifier(), rng.choice(["a", "b", "c"], 20)),
            "SGD": estimator_case(MLPRegressor(solver="sgd"), rng.normal(size=(20, 2))),
            "L-BFGS": estimator_case(MLPClassifier(solver="lbfgs"), rng.integers(0, 2, (20, 3))),
        },
    }
    for name, cases in stored.items():  # each case is a pickle of its own, so that one fault fails one test
        (folder / f"{name}.pickle").write_bytes(pickle.dumps({key: pickle.dumps(case) for key, case in cases.items()}))
    model, parameter = cnn(), fo.Parameter(ROWS, requires_grad=False)
    parameter.grad = 2 * ROWS
    model(IMAGE)
    others = dict(parameter=parameter, values=ROWS, pipeline=model.pipeline_fwd, text=repr(model.pipeline_fwd))
    (folder / "others.pickle").write_bytes(pickle.dumps(others))


if __name__ == "__main__":
    main()
