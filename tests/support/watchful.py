"""A GPU that notices what a real one would suffer in silence: an index out of range, or a kernel past its limits."""

import dataclasses
import re

import numpy as np

from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.dispatch import Scratch
from litert_lm.backends.webgpu.program import Arena

_ARRAY = re.compile(r"var<(storage|workgroup|uniform)[^>]*> (\w+): array<(?:.*, (\w+)>|.*>);")
_SIZES = {"f32": 4, "u32": 4, "atomic<u32>": 4, "vec2f": 8, "vec2u": 8, "Chunk": 28}
_SIZES |= dict.fromkeys(["vec3f", "vec4f", "vec4u"], 16)
_NOTE_STRAYS = """
@group(0) @binding({binding}) var<storage, read_write> stray: u32;
fn within(index: u32, length: u32, name: u32) -> u32 {{
  if index >= length {{ stray = name; }}
  return min(index, length - 1u);
}}
"""


def shared_bytes(source):
    """As WebGPU counts them."""
    names = dict(re.findall(r"(?:alias|const) (\w+) = (\w+?)u?;", source))
    names |= dict(re.findall(r"alias (\w+) = (\w+);", source))
    total = 0
    for kind in re.findall(r"var<workgroup> \w+: (.*);", source):
        element, count = array.groups() if (array := re.fullmatch(r"array<(.*), (\w+)>", kind)) else (kind, "1")
        nbytes = _SIZES[names.get(element, element)] * int(names.get(count, count))
        total += nbytes + -nbytes % 16
    return total


def assert_within_limits(kernel, capabilities):
    threads = int(re.search(r"@workgroup_size\((\d+)\)", kernel.source)[1])
    assert threads <= capabilities.max_threads, kernel.name
    assert shared_bytes(kernel.source) <= capabilities.shared_bytes, kernel.name
    assert sum(kind != "uniform" for kind in kernel.bindings.values()) <= capabilities.max_buffers, kernel.name


def poison(device, buffer):
    device.write(buffer, np.full(buffer.size // 4, 0x7FFF7FFF, np.uint32))  # NaN as one float and as two halves


class WatchfulDevice(Device):
    def __init__(self, driver, adapter):
        super().__init__(driver, adapter)
        self._stray = self.buffer(4)
        self._arrays = [None]

    def pretend(self, **capabilities):
        self.capabilities = dataclasses.replace(self.capabilities, **capabilities)

    def take_stray(self):
        """The array that was last indexed out of range, if any was."""
        number = self.read(self._stray, 4).view(np.uint32)[0]
        self.write(self._stray, bytes(4))
        return self._arrays[number]

    def pipelines(self, kernels, threads=None):
        for kernel in kernels:
            assert_within_limits(kernel, self.capabilities)
        return super().pipelines(kernels, 1)

    def _compile(self, kernel):
        source = re.sub(r"//.*", "", kernel.source)
        for _, name, length in _ARRAY.findall(source):
            self._arrays.append(f"{name} in {kernel.name}")
            arguments = f"u32({length or f'arrayLength(&{name})'}), {len(self._arrays) - 1}u"
            for use in reversed(list(re.finditer(rf"(?<![\w.]){name}\[", source))):
                start, end = use.end(), _closing_bracket(source, use.end())
                source = f"{source[:start]}within(u32({source[start:end]}), {arguments}){source[end:]}"
        source += _NOTE_STRAYS.format(binding=len(kernel.bindings))
        bindings = kernel.bindings | {"stray": "storage"}
        return super()._compile(dataclasses.replace(kernel, source=source, bindings=bindings))

    def bind_group(self, layout, buffers):
        return super().bind_group(layout, [*buffers, self._stray])


def _closing_bracket(source, at):
    depth = 1
    while depth := depth + {"[": 1, "]": -1}.get(source[at], 0):
        at += 1
    return at


def plan_apart(arena, dispatches, rows, own, plan=Arena.plan):
    """In place of `Arena.plan`: each scratch gets a buffer of just its size, full of NaN."""
    scratch = {memory for dispatch in dispatches for memory in dispatch.bound if isinstance(memory, Scratch)}
    placed = plan(arena, dispatches, rows, {*own, *scratch})
    for buffer in placed.values():
        poison(arena.device, buffer)
    return placed
