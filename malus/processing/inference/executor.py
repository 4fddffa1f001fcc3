"""Evaluates a parsed graph node by node, and frees each tensor after its last use."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from malus.processing.inference.graph import Node, UnsupportedGraphError, parse_graph
from malus.processing.inference.operators import OPERATORS


class GraphExecutor:
    """A graph with one input and one output, whose constants are on the current device.

    After construction, a run neither waits for the device nor copies from the host, so it can be
    captured in a CUDA graph. The executor must outlive such a graph. Threads may share it.

    Args:
        content: A serialised ONNX model that ONNX Runtime accepts.
        input_name: The graph's input.
        output_name: The graph's output.

    Raises:
        UnsupportedGraphError: Here or in a run, for anything that is not implemented.
    """

    def __init__(self, content: bytes, input_name: str, output_name: str) -> None:
        cupy = sys.modules["cupy"]
        nodes, constants = parse_graph(content, output_name)
        self._input_name, self._output_name = input_name, output_name
        self._constants = {
            name: cupy.asarray(array) if array.dtype == np.float32 else array
            for name, array in constants.items()
        }
        self._nodes: list[Node] = []
        for node in nodes:
            if all(name in self._constants for name in node.inputs if name):
                self._constants |= _evaluate_node(node, self._constants)
            else:
                self._nodes.append(node)
        self._last_uses = {name: i for i, node in enumerate(self._nodes) for name in node.inputs}
        self._last_uses[output_name] = len(self._nodes)
        self._constants = {k: v for k, v in self._constants.items() if k in self._last_uses}
        cupy.cuda.get_current_stream().synchronize()  # Runs may use any stream.

    def run(self, tensor: Any) -> Any:
        """Queue the graph for a float32 CuPy array on the current stream, and return its output."""
        *_, tensors = self._iterate_nodes(tensor)
        return tensors[self._output_name]

    def measure_peak_bytes(self, tensor: Any) -> int:
        """Run the graph, and return the largest total size of its live, non-constant tensors."""
        return max(
            sum(value.nbytes for name, value in tensors.items() if name not in self._constants)
            for tensors in self._iterate_nodes(tensor)
        )

    def _iterate_nodes(self, tensor: Any) -> Iterator[dict[str, Any]]:
        """Yield the live tensors before the first node, and after each one."""
        tensors = self._constants | {self._input_name: tensor}
        yield tensors
        for index, node in enumerate(self._nodes):
            tensors |= _evaluate_node(node, tensors)
            yield tensors
            for name in (*node.inputs, *node.outputs):
                if self._last_uses.get(name, index) == index:
                    tensors.pop(name, None)


def _evaluate_node(node: Node, tensors: dict[str, Any]) -> dict[str, Any]:
    try:
        inputs = [tensors[name] if name else None for name in node.inputs]
        result = OPERATORS[node.operator](*inputs, **node.attributes)
    except (KeyError, TypeError, ValueError) as error:
        raise UnsupportedGraphError(f"its {node.operator} node failed ({error})") from error
    if isinstance(result, np.generic):
        result = np.asarray(result)
    return dict(zip(node.outputs, result if isinstance(result, list) else [result], strict=True))
