"""Speed on inputs that nothing was tuned for: other prompt lengths, contexts, precisions and shapes.

    python -m benchmarks.wide                      all of them, on random weights
    python -m benchmarks.wide qwen3-4b:Q4_0_PURE   the same measures for the models named

A name that ends in @int8 or @int4 is quantised on load.
"""

import argparse
import statistics
import sys
import time

import litert_lm as lm
from benchmarks import models, output, worker
from benchmarks.sessions import decode, open_session, stream_rate
from litert_lm.benchmark import Method, measure_ceilings
from litert_lm.benchmark.tables import markdown_table
from litert_lm.graph import ops

INT4 = "Q4_0_PURE"
MODELS = [
    f"gemma3-1b:{INT4}", "gemma3-1b:Q8_0", "gemma3-1b",
    f"smollm2-135m:{INT4}", f"qwen3-0.6b:{INT4}", f"qwen3-4b:{INT4}", f"llama3.1-8b:{INT4}",
]  # fmt: skip
LONG_MODELS = [f"gemma3-1b:{INT4}", f"qwen3-0.6b:{INT4}"]
TABLES = {
    "models": [
        "Model", "Weights read a token, MB", "Prefill, tok/s", "Decode, tok/s", "GB/s", "Of the measured bandwidth",
        "Scoring, tok/s",
    ],
    "prompts": ["Model", "Prompt, tokens", "First token, ms", "tok/s"],
    "contexts": ["Model", "Context, tokens", "Prefill, tok/s", "Decode, tok/s"],
}  # fmt: skip


def weight_bytes(engine):
    """What a decode step must read: every matrix, but not a table that is only looked up in."""
    values = engine._runtime.graph.values
    return sum(weight.nbytes for weight in {value.op.weight for value in values if isinstance(value.op, ops.Linear)})


def fresh_ids(engine, count):
    return engine.tokenize(worker.fresh_prompt(engine, count + 1))[:count]


def first_token_seconds(engine, tokens, runs):
    def run():
        prompt = fresh_ids(engine, tokens - (engine.bos_token_id is not None))
        with open_session(engine, 1) as session:
            began = time.perf_counter()
            session.run_prefill([prompt])
            session.run_decode()
            return time.perf_counter() - began

    run()  # compiles
    return statistics.median(run() for _ in range(runs))


def scoring_rate(engine, tokens):
    with open_session(engine, 1) as session:
        session.run_prefill([fresh_ids(engine, 4)])
        target = fresh_ids(engine, tokens)
        began = time.perf_counter()
        session.run_text_scoring([target])
        return tokens / (time.perf_counter() - began)


def model_rows(engine, arguments, bandwidth):
    decode(engine, arguments.prefill, 4)  # compiles
    prefill = arguments.prefill / worker.first_token_seconds(engine, arguments.prefill, arguments.runs)
    rate = statistics.median(decode(engine, arguments.prefill, arguments.decode) for _ in range(arguments.runs))
    scoring = max(scoring_rate(engine, arguments.prefill) for _ in range(2))  # the first compiles
    read = weight_bytes(engine)
    share = f"{read * rate / 1e9 / bandwidth:.0%}" if bandwidth else None
    return [[read / 1e6, prefill, rate, read * rate / 1e9, share, scoring]]


def prompt_rows(engine, arguments):
    times = {}
    for tokens in arguments.prompts:
        first_token_seconds(engine, tokens, 1)
    worker.first_token_seconds(engine, arguments.prefill, 1)  # wakes the GPU, now that all is compiled
    for tokens in arguments.prompts:
        times[tokens] = first_token_seconds(engine, tokens, 2 * arguments.runs + 1)
    return [[tokens, 1000 * seconds, tokens / seconds] for tokens, seconds in times.items()]


def context_rows(engine, arguments):
    """Each context ends at the length named."""
    rows = []
    for context in [arguments.contexts[0], *arguments.contexts]:  # the first compiles
        tokens = context - arguments.decode
        prompt = fresh_ids(engine, tokens - (engine.bos_token_id is not None))
        with open_session(engine, arguments.decode) as session:
            began = time.perf_counter()
            session.run_prefill([prompt])
            session.wait_until_done()
            prefill = tokens / (time.perf_counter() - began)
            rows.append([context, prefill, stream_rate(session.run_decode_async(), lambda s=session: s.token_count)])
    return rows[1:]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help=models.HELP + "; the first gets the prompt lengths")
    parser.add_argument("--long-models", nargs="+", default=LONG_MODELS, help="those that get the long contexts")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--prompts", nargs="+", type=int, default=[1, 7, 100, 300, 3000])
    parser.add_argument("--contexts", nargs="+", type=int, default=[8192, 32768])
    for name, default in {"prefill": 1024, "decode": 128, "runs": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    output.add_arguments(parser)
    arguments = parser.parse_args(argv)

    wanted = {"models": arguments.models, "prompts": arguments.models[:1], "contexts": arguments.long_models}
    engines = {}  # (name, context) -> the tables that it fills
    for table in arguments.only:
        for name in wanted[table]:
            engines.setdefault((name, max(arguments.contexts) if table == "contexts" else None), []).append(table)
    results = {table: [] for table in arguments.only} | {"failures": [], "title": ""}
    with output.part("writing models", results["failures"]):
        paths = models.model_paths([name.split("@")[0] for name, _ in engines], arguments.random_models)
    bandwidth = None
    if "models" in arguments.only:
        with output.part("bandwidth", results["failures"]):
            method = Method(batch_seconds=0.02, samples=5)
            bandwidth = measure_ceilings(method, names=["memory read"]).rates["memory read"]
    measures = {"models": lambda *both: model_rows(*both, bandwidth), "prompts": prompt_rows, "contexts": context_rows}
    for (name, context), tables in engines.items():
        source, _, quantization = name.partition("@")
        with (
            output.part(f"{name}: {', '.join(tables)}", results["failures"]),
            lm.Engine(paths[source], lm.Backend.GPU(), context, quantization=quantization or None) as engine,
        ):
            results["title"] = f"{engine.device_info.name} ({engine.device_info.api})."
            label = f"{paths[source].name}, {quantization}" if quantization else paths[source].name
            for table in tables:
                results[table] += output.shown([[label, *row] for row in measures[table](engine, arguments)])

    results["title"] += f" Prefill of {arguments.prefill} tokens, then decode of {arguments.decode}."
    results["title"] += f" A plain read reaches {bandwidth:,.0f} GB/s." if bandwidth else ""
    sections = [results["title"], *(markdown_table(TABLES[table], results[table]) for table in arguments.only)]
    return output.publish("wide", arguments.out, "\n\n".join(sections), results)


if __name__ == "__main__":
    sys.exit(main())
