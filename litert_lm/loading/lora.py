"""LoRA adapters, from PEFT folders and LiteRT's TFLite files, applied as a rewrite of a graph."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from litert_lm.errors import InvalidArgumentError, ModelFormatError, ModelNotFoundError, UnsupportedModelError
from litert_lm.graph import Graph, Value, Weight, ops
from litert_lm.graph import build as b
from litert_lm.loading import files, safetensors
from litert_lm.loading.huggingface import NOT_DECODER

_PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")
_PEFT_TENSOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_LITERT_TENSOR = re.compile(r"lora_atten_([qkvo])_([ab])_prime_weight_(\d+)")
_WRAPPERS = re.compile(r"^((base_model|model|language_model|text_model)\.)+")
# PEFT options that make an adapter more than a low-rank sum.
_PEFT_VARIANTS = (
    "use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "layer_replication",
    "target_parameters",
)  # fmt: skip
# A converter may join these modules into one product, with their rows in this order.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Update(NamedTuple):
    """A module's weight gains `up @ down`."""

    down: np.ndarray  # [rank, inputs]
    up: np.ndarray  # [outputs, rank]


@dataclass(frozen=True)
class Adapter:
    path: Path
    updates: Mapping[str, Update]  # by module, such as "layers.0.self_attn.q_proj"

    @property
    def rank(self) -> int:
        return max(len(update.down) for update in self.updates.values())


def adapter_files(path: Path) -> list[Path]:
    """A PEFT adapter may be named by its folder or by either of its files."""
    folder = path.parent if path.name in _PEFT_FILES else path
    paths = [folder / name for name in _PEFT_FILES] if folder.is_dir() else [path]
    for file in paths:
        if not file.is_file():
            raise ModelNotFoundError(f"{file} is missing; lora_path must be a PEFT folder or a LiteRT adapter file.")
    return paths


def read_adapter(path: Path) -> Adapter:
    paths = adapter_files(path)
    with files.interpreting(path):
        updates = _read_peft(*paths) if len(paths) == 2 else _read_litert(path)
    if not updates:
        raise files.damaged(path, "it holds no LoRA weights")
    for module, (down, up) in updates.items():
        if down.ndim != 2 or up.ndim != 2 or not 0 < len(down) == up.shape[1]:
            raise files.damaged(path, f"the two matrices of {module} have shapes {down.shape} and {up.shape}")
    return Adapter(path, updates)


def apply_adapter(graph: Graph, adapter: Adapter) -> Graph:
    """The base's weights are untouched and shared, so they may be quantised."""
    unused = set(adapter.updates)

    def adapt(value: Value) -> Value:
        if not isinstance(value.op, ops.Linear):
            return value
        placed = _place(_WRAPPERS.sub("", value.op.name), value.op.weight, adapter)
        if not placed:
            return value
        unused.difference_update(placed)
        down = Weight.of_floats(np.vstack([update.down for update in placed.values()]))
        up = Weight.of_floats(np.hstack([update.up for update in placed.values()]))
        return b.add(value, b.linear(b.linear(value.inputs[0], down), up))

    adapted = graph.rewrite(adapt)
    if unused:
        raise _misfit(adapter, f"the model has no module named {min(unused)} that LoRA can change")
    return adapted


def _place(module: str, weight: Weight, adapter: Adapter) -> dict[str, Update]:
    """The updates of one product, each as tall as its weight."""
    parent, _, leaf = module.rpartition(".")
    parts = [module] if module in adapter.updates else [f"{parent}.{part}" for part in _FUSED.get(leaf, ())]
    given = {part: adapter.updates[part] for part in parts if part in adapter.updates}
    if not given:
        return {}
    # All parts but the first are of one height, as keys and values are. One part's height gives all the others.
    name, height = next((name, len(update.up)) for name, update in reversed(given.items()))
    others = height if name != parts[0] else (weight.rows - height) // max(1, len(parts) - 1)
    heights = [weight.rows - others * (len(parts) - 1)] + [others] * (len(parts) - 1)
    placed = {}
    for name, (down, up) in given.items():
        index = parts.index(name)
        if (len(up), down.shape[1]) != (heights[index], weight.columns) or not 0 < heights[-1] <= heights[0]:
            cause = f"its {name} is {len(up)} x {down.shape[1]}, and the model's {leaf or module} is"
            raise _misfit(adapter, f"{cause} {weight.rows} x {weight.columns}")
        placed[name] = Update(down, np.pad(up, ((sum(heights[:index]), sum(heights[index + 1 :])), (0, 0))))
    return placed


