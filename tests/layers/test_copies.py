"""Copies keep their random state, but no two dropout layers of one model draw the same masks."""

import copy
import pickle

import numpy as np
import pytest

import fastops as fo

ONES = np.ones((200, 200), np.float32)


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


def assert_four_independent_masks(model):
    for _ in range(3):
        assert (model(ONES) != 0).mean() == pytest.approx(1 / 16, abs=0.006)  # five standard deviations


class Holder(fo.Layer):
    """A NumPy layer that keeps its blocks as attributes, in a list or in a dict."""

    def __init__(self, blocks, how):
        super().__init__()
        self.run = lambda: [*blocks]
        if how == "attributes":
            for index, block in enumerate(blocks):
                setattr(self, f"block{index}", block)
        else:
            self.blocks = {"all": tuple(blocks), "owner": [self]} if how == "dict" else list(blocks)

    def forward(self, x):
        for block in self.run():
            x = block(x)
        return x


MODELS = {
    "flat": lambda blocks: fo.Sequential(*blocks),
    "nested": lambda blocks: fo.Sequential(fo.Add(fo.Sequential(*blocks[:2])), fo.Concat(fo.Sequential(*blocks[2:]))),
    **{how: lambda blocks, how=how: Holder(blocks, how) for how in ("attributes", "list", "dict")},
    "mixed": lambda blocks: fo.Sequential(blocks[0], Holder(blocks[1:2], "list"), Holder(blocks[2:], "attributes")),
}


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, pickled])
@pytest.mark.parametrize("kind", MODELS)
def test_clones_of_a_layer(clone, kind):
    layer = fo.Dropout()
    assert_four_independent_masks(MODELS[kind]([layer, *(clone(layer) for _ in range(3))]))


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
def test_clones_of_a_block_of_clones(clone):
    layer = fo.Dropout()
    block = fo.Sequential(layer, clone(layer))
    assert_four_independent_masks(fo.Sequential(clone(block), clone(block)))
    block(ONES)
    assert_four_independent_masks(fo.Sequential(block, clone(block)))


def test_a_clone_that_joins_a_model_which_has_run():
    model = fo.Sequential(*(fo.Dropout() for _ in range(4)))
    model(ONES)
    model[0] = copy.deepcopy(model[3])
    assert_four_independent_masks(model)


def test_a_clone_does_not_repeat_masks_a_step_later():
    first = fo.Dropout()
    second = copy.deepcopy(first)
    seen = first(ONES)
    assert not np.array_equal(fo.Concat(first, second)(ONES)[:, 200:], seen)


def test_blocks_that_load_one_checkpoint(tmp_path):
    blocks = [fo.Sequential(fo.BatchNorm(200, eps=0).eval(), fo.Dropout()) for _ in range(4)]
    model = fo.Sequential(*blocks)
    model(ONES)
    fo.save(tmp_path / "m", blocks[0], fo.Adam(blocks[0].parameters()))
    for block in blocks:
        fo.load(tmp_path / "m", block, fo.Adam(block.parameters()))
    assert_four_independent_masks(model)


@pytest.mark.parametrize("has_run", [False, True])
def test_a_model_of_clones_copies_and_resumes_exactly(tmp_path, has_run):
    def make():
        layer = fo.Dropout()
        return fo.Sequential(fo.FC(200, 200), *(copy.deepcopy(layer) for _ in range(3)))

    model, resumed = make(), make()
    if has_run:
        model(ONES)
    fo.save(tmp_path / "m", model, fo.Adam(model.parameters()))
    fo.load(tmp_path / "m", resumed, fo.Adam(resumed.parameters()))
    results = [each(ONES) for each in (copy.deepcopy(model), pickled(model), resumed, model)]
    assert all(np.array_equal(result, results[0]) for result in results)


def test_the_first_of_equal_streams_and_clones_in_other_models_keep_their_masks():
    layer = fo.Dropout()
    alone, later = copy.deepcopy(layer), copy.deepcopy(layer)
    assert np.array_equal(fo.Concat(layer, later)(ONES)[:, :200], alone(ONES))
