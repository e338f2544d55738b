"""The settings of `train` and `generate`. `--help` imports this file, so it needs no TensorFlow."""

import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenloom.base.errors import TokenloomError, did_you_mean, listed
from tokenloom.base.options import Settings, Spelling, flag, meant, option


class Shape(NamedTuple):
    layers: int
    heads: int
    width: int


PRESETS = {
    "tiny": Shape(4, 4, 128),
    "small": Shape(4, 4, 256),
    "medium": Shape(6, 6, 384),
    "large": Shape(8, 8, 512),
    "gpt2": Shape(12, 12, 768),
    "gpt2-medium": Shape(24, 16, 1024),
    "gpt2-large": Shape(36, 20, 1280),
    "gpt2-xl": Shape(48, 25, 1600),
}
BALANCED_MUON = "balanced-muon"
_MOST_STEPS = 2**63 - 1  # they are counted in an int64
KINDS = ("original", "edited", "sampled")  # of rows, as `Dataset.row_kinds` numbers them


@dataclass(frozen=True)
class TrainSettings(Settings):
    """The options of `train`. runs/plan.py fills in those left at None, from the model and data."""

    model: str | None = option(
        None,
        "size of a new model with random weights (default: tiny)",
        metavar="PRESET",
        choices=tuple(PRESETS),
    )
    architecture: str | None = option(
        None, "of a new model with random weights (default: gpt2)", choices=("gpt2", "llama")
    )
    init: str | None = option(
        None,
        "start from these weights: a hub name such as gpt2 or HuggingFaceTB/SmolLM2-135M, a run "
        "or an exported folder",
        metavar="MODEL",
        path=True,
    )
    # Each layer and each device adds to the graph, so thousands would take hours to compile.
    layers: int | None = option(
        None, "transformer blocks, in place of the preset's", minimum=1, maximum=1000
    )
    heads: int | None = option(None, "attention heads, in place of the preset's", minimum=1)
    width: int | None = option(
        None, "embedding size, in place of the preset's", minimum=1, maximum=10**6
    )
    dropout: float = option(0.0, "dropout rate", minimum=0, below=1)
    token_noise: float = option(
        0.0,
        "share of input tokens to replace at random, anew in every epoch; for scarce text",
        minimum=0,
        below=1,
    )
    shares: str | None = option(
        None,
        "the ratio of rows of originals, edited copies and sampled text, as in "
        "original=3,edited=4,sampled=5 (default: as the dataset has them)",
        metavar="KIND=N,...",
    )
    steps: int = option(
        500, "optimizer steps; a larger number extends a run", minimum=1, maximum=_MOST_STEPS
    )
    batch_size: int | None = option(
        None,
        "rows per optimizer step, over all replicas "
        "(default: for each replica, 2,048 tokens' worth, 2 to 16 rows)",
        minimum=1,
        maximum=10**6,
    )
    accumulate: int | None = option(
        None,
        "compute each step in this many parts, for the same update in less memory "
        "(default: as few as fit; on a CPU, enough to keep activations under 2.5 GB)",
        minimum=1,
        affects_result=False,
    )
    recompute: bool = option(
        False,
        "compute activations twice and keep few, for a third more time in less memory",
        affects_result=False,
    )
    optimizer: str | None = option(
        None,
        f"the update rule (default: {BALANCED_MUON}, or adamw with --init)",
        choices=("adamw", "muon", BALANCED_MUON),
    )
    learning_rate: float | None = option(
        None,
        f"peak rate (default: up to width 128, 0.012 for {BALANCED_MUON}, 0.003 for the others and "
        "0.0003 with --init; then falling as 1 / width)",
        minimum=0,
    )
    weight_decay: float = option(0.1, "decoupled decay of matrices and embeddings", minimum=0)
    warmup_steps: int | None = option(
        None,
        "steps to reach the peak rate (default: a tenth of --steps, at most 100)",
        minimum=0,
        maximum=_MOST_STEPS,
    )
    clip_norm: float = option(1.0, "largest norm of a step's gradient; 0 for no limit", minimum=0)
    seed: int = option(
        0,
        "decides first weights, the order of rows, dropout and token noise",
        minimum=0,
        maximum=2**31 - 1,
    )
    precision: str = option(
        "auto",
        "of matrix products; auto is 16 bits where the device has them and gains by them",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    strategy: str = option(
        "auto",
        "auto is tpu on a TPU VM, multi-worker if TF_CONFIG names several, and else mirrored",
        choices=("auto", "mirrored", "multi-worker", "tpu"),
        affects_result=False,
    )
    tpu: str | None = option(
        None, "a TPU's name, or local on a TPU VM", metavar="NAME", affects_result=False
    )
    devices: int | None = option(
        None,
        "replicas per worker (default: every GPU, or one CPU); without GPUs, logical CPU devices",
        minimum=1,
        maximum=128,
        affects_result=False,
    )
    steps_per_call: int | None = option(
        None,
        "most steps to take without returning to Python (default: 32 on a TPU, or else 1)",
        minimum=1,
        affects_result=False,
    )
    debug: bool = option(
        False,
        "run eagerly and slowly, so that print and breakpoints in a loss fire on every step",
        affects_result=False,
    )
    log_every: int = option(
        10, "steps between lines of metrics.jsonl", minimum=1, affects_result=False
    )
    checkpoint_every: int | None = option(
        None,
        "steps between checkpoints (default: 250 on a CPU, and every 10 minutes on accelerators)",
        minimum=1,
        affects_result=False,
    )
    keep_checkpoints: int = option(
        3, "how many of the newest to keep, beside the best", minimum=2, affects_result=False
    )
    eval_every: int = option(250, "steps between evaluations", minimum=1, affects_result=False)
    patience: int | None = option(
        None,
        "stop when this many evaluations in a row bring no lower validation loss",
        minimum=1,
        affects_result=False,
    )
    eval_rows: int | None = option(
        None,
        "validation rows per evaluation; 0 for all (default: 65,536 tokens' worth)",
        minimum=0,
        affects_result=False,
    )
    sample_tokens: int = option(
        48, "length of the sample at each evaluation; 0 for none", minimum=0, affects_result=False
    )
    follow: bool = option(
        False,
        "wait for the dataset's first commit, and take up later ones as they come",
        affects_result=False,
    )
    overwrite: bool = option(False, "delete the run at --out and start again", affects_result=False)

    def __post_init__(self, spell: Spelling) -> None:
        if isinstance(self.model, str) and meant(self.model, PRESETS, {})[0] is None:
            raise TokenloomError(
                f"{spell('model')} must be {listed(PRESETS, 'or')}, not {self.model!r}.",
                advice=f"Those are sizes. To start from existing weights, use {spell('init')}.",
                option="model",
            )
        super().__post_init__(spell)
        for name in ("model", *Shape._fields):
            if self.init is not None and getattr(self, name) is not None:
                raise TokenloomError(
                    f"{spell(name)} cannot be used with {spell('init')}, "
                    "which brings its own size.",
                    option=name,
                )
        if self.tpu is not None and self.strategy not in ("auto", "tpu"):
            raise TokenloomError(
                f"{spell('tpu')} cannot be used with {spell('strategy')} {self.strategy}.",
                option="tpu",
            )
        if self.shares is not None:
            weights = zip(KINDS, parse_shares(self.shares, spell), strict=True)
            object.__setattr__(self, "shares", ",".join(f"{k}={w:g}" for k, w in weights if w))
        at_fault = "width" if self.heads is None else "heads"
        check_heads(self.shape.width, self.shape.heads, spell("width"), spell("heads"), at_fault)
        if self.architecture == "llama" and self.shape.width % (2 * self.shape.heads):
            raise TokenloomError(
                f"a width of {self.shape.width} gives each of {self.shape.heads} heads an odd "
                "size, and rotary positions need an even one.",
                advice=f"Set {spell('width')} to a multiple of {2 * self.shape.heads}.",
                option=at_fault,
            )

    @property
    def preset(self) -> str:
        return self.model or "tiny"

    @property
    def shape(self) -> Shape:
        """The size of a new model."""
        preset = PRESETS[self.preset]
        return Shape(*(getattr(self, name) or getattr(preset, name) for name in Shape._fields))


@dataclass(frozen=True)
class GenerateSettings(Settings):
    """The options of `generate`."""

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
    chat: bool = option(False, "take the prompt as a user's message, and give only the reply")
    system: str | None = option(
        None, "the system's message, which goes first in a chat", metavar="TEXT"
    )

    def __post_init__(self, spell: Spelling) -> None:
        super().__post_init__(spell)
        if self.chat and self.suffix is not None:
            raise TokenloomError(
                f"{spell('chat')} and {spell('suffix')} cannot be used together.", option="suffix"
            )
        if self.system is not None and not self.chat:
            raise TokenloomError(f"{spell('system')} needs {spell('chat')}.", option="system")


@dataclass(frozen=True)
class Custom:
    """The objects that a Python caller can give to `train` beside its settings."""

    loss: Any = None
    metrics: Sequence[Any] = ()
    schedule: Any = None
    # A name and a digest for `loss` and `learning_rate`, by which a run tells that they changed.
    descriptions: Mapping[str, str] = field(default_factory=dict)


def parse_shares(text: str, spell: Spelling = flag) -> list[float]:
    """Return a weight for each of `KINDS`. A kind that the text leaves out gets none."""
    weights: dict[str, float] = {}
    for item in text.split(","):
        kind, _, number = map(str.strip, item.partition("="))
        is_number = re.fullmatch(r"(\d{1,6}\.?\d*|\.\d+)(e-\d+)?", number, re.ASCII)
        if kind not in KINDS or kind in weights or not is_number:
            hint = "" if kind in KINDS else did_you_mean(kind, KINDS)
            raise TokenloomError(
                f'{spell("shares")} cannot use "{item}".{hint}',
                advice="Give each kind once with a number, as in original=3,edited=4,sampled=5.",
                option="shares",
            )
        weights[kind] = float(number)
    if not any(weights.values()):
        raise TokenloomError(f"{spell('shares')} needs a share above 0.", option="shares")
    return [weights.get(kind, 0.0) for kind in KINDS]


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Check an argument from a Python caller, and return it as an int."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise TokenloomError(
            f"{name} must be a whole number of at least {minimum}, not {value!r}.", option=name
        )
    return int(value)


def check_heads(
    width: int, heads: int, width_name: str, heads_name: str, option: str | None = None
) -> None:
    if width % heads:
        fitting = max(count for count in range(1, min(heads, 1025)) if width % count == 0)
        raise TokenloomError(
            f"a width of {width} does not divide among {heads} heads.",
            advice=f"Set {heads_name} to {fitting}, or {width_name} to a multiple of {heads}.",
            option=option,
        )