def _misfit(adapter: Adapter, cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"The adapter {adapter.path} does not fit: {cause}. Use the model it was trained on.")


def _unsupported(path: Path, what: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{path} has {what}, which is not plain LoRA. Merge the adapter into its model.")


def _read_peft(config_path: Path, weights_path: Path) -> dict[str, Update]:
    config = files.read_json(config_path)
    start = str(config.get("init_lora_weights"))
    unusual = [name for name in _PEFT_VARIANTS if config.get(name)]
    unusual += ["peft_type"] * (config.get("peft_type") != "LORA")
    # These were trained against a changed copy of the base's weights.
    unusual += ["init_lora_weights"] * start.startswith(("pissa", "olora", "corda", "loftq", "lora_ga"))
    if unusual:
        raise _unsupported(config_path, f"{unusual[0]}={config.get(unusual[0])!r}")
    halves: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in safetensors.read_file(weights_path).items():
        if match := _PEFT_TENSOR.fullmatch(name):
            halves.setdefault(match[1], {})[match[2]] = tensor.astype(np.float32)
        elif not name.endswith(".base_layer.weight"):  # PEFT saves a copy of an adapted output layer
            raise _unsupported(weights_path, f"the tensor {name}")
    updates = {}
    for module, pair in halves.items():
        rank, name = len(pair["A"]), _WRAPPERS.sub("", module)
        if NOT_DECODER.match(f"model.{name}"):
            if pair["B"].any():
                raise UnsupportedModelError(
                    f"{weights_path} changes {name}, and only the text decoder takes LoRA. Merge it into its model."
                )
            continue  # training on text alone leaves an encoder's updates at zero
        alpha = _alpha(config, module.removeprefix("base_model.model."), config_path)
        scale = np.float32(alpha / (rank**0.5 if config.get("use_rslora") else rank))
        updates[name] = Update(pair["A"], pair["B"] * scale)
    return updates


def _alpha(config: Mapping[str, Any], module: str, path: Path) -> float:
    """PEFT's patterns are regular expressions. Only names are taken, since a file's expression may never finish."""
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        name = pattern.replace("\\.", ".")
        if not re.fullmatch(r"\^?[\w.]+", name):
            raise UnsupportedModelError(f"{path} has the alpha_pattern {pattern!r}; list the modules' names instead.")
        if f".^{module}".endswith(f".{name}") or f".{module}".endswith(f".{name}"):
            return float(alpha)
    return float(config["lora_alpha"])


def _read_litert(path: Path) -> dict[str, Update]:
    from litert_lm.loading.tflite.flatbuffer import Table
    from litert_lm.loading.tflite.schema import TfliteModel

    data = files.map_file(path).data
    if data[4:8] != b"TFL3":
        raise ModelFormatError(f"{path} is neither a PEFT folder nor a TFLite file; give an adapter as one of those.")
    try:
        subgraph = TfliteModel(data).subgraph(0)
        tensors = [subgraph.tensor(index) for index in range(len(Table(data).tables(2)[0].tables(0)))]
    except ModelFormatError as error:
        raise files.damaged(path, str(error)) from None
    halves: dict[str, dict[str, np.ndarray]] = {}
    for tensor in tensors:
        name = bytes(tensor.name).decode(errors="replace")
        match = _LITERT_TENSOR.fullmatch(name)
        if not match or tensor.type != "FLOAT32":
            raise _unsupported(path, f"the {tensor.type} tensor {name!r:.80}")
        # Stored transposed, with the scale folded in.
        matrix = np.frombuffer(tensor.data or b"", np.float32).reshape(tensor.shape).T.copy()
        halves.setdefault(f"layers.{int(match[3])}.self_attn.{match[1]}_proj", {})[match[2]] = matrix
    return {module: Update(pair["a"], pair["b"]) for module, pair in halves.items()}
