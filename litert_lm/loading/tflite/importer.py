"""Translates a TFLite signature op by op. A composite is inlined, so an unknown one runs too."""

from collections.abc import Mapping

from litert_lm.errors import ModelFormatError, UnsupportedModelError
from litert_lm.graph import Value, build
from litert_lm.loading.tflite import arithmetic, composites, movement, sliding
from litert_lm.loading.tflite.constants import FLOAT_TYPES
from litert_lm.loading.tflite.flatbuffer import I32, require
from litert_lm.loading.tflite.node import Context, Node, Operand, dtype_of, quantise
from litert_lm.loading.tflite.schema import Signature, Subgraph, Tensor

MAX_NESTING = 8
MAX_OPERANDS = 200_000  # of all ops, once composites are inlined


class Importer:
    """`resize` is (a magic length, the length that replaces it). Multiples of it are rescaled too."""

    def __init__(self, resize: tuple[int, int] | None = None) -> None:
        self.context = Context(resize)
        self._operands = 0

    def call(self, signature: Signature, inputs: Mapping[str, Value]) -> dict[str, Value]:
        subgraph = signature.subgraph
        known = self._run(subgraph, {index: inputs[name] for name, index in signature.inputs.items()}, 0)
        return {
            name: self.context.value(known.get(index) or subgraph.tensor(index))
            for name, index in signature.outputs.items()
        }

    def _run(self, subgraph: Subgraph, inputs: Mapping[int, Operand], depth: int) -> dict[int, Operand]:
        require(depth <= MAX_NESTING, f"its composite ops nest more than {MAX_NESTING} deep")
        known = {index: self._conform(operand, subgraph.tensor(index)) for index, operand in inputs.items()}
        for number in range(subgraph.operator_count):
            operator = subgraph.operator(number)
            self._count(len(operator.inputs) + len(operator.outputs))
            require(operator.outputs, "an op has no result")
            results = self._translate(Node(self.context, subgraph, operator, known), depth)
            require(len(results) == len(operator.outputs), "an op has the wrong number of results")
            for index, result in zip(operator.outputs, results, strict=True):
                known[index] = self._conform(result, subgraph.tensor(index))
        return known

    def _count(self, operands: int) -> None:
        self._operands += operands
        if self._operands > MAX_OPERANDS:
            raise UnsupportedModelError(f"its ops have more than {MAX_OPERANDS} operands in all")

    def _conform(self, operand: Operand, declared: Tensor) -> Operand:
        """Checks a result against what the file says of it."""
        if not isinstance(operand, Value):
            require(operand.shape == declared.shape, "a constant does not have the shape that its user expects")
            return operand
        require(operand.dtype is dtype_of(declared), "an op's result has the wrong type")
        shape = self.context.shape(declared)
        return operand if operand.shape == shape else build.reshape(operand, shape)

    def _translate(self, node: Node, depth: int) -> list[Operand]:
        name = node.operator.name
        if name in ("DEQUANTIZE", "CAST") and not isinstance(stored := node.operand(0), Value):
            widens = name == "DEQUANTIZE" or stored.type in FLOAT_TYPES
            if widens and node.output.type in FLOAT_TYPES:
                return [stored]  # weights keep their stored form
        if translate := arithmetic.OPERATORS.get(name) or sliding.OPERATORS.get(name):
            result = translate(node)
            return [quantise(result, node.output)] if isinstance(result, Value) else [*result]
        if translate := movement.OPERATORS.get(name):
            result = translate(node)
            return [result] if isinstance(result, Value) else [*result]
        if name == "STABLEHLO_COMPOSITE":
            return self._composite(node, depth)
        raise UnsupportedModelError(f"it uses the op {name}, which this library lacks")

    def _composite(self, node: Node, depth: int) -> list[Operand]:
        if not (options := node.operator.options):
            raise ModelFormatError("a composite op has no decomposition")
        body = node.subgraph.model.subgraph(options.scalar(1, I32))
        if (translate := composites.BY_NAME.get(options.text(0))) and (result := translate(node, body)):
            return [quantise(result, node.output)]
        require(len(body.inputs) == len(node.operator.inputs), "a composite op does not fit its decomposition")
        self._count(len(body.outputs))
        known = self._run(body, {index: node.operand(at) for at, index in enumerate(body.inputs)}, depth + 1)
        return [known.get(index) or body.tensor(index) for index in body.outputs]
