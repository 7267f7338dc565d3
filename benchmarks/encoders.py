"""Times encoders on the GPU, with random weights in the shapes of published models.

    python -m benchmarks.encoders

kernels: the TOP/s of each encoder's matmuls and attention, beside those of a text prefill. All weights are bfloat16.
Every layer of a model costs the same, so only a few are built.
sentences: batched embedding with all-MiniLM-L6-v2's shapes, from text to vectors, beside sentence-transformers.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

import litert_lm as lm
from benchmarks import output, random_encoders
from benchmarks.random_models import vocabulary
from benchmarks.random_shapes import CONFIGS, tensor_shapes
from litert_lm.backends.executor import Span
from litert_lm.backends.webgpu import WebGpuExecutor, find_adapter
from litert_lm.backends.webgpu.timing import Stopwatch
from litert_lm.benchmark.tables import markdown_table
from litert_lm.benchmark.timer import QUICK, Job, KernelTimer
from litert_lm.graph import ops
from litert_lm.loading import encoders, families
from litert_lm.loading.encoders.sentences import SentenceTransformer
from litert_lm.runtime.encoders import packed
from litert_lm.runtime.options import executor_options

TABLES = {
    "kernels": [
        "Model",
        "Rows",
        "Matmul TOP/s",
        "Of text's",
        "Attention TOP/s",
        "Of text's",
        "Step, ms",
        "Other kernels",
    ],
    "sentences": ["Runtime", "Texts a second", "Tokens a second", "Least cosine with ours"],
}
MINILM = {
    "model_type": "bert", "vocab_size": 30_522, "hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6,
    "num_attention_heads": 12, "max_position_embeddings": 512,
}  # fmt: skip


def _vision(width, mlp, heads, **fields):
    return {"hidden_size": width, "intermediate_size": mlp, "num_attention_heads": heads} | fields


# The model's config, its tower's section and that section's fields, and the length of each input in a step.
TOWERS = {
    "smolvlm": (
        {"model_type": "idefics3", "scale_factor": 4}, "vision_config",
        _vision(768, 3072, 12, image_size=512, patch_size=16), [1024] * 4,
    ),
    "gemma3-vision": (
        {"model_type": "gemma3"}, "vision_config", _vision(1152, 4304, 16, image_size=896, patch_size=14), [4096]
    ),
    "gemma4-vision": (
        {"model_type": "gemma4"}, "vision_config",
        _vision(768, 3072, 12, head_dim=64, patch_size=16, position_embedding_size=1024, use_clipped_linears=True),
        [2520],
    ),
    "gemma4-audio": (
        {"model_type": "gemma4"}, "audio_config",
        {"hidden_size": 1024, "num_attention_heads": 8, "subsampling_conv_channels": [128, 32]}
        | {"output_proj_dims": 1536, "use_clipped_linears": True},
        [750],
    ),
}  # fmt: skip


def open_executor(graph, rows):
    settings = lm.EngineSettings.create_default(lm.ModelAssets(""))
    settings.main_executor_settings.max_num_tokens = rows
    return contextlib.closing(WebGpuExecutor(graph, replace(executor_options(settings), prefill_rows=(rows,))))


def rates(graph, span, rows, *, logits):
    """(matmul TOP/s, attention TOP/s, the step's seconds, the share of other kernels), and each kernel's seconds."""
    count = len(span.tokens)
    with open_executor(graph, rows) as executor:
        executor.forward([span], logits=logits)
        executor.wait()
        program = executor.compiler.step(count, logits=logits, end=count, given=span.embeddings is not None).program
        commands, groups = program.commands(count), {}
        # Last first, because a kernel's input lasts only until an earlier kernel runs again.
        for dispatch, command in reversed(list(zip(program.dispatches, commands, strict=True))):
            groups.setdefault(dispatch.label, []).insert(0, command)
        jobs = [Job(name, lambda _, each=each: each) for name, each in {"step": commands, **groups}.items()]
        seconds = {
            timing.name: timing.seconds for timing in KernelTimer(Stopwatch(executor.device), QUICK).measure(jobs)
        }
    products = count * sum(each.operations_per_row for each in program.dispatches if each.label.startswith("mat"))
    positions = np.arange(count)
    first, last = (0 * positions, positions) if span.visible is None else span.visible.T
    mixing = 0
    for value in graph.schedule(output=logits):
        if isinstance(value.op, ops.Attention):
            reach = (value.op.cache.window or count) - 1
            pairs = np.sum(np.minimum(last, positions + reach) - np.maximum(first, positions - reach) + 1)
            mixing += 4 * value.size * int(pairs)
    step = seconds.pop("step")
    matmul, attention = (sum(s for name, s in seconds.items() if name.startswith(kind)) for kind in ("mat", "attend"))
    others = 1 - (matmul + attention) / sum(seconds.values())
    return (products / matmul / 1e12, mixing / attention / 1e12, step, others), seconds


def text_step(arguments):
    config = CONFIGS[arguments.text_model] | {"num_hidden_layers": arguments.layers + 1, "vocab_size": 1024}
    tensors = random_encoders.random_tensors(tensor_shapes(config), config, ml_dtypes.bfloat16)
    rows = 1024 // arguments.shrink
    graph = families.Architecture(config, Path(arguments.text_model)).build(tensors, None)
    return graph, Span(0, 0, list(range(rows))), rows


def encoder_step(name, arguments, scratch):
    if name == "minilm":
        folder = random_encoders.write_sentence_model(MINILM, scratch / "bfloat16", dtype=ml_dtypes.bfloat16)
        stage, lengths = SentenceTransformer(folder, None).stage, [128] * 32
    else:
        config, section, fields, lengths = TOWERS[name]
        text = CONFIGS[arguments.text_model]
        config = config | {"text_config": text, section: fields | {"num_hidden_layers": arguments.layers}}
        tensors = random_encoders.random_tensors(random_encoders.tower_shapes(config), text, ml_dtypes.bfloat16)
        (load,) = encoders.towers(scratch, config, tensors, {}).values()
        stage = getattr(tower := load(), "encoder", tower).stage
    random, width = np.random.default_rng(0), stage.graph.embeddings.size
    inputs = [random.random((length // arguments.shrink, width), np.float32) for length in lengths]
    return stage.graph, packed(stage, inputs), stage.row_counts[-1] // arguments.shrink


def kernel_rows(arguments, scratch, results):
    text = None
    for name in ["text", *arguments.models]:
        with output.part(name, results["failures"]):
            graph, span, rows = text_step(arguments) if name == "text" else encoder_step(name, arguments, scratch)
            (*measured, step, others), results["seconds"][name] = rates(graph, span, rows, logits=name != "text")
            text = measured if name == "text" else text
            beside = [cell for at, rate in enumerate(measured) for cell in (rate, text and f"{rate / text[at]:.0%}")]
            label = f"{arguments.text_model} prefill" if name == "text" else name
            results["kernels"] += output.shown([[label, len(span.tokens), *beside, 1e3 * step, f"{others:.0%}"]])


def sentence_rows(arguments, folder, peer, results):
    """Texts have from 8 to 56 words of one token each."""
    random = np.random.default_rng(0)
    words = [
        word.replace("Ġ", " ") for word in vocabulary(MINILM["vocab_size"])[0] if word[0] == "Ġ" and len(word) == 3
    ]
    texts = [
        "".join(random.choice(words, length)) for length in random.integers(8, 57, 4096 // arguments.shrink**2 + 8)
    ]
    ours = None
    for label, precision in [("default", None), ("FLOAT32", lm.ActivationDataType.FLOAT32)]:
        with (
            output.part(f"sentences, {label}", results["failures"]),
            lm.EmbeddingEngine(folder, lm.Backend.GPU(), activation_data_type=precision) as engine,
        ):
            tokens, times = sum(len(ids) + 2 for ids in engine._model.tokenizer.encode_batch(texts)), []
            for _ in range(1 + arguments.runs):  # the first compiles
                began = time.perf_counter()
                responses = engine.compute_embedding_batch(texts)
                times.append(time.perf_counter() - began)
            ours = np.array([each.embedding for each in responses[:8]]) if ours is None else ours
            best = min(times[1:])
            results["sentences"] += output.shown([[f"This library, {label}", len(texts) / best, tokens / best, None]])
    with output.part("sentence-transformers", results["failures"]):
        reply, errors = peer.communicate(json.dumps([texts, arguments.runs, [32, 256]]), timeout=300)
        if peer.returncode:
            raise RuntimeError(errors)
        theirs = json.loads(reply.splitlines()[-1])
        cosine = f"{np.vecdot(ours, theirs['vectors']).min():.6f}"
        for size, seconds in theirs["seconds"].items():
            label = f"sentence-transformers {theirs['version']}, {arguments.peer_device}, batches of {size}"
            results["sentences"] += output.shown([[label, len(texts) / seconds, tokens / seconds, cosine]])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--models", nargs="+", choices=[*TOWERS, "minilm"], default=[*TOWERS, "minilm"])
    parser.add_argument("--text-model", choices=CONFIGS, default="gemma3-1b")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--shrink", type=int, default=1, help="divides the rows, to try this on a slow adapter")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has sentence-transformers")
    parser.add_argument("--peer-device", default="cuda")
    parser.add_argument("--out", type=Path, help="a folder for the results as Markdown and JSON")
    arguments = parser.parse_args(argv)

    results = {table: [] for table in arguments.only} | {"failures": [], "seconds": {}}
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        scratch = Path(name)
        if "sentences" in arguments.only:  # the peer imports while the kernels are timed
            folder = random_encoders.write_sentence_model(MINILM, scratch / "float32")
            command = [
                arguments.peer_python,
                Path(__file__).with_name("encoders_peer.py"),
                folder,
                arguments.peer_device,
            ]
            own_packages = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            peer = stack.enter_context(subprocess.Popen(command, text=True, env=own_packages, **pipes))
            stack.callback(peer.kill)
        if "kernels" in arguments.only:
            kernel_rows(arguments, scratch, results)
        if "sentences" in arguments.only:
            sentence_rows(arguments, folder, peer, results)
    adapter = find_adapter()
    tables = (markdown_table(TABLES[table], results[table]) for table in arguments.only)
    return output.publish(
        "encoders", arguments.out, "\n\n".join([f"{adapter.name} ({adapter.api}).", *tables]), results
    )


if __name__ == "__main__":
    sys.exit(main())
