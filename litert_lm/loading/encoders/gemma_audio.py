"""Gemma 4's and Gemma 3n's audio towers: mels, two strided convolutions, and a conformer with a row for each 40 ms.

The convolutions are a hundredth of the work and need their neighbours in two directions, so they stay in numpy.
"""

import math

import numpy as np

from litert_lm.graph import Value
from litert_lm.graph import build as b
from litert_lm.loading.encoders.conformer import Block, Conformer
from litert_lm.loading.encoders.layers import clipped_linear, stage
from litert_lm.loading.encoders.source import Source, each_of
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import MAX_LAYERS, Config
from litert_lm.loading.families.layers import Norm, activation
from litert_lm.media import audio
from litert_lm.media.stage import Run
from litert_lm.media.tower import Piece, Tower

_HOP = 160
_MOST_ROWS = audio.MAX_SECONDS * audio.SAMPLE_RATE // (4 * _HOP)
_MOST_WINDOW = 256


class Gemma4Audio(Tower):
    max_tokens = _MOST_ROWS

    def __init__(self, source: Source) -> None:
        root, config = source.root("audio_tower", "embed_audio"), source.config("audio_config", {"hidden_act": "silu"})
        defaults = {"frame_length_ms": 20, "min_frequency": 0, "max_frequency": 8000, "mel_floor": 1e-3}
        self._mel = _mel(source.processor("feature_extractor", defaults), centred=True)
        self.marker = source.tokens.get("audio_token", "<|audio|>")
        self._around = source.tokens.get("boa_token", "<|audio>"), source.tokens.get("eoa_token", "<audio|>")

        tower, self._epsilon = root["audio_tower"], config.number("rms_norm_eps", 1e-6)
        subsample = tower["subsample_conv_projection"]
        self._convolutions, given = _convolutions(subsample["layer0"], subsample["layer1"], self._mel)
        config.refuse("attention_context_right", "use a model that does not look ahead")
        window = config.size("attention_context_left", 13, limit=_MOST_WINDOW) - 1
        if config.size("attention_chunk_size", 12) != window:  # the positions' terms would be shifted
            raise config.unsupported("attention_chunk_size", config.get("attention_chunk_size"))
        conformer = Conformer(
            clipped_linear,
            activation(config),
            config.size("num_attention_heads", 8),
            window,
            math.log(1 + math.e) / math.log(2),
            config.number("attention_logit_cap", 50),
            config.number("residual_weight", 0.5),
            config.number("gradient_clipping", 1e10),
            Norm(self._epsilon),
        )
        names = (
            "feed_forward1", "norm_pre_attn", "self_attn", "self_attn.relative_k_proj", "self_attn.post",
            "norm_post_attn", "lconv1d", "feed_forward2", "norm_out",
        )  # fmt: skip
        x = subsample["input_proj_linear"].linear(given)
        for index in range(config.size("num_hidden_layers", 12, limit=MAX_LAYERS)):
            x = conformer(Block(*(tower["layers"][index][name] for name in names)), x)
        x = b.rms_norm(tower["output_proj"].linear(x, bias=True), None, self._epsilon)
        self.stage = stage(root["embed_audio"]["embedding_projection"].linear(x), given, _MOST_ROWS, causal=True)
        root.checkpoint.check_all_used()

    def encode(self, data: bytes, run: Run, budget: int | None) -> list[Piece]:
        x = self._mel(audio.decode(data))[..., None]
        for kernel, gain in self._convolutions:
            x = audio.strided_convolution(x, kernel, before=1)
            x -= x.mean(axis=-1, keepdims=True)
            x = np.maximum(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self._epsilon) * gain, 0)
        return [self._around[0], *run(self.stage, [x.reshape(len(x), -1)]), self._around[1]]


