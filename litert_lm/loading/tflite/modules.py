"""Which module of the source checkpoint a product came from, so that a LoRA adapter can find it.

The converter names a tensor after the modules of all the ops that it was merged from, such as
".../LlamaDecoderLayer_3/LlamaMLP_mlp/Linear_up_proj;". A weight that had a scale folded in loses its module's name.
"""

import re

from litert_lm.loading.tflite.schema import Tensor

_PROJECTION = re.compile(
    rb"DecoderLayer_(\d{1,4})/[\w.]{1,200}_(self_attn|mlp)/[\w.]{0,200}Linear_(\w{1,16}_proj)(?:;|$)"
)
_MAX_NAME = 8192


def _projections(tensor: Tensor) -> set[tuple[bytes, ...]]:
    return set(_PROJECTION.findall(tensor.name)) if len(tensor.name) <= _MAX_NAME else set()


class ModuleNames:
    def __init__(self) -> None:
        self._taken: set[tuple[bytes, ...]] = set()

    def claim(self, weight: Tensor, result: Tensor) -> str:
        """Empty unless both names agree on one new module. They also list earlier products of the same input."""
        modules = (_projections(weight) & _projections(result)) - self._taken
        if len(modules) != 1:
            return ""
        self._taken |= modules
        return b".".join([b"model.layers", *modules.pop()]).decode()
