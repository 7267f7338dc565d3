"""Every error that the library raises on purpose. A message names the cause and, where there is one, the cure."""


class LiteRtLmError(RuntimeError):
    """The base class. It is a RuntimeError because programs written for Google's package catch those."""


class InvalidArgumentError(LiteRtLmError, ValueError):
    """A setting or an argument has a value that cannot be honoured."""


class ModelNotFoundError(LiteRtLmError, FileNotFoundError):
    """The path or hub id leads to no model, or a file that the model needs is missing."""


class ModelFormatError(LiteRtLmError, ValueError):
    """A model file is damaged, or is not what its name says."""


class UnsupportedError(LiteRtLmError, NotImplementedError):
    """The request is well formed, but needs a feature that this library lacks."""


class UnsupportedModelError(UnsupportedError):
    """The model uses an architecture, an op or a config field that this library lacks."""


class TemplateError(LiteRtLmError, ValueError):
    """A chat template does not compile, or refuses the messages."""


class ContextLengthError(LiteRtLmError, ValueError):
    """The tokens do not fit in `max_num_tokens`."""


class ClosedError(LiteRtLmError):
    """An engine, session or conversation was used after `close`."""


class NumericalError(LiteRtLmError):
    """The model produced logits that are not finite."""


class DeviceError(LiteRtLmError):
    """The GPU failed or was lost."""


class NoAdapterError(DeviceError):
    """No WebGPU adapter exists, or none matches the one asked for."""


class OutOfMemoryError(DeviceError):
    """The model or its cache does not fit on the device."""
