"""An encoder's signature as a stage with one row, which holds all of its inputs end to end."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from litert_lm.errors import ModelFormatError, UnsupportedModelError
from litert_lm.graph import DType, Graph, Value, build
from litert_lm.graph.ops import Shape
from litert_lm.loading.litertlm.container import Container, blaming
from litert_lm.loading.tflite.flatbuffer import require
from litert_lm.loading.tflite.importer import Importer
from litert_lm.loading.tflite.node import dtype_of
from litert_lm.loading.tflite.schema import Signature
from litert_lm.media.stage import Run, Stage

_MAX_ELEMENTS = 2**24  # of an input or an output


class Function:
    def __init__(self, signature: Signature, path: Path) -> None:
        self._signature, self._path = signature, path
        self._inputs = {name: signature.subgraph.tensor(index) for name, index in signature.inputs.items()}
        self.inputs: dict[str, Shape] = {name: tensor.shape for name, tensor in self._inputs.items()}
        self.outputs = {name: signature.subgraph.tensor(index).shape for name, index in signature.outputs.items()}
        sizes = [int(np.prod(shape)) for shape in (*self.inputs.values(), *self.outputs.values())]
        require(self.outputs and 0 < min(sizes) <= max(sizes) <= _MAX_ELEMENTS, "an encoder has an impossible shape")

    def expect(self, *names: str) -> None:
        if unknown := self.inputs.keys() - set(names):
            raise UnsupportedModelError(f"an encoder takes an input named {min(unknown)!r}, which is not known")

    @property
    def main_output(self) -> str:
        """The one that is not a mask."""
        return min(self.outputs, key=lambda name: ("mask" in name, name not in ("features", "encodings")))

    @cached_property
    def stage(self) -> Stage:
        with blaming(self._path), np.errstate(all="ignore"):
            given = build.given((max(1, sum(tensor.size for tensor in self._inputs.values())),))
            inputs, start = {}, 0
            for name, tensor in self._inputs.items():
                inputs[name] = build.cast(build.narrow(given, start, tensor.size), dtype_of(tensor))
                start += tensor.size
            outputs = Importer().call(self._signature, inputs)
            return Stage(Graph(build.concat(list(map(_flat_floats, outputs.values()))), given), (1,))

    def __call__(self, run: Run, arrays: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """Arrays that it has no input for are left out."""
        parts = [np.ravel(arrays[name]) for name in self._inputs]
        if [len(part) for part in parts] != [tensor.size for tensor in self._inputs.values()]:
            raise ModelFormatError(f"The encoder graphs of {self._path} do not fit together; download it again.")
        (row,) = run(self.stage, [np.concatenate(parts or [np.zeros(1)], dtype=np.float32)[None]])
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.outputs.values()])
        pieces = np.split(row[0], ends[:-1])
        return {name: piece.reshape(shape) for (name, shape), piece in zip(self.outputs.items(), pieces, strict=True)}


def _flat_floats(x: Value) -> Value:
    return build.cast(build.reshape(x, (x.size,)), DType.F32)


def functions(container: Container, role: str, path: Path) -> list[Function]:
    if not (model := container.graph(role)) or not model.signature_names:
        raise ModelFormatError(f"it lacks the {role} graph")
    return [Function(model.signature(name), path) for name in model.signature_names]
