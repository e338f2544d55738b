"""The backbone that each kind of config builds."""

from collections.abc import Callable
from typing import Any

from tokenloom.trainer.model.backbone import Backbone
from tokenloom.trainer.model.config import Config, GPT2Config, LlamaConfig, architecture_of
from tokenloom.trainer.model.gpt2 import GPT2Backbone
from tokenloom.trainer.model.llama import LlamaBackbone

BACKBONES: dict[type, Callable[[Any, int], Backbone]] = {
    GPT2Config: GPT2Backbone,
    LlamaConfig: LlamaBackbone,
}


def new_backbone(config: Config, seed: int = 0) -> Backbone:
    """Build a model with random weights, which depend on the seed alone."""
    return BACKBONES[architecture_of(config).config](config, seed)
