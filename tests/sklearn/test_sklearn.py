"""The estimators: scikit-learn's own checks, and agreement with its MLP epoch by epoch."""

import copy
import inspect
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_close, needs, needs_skl2onnx, run_python

import fastops as fo

needs("sklearn"), needs("tqdm")
from scipy import sparse  # noqa: E402
from sklearn import datasets, neural_network  # noqa: E402
from sklearn.exceptions import ConvergenceWarning, NotFittedError  # noqa: E402
from sklearn.model_selection import train_test_split  # noqa: E402
from sklearn.preprocessing import scale  # noqa: E402
from sklearn.utils.estimator_checks import parametrize_with_checks  # noqa: E402

import fastops.sklearn  # noqa: E402
from fastops.sklearn import MLPClassifier, MLPRegressor, _solvers, _trainers  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(450, 6))
WEIGHTS = np.random.default_rng(1).uniform(0, 2, 450)
# name: (the estimator's name, its options, y)
TASKS = {
    "binary": ("MLPClassifier", {}, np.where(X[:, 0] > X[:, 1], "yes", "no")),
    "multiclass": ("MLPClassifier", {}, 10 * X[:, :4].argmax(1)),
    "multilabel": ("MLPClassifier", {}, (X[:, :3] > 0).astype(int)),
    "regression": ("MLPRegressor", {}, np.sin(X[:, 0])),
    "outputs": ("MLPRegressor", {}, np.sin(X[:, :3])),
    "poisson": ("MLPRegressor", dict(loss="poisson"), np.exp(X[:, 0]).round()),
}
LABELS = TASKS["multiclass"][2]


@parametrize_with_checks(
    [kind(max_iter=100, solver=solver) for kind in (MLPClassifier, MLPRegressor) for solver in ("adam", "lbfgs")]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def twins(task, **options):
    name, own, y = TASKS[task]
    options = dict(hidden_layer_sizes=(9, 7), alpha=0.5, max_iter=6, random_state=3) | own | options
    return getattr(fastops.sklearn, name)(**options, dtype=np.float64), getattr(neural_network, name)(**options), y


def assert_alike(ours, theirs, slack=1e3):
    public = {name for name in vars(theirs) if name.endswith("_")}
    assert public == {name for name in vars(ours) if name.endswith("_")}
    for name in public:
        own, other = getattr(ours, name), getattr(theirs, name)
        if name in ("coefs_", "intercepts_"):
            own, other = (np.concatenate([array.ravel() for array in arrays]) for arrays in (own, other))
        if np.asarray(other).dtype.kind == "f":
            assert_close(own, other, slack=slack)
        else:
            assert np.array_equal(own, other), name
    for method in {"predict", "predict_proba", "predict_log_proba"} & {*dir(theirs)}:
        own, other = getattr(ours, method)(X), getattr(theirs, method)(X)
        assert own.dtype == other.dtype
        assert_close(own, other, slack=slack) if own.dtype.kind == "f" else np.testing.assert_array_equal(own, other)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("options", "x", "weights"),
    [
        ({}, X, None),
        (dict(activation="tanh", batch_size=64, shuffle=False), sparse.csc_array(X), WEIGHTS),
        (dict(solver="sgd", learning_rate="invscaling", learning_rate_init=0.1, activation="logistic"), X, WEIGHTS),
        (dict(solver="sgd", learning_rate="adaptive", tol=10, n_iter_no_change=1, max_iter=50), X, None),
        (dict(solver="sgd", nesterovs_momentum=False, activation="identity", hidden_layer_sizes=()), X, None),
        (dict(early_stopping=True, learning_rate_init=0.05, n_iter_no_change=2, tol=0.01, max_iter=40), X, WEIGHTS),
    ],
)
def test_a_fit_follows_scikit_learns(task, options, x, weights):
    ours, theirs, y = twins(task, **options)
    assert_alike(ours.fit(x, y, weights), theirs.fit(x, y, weights))


@pytest.mark.parametrize("task", sorted(TASKS.keys() - {"outputs"}))  # there its loss and gradient differ in scale
@pytest.mark.parametrize("x", [X, sparse.csr_array(X)])
def test_lbfgs_follows_scikit_learns(task, x):
    ours, theirs, y = twins(task, solver="lbfgs", activation="tanh")
    with pytest.warns(ConvergenceWarning):
        ours.fit(x, y, WEIGHTS)
    assert_alike(ours, theirs.fit(x, y, WEIGHTS))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("solver", ["sgd", "adam"])
