"""Compares a GGUF file's token ids and perplexity with llama.cpp's, on the CPU.

    python -m benchmarks.compare_gguf MODEL.gguf TEXT_FILE LLAMA_BIN

The method is llama-perplexity's: the text is cut into chunks of 512 tokens, and the second half of each is scored.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
from pathlib import Path

import litert_lm as lm

CHUNK = 512
MULTILINGUAL = (
    "The quick fox's 12345 jumps, 3.14159!  Two  spaces,\ta tab\n\nand a gap.\n"
    "Der Bär frisst süße Äpfel. ¿Dónde está el baño? L'élève a déjà fini. Съешь ещё этих булок. Καλημέρα κόσμε.\n"
    "今天天气很好。東京へ行きましょう。안녕하세요, 세계. مرحبا بالعالم ١٢٣. שלום עולם. नमस्ते दुनिया। สวัสดีชาวโลก\n"
    "Tiếng Việt có dấu. 🌊🙂‍↔️👩‍🔬 x²≤½ def f(x):\n    return {'a': x ** 2}  # I'M DONE"
)


def perplexity(engine, text):
    start = [] if engine.bos_token_id is None else [engine.bos_token_id]
    ids, scores = start + engine.tokenize(text), []
    for at in range(0, len(ids) - CHUNK + 1, CHUNK):
        chunk = start + ids[at + len(start) : at + CHUNK]
        with engine.create_session(apply_prompt_template=False) as session:
            session.run_prefill([chunk[: CHUNK // 2 + 1]])
            scores += session.run_text_scoring([chunk[CHUNK // 2 + 1 :]]).token_scores[0]
    return math.exp(-statistics.fmean(scores)), len(scores)


def compare_with_llama_cpp(engine, text_file, folder):
    def run(program, *flags, text=None):
        command = [folder / program, "--model", engine.model_path, "--no-escape", *flags]
        return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace", check=True)

    text = MULTILINGUAL + text_file.read_text(encoding="utf-8")
    theirs = json.loads(run("llama-tokenize", "--stdin", "--ids", "--no-bos", text=text).stdout)
    print(
        f"The ids of {len(theirs)} tokens {'equal' if theirs == engine.tokenize(text) else 'DIFFER FROM'} llama.cpp's"
    )
    result = run("llama-perplexity", "--file", text_file, "--ctx-size", str(CHUNK))
    print("llama.cpp's perplexity", re.search(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text_file", type=Path)
    parser.add_argument("llama_bin", type=Path, help="the folder that has llama-perplexity and llama-tokenize")
    arguments = parser.parse_args()
    with lm.Engine(arguments.model, lm.Backend.CPU(), activation_data_type=lm.ActivationDataType.FLOAT32) as engine:
        print("Perplexity {:.4f} over {} tokens".format(*perplexity(engine, arguments.text_file.read_text("utf-8"))))
        compare_with_llama_cpp(engine, arguments.text_file, arguments.llama_bin)
