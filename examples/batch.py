"""Answers several prompts as one batch, then scores the possible answers to a question."""

import argparse

import litert_lm as lm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
args = parser.parse_args()

with lm.Engine(args.model) as engine:
    prompts = [f"What is the capital of {country}?" for country in ("France", "Japan", "Egypt")]
    for prompt, answer in zip(prompts, engine.generate(prompts, max_output_tokens=16), strict=True):
        print(prompt, answer, f"[{answer.finish_reason}]")

    with engine.create_session() as session:
        session.run_prefill(["The capital of Italy is"])
        scored = session.run_text_scoring([" Rome", " Milan", " a banana"])
        for text, score in zip(scored.texts, scored.scores, strict=True):
            print(f"{score:7.2f}{text}")
