"""Timed decoding through calls that only this library has, which let a reply ignore stop tokens and count its own."""

import time

import litert_lm as lm
from benchmarks.worker import fresh_prompt

GREEDY = lm.SamplerConfig(top_k=1)


def open_session(engine, tokens, sampler=GREEDY, speculation=None, stops=False):
    return engine.create_session(
        apply_prompt_template=False,
        sampler_config=sampler,
        max_output_tokens=tokens,
        stop_token_ids=None if stops else [],
        speculative_decoding_config=lm.SpeculativeDecodingConfig(speculation),
    )


def stream_rate(chunks, token_count):
    """Tokens a second from the first chunk to the end. They are counted, since some have no text and so no chunk."""
    chunks = iter(chunks)
    if next(chunks, None) is None:
        raise RuntimeError("The reply had no text.")
    first, began = token_count(), time.perf_counter()
    for _ in chunks:
        pass
    return (token_count() - first) / (time.perf_counter() - began)


def decode(engine, prompt_tokens, tokens, sampler=GREEDY, **options):
    """The rate of a reply to a fresh prompt, read as text."""
    with open_session(engine, tokens, sampler) as session:
        session.run_prefill([fresh_prompt(engine, prompt_tokens)])
        return stream_rate(session.run_decode_async(**options), lambda: session.token_count)
