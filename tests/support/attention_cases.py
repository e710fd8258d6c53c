"""Each kind of attention, and the operations on ragged batches."""

from helpers import Formula

import fastops.functional as F

# name: (the shapes of q, k, v and perhaps a mask, or what is `learned`; options, where a shape stands for bools)
CASES = {
    "one": ([(1, 1, 1, 1)] * 3, {}),
    "one_query": ([(2, 3, 1, 21), (2, 3, 203, 21), (2, 3, 203, 70)], {"mask": (2, 1, 1, 203)}),
    "one_query_few_keys": ([(1, 2, 1, 64), (1, 2, 3, 64), (1, 2, 3, 64), (1, 3)], {}),
    "short": ([(2, 3, 5, 7), (2, 3, 9, 7), (2, 3, 9, 19)], {"scale": 0.9}),
    "whole_tiles": ([(2, 2, 64, 32), (2, 2, 96, 32), (2, 2, 96, 64)], {}),
    "blocks": ([(1, 1, 131, 21), (1, 1, 203, 21), (1, 1, 203, 70)], {}),
    "wide": ([(1, 2, 3, 130), (1, 2, 4, 130), (1, 2, 4, 101)], {}),
    "causal": ([(1, 1, 270, 5)] * 3, {"is_causal": True}),
    "causal_more_keys": ([(2, 1, 70, 5), (2, 1, 210, 5), (2, 1, 210, 3)], {"is_causal": True}),
    "causal_more_queries": ([(1, 3, 150, 5), (1, 3, 33, 5), (1, 3, 33, 3)], {"is_causal": True}),
    "padding": ([(3, 2, 67, 8), (3, 2, 101, 8), (3, 2, 101, 8)], {"mask": (3, 1, 1, 101)}),
    "masked_and_causal": ([(2, 2, 101, 8)] * 3, {"mask": (101, 101), "is_causal": True}),
    "hidden_queries": ([(2, 2, 19, 8)] * 3, {"mask": (2, 19, 1)}),
    "learned_mask": ([(1, 1, 70, 6), (1, 1, 99, 6), (1, 1, 99, 4), (70, 99)], {"is_causal": True}),
    "learned_key_mask": ([(2, 3, 70, 6), (2, 3, 99, 6), (2, 3, 99, 4), (2, 1, 1, 99)], {}),
    "shared_keys": ([(2, 3, 9, 6), (2, 1, 11, 6), (1, 11, 4)], {}),
    "matrices": ([(9, 6), (11, 6), (11, 4), (11,)], {}),
    "three_axes": ([(3, 9, 6)] * 3, {"mask": (3, 1, 9)}),
    "five_axes": ([(2, 3, 2, 9, 6)] * 3, {"mask": (3, 1, 9, 9)}),
    "no_keys": ([(2, 2, 3, 4), (2, 2, 0, 4), (2, 2, 0, 5)], {}),
    "no_queries": ([(2, 2, 0, 4), (2, 2, 3, 4), (2, 2, 3, 5)], {}),
    "ragged": ([(240, 3, 9), (240, 3, 9), (240, 3, 20)], {"offsets": [0, 0, 1, 8, 8, 8, 25, 176, 240, 240]}),
    "ragged_causal": ([(300, 1, 4)] * 3, {"offsets": [0, 300], "is_causal": True}),
    "ragged_and_short": ([(600, 2, 16)] * 3, {"offsets": list(range(0, 601, 3))}),
    "window": ([(2, 2, 270, 5)] * 3, {"window": 40}),
    "window_of_itself": ([(1, 2, 150, 5), (1, 2, 70, 5), (1, 2, 70, 3)], {"window": 0}),
    "window_causal_and_masked": ([(1, 1, 230, 5)] * 3, {"window": 100, "is_causal": True, "mask": (230,)}),
    "relative": ([(2, 3, 70, 6), (2, 3, 131, 6), (2, 3, 131, 4), (3, 41)], {"learned": "relative_bias"}),
    "ragged_relative_window": (
        [*[(240, 2, 9)] * 3, (2, 7)],
        {"offsets": [0, 0, 1, 8, 230, 240], "window": 70, "learned": "relative_bias"},
    ),
    "no_rows": ([(0, 2, 4)] * 3, {"offsets": [0, 0, 0]}),
}


def build(name, dtype, rng, **more):
    """A model of the case's arrays, and those. Its `using(module)` is the same function by that module."""
    shapes, options = CASES[name]
    if "mask" in options:
        options = {**options, "mask": rng.random(options["mask"]) < 0.6}

    learned, options = options.get("learned", "mask"), {key: x for key, x in options.items() if key != "learned"}

    def using(module):
        return lambda q, k, v, terms=None: module.attention(q, k, v, **{learned: terms, **options, **more})

    return Formula(using(F), dtype, using=using), [rng.normal(size=shape).astype(dtype) for shape in shapes]
