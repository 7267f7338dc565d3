"""Named tensors, seen as the tree of modules that transformers has."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from litert_lm.errors import ModelFormatError, UnsupportedModelError
from litert_lm.graph import Value, Weight
from litert_lm.graph import build as b

Tensor: TypeAlias = np.ndarray | Weight


class Checkpoint:
    """Remembers which tensors were taken. One that is left over means that the family misses some of the maths."""

    def __init__(self, tensors: Mapping[str, Tensor], path: Path) -> None:
        self.tensors = dict(tensors)
        self.unused = set(tensors)
        self._path = path

    def take(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ModelFormatError(f"{self._path} calls for the tensor {name}, which the model's weights lack.")
        tensor = self.tensors[name]
        if isinstance(tensor, np.ndarray) and "float" not in tensor.dtype.name:
            raise UnsupportedModelError(f"{name} is stored as {tensor.dtype}; use a checkpoint in F32, F16 or BF16.")
        self.unused.discard(name)
        return tensor

    def take_matrix(self, name: str) -> Weight:
        """The same object each time, so that tied weights are stored once."""
        tensor = self.take(name)
        if isinstance(tensor, np.ndarray):
            if tensor.ndim != 2 or not tensor.size:
                raise ModelFormatError(f"{self._path} calls for {name} to be a matrix, not of shape {tensor.shape}.")
            tensor = self.tensors[name] = Weight.of_floats(tensor)
        return tensor

    def check_all_used(self) -> None:
        if self.unused:
            raise UnsupportedModelError(
                f"The model of {self._path} has {len(self.unused)} tensors that its architecture does not use, such as "
                f"{min(self.unused)}; running without them would give wrong text."
            )


@dataclass(frozen=True)
class Module:
    """`module["mlp"]["up_proj"].linear(x)` uses the tensor mlp.up_proj.weight under it."""

    checkpoint: Checkpoint
    path: str = ""
    adaptable: bool = True  # false where the weights are laid out otherwise than a LoRA adapter expects

    def __getitem__(self, child: str | int) -> "Module":
        return Module(self.checkpoint, f"{self.path}.{child}".lstrip("."), self.adaptable)

    def has(self, name: str) -> bool:
        return self[name].path in self.checkpoint.tensors

    def skip(self, *children: str) -> None:
        """Allows for modules that some checkpoints store although the model never runs them."""
        self.checkpoint.unused -= {self[child][name].path for child in children for name in ("weight", "bias")}

    def array(self, name: str = "weight") -> np.ndarray:
        """In float64, so that constants fold into it with one rounding."""
        tensor = self.checkpoint.take(self[name].path)
        return (tensor.to_float32() if isinstance(tensor, Weight) else tensor).astype(np.float64)

    def matrix(self) -> Weight:
        return self.checkpoint.take_matrix(self["weight"].path)

    def linear(self, x: Value, bias: bool = False) -> Value:
        return b.linear(x, self.matrix(), self.array("bias") if bias else None, self.path if self.adaptable else "")

    def embed_token(self) -> Value:
        return b.embed(self.matrix(), b.token())
