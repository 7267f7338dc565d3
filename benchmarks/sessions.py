"""Times batching, prefix reuse and speculation through the public API, and the runtime's own cost for a token.

python -m benchmarks.sessions MODEL [--parts batch prefix speculation host] [--backend cpu]
Speculation needs a model with real weights.
"""

import argparse
import itertools
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import litert_lm as lm
from benchmarks import models, output
from litert_lm.backends.executor import Executor, Picked

PASSAGE = """\
def summarise(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        key = (order.customer, order.currency)
        totals[key] = totals.get(key, 0) + order.quantity * order.unit_price
    lines = []
    for (customer, currency), amount in sorted(totals.items()):
        lines.append(f"{customer}: {amount:.2f} {currency}")
    return lines
"""
PROMPTS = {
    "copy and edit": f"Rename the function to `report`, and repeat the whole code.\n\n```python\n{PASSAGE}```",
    "free text": "Write a story about a lighthouse keeper.",
}
_fresh = itertools.count()


def timed(work):
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def median_after_warm_up(measure, runs):
    return statistics.median([measure() for _ in range(runs + 1)][1:])


def fresh_session(engine, prompt_tokens, decode_tokens):
    session = engine.create_session(stop_token_ids=[], max_output_tokens=decode_tokens)
    session.run_prefill([random.Random(next(_fresh)).choices(range(10, 300), k=prompt_tokens)])
    return session


def batch(engine, runs):
    """Sessions of 128 + 128 tokens, each on its own thread."""

    def rate(count):
        sessions = [fresh_session(engine, 128, 128) for _ in range(count)]
        engine.wait_until_done()
        with ThreadPoolExecutor(count) as pool:
            seconds, _ = timed(lambda: list(pool.map(lm.Session.run_decode, sessions)))
        for session in sessions:
            session.close()
        return count * 128 / seconds

    for count in (1, 4, 16, 32):
        yield f"{count} sessions, total decode tokens/s", median_after_warm_up(lambda: rate(count), runs)  # noqa: B023


def prefix(engine, runs):
    """Two conversations with one system prompt of about 2,000 tokens. The first stays open, or is closed."""
    body = PASSAGE * (2000 // len(engine.tokenize(PASSAGE)))

    def first_tokens(close):
        system, chats, times = f"{next(_fresh)} {body}", [], []
        for question in ("Who wrote it?", "What does it do?"):
            began = time.perf_counter()
            chats.append(engine.create_conversation(system_message=system, max_output_tokens=1))
            chats[-1].send_message(question)
            times.append(1000 * (time.perf_counter() - began))
            if close:
                chats[-1].close()
        for chat in chats:
            chat.close()
        return times

    for close, label in ((False, "open"), (True, "closed")):
        first, second = map(statistics.median, zip(*[first_tokens(close) for _ in range(runs + 1)][1:], strict=True))
        yield f"First token, ms (first conversation, then {label})", first
        yield f"First token, ms (second conversation, first {label})", second


def speculation(engine, runs):
    def reply(prompt, mode):
        config = lm.SpeculativeDecodingConfig(mode)
        with engine.create_session(apply_prompt_template=False, speculative_decoding_config=config) as session:
            session.run_prefill([engine._runtime.chat_format.encode_prompt(prompt)])
            session.wait_until_done()
            seconds, responses = timed(lambda: session.run_decode(max_output_tokens=128))
            return responses.token_lengths[0] / seconds, session.speculation_stats

    for (name, prompt), mode in itertools.product(PROMPTS.items(), lm.SpeculativeDecodingMode):
        rates, stats = zip(*[reply(prompt, mode) for _ in range(runs + 1)][1:], strict=True)
        yield f"{name}, {mode.name}: tokens/s", statistics.median(rates)
        if stats[-1].steps:
            yield f"{name}, {mode.name}: steps that checked drafts", stats[-1].steps
            yield f"{name}, {mode.name}: drafts accepted in each", stats[-1].accepted / stats[-1].steps


class IdleExecutor(Executor):
    """Does nothing, so that all the time is the runtime's."""

    max_rows, max_logit_rows, max_pending, slot_count = 512, 32, 3, 1

    def forward(self, *args, **keywords):
        pass

    def pick(self, picks):
        return lambda: [Picked(100, 0.0)] * len(picks)

    read_logits = resize_slots = copy_slot = clear_slot = close = forward


def host(engine, runs):
    with mock.patch("litert_lm.runtime.startup.create_executor", lambda _, *args: IdleExecutor(*args)):
        idle = lm.Engine(engine.settings)

    def microseconds(prompt_tokens):
        with fresh_session(idle, prompt_tokens, 400) as session:
            return timed(lambda: list(session.run_decode_async()))[0] * 1e6 / 400

    for prompt_tokens in (10, idle.max_num_tokens - 401):
        figure = median_after_warm_up(lambda: microseconds(prompt_tokens), 10 * runs)  # noqa: B023
        yield f"Python for a streamed token after {prompt_tokens}, microseconds", figure


PARTS = {part.__name__: part for part in (batch, prefix, speculation, host)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=models.HELP)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--backend", choices=["cpu", "gpu"], default="gpu")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--runs", type=int, default=3)
    output.add_arguments(parser)
    args = parser.parse_args()
    backend, figures, failures = getattr(lm.Backend, args.backend.upper())(), {}, []
    with lm.Engine(
        models.model_path(args.model, args.random_models), backend, quantization=args.quantization
    ) as engine:
        for name in args.parts:
            with output.part(name, failures):
                figures.update(PARTS[name](engine, args.runs))
    rows = "".join(f"\n| {name} | {value:,.1f} |" for name, value in figures.items())
    results = {"model": args.model, "device": engine.device_info.name, "figures": figures, "failures": failures}
    return output.publish("sessions", args.out, f"| {engine.device_info.name} | |\n|---|---:|{rows}", results)


if __name__ == "__main__":
    sys.exit(main())
