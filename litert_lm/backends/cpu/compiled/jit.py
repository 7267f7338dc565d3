"""Compiles Python functions over explicit vectors, with llvmlite.

A kernel is a function that runs once, to write its own code: operators on an `Expr` emit instructions, a `for` over
`Code.range` emits a loop, and every other Python loop or branch is unrolled or decided on the spot.
"""

import ctypes
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import binding, ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
Operand: TypeAlias = "Expr | float"

_compiling = threading.Lock()


@dataclass(frozen=True)
class Target:
    cpu: str
    features: frozenset[str]

    @property
    def lanes(self) -> int:
        """Of 32 bits, in the vectors that kernels use."""
        return 16 if "avx512bw" in self.features else 8

    @property
    def has_vnni(self) -> bool:
        return ("avx512vnni" if self.lanes == 16 else "avxvnni") in self.features


@functools.cache
def host() -> Target | None:
    """None for a processor that would need library calls to multiply and add, or to convert halves."""
    if binding.get_process_triple().startswith(("aarch64", "arm64")):
        return Target(binding.get_host_cpu_name(), frozenset())
    features = frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
    return Target(binding.get_host_cpu_name(), features) if {"avx2", "fma", "f16c"} <= features else None


def _operator(integer: str, real: str = "") -> Callable[["Expr", Operand], "Expr"]:
    def apply(self: "Expr", other: Operand) -> "Expr":
        emit = getattr(self.builder, real if self.element == F32 else integer)
        return Expr(self.builder, emit(self.value, self.like(other).value))

    return apply


