"""What conversations, sampling, constraints, batching, shared prefixes and speculation cost or gain.

python -m benchmarks.features MODEL --llama-bin FOLDER --real-model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import contextlib
import statistics
import sys
import time

import litert_lm as lm
from benchmarks import llama_cpp, models, output, worker
from benchmarks.sessions import GREEDY, decode, open_session, stream_rate
from litert_lm.benchmark import QUICK
from litert_lm.benchmark.profile import profile_step
from litert_lm.benchmark.tables import figure, markdown_table
from litert_lm.loading import open_model
from litert_lm.runtime import Runtime
from litert_lm.text.chat import ChatFormat

Mode = lm.SpeculativeDecodingMode
_PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "active": {"type": "boolean"},
}
# Long enough that no reply can finish it.
SCHEMA = {
    "type": "array",
    "minItems": 50,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON), "additionalProperties": False},
}
COPY_AND_EDIT = '''Rename the variable `total` to `amount` in this code. Repeat all the code, and change nothing else.

```python
def invoice_total(lines, tax_rate, discount=0.0):
    """Adds up the lines of an invoice."""
    total = 0.0
    for line in lines:
        if line.quantity < 0:
            raise ValueError("A quantity cannot be negative.")
        total += line.quantity * line.unit_price
    if discount > 0:
        total -= total * discount
    total += total * tax_rate
    return round(total, 2)


def describe(customer, lines, tax_rate):
    total = invoice_total(lines, tax_rate, customer.discount)
    return f"{customer.name} owes {total} for {len(lines)} lines"
```'''


def in_turn(measures, runs):
    """Each one's median. They alternate, so that drift touches all alike, after a round that compiles."""
    rounds = [[measure() for measure in measures.values()] for _ in range(1 + runs)][1:]
    return dict(zip(measures, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def shares(values, unit):
    """Rows that set each value against the first."""
    base = next(iter(values.values()))
    return [[name, value, unit, f"{value / base:.2f}x"] for name, value in values.items()]


def first_chunk_ms(conversation, message, tokens=1):
    began = time.perf_counter()
    times = [time.perf_counter() for _ in conversation.send_message_async(message, max_output_tokens=tokens)]
    return 1000 * ((times[0] if times else time.perf_counter()) - began)


def decoding(engine, arguments):
    def raw(sampler=GREEDY, **options):
        return lambda: decode(engine, arguments.prefill, arguments.decode, sampler=sampler, **options)

    def chat():
        for _ in range(10):  # a conversation obeys stop tokens
            with engine.create_conversation(sampler_config=GREEDY, max_output_tokens=arguments.decode) as conversation:
                stream = conversation.send_message_async(worker.fresh_prompt(engine, arguments.prefill))
                rate = stream_rate(stream, lambda: conversation.token_count)
                if stream.usage.completion_tokens == arguments.decode:
                    return rate
        raise RuntimeError("Every reply stopped early.")

    penalties = lm.RepetitionPenaltyConfig(1.1, presence_penalty=0.5, frequency_penalty=0.1)
    top_k = lm.SamplerConfig(top_k=64, top_p=0.95, temperature=1.0, seed=1)
    measures = {
        "Greedy session": raw(),
        "Conversation streaming": chat,
        "Top-k 64, top-p 0.95 and penalties": raw(top_k, repetition_penalty_config=penalties),
        "Top-p 0.95 alone": raw(lm.SamplerConfig(top_p=0.95, temperature=1.0, seed=1)),
    }
    return shares(in_turn(measures, arguments.runs), "tok/s")


def constrained(engine, arguments):
    sizes = engine, arguments.prefill, arguments.decode
    measures = {
        "Greedy session": lambda: decode(*sizes),
        "JSON schema": lambda: decode(*sizes, response_format=lm.ResponseFormat.json(SCHEMA)),
    }
    return shares(in_turn(measures, arguments.runs), "tok/s")


def turns(engine, arguments):
    def chat():
        with engine.create_conversation(sampler_config=GREEDY) as conversation:
            for _ in range(arguments.turns):
                before, message = conversation.token_count, worker.fresh_prompt(engine, 16)
                yield first_chunk_ms(conversation, message, 4), conversation.token_count - before - 4

    chats = [list(chat()) for _ in range(1 + arguments.runs)][1:]
    new_tokens = chats[0][-1][1]
    values = {
        f"First token of a fresh prompt of {new_tokens}": 1000 * worker.first_token_seconds(engine, new_tokens, 5),
        "First token of turn 2": statistics.median(each[1][0] for each in chats),
        f"First token of turn {arguments.turns}": statistics.median(each[-1][0] for each in chats),
    }
    return shares(values, "ms")


def system_prompt(engine, arguments):
    def trial(overlapping):
        """Each time includes opening the conversation. If they overlap, the second also has to make its slot."""
        system, times = worker.fresh_prompt(engine, arguments.system), []
        with contextlib.ExitStack() as conversations:
            for question in [worker.fresh_prompt(engine, 12) for _ in range(2)]:
                began = time.perf_counter()
                conversation = engine.create_conversation(system_message=system, sampler_config=GREEDY)
                first_chunk_ms(conversations.enter_context(conversation), question)
                times.append(1000 * (time.perf_counter() - began))
                if not overlapping:
                    conversations.close()
        return times

    def medians(overlapping):
        trials = [trial(overlapping) for _ in range(1 + 2 * arguments.runs)][1:]
        return list(map(statistics.median, zip(*trials, strict=True)))

    names = [f"First token after a system prompt of {arguments.system}", "… again, once that conversation has closed"]
    values = [*medians(overlapping=False), medians(overlapping=True)[1]]
    return shares(dict(zip([*names, "… again, while that one is open"], values, strict=True)), "ms")


def batch(engine, arguments):
    count, length = arguments.sequences, arguments.sequence_tokens
    config = lm.SessionConfig(GREEDY, apply_prompt_template=False, stop_token_ids=[])

    def seconds(tokens):
        prompts = [worker.fresh_prompt(engine, length) for _ in range(count)]
        began = time.perf_counter()
        replies = engine.generate(prompts, config, max_output_tokens=tokens)
        elapsed = time.perf_counter() - began
        assert all(len(reply.token_ids) == tokens for reply in replies)
        return elapsed

    times = in_turn({"prompts": lambda: seconds(1), "all": lambda: seconds(length)}, arguments.runs)
    ours = count * (length - 1) / (times["all"] - times["prompts"]), 2 * count * length / times["all"]
    names = f"{count} sequences of {length} + {length}, decode", "… prompts and replies together"
    peer = None
    if arguments.llama_bin:
        with output.part("llama.cpp", arguments.failures):
            peer = llama_cpp.batch_rates(arguments.llama_bin, arguments.llama_path, count, length, length)
    against = [f"{a / b:.2f}x llama.cpp's {figure(b)}" for a, b in zip(ours, peer, strict=True)] if peer else [None] * 2
    return [[name, rate, "tok/s", ratio] for name, rate, ratio in zip(names, ours, against, strict=True)]


def speculation(engine, prompt, arguments, title, stops=False, **options):
    """A row for each mode, on the prompts that `prompt` makes."""
    stats = {}

    def rate(mode):
        with open_session(engine, arguments.decode, speculation=mode, stops=stops) as session:
            session.run_prefill([prompt()])
            speed = stream_rate(session.run_decode_async(**options), lambda: session.token_count)
            stats[mode] = session.speculation_stats
            return speed

    rates = in_turn({mode: lambda mode=mode: rate(mode) for mode in (Mode.OFF, Mode.ADAPTIVE, Mode.ON)}, arguments.runs)
    rows = shares({f"{title}: {mode.name}": rate for mode, rate in rates.items()}, "tok/s")
    for row, each in zip(rows, map(stats.get, rates), strict=True):
        if each.steps:
            row[-1] += f"; {each.steps} verify steps accepted {each.accepted / each.steps:.2f} drafts each"
    return rows


def failing_drafts(engine, arguments):
    # A draft repeats what followed the last three tokens before, which is just what this forbids.
    options = {"no_repeat_ngram_config": lm.NoRepeatNgramConfig(4)}
    prompt = lambda: worker.fresh_prompt(engine, arguments.prefill)  # noqa: E731
    return speculation(engine, prompt, arguments, "Drafts that fail", **options)


def copy_and_edit(_, arguments):
    with lm.Engine(arguments.real_model, arguments.backend) as engine:
        prompt = ChatFormat(open_model(arguments.real_model).text, engine.tokenizer).encode_prompt(COPY_AND_EDIT)
        return speculation(engine, lambda: prompt, arguments, "Copy and edit, real weights", stops=True)


def verify_step(engine, arguments):
    runtime = Runtime(engine.settings)  # a profile overwrites the cache
    try:
        steps = {
            name: profile_step(runtime.scheduler.executor, rows, arguments.prefill, logits=True, method=QUICK)
            for name, rows in (("GPU time of a plain step", 1), ("… of checking 3 drafts", 4), ("… 7 drafts", 8))
        }
    finally:
        runtime.close()
    return shares({name: 1e6 * step.whole.timing.seconds for name, step in steps.items()}, "µs")


PARTS = {
    part.__name__: part
    for part in (decoding, constrained, turns, system_prompt, failing_drafts, verify_step, batch, copy_and_edit)
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=models.HELP)
    parser.add_argument("--real-model", help="one with trained weights, for copy_and_edit")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--llama-bin", help="a folder with a Vulkan build of llama-batched-bench")
    parser.add_argument("--llama-model", default="gemma3-1b:Q4_0_PURE")
    sizes = {"prefill": 1024, "decode": 256, "context": 4096, "turns": 50, "system": 2000, "runs": 3}
    for name, default in (sizes | {"sequences": 16, "sequence-tokens": 128}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    output.add_arguments(parser)
    arguments = parser.parse_args(argv, argparse.Namespace(failures=[], backend=lm.Backend.GPU()))
    with_llama = arguments.llama_bin and "batch" in arguments.only
    paths = models.model_paths([arguments.model, *[arguments.llama_model] * bool(with_llama)], arguments.random_models)
    arguments.llama_path, rows = paths.get(arguments.llama_model), []
    with lm.Engine(paths[arguments.model], arguments.backend, arguments.context) as engine:
        for name in arguments.only:
            if name != "copy_and_edit" or arguments.real_model:
                with output.part(name, arguments.failures):
                    rows += output.shown(PARTS[name](engine, arguments))
        title = f"{paths[arguments.model].name} on {engine.device_info.name} ({engine.device_info.api})."
    table = markdown_table(["Measure", "Result", "Unit", "Against the group's first"], rows)
    results = {"title": title, "rows": rows, "failures": arguments.failures}
    return output.publish("features", arguments.out, f"{title}\n\n{table}", results)


if __name__ == "__main__":
    sys.exit(main())
