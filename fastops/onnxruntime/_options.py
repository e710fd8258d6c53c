"""The options of a session and of a run. Each is followed, cannot change a result, or is refused."""

import os
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

FOLDER_KEY = "session.model_external_initializers_file_folder_path"
# Entries that only tune ONNX Runtime's own memory, threads and passes, by how their keys begin.
HARMLESS_ENTRIES = (
    "ep.", "memory.", "mlas.", "optimization.disable_specified_optimizers", "optimization.memory_",
    "session.debug_", "session.disable_aot_", "session.disable_double_qdq_", "session.disable_prepacking",
    "session.disable_quant_qdq", "session.dynamic_block_base", "session.enable_quant_qdq_cleanup",
    "session.force_spinning_stop", "session.inter_op", "session.intra_op", "session.qdqisint8allowed",
    "session.strict_shape_", "session.use_device_allocator_", "session.use_env_allocators",
    "session.use_ort_model_bytes_", "session.x64quantprecision", "disable_synchronize_", FOLDER_KEY,
)  # fmt: skip


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _checked_entry(key: str, value: str) -> str:
    is_default = value == "0" or (key, value) == ("session.load_model_format", "ONNX")
    if not is_default and not key.startswith(HARMLESS_ENTRIES):
        raise ValueError(f"fastops.onnxruntime does not follow the entry {key} = {value!r}, which could change results")
    return value


@dataclass(slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0  # the most that a run takes; 0 leaves it to `fastops.set_num_threads`
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    # A session refuses these two.
    enable_profiling: bool = False
    optimized_model_filepath: str | os.PathLike[str] = ""
    # And none of these changes anything.
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict)
    _sizes: dict[str, int] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _checked_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"SessionOptions does not have configuration with key: {key}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def _refused(self, *_: object) -> NoReturn:
        raise ValueError(
            "fastops.onnxruntime takes no custom operators, no initializers from outside, and no sizes by denotation"
        )

    register_custom_ops_library = add_initializer = add_external_initializers = _refused
    add_external_initializers_from_files_in_memory = add_free_dimension_override_by_denotation = _refused


@dataclass(slots=True)
class RunOptions:
    terminate: bool = False  # it is read as a run begins
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _checked_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]
