"""Perplexity on each fast path, against the float32 CPU run of the same weights.

    python -m benchmarks.perplexity HuggingFaceTB/SmolLM2-135M-Instruct

The default text is prose from Python's language reference, which comes with the interpreter.
"""

import argparse
import collections
import importlib.util
import math
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import litert_lm as lm
from benchmarks import output
from litert_lm.benchmark.tables import markdown_table

BOUND = 0.005
# name: (the WebGPU implementation, or None for the CPU; rows in a step, or None for as many as fit)
PATHS = {
    "cpu": (None, None),
    "cpu-decode": (None, 1),
    "wgpu": ("wgpu", None),
    "wgpu-batch": ("wgpu", 16),
    "wgpu-decode": ("wgpu", 1),
    "dawn": ("dawn", None),
    "dawn-batch": ("dawn", 16),
}


def default_text():
    paragraphs = "\n\n".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types")).split("\n\n")
    return "\n\n".join(" ".join(each.split()) for each in paragraphs if len(each) > 200 and each[0].isalpha())


def perplexity(model, quantization, text, tokens, window, driver=None, rows=None, exact=False):
    """Also gives the rows of the steps that scored most tokens, which shows what kernels they went through."""
    main = lm.LlmExecutorSettings(lm.ModelAssets(model), lm.Backend.GPU() if driver else lm.Backend.CPU())
    main.quantization, main.max_num_tokens = quantization, window + 8
    main.activation_data_type = lm.ActivationDataType.FLOAT32 if exact else None
    main.advanced_settings.prefill_batch_sizes = {rows} if rows else set()
    with (
        mock.patch.dict(os.environ, LITERT_LM_WEBGPU=driver or ""),
        lm.Engine(lm.EngineSettings(main)) as engine,
    ):
        ids = engine.tokenize(text)[: tokens + 1]
        if len(ids) <= tokens:
            raise ValueError(f"The text has only {len(ids)} tokens.")
        executor, total = engine._runtime.scheduler.executor, 0.0
        with mock.patch.object(executor, "pick", wraps=executor.pick) as pick:
            for start in range(0, tokens, window):
                with engine.create_session(apply_prompt_template=False) as session:
                    session.run_prefill([ids[start]])
                    total += session.run_text_scoring([ids[start + 1 : start + 1 + window]]).scores[0]
        steps = collections.Counter(len(call.args[0]) for call in pick.call_args_list)
    return math.exp(-total / tokens), max(steps, key=lambda rows: rows * steps[rows])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a path or a hub id, with trained weights")
    parser.add_argument("--weights", nargs="+", choices=("stored", "int8", "int4"), default=["stored", "int8", "int4"])
    usable = [name for name in PATHS if "dawn" not in name or importlib.util.find_spec("wgpudawn")]
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=[name for name in usable if name != "cpu-decode"])
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--window", type=int, default=1024, help="tokens scored in one context")
    output.add_arguments(parser)
    arguments = parser.parse_args(argv)
    text = arguments.text.read_text(encoding="utf-8-sig") if arguments.text else default_text()
    rows, failures = [], []
    for weights in arguments.weights:
        job = arguments.model, None if weights == "stored" else weights, text, arguments.tokens, arguments.window
        reference, step = perplexity(*job, exact=True)
        rows += output.shown([[weights, "cpu, float32", step, f"{reference:.4f}", None]])
        for path in arguments.paths:
            with output.part(f"{weights} on {path}", failures):
                measured, step = perplexity(*job, *PATHS[path])
                change = measured / reference - 1
                rows += output.shown([[weights, path, step, f"{measured:.4f}", f"{change:+.3%}"]])
                if not abs(change) <= BOUND:
                    raise RuntimeError(f"{change:+.2%} is outside the bound of {BOUND:.1%}.")
    title = f"{Path(arguments.model).name}, {arguments.tokens:,} tokens in windows of {arguments.window:,}."
    table = markdown_table(["Weights", "Path", "Rows a step", "Perplexity", "Against float32"], rows)
    return output.publish("perplexity", arguments.out, f"{title}\n\n{table}", {"rows": rows, "failures": failures})


if __name__ == "__main__":
    sys.exit(main())
