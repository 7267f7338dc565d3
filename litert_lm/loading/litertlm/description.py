"""What a .litertlm file says of itself. It describes files that this library cannot run too."""

from typing import Any

from litert_lm.errors import UnsupportedModelError
from litert_lm.loading.description import Description
from litert_lm.loading.litertlm import metadata
from litert_lm.loading.litertlm.container import ARTISAN, DECODER, DRAFTER, Container, Kind, Section
from litert_lm.loading.litertlm.decoder import Decoder, is_magic
from litert_lm.loading.tflite.schema import Signature, TfliteModel

_ROLES = {
    "text": (DECODER, ARTISAN, "tf_lite_prefill_decode_hw", "tf_lite_text_encoder"),
    "vision": ("tf_lite_vision_encoder",),
    "audio": ("tf_lite_audio_encoder_hw",),
    "video": ("tf_lite_video_encoder",),
}
_NPU_AUXILIARY = "tf_lite_aux"
_BACKENDS = {
    "cpu": "cpu", "cpu_artisan": "cpu", "gpu": "gpu", "gpu_artisan": "gpu",
    "npu": "npu", "google_tensor_artisan": "npu",
}  # fmt: skip
_NPU_MAKERS = {
    "qualcomm": "QUALCOMM", "qti": "QUALCOMM", "google": "GOOGLE_TENSOR", "intel": "INTEL", "openvino": "INTEL",
    "samsung": "SAMSUNG", "exynos": "SAMSUNG", "slsi": "SAMSUNG", "mediatek": "MEDIATEK", "mtk": "MEDIATEK",
}  # fmt: skip
_CHIP_KEYS = ("soc_name", "soc_model", "target_soc", "soc", "chipset", "target_device")
_DEFAULT_POOLING = {"gemma4": 3, "lfm2": 2, "generic_model": 1}


def describe(container: Container) -> Description:
    llm = metadata.llm_metadata(container)
    graphs = [section for section in container.sections if section.kind == Kind.GRAPH]
    by_modality = {name: [graph for graph in graphs if graph.role in roles] for name, roles in _ROLES.items()}
    backends = {name: _backends(sections[-1]) for name, sections in by_modality.items() if sections}
    if container.find(Kind.GRAPH, _NPU_AUXILIARY):
        backends["text"] = tuple(dict.fromkeys([*backends.get("text", ()), "npu"]))
    brand, chip = _npu(graphs) if any("npu" in names for names in backends.values()) else ("UNKNOWN", None)
    is_embedding = bool(container.find(Kind.EMBEDDING_METADATA))
    encoder = container.graph("tf_lite_text_encoder") if is_embedding else None
    lengths = sorted({shape[1] for shape in _shapes(encoder, "embeddings", inputs=True)})
    context = max(llm.max_num_tokens, 0) or max(lengths, default=0) or _stored_context(container)
    features = _shapes(container.graph("tf_lite_vision_encoder"), "features")
    return Description(
        backends=backends,
        max_context=context,
        is_dynamic_context=is_magic(context) or is_embedding or bool(container.find(Kind.GRAPH, ARTISAN)),
        sampler=metadata.sampler_defaults(llm),
        thinks=llm.supports_thinking,
        calls_tools=llm.supports_function_calling,
        has_drafter=bool(container.find(Kind.GRAPH, DRAFTER)),
        min_runtime_version=llm.min_runtime_version or None,
        vision_budget=_vision_budget(llm.llm_model_type),
        vision_lengths=sorted({shape[-2] for shape in features}) if "vision" in backends else None,
        is_embedding=is_embedding,
        embedding_size=next((shape[-1] for shape in _shapes(encoder, "encodings")), None),
        embedding_lengths=lengths or None,
        npu_brand=brand,
        npu_chip=chip,
    )


def _stored_context(container: Container) -> int:
    try:
        return Decoder(container).stored_context
    except UnsupportedModelError:
        return 0


def _backends(section: Section) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_BACKENDS[name] for name in section.backends or ("cpu", "gpu") if name in _BACKENDS))


def _shapes(model: TfliteModel | None, wanted: str, *, inputs: bool = False) -> list[tuple[int, ...]]:
    """From each signature, the shape of the input or output that has this name, or is the only one."""

    def chosen(signature: Signature) -> list[tuple[int, ...]]:
        ends = signature.inputs if inputs else signature.outputs
        return [signature.subgraph.tensor(at).shape for name, at in ends.items() if name == wanted or len(ends) == 1]

    signatures = map(model.signature, model.signature_names) if model else ()
    return [shape for signature in signatures for shape in chosen(signature) if len(shape) >= 2]


def _vision_budget(model_type: Any) -> int:
    for field, settings in model_type.ListFields():
        if field.name in _DEFAULT_POOLING and settings.max_num_patches > 0:
            return settings.max_num_patches // (settings.pooling_kernel_size or _DEFAULT_POOLING[field.name]) ** 2
    return -1


def _npu(graphs: list[Section]) -> tuple[str, str | None]:
    """The brand and the chip, from the header or from a compiler's stamp, which is two fields of 125 bytes."""
    stamps = (TfliteModel(graph.data).metadata("LiteRtStamp") for graph in graphs if graph.data[4:8] == b"TFL3")
    stamp = bytes(next(filter(None, stamps), b"")[:250])
    maker, chip = (stamp[at : at + 125].split(b"\0")[0].decode(errors="replace") for at in (0, 125))
    names = [maker.lower(), *(name for graph in graphs for name in graph.backends)]
    brand = next((brand for name in names for word, brand in _NPU_MAKERS.items() if word in name), "UNKNOWN")
    chips = (graph.items[key] for graph in graphs for key in _CHIP_KEYS if key in graph.items)
    return brand, next(chips, chip) or None
