"""BERT, and RoBERTa, whose positions begin after the padding token's id."""

from litert_lm.graph import Value
from litert_lm.graph import build as b
from litert_lm.loading.encoders.layers import attend, layer_norm, whole_number
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.layers import activation

TYPES = ("bert", "roberta", "xlm-roberta")
DEFAULTS = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512, "pad_token_id": 1}


def first_position(config: Config) -> int:
    return 0 if config.get("model_type") == "bert" else config.get("pad_token_id") + 1


def build(config: Config, root: Module, given: Value) -> Value:
    """`given` is the token's position in its own text."""
    if (kind := config.get("position_embedding_type", "absolute")) != "absolute":
        raise config.unsupported("position_embedding_type", kind)
    config.refuse("is_decoder", "use an encoder")
    tables, epsilon, heads = root["embeddings"], config.number("layer_norm_eps"), config.size("num_attention_heads")
    position = b.add(whole_number(given, 0), first_position(config))
    x = b.add(b.embed(tables["word_embeddings"].matrix(), b.token()), tables["token_type_embeddings"].array()[0])
    x = layer_norm(tables["LayerNorm"], b.add(x, b.embed(tables["position_embeddings"].matrix(), position)), epsilon)

    def add_and_norm(module: Module, branch: Value) -> Value:
        return layer_norm(module["LayerNorm"], b.add(x, module["dense"].linear(branch, bias=True)), epsilon)

    for index in range(config.layer_count):
        layer = root["encoder"]["layer"][index]
        projections = [layer["attention"]["self"][name] for name in ("query", "key", "value")]
        x = add_and_norm(layer["attention"]["output"], attend(x, projections, heads))
        hidden = b.unary(activation(config), layer["intermediate"]["dense"].linear(x, bias=True))
        x = add_and_norm(layer["output"], hidden)
    return x
