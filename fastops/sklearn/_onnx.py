"""Makes the estimators known to skl2onnx, now or whenever that is imported. Importing it here would take a second."""

import copy
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

from fastops.sklearn._estimators import MLPClassifier, MLPRegressor


def _convert(scope: Any, operator: Any, container: Any) -> None:
    """By the converter of scikit-learn's own. For an activation that it lacks, another stands in."""
    from skl2onnx.common._registration import get_converter

    estimator, first = operator.raw_operator, len(container.nodes)
    operator.raw_operator = stand_in = copy.copy(estimator)
    stand_in.activation = {"softplus": "relu"}.get(estimator.activation, estimator.activation)
    stand_in.out_activation_ = {"exp": "logistic"}.get(estimator.out_activation_, estimator.out_activation_)
    try:
        get_converter(operator.type.replace("Fastops", "Sklearn"))(scope, operator, container)
    finally:
        operator.raw_operator = estimator
    nodes = container.nodes[first:]
    for node in nodes:
        if node.op_type == "Relu" and estimator.activation == "softplus":
            node.op_type = "Softplus"
    if estimator.out_activation_ == "exp":
        [node for node in nodes if node.op_type == "Sigmoid"][-1].op_type = "Exp"


def _register() -> None:
    from skl2onnx import update_registered_converter
    from skl2onnx.common._registration import get_converter, get_shape_calculator

    for kind in MLPClassifier, MLPRegressor:
        theirs = f"Sklearn{kind.__name__}"
        options = get_converter(theirs).get_allowed_options()
        update_registered_converter(
            kind, f"Fastops{kind.__name__}", get_shape_calculator(theirs), _convert, options=options
        )


class _AfterImport:
    """An entry of `sys.meta_path` that has skl2onnx imported as usual, and then registers."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "skl2onnx" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            spec.loader, execute = copy.copy(spec.loader), spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register
        return spec


def register() -> None:
    if sys.modules.get("skl2onnx"):
        _register()
    else:
        sys.meta_path.insert(0, _AfterImport())
