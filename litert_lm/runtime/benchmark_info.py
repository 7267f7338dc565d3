"""What a session measured, when benchmarking is on."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Turn:
    tokens: int = 0
    seconds: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


@dataclass
class BenchmarkInfo:
    """Times are in seconds of the wall clock, and a phase ends when the device has finished it."""

    # Google's fields, in its order.
    init_time_in_second: float = 0.0  # creating the engine, without the session or conversation
    time_to_first_token_in_second: float = 0.0  # of the first reply: tokenising, prefill and one decode step
    last_prefill_token_count: int = 0
    last_prefill_tokens_per_second: float = 0.0
    last_decode_token_count: int = 0
    last_decode_tokens_per_second: float = 0.0

    # Of "model assets", "LLM metadata", "tokenizer", "executor", "total", "session" and "conversation".
    init_phases: dict[str, float] = field(default_factory=dict)
    tokenize_seconds: float = 0.0
    prefill_turns: list[Turn] = field(default_factory=list)
    decode_turns: list[Turn] = field(default_factory=list)

    def add_prefill(self, turn: Turn) -> None:
        self.prefill_turns.append(turn)
        self.last_prefill_token_count, self.last_prefill_tokens_per_second = turn.tokens, turn.tokens_per_second

    def add_decode(self, turn: Turn) -> None:
        self.decode_turns.append(turn)
        self.last_decode_token_count, self.last_decode_tokens_per_second = turn.tokens, turn.tokens_per_second

    @contextlib.contextmanager
    def init_phase(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.init_phases[name] = time.perf_counter() - began
        self.init_time_in_second = self.init_phases.get("total", 0.0)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        times = {f"Init {name}": seconds for name, seconds in self.init_phases.items()}
        times |= {"Tokenising": self.tokenize_seconds, "Time to first token": self.time_to_first_token_in_second}
        lines = [f"{name:<20}{seconds * 1000:>11,.2f} ms" for name, seconds in times.items()]
        for phase, turns in (("Prefill", self.prefill_turns), ("Decode", self.decode_turns)):
            lines += [
                f"{f'{phase} turn {number}':<20}{turn.seconds * 1000:>11,.2f} ms"
                f"{turn.tokens:>7} tokens{turn.tokens_per_second:>11,.1f} tokens/s"
                for number, turn in enumerate(turns, 1)
            ]
        return "\n".join(lines)
