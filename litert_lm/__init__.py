"""Language models on any GPU through WebGPU, with LiteRT-LM's API."""

__version__ = "0.1.0"