def test_partial_fit_and_warm_start_follow_scikit_learns(task, solver):
    ours, theirs, y = twins(task, solver=solver)
    classes = dict(classes=np.unique(y) if y.ndim == 1 else range(3)) if isinstance(ours, MLPClassifier) else {}
    for rows in slice(3), slice(300), slice(300, None):
        ours = pickle.loads(pickle.dumps(ours.partial_fit(X[rows], y[rows], **classes)))
        assert_alike(ours, theirs.partial_fit(X[rows], y[rows], **classes))
    for each in ours, theirs:
        each.set_params(warm_start=True, alpha=0.1).fit(X, y)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_parameters_and_defaults_are_scikit_learns(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (fastops.sklearn, neural_network))
    assert [(p.name, p.default, p.kind) for p in ours.values() if p.name in theirs] == [
        (p.name, p.default, p.kind) for p in theirs.values()
    ]


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("data", ["iris", "wine", "breast_cancer", "diabetes"])
def test_scores_in_float32_are_level_with_scikit_learns(data, solver):
    (x, y), name = getattr(datasets, f"load_{data}")(return_X_y=True), "MLPClassifier"
    if data == "diabetes":
        y, name = scale(y), "MLPRegressor"
    gaps = []
    for seed in range(3):
        x_train, x_test, y_train, y_test = train_test_split(scale(x), y, random_state=seed)
        options = dict(hidden_layer_sizes=20, solver=solver, alpha=1.0, max_iter=100, random_state=seed)
        models = (getattr(module, name)(**options) for module in (fastops.sklearn, neural_network))
        gaps.append(np.subtract(*(model.fit(x_train, y_train).score(x_test, y_test) for model in models)))
    assert np.mean(gaps) > -0.02


def test_precision_and_the_model():
    model = MLPClassifier(5, "softplus", max_iter=2, dropout=0.2).fit(X, LABELS)
    assert model.coefs_[0].dtype == np.float32 and isinstance(model.model_, fo.Layer) and not model.model_.training
    for given, result in (np.float32, np.float32), (np.float64, np.float64), (int, np.float64):
        assert model.predict_proba(X.astype(given)).dtype == result
    assert_close(fo.functional.softmax(fo.freeze(model.model_)(X)), model.predict_proba(X))
    assert not hasattr(MLPClassifier(), "model_")
    with pytest.raises(NotFittedError):
        MLPClassifier().predict(X)


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_fits_that_share_a_plan_share_nothing_else(solver):
    def fit(**options):
        return MLPClassifier(13, solver=solver, max_iter=3, **options).fit(X, LABELS)

    first = fit(random_state=0)
    expected, planned = first.predict_proba(X), list(_trainers._idle.values())[-1]
    fit(random_state=1, alpha=9, learning_rate_init=0.1, momentum=0.5, beta_2=0.5)
    assert np.array_equal(first.predict_proba(X), expected)
    assert np.array_equal(fit(random_state=0).predict_proba(X), expected)
    assert list(_trainers._idle.values())[-1] is planned
    with ThreadPoolExecutor(3) as pool:
        assert all(
            np.array_equal(each.predict_proba(X), expected)
            for each in pool.map(lambda _: fit(random_state=0), range(6))
        )


def test_partial_fit_draws_new_dropout_masks():
    model = MLPClassifier(dropout=0.5, learning_rate_init=1e-20, shuffle=False, random_state=0)
    model.partial_fit(X, LABELS, classes=LABELS).partial_fit(X, LABELS)
    model = pickle.loads(pickle.dumps(model)).partial_fit(X, LABELS)
    assert len(set(model.loss_curve_)) == 3


def test_assigned_weights_are_used():
    model = MLPRegressor(hidden_layer_sizes=(), max_iter=1, learning_rate_init=1e-9).fit(X, X[:, 0])
    model.coefs_[0], model.intercepts_ = np.eye(6)[:, 1:2], [np.ones(1)]
    assert_close(model.predict(X), X[:, 1] + 1)
    assert_close(model.partial_fit(X, X[:, 0]).predict(X), X[:, 1] + 1, np.float32)


