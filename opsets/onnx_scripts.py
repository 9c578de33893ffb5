"""Inlines functions that are written in onnxscript, without importing it."""

from __future__ import annotations

import inspect
import sys
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import onnx

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.inlining import Function
from mil2onnx.graph.nodes import Tensor

if TYPE_CHECKING:
    from onnxscript import OnnxFunction

Script: TypeAlias = "OnnxFunction[..., Any]"  # What `@script()` makes of a function.
COMPILED_FORMULAS = Path(__file__).with_name("formulas.binpb")


def is_script(function: object) -> TypeGuard[Script]:
    """Whether it is a script, which only a program that has imported onnxscript can have."""
    onnxscript = sys.modules.get("onnxscript")
    return onnxscript is not None and isinstance(function, onnxscript.OnnxFunction)


def input_names(script: Script) -> list[str]:
    """The parameters that are tensors. The others are attributes."""
    return [str(value.name) for value in script.function_ir.inputs]


def inline(b: GraphBuilder, script: Script, /, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
    return _parsed(script).inline(b, inputs, attributes)


@cache
def formula(name: str) -> Function:
    """One of the functions in `formulas.py`, as it was compiled ahead."""
    protos = {
        each.name: each for each in onnx.ModelProto.FromString(COMPILED_FORMULAS.read_bytes()).functions
    }
    calls = [node for node in protos[name].node if node.domain]
    return Function(protos[name], {}, {(node.domain, node.op_type): formula(node.op_type) for node in calls})


@cache
def _parsed(script: Script) -> Function:
    parameters = inspect.signature(script.function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    callees = {key: _parsed(callee) for key, callee in _callees(script).items()}
    return Function(script.to_function_proto(), defaults, callees)


def _callees(script: Script) -> dict[tuple[str, str], Script]:
    """The scripts that this one calls, by the domain and name that its nodes have."""
    found: dict[tuple[str, str], Script] = {}
    for node in script.function_ir.all_nodes():
        callee = node.meta.get("callee")
        if is_script(callee) and found.setdefault((node.domain, node.op_type), callee) is not callee:
            raise Mil2OnnxError(f"the script {script.name} calls two scripts that are named {callee.name}")
    return found
