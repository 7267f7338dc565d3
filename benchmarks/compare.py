"""Runs this library, LiteRT-LM and llama.cpp side by side, each in its own process, and prints the ratios.

    python -m benchmarks.compare MODEL... --peer-python PYTHON --llama-bin FOLDER --out FOLDER

docs/benchmarking.md gives the method.
"""

import argparse
import compileall
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time

from benchmarks import chart, llama_cpp, models, output, worker
from litert_lm.benchmark.tables import markdown_table

WGPU, DAWN, CPU, PEER, LLAMA = "Ours, wgpu", "Ours, Dawn", "Ours, CPU", "LiteRT-LM", "llama.cpp"
RUNTIMES = {"wgpu": WGPU, "dawn": DAWN, "litert-lm": PEER, "llama.cpp": LLAMA}
PARTS = ("cold", "prefill", "first-token", "decode")
COLUMNS = {
    "prefill_rate": "Prefill, tok/s",
    "decode_rate": "Decode, tok/s",
    "first_token_ms": "First token, ms",
    "cold_start_s": "Cold start, s",
    "warm_start_s": "Warm start, s",
    "cold_host_mb": "Host cold, MB",
    "warm_host_mb": "Host warm, MB",
    "gpu_mib": "GPU, MiB",
}


def gpu_mebibytes():
    """In use on all NVIDIA cards, if there are any."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    used = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return sum(map(int, used)) if used and all(map(str.isdigit, used)) else None


def worker_environment(runtime, caches):
    """Gives the drivers' shader caches a folder that starts empty."""
    environment = os.environ | {"__GL_SHADER_DISK_CACHE": "1", "__GL_SHADER_DISK_CACHE_SKIP_CLEANUP": "1"}
    environment |= dict.fromkeys(("__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR"), caches)
    inherited = environment.pop("PYTHONPATH", None)  # it could give the peer our package
    if runtime != PEER:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(models.ROOT), inherited]))
        environment["LITERT_LM_WEBGPU"] = "dawn" if runtime == DAWN else "wgpu"
    return environment


def worker_figures(python, job, environment, timeout):
    idle = gpu_mebibytes() if job["parts"] and job["backend"] == "gpu" else None
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [python, worker.__file__, json.dumps(job | {"spawned": time.time()})]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command, env=environment, text=True, errors="replace", **pipes) as process:
            watchdog = threading.Timer(timeout, process.kill)
            watchdog.daemon, done = True, False
            watchdog.start()
            for line in process.stdout:
                if line.startswith(worker.MARK):
                    figures = json.loads(line.removeprefix(worker.MARK))
                    if done := figures.pop("done", False):
                        if idle is not None and (used := gpu_mebibytes()) is not None:
                            figures["gpu_mib"] = used - idle
                        process.stdin.close()
                    yield figures
        watchdog.cancel()
        if not done:
            log.seek(0)
            raise RuntimeError(f"{log.read()[-1500:]} (exit status {process.returncode})")


def python_figures(runtime, path, arguments, parts):
    """Two processes with the same caches: the first finds them empty."""
    with tempfile.TemporaryDirectory() as caches:
        keywords = {"max_num_tokens": arguments.context, "cache_dir": caches}
        if path.is_dir():
            keywords["quantization"] = arguments.quantization
        job = {name: getattr(arguments, name) for name in ("backend", "threads", "prefill", "decode", "short", "runs")}
        job |= {"model": str(path), "ours": runtime != PEER, "keywords": keywords}
        python = arguments.peer_python if runtime == PEER else sys.executable
        states = {"cold": [], "warm": parts} if "cold" in parts else {"cold": parts}
        for state, timed in states.items():
            environment = worker_environment(runtime, caches)
            yield from worker_figures(python, job | {"state": state, "parts": timed}, environment, arguments.timeout)


def plan(arguments):
    """(model's name, runtime) for each row."""
    on_gpu = arguments.backend == "gpu"
    runtimes = [WGPU, *([DAWN] if importlib.util.find_spec("wgpudawn") else [])] if on_gpu else [CPU]
    rows = []
    for name in arguments.models:
        rows += [(name, runtime) for runtime in runtimes]
        if arguments.peer_python and name.endswith(".litertlm"):
            rows.append((name, PEER))
    if arguments.llama_bin and on_gpu:
        twins = [name if name.endswith(".gguf") or ":" in name else arguments.llama_model for name in arguments.models]
        rows += [(name, LLAMA) for name in dict.fromkeys(twins)]
    return [row for row in rows if row[1] not in map(RUNTIMES.get, arguments.skip)]