def test_random_state_fixes_a_fit_and_leaves_the_global_seed_alone():
    def fit(random_state):
        return MLPClassifier(max_iter=3, dropout=0.5, random_state=random_state).fit(X, LABELS).loss_curve_

    def draws():
        return [fo.FC(2, 2).weight.data, fo.Dropout()(X), fo.functional.rand_like(X)]

    fo.seed(1)
    expected = draws()
    fo.seed(1)
    first = fit(0)
    assert all(map(np.array_equal, draws(), expected))
    fo.seed(2)
    assert fit(0) == first != fit(1)
    assert first[-1] > MLPClassifier(max_iter=3, random_state=0).fit(X, LABELS).loss_  # dropout does drop


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_class_weights_are_sample_weights(task):
    from sklearn.utils.class_weight import compute_sample_weight

    model, y = MLPClassifier(max_iter=3, random_state=0), TASKS[task][2]
    for class_weight in ["balanced", {y[0]: 5}] if y.ndim == 1 else ["balanced"]:
        expected = copy.copy(model).fit(X, y, compute_sample_weight(class_weight, y))
        assert_close(copy.copy(model).set_params(class_weight=class_weight).fit(X, y).coefs_[0], expected.coefs_[0])


def test_a_batch_without_weight_does_no_harm():
    model = MLPRegressor(max_iter=2, batch_size=50, shuffle=False).fit(X, X[:, 0], np.arange(450) >= 50)
    assert np.isfinite(model.loss_)


def test_data_frames():
    frame = needs("pandas").DataFrame(X, columns=list("abcdef")).assign(g=X[:, 0] > 0, h=LABELS)
    y = frame.h.astype(str).astype("category")
    model = MLPClassifier(max_iter=2, random_state=0)
    expected = model.fit(frame.to_numpy(float), np.array(y, str)).predict(frame.to_numpy(float))
    assert np.array_equal(model.fit(frame, y).predict(frame), expected) and model.feature_names_in_[-1] == "h"


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_sparse_input_is_never_made_dense(rng, solver):
    rows, columns = 4000, 50_000
    x = sparse.csr_array((np.ones(rows), (np.arange(rows), rng.integers(0, columns, rows))), (rows, columns))
    tracemalloc.start()
    MLPRegressor(hidden_layer_sizes=2, solver=solver, max_iter=2).fit(x, rng.normal(size=rows)).predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows * columns * 4 / 10


@pytest.mark.parametrize("options", [{}, dict(early_stopping=True), dict(solver="lbfgs")])
def test_ctrl_c_keeps_what_was_learned(monkeypatch, options):
    model = MLPClassifier(random_state=0, **options)
    expected = copy.copy(model).set_params(max_iter=3).fit(X, LABELS)

    def advance(*_, calls=iter(range(2)), **__):  # noqa: B008
        if next(calls, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr(fastops.sklearn._base, "_advance", advance)
    with pytest.warns(UserWarning, match=_solvers.INTERRUPTED):
        model.fit(X, LABELS)
    assert model.n_iter_ == 3 and np.array_equal(model.predict_proba(X), expected.predict_proba(X))


def test_verbose_shows_a_progress_bar(capsys):
    MLPClassifier(max_iter=2).fit(X, LABELS)
    assert capsys.readouterr() == ("", "")
    MLPClassifier(max_iter=2, verbose=True, early_stopping=True).fit(X, LABELS)
    assert "2/2" in (shown := capsys.readouterr().err) and "score=" in shown


def test_many_threads_predict_at_once():
    model = MLPClassifier(max_iter=1).fit(X, LABELS)
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(y, model.predict_proba(X)) for y in pool.map(model.predict_proba, [X] * 40))


def test_a_parallel_search_shares_the_cores():
    code = """
        import joblib, numpy as np, fastops as fo
        from sklearn.model_selection import GridSearchCV
        from fastops.sklearn import MLPRegressor
        x = np.random.default_rng(0).normal(size=(60, 3))
        threads = lambda *_: fo.get_num_threads()
        search = GridSearchCV(MLPRegressor(max_iter=2), {"alpha": [0, 1]}, scoring=threads, n_jobs=2)
        assert 1 <= search.fit(x, x[:, 0]).best_score_ <= max(joblib.cpu_count() // 2, 1)
    """
    run_python(code, env={"OMP_NUM_THREADS": None})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(activation="gelu"), "activation must be one of"), (dict(alpha=-1), "alpha"), (dict(tol=np.nan), "tol"),
        (dict(hidden_layer_sizes=(3, 0)), "hidden_layer_sizes"), (dict(batch_size=0), "batch_size"),
        (dict(dropout=1), "dropout"), (dict(dropout=0.1, solver="lbfgs"), "stochastic"), (dict(dtype=int), "dtype"),
        (dict(early_stopping=True, validation_fraction=0.001), "too small"),
        (dict(class_weight="even"), "class_weight"), (dict(dtype=None), "dtype"),
        (dict(solver="sgd", learning_rate_init=1e30), "non-finite"),
    ],
)  # fmt: skip
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        MLPClassifier(max_iter=3, **options).fit(X, LABELS)


