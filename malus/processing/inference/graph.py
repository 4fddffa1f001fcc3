"""Parses an ONNX model into the executor's nodes and constants."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from malus.errors import InputError
from malus.processing.inference.operators import OPERATORS, OPSETS, PACK_WEIGHTS, make_box_filter

_STANDARD_DOMAINS = ("", "ai.onnx")
_CONSTANT_DTYPES = {"value": None, "value_int": "i8", "value_ints": "i8"}
_CONSTANT_DTYPES |= {"value_float": "f4", "value_floats": "f4"}


class UnsupportedGraphError(Exception):
    """The graph is valid ONNX, but uses something that the executor does not implement."""


@dataclass
class Node:
    operator: str
    inputs: list[str]
    """An empty name is an omitted optional input."""
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)


def parse_graph(content: bytes, output_name: str) -> tuple[list[Node], dict[str, Any]]:
    """Return a serialised model's nodes in execution order, and its constants as NumPy arrays."""
    onnx = _import_onnx()
    model = onnx.load_model_from_string(content)
    for opset in model.opset_import:
        if opset.domain in _STANDARD_DOMAINS and opset.version not in OPSETS:
            raise UnsupportedGraphError(
                f"its opset is {opset.version}, not {OPSETS[0]} to {OPSETS[-1]}"
            )
    constants = {tensor.name: _convert_value(tensor) for tensor in model.graph.initializer}
    nodes: list[Node] = []
    for proto in model.graph.node:
        name = proto.op_type
        if proto.domain not in _STANDARD_DOMAINS or name not in (*OPERATORS, "Constant"):
            full_name = f"{proto.domain}.{name}".lstrip(".")
            raise UnsupportedGraphError(f"the operator {full_name} is not supported")
        attributes = {
            attribute.name: _convert_value(onnx.helper.get_attribute_value(attribute))
            for attribute in proto.attribute
        }
        nodes += _lower_node(Node(name, [*proto.input], [*proto.output], attributes), constants)
    for name, array in constants.items():
        if array.dtype != np.float32 and array.dtype.kind != "i":
            raise UnsupportedGraphError(f"the constant {name!r} is {array.dtype}, not float32")
    return _fuse_activations(nodes, output_name), constants


def _import_onnx() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise InputError(
            f"networks on a GPU need the package onnx ({error}). "
            "Install Malus with its learned extra"
        ) from error
    return onnx


def _convert_value(value: Any) -> Any:
    """Convert an attribute or an initializer: bytes to str, and a tensor to a NumPy array."""
    onnx = _import_onnx()
    if not isinstance(value, onnx.TensorProto):
        return value.decode() if isinstance(value, bytes) else value
    if value.data_location == onnx.TensorProto.EXTERNAL:
        raise UnsupportedGraphError(f"the tensor {value.name!r} is stored in another file")
    return onnx.numpy_helper.to_array(value)


def _lower_node(node: Node, constants: dict[str, Any]) -> list[Node]:
    """Return the nodes that implement `node`, and add any constants that they need."""
    attributes, result = node.attributes, node.outputs[0]
    if node.operator == "Constant":
        ((key, value),) = attributes.items()
        if key not in _CONSTANT_DTYPES:
            raise UnsupportedGraphError(f"Constant with {key} is not supported")
        constants[result] = np.asarray(value, _CONSTANT_DTYPES[key])
        return []
    if node.operator == "Split":
        attributes["num_outputs"] = len(node.outputs)
    if node.operator == "AveragePool":
        node.inputs.append(f"{result}\0filter")
        constants[node.inputs[1]] = make_box_filter(attributes["kernel_shape"])
    if node.operator not in ("Conv", "AveragePool"):
        return [node]
    weights, node.inputs[1] = node.inputs[1], f"{result}\0packed"
    group = attributes.pop("group", 1)
    return [Node(PACK_WEIGHTS, [weights], [node.inputs[1]], {"group": group}), node]


def _fuse_activations(nodes: list[Node], output_name: str) -> list[Node]:
    """Merge each Relu into the Conv before it, if nothing else reads that Conv's result."""
    use_counts = Counter([output_name, *(name for node in nodes for name in node.inputs)])
    convolutions = {node.outputs[0]: node for node in nodes if node.operator == "Conv"}
    remaining = []
    for node in nodes:
        source = node.inputs[0]
        if node.operator == "Relu" and source in convolutions and use_counts[source] == 1:
            convolutions[source].outputs = node.outputs
            convolutions[source].attributes["fused_relu"] = True
        else:
            remaining.append(node)
    return remaining
