"""Enumerations, with the names and numbers of Google's package."""

import enum
import logging


class ActivationDataType(enum.IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    INT16 = 2
    INT8 = 3

    @classmethod
    def from_str(cls, val: str) -> "ActivationDataType | None":
        """From "fp32", "fp16", "int16" or "int8"; None for any other text."""
        return {kind.name.replace("FLOAT", "FP"): kind for kind in cls}.get(val.upper())


class SpeculativeDecodingMode(enum.IntEnum):
    OFF = 0
    ON = 1
    ADAPTIVE = 2


class LiteRtLmBackendType(enum.IntEnum):
    UNSPECIFIED = 0
    CPU = 1
    GPU = 2
    NPU = 3


class LiteRtLmConstraintProviderType(enum.IntEnum):
    NONE = 0
    LL_GUIDANCE = 1


class LiteRtLmModality(enum.IntEnum):
    TEXT = 0
    VISION = 1
    AUDIO = 2
    VIDEO = 3


class LiteRtLmModelType(enum.IntEnum):
    UNKNOWN = 0
    LLM = 1
    EMBEDDING = 2


class LiteRtLmNpuBrand(enum.IntEnum):
    UNKNOWN = 0
    QUALCOMM = 1
    GOOGLE_TENSOR = 2
    MEDIATEK = 3
    INTEL = 4
    SAMSUNG = 5


class FinishReason(enum.StrEnum):
    STOP = "stop"  # a stop token or a stop string
    LENGTH = "length"  # max_output_tokens
    CONTEXT = "context"  # max_num_tokens
    CANCELLED = "cancelled"
    TOOL_CALL = "tool_call"


class LogSeverity(enum.IntEnum):
    VERBOSE = 0
    DEBUG = 1
    INFO = 2
    WARNING = 3
    ERROR = 4
    FATAL = 5
    SILENT = 1000


def set_min_log_severity(severity: LogSeverity) -> None:
    """Sets the level of the `litert_lm` logger, and sends it to stderr if the program has not set up logging."""
    logger = logging.getLogger("litert_lm")
    logger.setLevel(max(1, 10 * LogSeverity(severity)))  # DEBUG to FATAL are a tenth of logging's numbers
    if severity < LogSeverity.WARNING and not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