def test_bad_continuations():
    with pytest.raises(ValueError, match="classes must be passed"):
        MLPClassifier().partial_fit(X, LABELS)
    model = MLPClassifier(max_iter=1).partial_fit(X, LABELS, classes=LABELS)
    with pytest.raises(ValueError, match="not in classes_"):
        model.partial_fit(X, LABELS + 1)
    with pytest.raises(ValueError, match="same classes"):
        model.set_params(warm_start=True).fit(X, LABELS % 20)
    with pytest.raises(ValueError, match="y needs 2"):
        MLPRegressor().partial_fit(X, X[:, 0]).partial_fit(X, X[:, :2])
    assert not hasattr(MLPClassifier(solver="lbfgs"), "partial_fit")


@pytest.mark.parametrize("seed", range(3))
def test_lbfgs_on_a_column_of_another_scale(seed):
    x = X[:300, :5] * [1, 1, 1, 1, 1000] + [0, 0, 0, 0, 5000]
    y = X[:300, :5] @ [1, -2, 3, 1, 1]
    ours, wide = (MLPRegressor(solver="lbfgs", random_state=seed, dtype=kind).fit(x, y) for kind in ("f4", "f8"))
    assert ours.n_iter_ == wide.n_iter_ > 20 and ours.coefs_[0].dtype == np.float32
    assert ours.score(x, y) == pytest.approx(wide.score(x, y), abs=1e-3) and ours.score(x, y) > 0.9


def test_multilabel_targets_of_0_and_255():
    ours, theirs, y = twins("multilabel")
    assert_alike(ours.fit(X, 255 * y), theirs.fit(X, 255 * y))
    assert_close(ours.predict_proba(X), twins("multilabel")[0].fit(X, y).predict_proba(X))


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_the_loss_is_clipped_on_unscaled_data(task):
    ours, theirs, y = twins(task, max_iter=3)
    assert_close(ours.fit(1000 * X, y).loss_curve_, theirs.fit(1000 * X, y).loss_curve_, slack=1e9)


def test_a_random_state_for_two_fits_of_one_batch():
    ours, theirs, y = twins("regression", batch_size=450)
    for each in ours, theirs:
        each.set_params(random_state=np.random.RandomState(0)).fit(X, y).fit(X, y)
    assert_alike(ours, theirs)


def test_a_validation_set_of_ones_own():
    y = np.where(X[:, 0] > 0, "high", "low")
    fitted = MLPClassifier(8, random_state=0, learning_rate_init=0.01).fit(
        X[:300], y[:300], X_val=X[300:], y_val=y[300:]
    )
    assert fitted.n_iter_ < 200 and fitted.t_ == 300 * fitted.n_iter_
    assert fitted.score(X[300:], y[300:]) == max(fitted.validation_scores_) > 0.9
    with pytest.raises(ValueError, match="together"):
        fitted.fit(X, y, X_val=X)
    with pytest.raises(ValueError, match="features"):
        fitted.fit(X, y, X_val=X[:, :3], y_val=y)


@pytest.mark.parametrize("imports", ["skl2onnx, fastops.sklearn", "fastops.sklearn, skl2onnx"])
def test_skl2onnx_converts_them(imports):
    needs_skl2onnx(), needs("onnxruntime", in_this_process=False)
    run_python(f"""
        import {imports}, numpy as np, onnxruntime
        from fastops.sklearn import MLPClassifier, MLPRegressor
        x = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
        for fitted, method, options in [
            (MLPClassifier(5, max_iter=3).fit(x, x.argmax(1)), "predict_proba", {{"zipmap": False}}),
            (MLPRegressor(hidden_layer_sizes=5, activation="softplus", max_iter=3).fit(x, x[:, 0]), "predict", None),
            (MLPRegressor(loss="poisson", max_iter=3).fit(x, abs(x[:, 0])), "predict", None),
        ]:
            session = onnxruntime.InferenceSession(skl2onnx.to_onnx(fitted, x, options=options).SerializeToString())
            np.testing.assert_allclose(session.run(None, {{"X": x}})[-1].squeeze(), getattr(fitted, method)(x),
                atol=1e-5)
    """)  # fmt: skip
