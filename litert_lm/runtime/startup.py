"""Loads a model and its executor, with the slow parts side by side."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, TypeVar

from litert_lm.backends.executor import DeviceInfo, Executor, ExecutorOptions
from litert_lm.errors import InvalidArgumentError, NoAdapterError
from litert_lm.graph import Graph
from litert_lm.loading.model import Model
from litert_lm.runtime import options
from litert_lm.runtime.benchmark_info import BenchmarkInfo
from litert_lm.settings import Backend, EngineSettings
from litert_lm.text.tokenizer import Tokenizer

_logger = logging.getLogger(__name__)
_T = TypeVar("_T")
_SHORT_PROMPTS = 16, 48  # in tokens


class Loaded(NamedTuple):
    model: Model
    tokenizer: Tokenizer
    executor: Executor


def load(settings: EngineSettings, times: BenchmarkInfo) -> Loaded:
    """Also completes the settings with the back end and the context length that were chosen."""
    main = settings.main_executor_settings
    named, loading_tokenizer = options.named_backend(main), threading.Event()
    with ThreadPoolExecutor(2, "litert_lm-load") as pool:

        def start(work: Callable[[], _T]) -> Callable[[], _T]:
            future: Future[_T] | None = pool.submit(work) if settings.parallel_file_section_loading else None
            return future.result if future else work

        def load_tokenizer() -> Tokenizer:
            loading_tokenizer.set()
            try:
                with times.init_phase("tokenizer"):
                    return model.load_tokenizer()
            finally:
                loading_tokenizer.clear()

        with times.init_phase("model assets"):
            from litert_lm.loading import open_model

            model = open_model(main.model_assets.path)
        tokenizer = start(load_tokenizer)  # first, because a large one outlasts all the rest
        adapter = None
        if named != "cpu":
            from litert_lm.backends import webgpu

            webgpu.import_driver()
            adapter = start(lambda: webgpu.find_adapter(main.advanced_settings.preferred_device_substr))
        with times.init_phase("LLM metadata"):
            if named and model.backends and named not in model.backends:
                raise InvalidArgumentError(f"{model.path} is made for {' or '.join(model.backends)}, not for {named}.")
            main.max_num_tokens = options.capacity(main, model.max_context)
            executor_options = options.executor_options(settings)
        with times.init_phase("executor"):
            graph = model.load_graph(options.graph_options(main))
            backend = _choose_backend(named or (model.backends[0] if len(model.backends) == 1 else None), adapter)
            main.backend = main.backend or (Backend.GPU() if backend == "gpu" else Backend.CPU())
            executor = create_executor(backend, graph, executor_options)
        try:
            for rows in _SHORT_PROMPTS:  # there is time to spare
                if loading_tokenizer.is_set() and not graph.goes_row_by_row:
                    executor.prepare(rows, logits=False)
            return Loaded(model, tokenizer(), executor)
        except BaseException:
            executor.close()
            raise


def load_draft(settings: EngineSettings, target: Loaded) -> Executor | None:
    main = settings.main_executor_settings
    path = main.speculative_decoding_config and main.speculative_decoding_config.draft_model
    if not path:
        return None
    from litert_lm.loading import open_model

    model = open_model(path)
    capacity = min(target.executor.options.capacity, model.max_context or target.executor.options.capacity)
    graph = model.load_graph(replace(options.graph_options(main), max_num_tokens=capacity))
    size, tokenizer = target.executor.graph.output.size, model.load_tokenizer()
    sample = range(0, target.tokenizer.vocabulary_size, 97)
    if graph.output.size != size or any(tokenizer.token_bytes(t) != target.tokenizer.token_bytes(t) for t in sample):
        raise InvalidArgumentError(f"The draft model {path} must have the same vocabulary as {target.model.path}.")
    if graph.states:
        raise InvalidArgumentError(f"{path} has recurrent layers, which cannot be rewound, so it cannot draft.")
    backend = target.executor.device_info.backend
    return create_executor(backend, graph, replace(target.executor.options, capacity=capacity))


def create_executor(backend: str, graph: Graph, executor_options: ExecutorOptions) -> Executor:
    if backend == "cpu":
        from litert_lm.backends.cpu import CpuExecutor

        return CpuExecutor(graph, executor_options)
    from litert_lm.backends.webgpu import WebGpuExecutor

    return WebGpuExecutor(graph, executor_options)


def encoder_backend(backend: Backend | None, allowed: tuple[str, ...], adapter_name: str = "") -> str:
    """The name of the back end for a graph that may run only on those `allowed`, or on any if that is empty."""
    named = backend.get_name() if backend else allowed[0] if len(allowed) == 1 else None
    if named and allowed and named not in allowed:
        raise InvalidArgumentError(f"The model's encoder is made for {' or '.join(allowed)}, not for {named}.")
    if named == "cpu":
        return "cpu"
    from litert_lm.backends import webgpu

    webgpu.import_driver()
    return _choose_backend(named, lambda: webgpu.find_adapter(adapter_name))


def _choose_backend(named: str | None, find: Callable[[], DeviceInfo] | None) -> str:
    if named == "cpu" or find is None:
        return "cpu"
    try:
        adapter = find()
    except NoAdapterError as error:
        if named:
            raise
        _logger.info("Running on the CPU. %s", error)
        return "cpu"
    if not adapter.is_software:
        _logger.info("Running on %s (%s).", adapter.name, adapter.api)
    elif named:
        _logger.warning("The WebGPU adapter %s is software, and slow. Install the GPU's driver.", adapter.name)
    else:
        _logger.info("Running on the CPU, because the only WebGPU adapter, %s, is software.", adapter.name)
        return "cpu"
    return "gpu"
