"""A network as an ONNX file, which the pipeline runs and training can go on from."""

import base64
import json
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript  # noqa: F401 - torch would miss it only after the training.
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from malus.errors import FileError
from malus.learn.layers import Network
from malus.processing.models import VERSION, Model
from malus.storage.stored import reading


def exported(network: Network, name: str, facts: Mapping[str, Any]) -> bytes:
    cells = [2 * torch.export.Dim(axis, min=4) for axis in ("rows", "columns")]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.eval(),
            (torch.rand(1, 1, 48, 64),),
            input_names=["mosaic"],
            output_names=["cells"],
            dynamic_shapes=[{2: cells[0], 3: cells[1]}],
            opset_version=18,
            verbose=False,
        )
    model = program.model_proto
    graph = model.graph
    # The exporter's notes hold paths of the machine that trained.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    del graph.value_info[:]
    about = {"version": VERSION, "network": name, "reach": network.reach}
    about |= {"layout": network.layout, **facts}
    # The graph has them folded into its filters, from which training couldn't go on.
    parameters = parameters_to_vector(network.parameters()).detach().numpy().astype("<f4")
    texts = {"malus": json.dumps(about), "parameters": base64.b64encode(parameters).decode()}
    onnx.helper.set_model_props(model, texts)
    return bytes(model.SerializeToString())


def load_parameters(network: Network, name: str, path: Path) -> None:
    """Take over the parameters of an exported network of the same kind."""
    model = Model(path)
    model.check_layout(network.layout)
    if model.network != name:
        raise FileError(f"{path}: holds the network {model.network!r}, not {name!r}.")
    count = sum(parameter.numel() for parameter in network.parameters())
    with reading(path):
        values = np.frombuffer(base64.b64decode(model.texts["parameters"]), "<f4").reshape(count)
    vector_to_parameters(torch.from_numpy(values.astype(np.float32)), network.parameters())
