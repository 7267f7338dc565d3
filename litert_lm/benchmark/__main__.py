"""Measures a model's speed, profiles its kernels, or measures the adapter."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from litert_lm.benchmark import QUICK, THOROUGH, Benchmark, measure_ceilings, profile_model, run_workloads
from litert_lm.errors import LiteRtLmError
from litert_lm.settings import Backend

_BACKENDS = {"cpu": Backend.CPU, "gpu": Backend.GPU}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m litert_lm.benchmark", description=__doc__)
    add = parser.add_argument
    add("--model_path", help="a path or a hub id")
    add("--backend", choices=_BACKENDS, help="by default, a hardware GPU if there is one")
    add("--benchmark_prefill_tokens", "--prefill_tokens", dest="prefill_tokens", type=int, default=256, metavar="N")
    add("--benchmark_decode_tokens", "--decode_tokens", dest="decode_tokens", type=int, default=256, metavar="N")
    add("--input_prompt", default=Benchmark.prompt, metavar="TEXT")
    add("--max_num_tokens", type=int, metavar="N")
    add("--quantization", choices=["int8", "int4"])
    add("--cache_dir", metavar="FOLDER")
    add("--warmups", type=int, default=1, metavar="N", help="runs before the one that is reported")
    add("--benchmark", action="store_true", help="report start-up, prefill and decode (the default)")
    add("--profile", action="store_true", help="time each kernel of a prefill and a decode step")
    add("--trace", type=Path, metavar="FILE", help="profile, and write a Chrome trace")
    add("--workloads", action="store_true", help="time plain workloads, and the adapter's ceilings; needs no model")
    add("--quick", action="store_true", help="fewer and shorter samples of each kernel")
    add("--json", type=Path, metavar="FILE", help="write the results there too")
    return parser


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    method, reports = QUICK if arguments.quick else THOROUGH, dict[str, Any]()
    benchmark = Benchmark(
        arguments.model_path,
        _BACKENDS[arguments.backend]() if arguments.backend else Backend.GPU() if arguments.profile else None,
        arguments.prefill_tokens,
        arguments.decode_tokens,
        arguments.max_num_tokens,
        arguments.cache_dir,
        prompt=arguments.input_prompt,
        quantization=arguments.quantization,
    )
    if arguments.benchmark:
        with benchmark:
            for _ in range(arguments.warmups):
                benchmark.run()
            reports["benchmark"] = benchmark.run()
    if arguments.profile:
        reports["profile"] = profile_model(benchmark.settings, arguments.prefill_tokens, method)
    if arguments.workloads:
        reports["workloads"] = run_workloads()
        if reports["workloads"].adapter and not arguments.profile:
            reports["ceilings"] = measure_ceilings(method)
    return reports


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    arguments.profile |= bool(arguments.trace)
    arguments.benchmark |= not arguments.profile and not arguments.workloads
    if (arguments.benchmark or arguments.profile) and not arguments.model_path:
        parser.error("give --model_path, or --workloads alone")
    try:
        reports = _measure(arguments)
        print(*reports.values(), sep="\n\n")
        results = json.dumps({name: report.to_dict() for name, report in reports.items()})
        if arguments.json:
            arguments.json.write_text(results, encoding="utf-8")
        elif arguments.workloads:
            print(f"\n```json\n{results}\n```")
        if arguments.trace:
            arguments.trace.write_text(json.dumps(reports["profile"].chrome_trace()), encoding="utf-8")
    except (LiteRtLmError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
