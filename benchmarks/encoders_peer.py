"""Times sentence-transformers in float32 for benchmarks.encoders, in an environment that need not have this package.

It loads, then waits for the texts on its standard input, so that it is never timed beside other work.
"""

import json
import sys
import time

import sentence_transformers
import torch

folder, device = sys.argv[1:]
model = sentence_transformers.SentenceTransformer(folder, device=device, model_kwargs={"dtype": torch.float32})
texts, runs, batch_sizes = json.load(sys.stdin)
seconds = {}
for size in batch_sizes:
    model.encode(texts[: 2 * size], batch_size=size)
    for _ in range(runs):
        began = time.perf_counter()
        vectors = model.encode(texts, batch_size=size)
        seconds[size] = min(time.perf_counter() - began, seconds.get(size, float("inf")))
print(json.dumps({"version": sentence_transformers.__version__, "seconds": seconds, "vectors": vectors[:8].tolist()}))
