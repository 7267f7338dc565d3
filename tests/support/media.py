"""Tiny multimodal and embedding models made from a seed, and their inputs. tests/fixtures has the outside answers."""

import io
import json
import wave

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.random_encoders import write_multimodal, write_sentence_model
from tests.support.checkpoints import TINY_CONFIGS
from tests.support.models import FIXTURES

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION, TARGET = "What is this?", " a red circle"
SENTENCES = ["A cat sleeps.", "the river runs past the old mill, and on to the sea far beyond it", " Ünï 🙂 ", "x"]
_PERIOD = 10_007
_VOCABULARY = 320

_SIGLIP = {
    "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32,
    "patch_size": 4,
}  # fmt: skip
_TILES = {f"row_{row}_{col}_token": f"<row_{row}_col_{col}>" for row in (1, 2, 3) for col in (1, 2, 3)}
# The added tokens, which take the last ids of the vocabulary.
MARKERS = {
    "smolvlm": {
        "image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>",
        **_TILES,
    },
    "gemma3": {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    "gemma3n": {"boa_token": "<start_of_audio>", "eoa_token": "<end_of_audio>", "audio_token": "<audio_soft_token>"},
    "gemma4": {
        "boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>",
        "boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>",
    },
}  # fmt: skip
MULTIMODAL = {
    "smolvlm": {
        "model_type": "idefics3", "scale_factor": 4, "vision_config": _SIGLIP, "tie_word_embeddings": False,
        "text_config": TINY_CONFIGS["llama"],
    },
    "gemma3": {
        "model_type": "gemma3", "mm_tokens_per_image": 16, "vision_config": _SIGLIP | {"vision_use_head": False},
        "text_config": TINY_CONFIGS["gemma3-capped"] | {"sliding_window": 24, "final_logit_softcapping": None},
    },
    "gemma4": {
        "model_type": "gemma4", "text_config": TINY_CONFIGS["gemma4"],
        "vision_config": {
            "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
            "num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "pooling_kernel_size": 2,
            "position_embedding_size": 160, "use_clipped_linears": True, "standardize": True,
        },
        "audio_config": {
            "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 48,
            "subsampling_conv_channels": [128, 4], "use_clipped_linears": True, "attention_logit_cap": 5.0,
        },
    },
    "gemma3n": {
        "model_type": "gemma3n", "audio_soft_tokens_per_image": 12,
        "text_config": TINY_CONFIGS["gemma3n"] | {"vocab_size_per_layer_input": _VOCABULARY - 2},
        "audio_config": {
            "hidden_size": 32, "conf_num_hidden_layers": 2, "conf_num_attention_heads": 2, "vocab_size": 2,
            "sscp_conv_channel_size": [8, 4], "vocab_offset": _VOCABULARY - 2, "gradient_clipping": 3.0,
        },
    },
}  # fmt: skip
# What Google's converter can export: its adapters assume these widths, and its runtime this pooling.
MULTIMODAL["gemma4-convertible"] = MULTIMODAL["gemma4"] | {
    "text_config": TINY_CONFIGS["gemma4"] | {"final_logit_softcapping": None},
    "vision_config": MULTIMODAL["gemma4"]["vision_config"]
    | {
        "hidden_size": 48,
        "head_dim": 24,
        "pooling_kernel_size": 3,
        "position_embedding_size": 256,
        "num_hidden_layers": 1,
    },
    "audio_config": MULTIMODAL["gemma4"]["audio_config"] | {"output_proj_dims": 1536, "num_hidden_layers": 1},
}
MARKERS["gemma4-convertible"] = MARKERS["gemma4"]
PROCESSORS = {
    "gemma4-convertible": {
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    },
    "smolvlm": {"image_processor": {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}},
    "gemma3": {"image_processor": {"size": {"height": 32, "width": 32}, "image_mean": [0.4, 0.5, 0.6]}},
    "gemma4": {"image_processor": {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}},
    "gemma3n": {"feature_extractor": {"per_bin_mean": [-2.0] * 128, "per_bin_stddev": [1.5] * 128}},
}
# A model, and the parts that come before the question.
CASES = {
    "smolvlm": ("smolvlm", ["wide", "tall"]),
    "gemma3": ("gemma3", ["wide", "tall"]),
    "gemma4-image": ("gemma4", ["wide"]),
    "gemma4-audio": ("gemma4", ["sound"]),
    "gemma3n-audio": ("gemma3n", ["sound"]),
}
# Those of gemma4-media.litertlm.xz. The converter leaves padding unmasked, so its image fills the budget exactly.
FILE_CASES = {"file-image": ("gemma4-convertible", ["full"]), "file-audio": ("gemma4-convertible", ["sound"])}

_BERT = {
    "vocab_size": _VOCABULARY, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2,
    "num_attention_heads": 3, "max_position_embeddings": 130, "type_vocab_size": 2, "pad_token_id": 0,
}  # fmt: skip
# A config, its pooling and its dense layers.
SENTENCE_MODELS = {
    "bert": (_BERT | {"model_type": "bert"}, "cls_token", ()),
    "roberta": (_BERT | {"model_type": "xlm-roberta"}, "max_tokens", ()),
    "gemma": (TINY_CONFIGS["gemma3-capped"] | {"use_bidirectional_attention": True}, "mean_tokens", (96, 40)),
    "qwen3": (TINY_CONFIGS["qwen3"], "lasttoken", ()),
}


def multimodal_model(folder, name):
    markers = MARKERS[name]
    ids = {f"{key}_id": token for token, key in enumerate(markers, _VOCABULARY - len(markers))}
    image, audio = markers.get("boi_token" if name == "gemma3" else "image_token"), markers.get("audio_token")
    template = (
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}:"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        f"{{{{ '{image}' if p.type == 'image' else '{audio}' if p.type == 'audio' else p.text }}}}"
        "{% endfor %}{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    return write_multimodal(MULTIMODAL[name] | ids, folder, markers, template, PROCESSORS[name], _PERIOD)


def sentence_model(folder, name):
    return write_sentence_model(SENTENCE_MODELS[name][0], folder, *SENTENCE_MODELS[name][1:], 128, _PERIOD)


def references():
    return json.loads((FIXTURES / "media.json").read_text(encoding="utf-8"))


def picture(width=120, height=70):
    """A red circle on a blue sky, above green ground."""
    image = Image.new("RGB", (width, height), (120, 180, 250))
    draw, radius = ImageDraw.Draw(image), min(width, height) // 4
    draw.rectangle((0, height * 4 // 5, width, height), (30, 140, 40))
    x, y = width * 2 // 5, height * 2 // 5
    inside = np.hypot(*(np.indices((height, width)) - [[[y]], [[x]]])) < radius
    return Image.fromarray(np.where(inside[..., None], np.uint8([220, 20, 20]), np.asarray(image)))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def tones(seconds=1.237, rate=16_000):
    """Tones that glide across the spectrum."""
    t = np.arange(int(seconds * rate)) / rate
    glides = (np.sin(2 * np.pi * (start + 400 * np.sin(3 * t + start)) * t) for start in (700, 1900, 3300))
    return (0.2 * sum(glides) * (1.1 + np.sin(9 * t)) / 2).astype(np.float32)


def pcm(samples):
    return np.round(samples * 32767).astype("<i2")


def wav(samples, rate=16_000):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(pcm(samples).tobytes())
    return file.getvalue()


def file_of(part):
    sizes = {"wide": (120, 70), "tall": (50, 131), "full": (120, 84)}
    return wav(tones()) if part == "sound" else saved(picture(*sizes[part]))
