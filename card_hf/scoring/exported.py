"""Run a backbone in OpenVINO. The tokenizer, the batches and the head stay as they are."""

import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from card_hf.errors import InputError
from card_hf.scoring.rerouting import Forward, Inputs
from card_hf.scoring.tree import TreeMask

# OpenVINO would choose bfloat16 where the processor has it, and pin every process's threads to the same cores.
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
WAY_ROUND = "Use runtime torch."


def import_openvino() -> Any:
    # Without this package OpenVINO reports nothing to its makers. It has no other switch that holds for one process.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        raise InputError('openvino is not installed. Run pip install ".[openvino]" in the card_hf checkout.') from error


class ExportedBackbone:
    """A route for `rerouted`. It exports the first call that it gets, and exports again if the weights change."""

    def __init__(self, backbone: nn.Module) -> None:
        self.backbone = backbone
        self._exported: tuple[Any, Callable[[list[Tensor]], Any]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_exported": None}

    def __call__(self, forward: Forward, inputs: Inputs) -> Any:
        tensors = [each.attention.whole_mask if isinstance(each, TreeMask) else each for each in _tensors(inputs)]
        weights = [(weight.data_ptr(), weight._version) for weight in self.backbone.parameters()]
        key = recursively_apply(lambda each: each.ndim, inputs), weights
        if self._exported is None or self._exported[0] != key:
            self._exported = key, _export(_FlatCall(self.backbone, forward, inputs), tensors)
        outputs = self._exported[1](tensors)
        return forward(**inputs) if outputs is None else outputs


class _FlatCall(nn.Module):
    """One call of a backbone, from a list of tensors to a list of tensors."""

    def __init__(self, backbone: nn.Module, forward: Forward, inputs: Inputs) -> None:
        super().__init__()
        self.backbone, self.call = backbone, lambda tensors: forward(**_filled(inputs, tensors))

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return _tensors(self.call(tensors))


def _export(call: _FlatCall, tensors: list[Tensor]) -> Callable[[list[Tensor]], Any]:
    """The result gives None for inputs of a size that the exported graph does not cover."""
    openvino = import_openvino()
    # torch fixes a size of 1, which is right only for a tree's one row.
    if max(each.ndim for each in tensors) == 2:
        tensors = [each.expand(max(len(each), 2), -1) for each in tensors]
    outputs = call.call(tensors)
    shapes = [dict.fromkeys(range(each.ndim), torch.export.Dim.AUTO) for each in tensors]
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(
                call, ([each.contiguous().clone() for each in tensors],), dynamic_shapes=(shapes,)
            )
            settings = SETTINGS | {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
            compiled = openvino.Core().compile_model(openvino.convert_model(program), "CPU", settings)
    except Exception as error:  # Whatever in a model's code cannot be traced or converted.
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise InputError(f"OpenVINO cannot run it ({type(error).__name__}: {cause}). {WAY_ROUND}") from error
    nodes = (node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
    bounds = [_bounds(size, program) for node in nodes for size in node.meta["val"].shape]

    def run(tensors: list[Tensor]) -> Any:
        given = (size for each in tensors for size in each.shape)
        if not all(low <= size <= high for size, (low, high) in zip(given, bounds, strict=True)):
            return None
        found = compiled([each.numpy() for each in tensors]).to_tuple()
        return _filled(outputs, list(map(torch.from_numpy, found)))

    return run


def _bounds(size: int | torch.SymInt, program: torch.export.ExportedProgram) -> tuple[float, float]:
    if not isinstance(size, torch.SymInt):
        return size, size
    found = next(limits for name, limits in program.range_constraints.items() if str(name) == str(size))
    # torch starts every range at 2, though the graph holds for 1 too.
    return 1 if found.lower <= 2 else float(found.lower), float(found.upper)


def _tensors(nested: Any) -> list[Tensor]:
    found: list[Tensor] = []
    recursively_apply(lambda each: found.append(each) or each, nested)  # type: ignore[func-returns-value]
    return found


def _filled(nested: Any, tensors: list[Tensor]) -> Any:
    """A copy of `nested`, with other `tensors` in the places of its own."""
    remaining = iter(tensors)
    return recursively_apply(lambda _: next(remaining), nested)
