"""Subgroup matrices in plain WGSL, so that the matrix kernels can run as they would on GPUs that are not at hand.

Each thread keeps whole matrices. A subgroup is a run of adjacent threads.
"""

import dataclasses
import re

from litert_lm.backends.webgpu.device import Device

# Element `i` of the run of halves that begins at `at`, and how to store the floats from `i` on, by the array's type.
_HALF = {
    "vec4u": "unpack2x16float({}[at + i / 8u][i / 2u % 4u])[i % 2u]",
    "u32": "unpack2x16float({}[at + i / 2u])[i % 2u]",
}
_QUAD = "vec4f(m[line][i], m[line][i + 1u], m[line][i + 2u], m[line][i + 3u])"
_STORE = {"f32": (1, "m[line][i]"), "vec4f": (4, _QUAD), "vec4u": (4, f"bitcast<vec4u>({_QUAD})")}


def _emulated(source, side, size):
    types, functions = dict(re.findall(r"(\w+): array<(\w+)", source)), {}
    each = (
        f"for (var line = 0u; line < {side}u; line++) {{ let at = first + line * stride; for (var i = 0u; i < {side}u;"
    )

    def load(match):
        order, array = match.groups()
        place = "[line][i]" if order == "row" else "[i][line]"
        body = f"var m: Sums; {each} i++) {{ m{place} = {_HALF[types[array]].format(array)}; }} }} return m;"
        functions[name := f"load_{order}_{array}"] = f"(first: u32, stride: u32) -> Sums {{ {body} }}"
        return f"{name}("

    def store(match):
        step, value = _STORE[types[array := match[1]]]
        body = f"var m = given; {each} i += {step}u) {{ {array}[at + i / {step}u] = {value}; }} }}"
        functions[name := f"store_{array}"] = f"(first: u32, given: Sums, stride: u32) {{ {body} }}"
        return f"{name}("

    row, inner, column = f"[n / {side**2}u]", f"[n / {side}u % {side}u]", f"[n % {side}u]"
    term = f"m{row}{column} += l{row}{inner} * r{inner}{column};"
    functions["subgroupMatrixMultiplyAccumulate"] = (
        "(left: Sums, right: Sums, sums: Sums) -> Sums { var l = left; var r = right; var m = sums; "
        f"for (var n = 0u; n < {side**3}u; n++) {{ {term} }} return m; }}"
    )
    source = re.sub(r"\n(enable |alias \w+ = subgroup_matrix).*", "", source)
    source = re.sub(r"subgroupMatrixLoad<\w+, (\w+)_major>\(&(\w+), ", load, source)
    source = re.sub(r"subgroupMatrixStore<row_major>\(&(\w+), ", store, source)
    source = re.sub(
        r"@builtin\(subgroup_id\) (\w+): u32, @builtin\(subgroup_invocation_id\) (\w+): u32\) \{",
        rf"@builtin(local_invocation_index) index: u32) {{ let \1 = index / {size}u; let \2 = index % {size}u;",
        source,
    )
    definitions = [
        f"alias Sums = array<array<f32, {side}>, {side}>;",
        *(f"fn {name}{rest}" for name, rest in functions.items()),
    ]
    return "\n".join([source, *definitions])


class DeviceWithSubgroups(Device):
    def __init__(self, driver, adapter, side, size):
        super().__init__(driver, adapter)
        self.capabilities = dataclasses.replace(self.capabilities, matrix=(side, size))
        self.emulated = set()

    def _compile(self, kernel):
        if "subgroupMatrix" in kernel.source:
            self.emulated.add(kernel.name)
            kernel = dataclasses.replace(kernel, source=_emulated(kernel.source, *self.capabilities.matrix))
        return super()._compile(kernel)