@dataclass(frozen=True)
class Expr:
    """A number or a vector. An address is a 64-bit integer."""

    builder: Any
    value: Any

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__, __floordiv__ = _operator("", "fdiv"), _operator("udiv")
    __and__, __xor__, __lshift__, __rshift__ = map(_operator, ("and_", "xor", "shl", "lshr"))

    @property
    def lanes(self) -> int:
        """0 for a number."""
        return getattr(self.value.type, "count", 0)

    @property
    def element(self) -> Any:
        return getattr(self.value.type, "element", self.value.type)

    def like(self, other: Operand) -> "Expr":
        """`other`, repeated to as many lanes as this has."""
        if not isinstance(other, Expr):
            return Expr(self.builder, ir.Constant(self.value.type, [other] * self.lanes or other))
        return other.repeat(self.lanes) if self.lanes > other.lanes else other

    def repeat(self, lanes: int) -> "Expr":
        """Each element, several times in a row."""
        vector = self if self.lanes else self.view(self.element, 1)
        return vector.shuffle(lane * vector.lanes // lanes for lane in range(lanes))

    def shuffle(self, lanes: Iterable[int], second: "Expr | None" = None) -> "Expr":
        """The elements with these indices, which run on into `second`."""
        mask = list(lanes)
        indices = ir.Constant(ir.VectorType(I32, len(mask)), mask)
        return Expr(self.builder, self.builder.shuffle_vector(self.value, (second or self).value, indices))

    def __getitem__(self, lane: int) -> "Expr":
        return Expr(self.builder, self.builder.extract_element(self.value, I32(lane)))

    def convert(self, instruction: str, element: Any) -> "Expr":
        return Expr(self.builder, getattr(self.builder, instruction)(self.value, _type(element, self.lanes)))

    def view(self, element: Any, lanes: int | None = None) -> "Expr":
        """The same bits."""
        kind = _type(element, self.lanes if lanes is None else lanes)
        return Expr(self.builder, self.builder.bitcast(self.value, kind))

    def call(self, name: str, *others: "Expr", returns: Any = None) -> "Expr":
        """An intrinsic whose first argument is this."""
        arguments = [each.value for each in (self, *others)]
        module, kind = self.builder.module, ir.FunctionType(returns or self.value.type, [a.type for a in arguments])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return Expr(self.builder, self.builder.call(function, arguments))

    def _overloaded(self, name: str, *others: Operand) -> "Expr":
        suffix = f"v{self.lanes}" * bool(self.lanes) + self.element.intrinsic_name
        return self.call(f"llvm.{name}.{suffix}", *map(self.like, others))

    def times_plus(self, factor: Operand, addend: Operand) -> "Expr":
        return self._overloaded("fma", factor, addend)

    def min(self, other: Operand) -> "Expr":
        return self._overloaded("smin", other)

    def max(self, other: Operand) -> "Expr":
        return self._overloaded("smax", other)

    def fold(self, combine: Callable[["Expr", "Expr"], "Expr"] = __add__) -> "Expr":
        """Reduces the lanes to one number."""
        if self.lanes == 1:
            return self[0]
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(combine)

    def _pointer(self, kind: Any) -> Any:
        return self.builder.inttoptr(self.value, kind.as_pointer())

    def load(self, element: Any, lanes: int = 0) -> "Expr":
        return Expr(self.builder, self.builder.load(self._pointer(_type(element, lanes)), align=1))

    def store(self, stored: "Expr") -> None:
        self.builder.store(stored.value, self._pointer(stored.value.type), align=1)

    def prefetch(self) -> None:
        """Any address will do."""
        settings = (Expr(self.builder, I32(number)) for number in (0, 3, 1))  # to read, into every cache, as data
        Expr(self.builder, self._pointer(I8)).call("llvm.prefetch.p0", *settings, returns=ir.VoidType())

    def atomic_add(self, amount: Operand) -> "Expr":
        """Returns what this address held."""
        return Expr(
            self.builder, self.builder.atomic_rmw("add", self._pointer(I64), self.like(amount).value, "acq_rel")
        )

    def atomic_load(self) -> "Expr":
        return Expr(self.builder, self.builder.load_atomic(self._pointer(I64), "acquire", 8))


def _type(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


class Variable:
    """Carries a value round a loop."""

    def __init__(self, first: Expr) -> None:
        self._builder = first.builder
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(first.value.type)
        self.set(first)

    def get(self) -> Expr:
        return Expr(self._builder, self._builder.load(self._slot))

    def set(self, new: Expr) -> None:
        self._builder.store(new.value, self._slot)


@dataclass(frozen=True)
class Code:
    builder: Any
    target: Target

    def constant(self, number: Any, element: Any = I64, lanes: int = 0) -> Expr:
        return Expr(self.builder, ir.Constant(_type(element, lanes), number))

    def zeros(self) -> Expr:
        return self.constant(None, F32, self.target.lanes)

    def while_below(self, compute: Callable[[], Expr], limit: Operand) -> Iterator[Expr]:
        builder = self.builder
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        current = compute()
        builder.cbranch(builder.icmp_signed("<", current.value, current.like(limit).value), body, after)
        builder.position_at_end(body)
        yield current
        builder.branch(test)
        builder.position_at_end(after)

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Expr]:
        index = Variable(self.constant(0) + start)
        for current in self.while_below(index.get, stop):
            yield current
            index.set(current + step)


@functools.cache
def compile_kernel(kernel: Callable[..., Expr | None], target: Target, *constants: Any) -> Callable[..., int]:
    """`kernel` takes a Code, the constants, and then the 64-bit integers that the compiled function is called with."""
    count = len(inspect.signature(kernel).parameters) - 1 - len(constants)
    module = ir.Module()
    module.triple = binding.get_process_triple()
    function = ir.Function(module, ir.FunctionType(I64, [I64] * count), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    result = kernel(Code(builder, target), *constants, *(Expr(builder, argument) for argument in function.args))
    builder.ret(result.value if result else I64(0))
    with _compiling:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features = ",".join(f"+{name}" for name in sorted(target.features))
        # The processor's name would turn on features that a virtual machine may hide.
        cpu = "x86-64" if features else target.cpu
        machine = binding.Target.from_triple(module.triple).create_target_machine(cpu, features, jit=True)
        parsed = binding.parse_assembly(str(module))
        parsed.verify()
        # Kernels are unrolled and vectorised already, so they need only their variables put in registers.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        engine = binding.create_mcjit_compiler(parsed, machine)
        engine.finalize_object()
        compiled = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * count)(engine.get_function_address("kernel"))
    compiled.engine = engine  # type: ignore[attr-defined]  # which owns the code
    return compiled
