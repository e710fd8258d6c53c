"""DataFrames, which are taken, and tuples of results, which must not become a batch."""

import numpy as np
import pytest
from helpers import Scale, assert_close, needs

import fastops as fo

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def table():
    return needs("pandas").DataFrame({"size": [0.5, -1.25, 3], "rooms": [1, 2, 7], "colour": ["red", "blue", "red"]})


@pytest.mark.parametrize(
    "vary", [lambda t: t, lambda t: t.convert_dtypes(), lambda t: t.astype({"rooms": "category"}), lambda t: t.iloc[:0]]
)
def test_a_table_of_numbers_and_bools_is_its_float_array(table, vary):
    frame = vary(needs("pandas").get_dummies(table))
    x = frame.to_numpy(float)
    layer = fo.FC(4, 2)
    calls = [layer, fo.freeze(layer), fo.Sequential(Scale(4), fo.ReLU()), fo.freeze(Scale(4)), fo.softplus]
    for call in *calls, lambda x: fo.fc(x, np.ones((2, 4))), lambda target: fo.mse_loss(0 * x, target)[1]:
        assert call(frame).dtype == call(x).dtype
        assert_close(call(frame), call(x))


def test_a_row_of_a_table_and_a_missing_value(table):
    frame = needs("pandas").get_dummies(table).convert_dtypes()
    assert np.array_equal(fo.Identity()(frame.iloc[1]), [-1.25, 2, 1, 0])
    frame.iloc[0, 0] = None
    assert np.isnan(fo.Identity()(frame)).tolist() == [[True] + [False] * 3] + [[False] * 4] * 2


def test_a_column_of_text_is_named(table):
    with pytest.raises(TypeError, match="FC: x must be .* column 'colour'"):
        fo.FC(3, 2)(table)
    table["colour"] = ["1", "2", "3"]
    with pytest.raises(TypeError, match="column 'colour'"):
        fo.softplus(table)


class Halves(fo.Layer):
    def __init__(self, cut):
        super().__init__()
        self.cut = cut

    def forward(self, x):
        return x[:, : self.cut], x[:, self.cut :]

    def backward(self, dy, *, need_dx=True, accumulate=False):
        return np.concatenate(dy, 1)


class Difference(fo.Layer):
    def forward(self, pair):
        return pair[0] - pair[1]

    def backward(self, dy, *, need_dx=True, accumulate=False):
        return dy, -dy


class Passing(fo.Layer):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        return self.second(self.first(x) if self.first else x)


@pytest.mark.parametrize("serve", [lambda model: model, fo.freeze])
def test_tuples_are_named(serve):
    with pytest.raises(ValueError, match=r"layer 'split' \(Halves\).*tuple of 2.*\(3, 1\), \(3, 3\)"):
        serve(fo.Sequential({"split": Halves(1)}))(X)
    for cut in 1, 2:
        for model in (
            fo.Sequential(Halves(cut), fo.ReLU()),
            fo.Add(Halves(cut)),
            fo.Sequential(Halves(cut), fo.FC(6, 1)),
        ):
            with pytest.raises(TypeError, match=r"layer '0' \(Halves\).*tuple of 2.*built-in"):
                serve(model)(X)
        for second in fo.Tanh(), fo.Sequential(Scale(3)):
            with pytest.raises(TypeError, match=f"{second.name}: .*Passing gave it a tuple of 2"):
                serve(Passing(Halves(cut), second))(X)


def test_tuples_that_are_unpacked_again_work():
    layer = Halves(1)
    assert np.array_equal(layer.backward(layer(X)), X) and layer.oc == 1
    model = fo.Sequential(fo.Identity(), Halves(2))
    first, second = model(X)
    assert np.array_equal(model.backward((first, second)), X)
    model = fo.Sequential(Halves(2), Difference(), fo.Identity())
    assert np.array_equal(model(X), first - second)
    assert model.backward(np.ones((3, 2))).tolist() == [[1, 1, -1, -1]] * 3


def test_a_callers_tuple_of_rows_is_a_batch():
    for model in fo.FC(4, 2), fo.Sequential(Scale(4), fo.Tanh()), Passing(None, fo.FC(4, 2)):
        assert np.array_equal(model(tuple(X)), model(X))
