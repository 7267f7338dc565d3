"""Language models on any GPU through WebGPU, with LiteRT-LM's API."""

import importlib
from typing import TYPE_CHECKING

from litert_lm import errors, settings
from litert_lm.errors import *  # noqa: F403
from litert_lm.settings import *  # noqa: F403

if TYPE_CHECKING:
    # ruff: noqa: F401
    from litert_lm.backends.executor import DeviceInfo
    from litert_lm.benchmark import Benchmark
    from litert_lm.completion import Completion
    from litert_lm.conversation import Conversation, ReplyStream, Tool, ToolEventHandler, tool_from_function
    from litert_lm.embedding import EmbeddingEngine, EmbeddingOptions, EmbeddingResponse, InputOverflowStrategy
    from litert_lm.engine import Engine
    from litert_lm.loading.model_info import EmbeddingCapability, LlmCapability, ModelInfo, SupportedModalities
    from litert_lm.messages import Content, Contents, Message, Role, ToolCall, Usage
    from litert_lm.runtime import BenchmarkInfo
    from litert_lm.runtime.attachments import AudioExecutorProperties, VisionExecutorProperties
    from litert_lm.session import Responses, Session

    AbstractBenchmark = Benchmark
    AbstractConversation = Conversation
    AbstractEngine = Engine
    AbstractSession = Session

__version__ = "0.1.0"

ModelType = settings.LiteRtLmModelType

# These load on first use, so that importing the package costs almost nothing.
_LAZY = {
    "backends.executor": ["DeviceInfo"],
    "benchmark": ["AbstractBenchmark", "Benchmark"],
    "completion": ["Completion"],
    "conversation": [
        "AbstractConversation",
        "Conversation",
        "ReplyStream",
        "Tool",
        "ToolEventHandler",
        "tool_from_function",
    ],
    "embedding": ["EmbeddingEngine", "EmbeddingOptions", "EmbeddingResponse", "InputOverflowStrategy"],
    "engine": ["AbstractEngine", "Engine"],
    "loading.model_info": ["EmbeddingCapability", "LlmCapability", "ModelInfo", "SupportedModalities"],
    "messages": ["Content", "Contents", "Message", "Role", "ToolCall", "Usage"],
    "runtime": ["BenchmarkInfo"],
    "runtime.attachments": ["AudioExecutorProperties", "VisionExecutorProperties"],
    "session": ["AbstractSession", "Responses", "Session"],
}
_HOMES = {name: module for module, names in _LAZY.items() for name in names}

__all__ = ["ModelType", *_HOMES, *settings.__all__, *(name for name in vars(errors) if name.endswith("Error"))]

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "interfaces":
            return importlib.import_module("litert_lm.interfaces")
        if name not in _HOMES:
            raise AttributeError(f"module 'litert_lm' has no attribute {name!r}")
        return getattr(importlib.import_module(f"litert_lm.{_HOMES[name]}"), name.removeprefix("Abstract"))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
