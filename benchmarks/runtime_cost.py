"""Prints the Python time that scheduler, session and detokenizer spend on a token, with an executor that does nothing.

python -m benchmarks.runtime_cost MODEL
"""

import sys
import time
from unittest import mock

import litert_lm as lm
from litert_lm.backends.executor import Executor, Picked

TOKENS = 400


class IdleExecutor(Executor):
    max_rows, max_logit_rows, max_pending, slot_count = 512, 32, 3, 1

    def forward(self, *args, **keywords):
        pass

    def pick(self, picks):
        return lambda: [Picked(100, 0.0)] * len(picks)

    read_logits = read_activations = resize_slots = copy_slot = clear_slot = close = forward


def microseconds(engine, prompt_tokens):
    with engine.create_session(stop_token_ids=[], max_output_tokens=TOKENS) as session:
        session.run_prefill([[10] * prompt_tokens])
        began = time.perf_counter()
        list(session.run_decode_async())
        return (time.perf_counter() - began) * 1e6 / TOKENS


if __name__ == "__main__":
    with mock.patch("litert_lm.runtime.startup.create_executor", lambda _, *args: IdleExecutor(*args)):
        engine = lm.Engine(sys.argv[1], lm.Backend.CPU())
    for prompt_tokens in (10, engine.max_num_tokens - TOKENS - 1):
        best = min(microseconds(engine, prompt_tokens) for _ in range(30))
        print(f"After {prompt_tokens} tokens: {best:.1f} microseconds a token, at best of 30 replies")