def read_into_page_cache(path):
    for file in path.iterdir() if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb", buffering=0) as stream:
                while stream.read(2**22):
                    pass


def measure(arguments):
    rows, parts = plan(arguments), [part for part in PARTS if part not in arguments.skip]
    paths = models.model_paths([name for name, _ in rows], arguments.random_models)
    compileall.compile_dir(models.ROOT / "litert_lm", quiet=2)  # as an installer does
    sizes = {name: getattr(arguments, name) for name in ("prefill", "decode", "short", "runs")}
    results = sizes | {"context": arguments.context, "rows": [], "failures": []}
    for name, runtime in rows:
        path = paths[name]
        label = f"{path.name}, {arguments.quantization}" if path.is_dir() and arguments.quantization else path.name
        results["rows"].append(row := {"model": label, "runtime": runtime})
        with output.part(f"{runtime} on {label}", results["failures"]):
            read_into_page_cache(path)
            if runtime == LLAMA:
                stream = llama_cpp.figures(arguments.llama_bin, path, parts, **sizes)
            else:
                stream = python_figures(runtime, path, arguments, parts)
            for figures in stream:
                row.update(figures)
        print(json.dumps(row), file=sys.stderr, flush=True)
    return results


def opponents(row, rows):
    """Each peer on the same file; for a model that it cannot load, on the first that it ran."""
    for peer in (PEER,) * (not row["model"].endswith(".gguf")) + (LLAMA,):
        runs = [other for other in rows if other["runtime"] == peer]
        yield from ([other for other in runs if other["model"] == row["model"]] or runs)[:1]


def markdown(results):
    rows = results["rows"]
    columns = [key for key in COLUMNS if any(key in row for row in rows)]
    figures = [[row["model"], row["runtime"], *map(row.get, columns)] for row in rows]
    ratios = [
        [
            row["model"],
            row["runtime"],
            other["runtime"] + ("" if other["model"] == row["model"] else f" on {other['model']}"),
            *(f"{row[key] / other[key]:.2f}x" if row.get(key) and other.get(key) else None for key in columns),
        ]
        for row in rows
        if row["runtime"] not in (PEER, LLAMA)
        for other in opponents(row, rows)
    ]
    sections = [
        "; ".join(dict.fromkeys(row["device"] for row in rows if "device" in row))
        + ". Prefill of {prefill} tokens, decode of {decode} after those, first token of a {short}-token prompt; "
        "context {context}, greedy.".format(**results),
        markdown_table(["Model", "Runtime", *map(COLUMNS.get, columns)], figures),
    ]
    if ratios:
        names = [COLUMNS[key].split(",")[0] for key in columns]
        sections.append("Ours divided by the peer's. Higher is better for prefill and decode, lower for the rest.")
        sections.append(markdown_table(["Model", "Runtime", "Against", *names], ratios))
    return "\n\n".join(sections)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help=models.HELP)
    parser.add_argument("--peer-python", help="an interpreter that has Google's litert-lm-api")
    parser.add_argument("--llama-bin", help="a folder with a Vulkan build of llama-bench")
    parser.add_argument("--llama-model", default="gemma3-1b:Q4_0_PURE", help="what it runs for a model that is no GGUF")
    parser.add_argument("--quantization", choices=("int8", "int4"), help="for checkpoint folders")
    parser.add_argument("--skip", nargs="+", default=[], choices=[*PARTS, *RUNTIMES])
    parser.add_argument("--backend", choices=("gpu", "cpu"), default="gpu")
    parser.add_argument("--threads", type=int, help="on the CPU")
    for name, default in {"prefill": 1024, "decode": 256, "short": 32, "context": 2048}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="tokens")
    parser.add_argument("--runs", type=int, default=3, help="of decode; the shorter measures get more")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one process")
    output.add_arguments(parser)
    arguments = parser.parse_args(argv)
    results = measure(arguments)
    status = output.publish("compare", arguments.out, markdown(results), results)
    if arguments.out:
        (arguments.out / "compare.svg").write_text(chart.draw(results), encoding="utf-8")
    return status


if __name__ == "__main__":
    sys.exit(main())
