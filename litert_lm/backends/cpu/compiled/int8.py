"""Rounding activations to int8, and x86's dot products of bytes."""

from litert_lm.backends.cpu.compiled.jit import F32, I8, I16, I32, Expr, Target, ir
from litert_lm.backends.cpu.compiled.stored import Format

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_TINY = 100 << 23 >> 2  # the bits of a float so small that it may as well be 0, but whose reciprocal is finite


def supports(format: Format, target: Target) -> bool:
    """Without VNNI, pairs of products are summed in 16 bits, which 8-bit codes would overflow."""
    return bool(format.scales) and (target.has_vnni or ("avx2" in target.features and format.bits <= 4))


def magnitude(values: Expr) -> Expr:
    """As integers. Compared so, a NaN is the largest, and reaches the scale and then the result."""
    return values.view(I32) & 0x7FFFFFFF


def scale_for(peak: Expr) -> Expr:
    """`peak` is the greatest `magnitude`."""
    return peak.max(_TINY).view(F32) * (1 / 127)


def rounded(values: Expr, scale: Expr) -> Expr:
    return values.times_plus(scale.like(1.0) / scale, _ROUNDER).view(I32).convert("trunc", I8)


def add_dots(target: Target, sums: Expr, unsigned: Expr, signed: Expr) -> Expr:
    """Each lane gains the dot product of its four bytes."""
    lanes = target.lanes
    if target.has_vnni:
        return sums.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", unsigned, signed)
    first, second = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    if lanes == 16:
        first, second = "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"
    pairs = unsigned.view(I8, 4 * lanes).call(
        f"llvm.x86.{first}", signed.view(I8, 4 * lanes), returns=ir.VectorType(I16, 2 * lanes)
    )
    return sums + pairs.call(f"llvm.x86.{second}", pairs.like(1), returns=sums.value.type)
