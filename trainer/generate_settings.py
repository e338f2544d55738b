"""The options of `tokenloom generate`. Needs no TensorFlow."""

from dataclasses import dataclass

from tokenloom.options import Settings, option


@dataclass(frozen=True)
class GenerateSettings(Settings):
    max_new_tokens: int = option(100, "stop after this many tokens, or at end-of-text", minimum=0)
    temperature: float = option(0.8, "higher is more varied; 0 is greedy", minimum=0)
    top_k: int = option(0, "draw among the N likeliest tokens only; 0 is all", minimum=0)
    top_p: float = option(
        1.0, "draw among the likeliest tokens that hold this probability", minimum=0, maximum=1
    )
    suffix: str | None = option(
        None, "write what lies between the prompt and this; needs --augment fim", metavar="TEXT"
    )
    seed: int | None = option(None, "makes the text repeatable; by default it varies", minimum=0)
