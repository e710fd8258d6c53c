"""Weights as other libraries store them. test_with_torch.py and test_with_paddle.py have those libraries write them."""

import json

import numpy as np
import pytest
from helpers import assert_same_state, randomise
from safetensors.numpy import save_file

import fastops as fo
from fastops._disk import tensor_file

INDEX = "model.safetensors.index.json"


def network():
    return fo.Sequential(fo.FC(3, 3), fo.BatchNorm(3), fo.FC(3, 3))


@pytest.fixture
def sharded(tmp_path):
    state = network().state_dict()
    places = {key: f"part-{key[0]}.safetensors" for key in state}
    for name in set(places.values()):
        save_file({key: state[key] for key in state if places[key] == name}, tmp_path / name)
    (tmp_path / INDEX).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": places}))
    return state


@pytest.mark.parametrize("name", ["", INDEX])
def test_shards(tmp_path, sharded, name):
    model = network()
    fo.load(tmp_path / name, model)
    assert_same_state(model.state_dict(), sharded)


def test_a_folder_with_one_file(tmp_path):
    model, other = network(), network()
    with pytest.raises(ValueError, match="holds no"):
        fo.load(tmp_path, model)
    fo.save(tmp_path / "a.safetensors", other, extra="a")
    assert fo.load(tmp_path, model) == "a"
    fo.save(tmp_path / "b.safetensors", other)
    with pytest.raises(ValueError, match="several.*a.safetensors.*b.safetensors"):
        fo.load(tmp_path, model)
    fo.save(tmp_path / "model.safetensors", other, extra="model")
    assert fo.load(tmp_path, model) == "model"


def moved(name):
    def damage(folder):
        index = json.loads((folder / INDEX).read_text())
        index["weight_map"]["2.bias"] = name
        (folder / INDEX).write_text(json.dumps(index))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "part-2.safetensors").unlink(), "'part-2.safetensors': it is missing"),
        (lambda folder: (folder / "part-2.safetensors").write_bytes(b"1"), "'part-2.safetensors'.*truncated"),
        (lambda folder: (folder / INDEX).write_text("{"), "not JSON"),
        (lambda folder: (folder / INDEX).write_text("[]"), "no weight_map"),
        (moved(3), "no weight_map"),
        (moved("part-0.safetensors"), "lacks '2.bias'"),
        (moved("../part-2.safetensors"), "index's folder"),
        (moved("/part-2.safetensors"), "index's folder"),
    ],
)
def test_bad_shards_name_their_fault_and_change_nothing(tmp_path, sharded, damage, message):
    damage(tmp_path)
    model = network()
    before = model.state_dict()
    with pytest.raises(ValueError, match=message):
        fo.load(tmp_path, model)
    assert_same_state(model.state_dict(), before)


def test_ties_supply_only_missing_keys(tmp_path):
    state, model = network().state_dict(), network()
    del state["2.weight"]
    notes = {"net.2.weight": "net.0.weight", "net.2.bias": "net.0.bias", "best": "net.0.bias"}
    save_file({f"net.{key}": array for key, array in state.items()}, tmp_path / "m", notes)
    fo.load(tmp_path / "m", model, rename=lambda key: key.removeprefix("net."))
    assert np.array_equal(model[2].weight.data, state["0.weight"])
    assert np.array_equal(model[2].bias.data, state["2.bias"])


@pytest.mark.parametrize("dtype_name", ["F8_E4M3", "F4", "C64"])
def test_an_unreadable_tensor_matters_only_if_it_is_wanted(tmp_path, monkeypatch, dtype_name):
    source, model = fo.FC(2, 2), fo.FC(2, 2)
    with monkeypatch.context() as patch:
        patch.setattr(tensor_file, "DTYPES", {"F32": "<f4", dtype_name: "u1"})
        (tmp_path / "m").write_bytes(
            b"".join(tensor_file.encode({**source.state_dict(), "odd": np.zeros(2, "u1")}, {}))
        )
    for options in {}, dict(strict=False, rename={"odd": "bias"}.get):
        with pytest.raises(ValueError, match=f"'odd' has dtype {dtype_name}"):
            fo.load(tmp_path / "m", model, **options)
    for options in dict(rename=lambda key: None if key == "odd" else key), dict(strict=False):
        model = fo.FC(2, 2)
        fo.load(tmp_path / "m", model, **options)
        assert_same_state(model.state_dict(), source.state_dict())


def test_paddles_layout(tmp_path, rng):
    def make():
        return fo.Sequential(fo.FC(300, 300), fo.BatchNorm(300), fo.LayerNorm((2, 3)))

    source, model = randomise(make(), rng), make()
    save_file(source.convert_weights_to_paddle(), tmp_path / "m")
    fo.load(tmp_path / "m", model, framework="paddle")
    assert_same_state(model.state_dict(), source.state_dict())
    fo.save(tmp_path / "ours", source)
    with pytest.raises(ValueError, match="not Paddle's"):
        fo.load(tmp_path / "ours", model, framework="paddle")
    with pytest.raises(ValueError, match="framework must be one of"):
        fo.load(tmp_path / "m", model, framework="jax")


@pytest.mark.parametrize("make", [network, lambda: fo.FC(2, 3), lambda: fo.LayerNorm((2, 3))])
def test_errors_suggest_paddles_layout_only_where_it_fits(tmp_path, make):
    state = make().convert_weights_to_paddle()
    save_file(state, tmp_path / "m")
    with pytest.raises(ValueError, match="framework='paddle'"):
        fo.load(tmp_path / "m", make())
    with pytest.raises(ValueError, match="convert_weights_from_paddle"):
        make().load_state_dict(state)
    with pytest.raises(ValueError) as caught:
        fo.FC(5, 7).load_state_dict(state)
    assert "addle" not in str(caught.value)


def test_uint16_from_paddle_is_bfloat16_for_float_arrays(tmp_path):
    state = {"weight": np.array([[48889]], np.uint16), "bias": np.array([48889], np.int32), "ids": np.uint16([48889])}
    save_file(state, tmp_path / "m")
    for load in (
        lambda m: m.convert_weights_from_paddle(state),
        lambda m: fo.load(tmp_path / "m", m, framework="paddle"),
    ):
        layer = fo.FC(1, 1)
        layer.register_buffer("ids", [0])
        load(layer)
        assert [array.item() for array in layer.state_dict().values()] == [-0.486328125, 48889, 48889]
    layer.load_state_dict(state)
    assert layer.weight.data.item() == 48889
