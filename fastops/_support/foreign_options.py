"""Finds the options in another library's optimizer state that would change the update, so that none is dropped."""

from collections.abc import Collection, Mapping

import numpy as np

# How PyTorch computes a step, what schedulers note, and labels. A key that ends in "_lr" is a scheduler's too.
HARMLESS = {
    "foreach", "fused", "capturable", "differentiable",
    "base_momentum", "max_momentum", "lr_scale", "name", "param_names",
}  # fmt: skip


def check(group: Mapping[str, object], followed: Collection[str]) -> None:
    """Raises for each option of a parameter group that is switched on and not followed."""
    dropped = [
        f"{key}={value!r}"
        for key, value in group.items()
        if key not in followed and key not in HARMLESS and not str(key).endswith("_lr") and _is_on(value)
    ]
    if dropped:
        raise ValueError(
            f"the state has {', '.join(dropped)}, which this optimizer cannot follow; "
            "to go on without an option, delete it from param_groups"
        )


def _is_on(value: object) -> bool:
    return value is not None and not (np.isscalar(value) and value == 0)
