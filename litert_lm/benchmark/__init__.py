"""Measuring: a model's speed (`model`), its kernels (`profile`), and the adapter (`ceilings`, `workloads`).

`timer` times GPU work for them.
"""

from litert_lm.benchmark.ceilings import Ceilings, measure_ceilings
from litert_lm.benchmark.model import Benchmark
from litert_lm.benchmark.profile import Profile, profile_model
from litert_lm.benchmark.timer import QUICK, THOROUGH, Job, KernelTimer, Method, Timing
from litert_lm.benchmark.workloads import WorkloadReport, run_workloads
from litert_lm.runtime import BenchmarkInfo

__all__ = [
    "QUICK",
    "THOROUGH",
    "Benchmark",
    "BenchmarkInfo",
    "Ceilings",
    "Job",
    "KernelTimer",
    "Method",
    "Profile",
    "Timing",
    "WorkloadReport",
    "measure_ceilings",
    "profile_model",
    "run_workloads",
]
