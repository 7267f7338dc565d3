"""Writes a random .litertlm file with the published Gemma 4 E2B's shapes and quantisation. Google's runtime runs it.

python -m benchmarks.random_litertlm FILE.litertlm
"""

import json
import sys
from pathlib import Path

from benchmarks.random_models import _tokenizer
from tests.support import tflite
from tests.support.mobile_gemma import Layer, Shapes, sections


def _layer(index):
    is_local = index % 5 != 4
    return Layer(256 if is_local else 512, is_local, owner=index if index < 15 else 13 if is_local else 14)


E2B = Shapes(
    layers=tuple(map(_layer, range(35))),
    vocabulary=262144,
    width=1536,
    hidden=6144,
    per_layer=256,
    heads=8,
    cache_heads=1,
    window=512,
    context=32003,
    prefill_rows=(128, 1024),
    flattens_mask=False,
    drafter_width=256,
)

if __name__ == "__main__":
    tokenizer = tflite.tokenizer_section(json.dumps(_tokenizer(E2B.vocabulary)))
    tflite.write_litertlm(Path(sys.argv[1]), sections(tokenizer, E2B))