class Gemma3nAudio(Tower):
    """Each clip takes the same number of tokens, padded with an embedding for that purpose."""

    def __init__(self, source: Source) -> None:
        root, config = source.root("audio_tower", "embed_audio"), source.config("audio_config", {})
        defaults = {"frame_length_ms": 32, "min_frequency": 125, "max_frequency": 7600, "mel_floor": 1e-5}
        defaults |= {"preemphasis": 0.97, "fft_overdrive": True}
        self._mel = _mel(source.processor("feature_extractor", defaults), centred=False)
        self.marker = source.tokens.get("audio_token", "<audio_soft_token>")
        self._start = source.tokens.get("boa_token", "<start_of_audio>")
        whole = source.config(None, {})
        self.max_tokens = whole.size("audio_soft_tokens_per_image", 188, limit=_MOST_ROWS)
        self._reduction = config.size("conf_reduction_factor", 4)

        tower, norm = root["audio_tower"], Norm(config.number("rms_norm_eps", 1e-6))
        subsample, self._epsilon = tower["subsample_conv_projection"], config.number("sscp_conv_group_norm_eps", 1e-3)
        self._convolutions, given = _convolutions(subsample["conv_0"], subsample["conv_1"], self._mel)
        if np.any(np.array(strides := config.get("sscp_conv_stride_size", 2)) != 2):
            raise config.unsupported("sscp_conv_stride_size", strides)
        config.refuse("conf_attention_context_right", "use a model that does not look ahead")
        conformer = Conformer(
            Module.linear,
            "silu",
            config.size("conf_num_attention_heads", 8),
            config.size("conf_attention_context_left", 13, limit=_MOST_WINDOW),
            1.0,
            config.number("conf_attention_logit_cap", 50),
            config.number("conf_residual_weight", 0.5),
            config.number("gradient_clipping", 1e10),
            norm,
        )
        names = (
            "ffw_layer_start", "attention.pre_attn_norm", "attention.attn",
            "attention.attn.relative_position_embedding.pos_proj", "attention.post", "attention.post_norm", "lconv1d",
            "ffw_layer_end", "norm",
        )  # fmt: skip
        x = subsample["input_proj_linear"].linear(given)
        for index in range(config.size("conf_num_hidden_layers", 12, limit=MAX_LAYERS)):
            x = conformer(Block(*(tower["conformer"][index][name] for name in names)), x)
        self.stage = stage(x, given, _MOST_ROWS, causal=True)

        # The padding and the closing token are rows of the tower's own table. They come normed, and with a gain.
        embedder, given = root["embed_audio"], b.given(x.shape)
        ids = [source.config("text_config", {}).size("vocab_size", 262_400) - 1, whole.size("eoa_token_id", 262_272)]
        table = embedder["embedding"].array()[np.array(ids) - config.size("vocab_offset", 262_272)]
        self._norm_epsilon, self._gain = norm.epsilon, embedder["soft_embedding_norm"].array()
        self._padding, self._end = self._normed(table, embedder["hard_embedding_norm"].array())
        x = b.rms_norm(embedder["embedding_projection"].linear(given), None, norm.epsilon)
        self._adapter = stage(x, given, self.max_tokens + 1)
        root.checkpoint.check_all_used()

    def _normed(self, x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self._norm_epsilon) * gain

    def encode(self, data: bytes, run: Run, budget: int | None) -> list[Piece]:
        seconds = self.max_tokens * self._reduction * 4 * _HOP / audio.SAMPLE_RATE
        samples = audio.decode(data, min(seconds, audio.MAX_SECONDS))
        x = self._mel(np.pad(samples, (0, -len(samples) % 128)))[..., None]  # as in transformers, which may add a frame
        for kernel, gain in self._convolutions:
            x = audio.strided_convolution(x, kernel, before=0)
            x -= _mean_so_far(x)
            x = np.maximum(x / np.sqrt(_mean_so_far(x * x) + self._epsilon) * gain, 0)
        (frames,) = run(self.stage, [x.reshape(len(x), -1)])
        heard = self._normed(frames[:: self._reduction], self._gain)
        rows = np.array([*heard, *[self._padding] * (self.max_tokens - len(heard)), self._end], np.float32)
        return [f"\n\n{self._start}", *run(self._adapter, [rows]), "\n\n"]


def _mean_so_far(x: np.ndarray) -> np.ndarray:
    means = x.mean(axis=(1, 2), dtype=np.float64).cumsum() / np.arange(1, len(x) + 1)
    return means.astype(np.float32)[:, None, None]


def _convolutions(first: Module, second: Module, mel: audio.Mel) -> tuple[list[tuple[np.ndarray, np.ndarray]], Value]:
    """Each one's kernel and its norm's gain, and the row that they give."""
    pairs, channels = [], 1
    for module in (first, second):
        gain = module["norm"].array().astype(np.float32)
        pairs.append((module["conv"].array().reshape(len(gain), channels, 3, 3), gain))
        channels = len(gain)
    return pairs, b.given((math.ceil(mel.bins / 4) * channels,))


def _mel(config: Config, *, centred: bool) -> audio.Mel:
    per_millisecond = audio.SAMPLE_RATE // 1000
    frame = config.size("frame_length", round(config.number("frame_length_ms") * per_millisecond), limit=4096)
    fixed = {"sampling_rate": audio.SAMPLE_RATE, "hop_length": _HOP, "hop_length_ms": _HOP // per_millisecond}
    for name, value in (fixed | {"preemphasis_htk_flavor": True, "dither": 0}).items():
        if config.get(name, value) != value:
            raise config.unsupported(name, config.get(name))
    bins = config.size("feature_size", 128, limit=1024)
    return audio.Mel(
        frame,
        2 ** (math.ceil(math.log2(frame)) + bool(config.get("fft_overdrive"))),
        float(config.get("min_frequency")),
        config.number("max_frequency"),
        config.number("mel_floor"),
        centred,
        _HOP,
        bins,
        config.number("input_scale_factor", 1),
        float(config.get("preemphasis", 0)),
        each_of(bins, config.get("per_bin_mean", 0)),
        each_of(bins, config.get("per_bin_stddev", 1)),
    )
