"""Streams a model's answer to one prompt."""

import argparse

import litert_lm as lm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a path or a hub id")
parser.add_argument("--backend", choices=["cpu", "gpu"], help="by default, a hardware GPU if there is one")
parser.add_argument("--quantization", choices=["int8", "int4"])
parser.add_argument("--max-output-tokens", type=int, default=200)
args = parser.parse_args()

backend = {"cpu": lm.Backend.CPU(), "gpu": lm.Backend.GPU(), None: None}[args.backend]
with lm.Engine(args.model, backend, quantization=args.quantization) as engine:
    for text in engine.generate_async(args.prompt, max_output_tokens=args.max_output_tokens):
        print(text, end="", flush=True)
    print()
