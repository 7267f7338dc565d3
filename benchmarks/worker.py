"""Times whichever `litert_lm` its interpreter imports, ours or Google's, through calls that both have.

compare.py runs this file with a job as JSON. It prints each figure as soon as it has it, and stays alive until its
input closes, so that its GPU memory can be read from outside.
"""

import itertools
import json
import random
import resource
import statistics
import sys
import time

MARK = "FIGURES "
WORDS = (  # noqa: SIM905
    "the of and to in is was for on that with as by at from it an be are or his her not but had has they one we all "
    "can new who out up so what if no man day way old see two how its may use any now our own few big sea sun red far"
).split()
WAKE_SECONDS = 0.4  # an idle GPU needs this much work to reach its full clock
_seeds = itertools.count()


def fresh_prompt(engine, tokens):
    """Text of exactly this many tokens, the start token included, that begins unlike the prompts before it."""
    tokens -= engine.bos_token_id is not None
    for seed in itertools.islice(_seeds, 100):
        words = [WORDS[seed % len(WORDS)], *random.Random(seed).choices(WORDS, k=tokens)]
        text = engine.detokenize(engine.tokenize(" ".join(words))[:tokens])
        if len(engine.tokenize(text)) == tokens:
            return text
    raise RuntimeError(f"Found no text of {tokens} tokens.")


def arrivals(engine, prompt, tokens):
    """Seconds from handing over the prompt to each piece of text. A reply without text arrives when it ends."""
    import litert_lm as lm

    greedy = lm.SamplerConfig(top_k=1)
    with engine.create_session(apply_prompt_template=False, sampler_config=greedy, max_output_tokens=tokens) as session:
        began = time.perf_counter()
        session.run_prefill([prompt])
        times = [time.perf_counter() - began for _ in session.run_decode_async()]
        return times or [time.perf_counter() - began]


def first_token_seconds(engine, tokens, runs):
    """Prefill may return before the GPU is done, so only the first token shows that it is."""
    arrivals(engine, fresh_prompt(engine, tokens), 1)  # compiles
    prompts = [fresh_prompt(engine, tokens) for _ in range(runs)]
    until = time.perf_counter() + WAKE_SECONDS
    while time.perf_counter() < until:
        arrivals(engine, fresh_prompt(engine, tokens), 1)
    return statistics.median(arrivals(engine, prompt, 1)[0] for prompt in prompts)


def decode_rate(engine, prompt_tokens, tokens, runs):
    """Tokens a second after the first. A reply that stops early, or has tokens without text, does not count."""
    arrivals(engine, fresh_prompt(engine, prompt_tokens), min(tokens, 16))  # compiles
    rates, counts = [], []
    while len(rates) < runs and len(counts) < 3 * runs + 5:
        times = arrivals(engine, fresh_prompt(engine, prompt_tokens), tokens)
        counts.append(len(times))
        if len(times) == tokens:
            rates.append((tokens - 1) / (times[-1] - times[0]))
    if not rates:
        raise RuntimeError(f"No reply had {tokens} pieces of text; they had {counts}.")
    return statistics.median(rates)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def report(**figures):
    print(f"\n{MARK}{json.dumps(figures)}", flush=True)


def main(job):
    import litert_lm as lm

    if hasattr(lm, "EngineSettings") != job["ours"]:
        raise RuntimeError(f"This interpreter imports the wrong litert_lm: {lm.__file__}")
    backend = lm.Backend.GPU() if job["backend"] == "gpu" else lm.Backend.CPU(thread_count=job["threads"])
    engine = lm.Engine(job["model"], backend=backend, **job["keywords"])
    arrivals(engine, "Why is the sky blue?", 1)
    report(**{f"{job['state']}_start_s": time.time() - job["spawned"]})
    if job["ours"]:
        report(device=f"{engine.device_info.name} ({engine.device_info.api})")

    prefill, decode, runs = job["prefill"], job["decode"], job["runs"]
    if "prefill" in job["parts"]:
        report(prefill_rate=prefill / first_token_seconds(engine, prefill, 3 * runs))
    if "first-token" in job["parts"]:
        report(first_token_ms=1000 * first_token_seconds(engine, job["short"], 3 * runs))
    arrivals(engine, fresh_prompt(engine, prefill), 4)  # so that memory covers a long prompt, whatever the parts
    report(**{f"{job['state']}_host_mb": peak_megabytes()})
    if "decode" in job["parts"]:
        report(decode_rate=decode_rate(engine, prefill, decode, runs))
    report(**{f"{job['state']}_host_mb": peak_megabytes()}, done=True)
    sys.stdin.read()
    engine.close()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
