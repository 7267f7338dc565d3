"""Encoders with random weights: the tensors that each config calls for, and checkpoints that hold them."""

import json
import math
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.random_models import PERIOD, random_run, write_checkpoint
from benchmarks.random_shapes import tensor_shapes

_CLIPS = {"input_min": -2.0, "input_max": 2.5, "output_min": -2.5, "output_max": 2.0}


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _layers(prefix, count, shapes):
    return {name: shape for index in range(count) for name, shape in _under(f"{prefix}.{index}", shapes).items()}


def _weights(shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _biased(shapes):
    return _weights(shapes) | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


def _clipped(c, shapes):
    bounds = {f"{name}.{bound}": () for name in shapes for bound in _CLIPS if c.get("use_clipped_linears")}
    return {f"{name}.linear.weight": shape for name, shape in shapes.items()} | bounds


def bert(c):
    width, mlp = c["hidden_size"], c["intermediate_size"]
    layer = {f"attention.{name}": (width, width) for name in ("self.query", "self.key", "self.value", "output.dense")}
    layer |= {"intermediate.dense": (mlp, width), "output.dense": (width, mlp)}
    layer |= {"attention.output.LayerNorm": (width,), "output.LayerNorm": (width,)}
    tables = {"word": c["vocab_size"], "position": c["max_position_embeddings"], "token_type": 2}
    return (
        _weights({f"embeddings.{name}_embeddings": (rows, width) for name, rows in tables.items()})
        | _biased({"embeddings.LayerNorm": (width,), "pooler.dense": (width, width)})
        | _layers("encoder.layer", c["num_hidden_layers"], _biased(layer))
    )


def siglip(c):
    width, mlp, patch = c["hidden_size"], c["intermediate_size"], c["patch_size"]
    layer = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    layer |= {"mlp.fc1": (mlp, width), "mlp.fc2": (width, mlp), "layer_norm1": (width,), "layer_norm2": (width,)}
    return (
        _biased({"embeddings.patch_embedding": (width, 3, patch, patch), "post_layernorm": (width,)})
        | _weights({"embeddings.position_embedding": ((c["image_size"] // patch) ** 2, width)})
        | _layers("encoder.layers", c["num_hidden_layers"], _biased(layer))
    )


def _gemma4_vision(c):
    width, mlp, size = c["hidden_size"], c["intermediate_size"], c["head_dim"]
    linears = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    linears |= {"mlp.gate_proj": (mlp, width), "mlp.up_proj": (mlp, width), "mlp.down_proj": (width, mlp)}
    norms = {
        f"{name}_layernorm": (width,) for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
    }
    norms |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
    return {
        "patch_embedder.input_proj.weight": (width, 3 * c["patch_size"] ** 2),
        "patch_embedder.position_embedding_table": (2, c["position_embedding_size"], width),
        **dict.fromkeys(["std_bias", "std_scale"] if c.get("standardize") else [], (width,)),
    } | _layers("encoder.layers", c["num_hidden_layers"], _clipped(c, linears) | _weights(norms))


def _conformer(width, mlps):
    """The linear layers and the other weights that both audio towers name alike."""
    linears = {"lconv1d.linear_start": (2 * width, width), "lconv1d.linear_end": (width, width)}
    others = {
        "lconv1d.depthwise_conv1d": (width, 1, 5),
        "lconv1d.pre_layer_norm": (width,),
        "lconv1d.conv_norm": (width,),
    }
    for mlp in mlps:
        linears |= {f"{mlp}.ffw_layer_1": (4 * width, width), f"{mlp}.ffw_layer_2": (width, 4 * width)}
        others |= {f"{mlp}.pre_layer_norm": (width,), f"{mlp}.post_layer_norm": (width,)}
    return linears, others


def _subsampling(names, channels, width):
    shapes = {"input_proj_linear": (width, 32 * channels[1])}
    for name, before, after in zip(names, [1, channels[0]], channels, strict=True):
        shapes |= {f"{name}.conv": (after, before, 3, 3), f"{name}.norm": (after,)}
    return _under("subsample_conv_projection", _weights(shapes))


def _gemma4_audio(c):
    width = c["hidden_size"]
    linears, others = _conformer(width, ("feed_forward1", "feed_forward2"))
    linears |= {f"self_attn.{name}": (width, width) for name in ("q_proj", "k_proj", "v_proj", "post")}
    others |= {"self_attn.relative_k_proj": (width, width)}
    others |= dict.fromkeys(("norm_pre_attn", "norm_post_attn", "norm_out"), (width,))
    layer = _clipped(c, linears) | _weights(others) | {"self_attn.per_dim_scale": (width // c["num_attention_heads"],)}
    return (
        _subsampling(("layer0", "layer1"), c["subsampling_conv_channels"], width)
        | _layers("layers", c["num_hidden_layers"], layer)
        | _biased({"output_proj": (c["output_proj_dims"], width)})
    )


def _gemma3n_audio(c):
    width = c["hidden_size"]
    linears, others = _conformer(width, ("ffw_layer_start", "ffw_layer_end"))
    names = ("attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.relative_position_embedding.pos_proj", "post")
    linears |= {f"attention.{name}": (width, width) for name in names}
    others |= dict.fromkeys(("attention.pre_attn_norm", "attention.post_norm", "norm"), (width,))
    layer = _weights(linears | others) | {"attention.attn.per_dim_scale": (width // c["conf_num_attention_heads"],)}
    subsampling = _subsampling(("conv_0", "conv_1"), c["sscp_conv_channel_size"], width)
    return subsampling | _layers("conformer", c["conf_num_hidden_layers"], layer)


def tower_shapes(config):
    width, vision, audio = config["text_config"]["hidden_size"], config.get("vision_config"), config.get("audio_config")
    if config["model_type"] == "idefics3":
        shuffled = vision["hidden_size"] * config["scale_factor"] ** 2
        return _under("vision_model", siglip(vision)) | {"connector.modality_projection.proj.weight": (width, shuffled)}
    if config["model_type"] == "gemma3":
        seen = vision["hidden_size"]
        projector = {"mm_input_projection_weight": (seen, width), "mm_soft_emb_norm.weight": (seen,)}
        return _under("vision_tower", siglip(vision)) | _under("multi_modal_projector", projector)
    if config["model_type"] == "gemma3n":
        heard = audio["hidden_size"]
        embedder = {"embedding": (audio["vocab_size"], heard), "embedding_projection": (width, heard)}
        embedder |= {"hard_embedding_norm": (heard,), "soft_embedding_norm": (heard,)}
        return _under("audio_tower", _gemma3n_audio(audio)) | _under("embed_audio", _weights(embedder))
    shapes = {}
    if vision:
        shapes |= _under("vision_tower", _gemma4_vision(vision))
        shapes["embed_vision.embedding_projection.weight"] = width, vision["hidden_size"]
    if audio:
        shapes |= _under("audio_tower", _gemma4_audio(audio))
        shapes["embed_audio.embedding_projection.weight"] = width, audio["output_proj_dims"]
    return shapes


def random_tensors(shapes, config, dtype=np.float32, period=PERIOD):
    tensors = {}
    for name, shape in shapes.items():
        if not shape:
            tensors[name] = np.array(_CLIPS[name.rpartition(".")[2]], dtype)
            continue
        as_matrix = (shape[0], math.prod(shape[1:])) if len(shape) == 4 else shape
        tensors[name] = np.resize(random_run(config, name, as_matrix, period).astype(np.float32).astype(dtype), shape)
    return tensors


def _write_json(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content), encoding="utf-8")


def _write_tokenizer(folder, size, markers):
    """Leaves a decoder's files that the caller then writes over. Returns the tokenizer."""
    tiny = {"hidden_size": 2, "intermediate_size": 2, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2}
    write_checkpoint(
        {
            "model_type": "llama",
            "num_hidden_layers": 0,
            "tie_word_embeddings": True,
            "vocab_size": size - len(markers),
            **tiny,
        },
        folder,
    )
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    for token, text in enumerate(markers, size - len(markers)):
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": token, "content": text})
    return tokenizer


def write_multimodal(config, folder, markers, template, processors, period=PERIOD):
    """`markers` maps names such as boi_token to their text, and `processors` is the processor's config."""
    folder, text = Path(folder), config["text_config"]
    tokenizer = _write_tokenizer(folder, text["vocab_size"], list(markers.values()))
    inner = "model.text_model." if config["model_type"] == "idefics3" else "model.language_model."
    decoder = random_tensors(tensor_shapes(text), text, period=period)
    tensors = {name.replace("model.", inner, name.startswith("model.")): each for name, each in decoder.items()}
    tensors |= _under("model", random_tensors(tower_shapes(config), text, period=period))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    named = json.loads((folder / "tokenizer_config.json").read_bytes()) | markers | {"chat_template": template}
    files = {"config.json": config, "tokenizer.json": tokenizer, "tokenizer_config.json": named}
    _write_json(folder, files | {"processor_config.json": processors})
    return folder


def write_sentence_model(
    config, folder, pooling="mean_tokens", dense=(), max_length=256, period=PERIOD, dtype=np.float32
):
    """A sentence-transformers model that normalises. `dense` has the output size of each dense layer."""
    folder, width = Path(folder), config["hidden_size"]
    tokenizer = _write_tokenizer(folder, config["vocab_size"], [])
    start, text, end = ({kind: {"id": name, "type_id": 0}} for kind, name in
                        [("SpecialToken", "<bos>"), ("Sequence", "A"), ("SpecialToken", "<eos>")])  # fmt: skip
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [text, end] if pooling == "lasttoken" else [start, text, end],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {
            name: {"id": name, "ids": [at], "tokens": [name]} for at, name in [(1, "<eos>"), (2, "<bos>")]
        },
    }
    shapes = bert(config) if "bert" in config["model_type"] else tensor_shapes(config)
    tensors = {
        name.removeprefix("model."): each for name, each in random_tensors(shapes, config, dtype, period).items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense), "Normalize"]
    modules = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
    pooled = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    files = {"config.json": config, "tokenizer.json": tokenizer, "modules.json": modules}
    _write_json(
        folder, files | {"1_Pooling/config.json": pooled, "sentence_bert_config.json": {"max_seq_length": max_length}}
    )
    for at, (before, after) in enumerate(zip([width, *dense], dense, strict=False), 2):
        function = "torch.nn.modules." + ("activation.Tanh" if at == 2 else "linear.Identity")
        layer = {"in_features": before, "out_features": after, "bias": True, "activation_function": function}
        _write_json(folder, {f"{at}_Dense/config.json": layer})
        weights = random_tensors(_biased({"linear": (after, before)}), config, period=period)
        save_file(weights, folder / f"{at}_Dense/model.safetensors", {"format": "pt"})
    return folder
