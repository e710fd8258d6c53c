"""Brings what a release has stored up to today's form. No other code knows of earlier forms.

A pickle names a class by its module, and holds its attributes by name. Renaming one of those needs a migration here:

- the public classes, and all that lies in `layers`, `optimizers`, `sklearn` and `text`;
- `_plan.pipeline`, `_plan.stored` and `_run.randomness`;
- `files.listing`, `files.graph_file` and `files.onnx.model`.

tests/fixtures/ has each release's files and pickles.
"""

from collections.abc import Callable
from typing import Any

State = dict[str, Any]


def optimizer(state: State, moments: int, new_stream: Callable[[], object], new_sums: Callable[[], object]) -> State:
    """85bf80b's has no groups, no count of its updates and no accumulation.

    38f40c7's has no stream of noise either, and after an interrupted first step it may hold only some of the moments.
    """
    if "_places" in state:
        return state
    whole = {index: arrays for index, arrays in state["_state"].items() if len(arrays) == moments}
    added = dict(_places=[range(len(state["_params"]))], _own=[{}], _updates=[int(state["_steps"].max())])
    return {
        **state,
        **added,
        "_state": whole,
        "_stream": state.get("_stream") or new_stream(),
        "_accumulation": new_sums(),
    }


def optimizer_record(record: State) -> State:
    """A checkpoint's record of one optimizer. With a single group it has the form of 85bf80b, which has no others."""
    return {"groups": [record["settings"]], **record} if "settings" in record else record


class Dropped:
    """Takes the state of an object whose class has gone."""


def text_predictor(state: State) -> State:
    """85bf80b's has a `Padding`, which filled batches up to a few sizes."""
    return {name: part for name, part in state.items() if name != "_padded"}


def training_record(record: State) -> State:
    """A checkpoint's record of training. 38f40c7's has no streams of noise."""
    return {"noise": {}, **record}
