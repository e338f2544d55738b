"""From a prompt to text, a token at a time. TensorFlow is imported only once a model is found."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import say
from tokenloom.pipeline.text.chat import SYSTEM, USER, Turn, encoder_of, end_ids
from tokenloom.pipeline.text.tokenizer import Tokenizer
from tokenloom.trainer.devices.startup import import_tensorflow
from tokenloom.trainer.model.config import check_ids, special_ids_of
from tokenloom.trainer.runs.locate import locate
from tokenloom.trainer.settings import GenerateSettings

if TYPE_CHECKING:
    from tokenloom.trainer.model.backbone import Backbone, KeyValueCache

_SMALLEST_CACHE = 128


def generate_text(model_name: str, prompt: str, settings: GenerateSettings) -> str:
    """Return the prompt and its continuation by a run, an export or a model on the hub."""
    _check_text(prompt)
    files = locate(model_name)
    tokenizer = files.require_tokenizer()
    _check_fills_in(tokenizer, settings)
    if settings.chat:
        _question(prompt, settings, tokenizer)  # this refuses a model without a template
    elif tokenizer.chat and prompt and settings.suffix is None:
        say("Continuing the prompt as plain text. To have this model answer it, add --chat.")
    import_tensorflow()

    from tokenloom.trainer.model.architectures import new_backbone

    backbone = new_backbone(files.config)
    backbone.read_weights(files)
    return Decoder(backbone).text(prompt, settings, tokenizer)


class Decoder:
    """Continues prompts with a model of any architecture."""

    def __init__(self, backbone: "Backbone") -> None:
        self.backbone, self._context = backbone, backbone.sizes.context
        self._cache: KeyValueCache | None = None

    def text(self, prompt: str, settings: GenerateSettings, tokenizer: Tokenizer | None) -> str:
        """Return the prompt and its continuation, or in a chat the reply alone.

        The tokenizer's first token goes before a text, as in training.
        """
        _check_text(prompt)
        if tokenizer is None:
            raise TokenloomError(
                "this model has no tokenizer, so it cannot read or write text.",
                advice="Pass token ids, or set model.tokenizer to a name, a path or a tokenizer.",
            )
        if settings.suffix is not None:
            return self._fill_in(prompt, settings.suffix, settings, tokenizer)
        if settings.chat:
            return self.reply(_question(prompt, settings, tokenizer), settings, tokenizer)
        given = tokenizer.encode(prompt)
        whole = self.ids([tokenizer.first_id, *given], settings, tokenizer)[1:]
        # All ids are decoded together, because a token's text can depend on the one before. The
        # prompt is kept as it was typed, even if the tokenizer normalises it.
        text, start = tokenizer.decode(whole), tokenizer.decode(given)
        return prompt + text[len(start) :] if text.startswith(start) else text

    def reply(self, question: list[int], settings: GenerateSettings, tokenizer: Tokenizer) -> str:
        """Return what the assistant says after these ids, up to the end of its turn."""
        whole = self.ids(question, replace(settings, chat=True), tokenizer)
        return tokenizer.decode(whole[len(question) :]).strip()

    def ids(
        self,
        prompt: Sequence[int] | NDArray[np.integer],
        settings: GenerateSettings,
        tokenizer: Tokenizer | None,
    ) -> list[int]:
        """Return the prompt and its continuation, without the end-of-text that may end it."""
        given = np.asarray(prompt, object)
        if given.ndim != 1 or not given.size or not all(isinstance(i, Integral) for i in given):
            raise TokenloomError(
                "a prompt is a text, or a flat list of at least one token id.",
                advice="For several prompts, call generate once for each.",
            )
        if settings.suffix is not None:
            raise TokenloomError(
                "with a suffix, the prompt must be a text, not token ids.", option="suffix"
            )
        config, context = self.backbone.config, self._context
        check_ids(given, config)
        known = tokenizer.vocab_size if tokenizer else config.vocab_size
        end = tokenizer.end_of_text_id if tokenizer else special_ids_of(config)["eos_token_id"]
        ends = end_ids(tokenizer) if tokenizer and settings.chat else [end]
        rng = np.random.default_rng(settings.seed)

        ids = list(map(int, given))
        cache = self._cache_for(min(len(ids) + settings.max_new_tokens, context))
        for count in range(settings.max_new_tokens):
            if count == 0:
                logits = cache.start(ids[-context:])
            elif cache.length == context:
                # Positions are absolute, so the cache cannot shift. Keeping half of the context
                # costs one pass per half a context. Keeping all of it would cost one per token.
                logits = cache.start(ids[-max(context // 2, 1) :])
            else:
                logits = cache.advance(ids[-1])
            if tokenizer and tokenizer.fim_ids:  # these tokens frame a task, and are not text
                logits = logits.copy()
                logits[list(tokenizer.fim_ids)] = -np.inf
            token = sample(logits[:known], settings, rng)
            if token in ends:
                break
            ids.append(token)
        return ids

    def _fill_in(
        self, prefix: str, suffix: str, settings: GenerateSettings, tokenizer: Tokenizer
    ) -> str:
        """Write what lies between two texts. If they are too long, their nearer ends are used."""
        _check_text(suffix)
        _check_fills_in(tokenizer, settings)
        context = self._context
        room = max(context - 4 - min(settings.max_new_tokens, context // 2), 0)
        before, after = tokenizer.encode(prefix), tokenizer.encode(suffix)
        after = after[: max(room // 2, room - len(before))]
        before = before[max(len(before) + len(after) - room, 0) :]
        to_prefix, to_suffix, to_middle = tokenizer.fim_ids
        given = [tokenizer.first_id, to_prefix, *before, to_suffix, *after, to_middle]
        # Past the context, the suffix would be lost from view.
        count = min(settings.max_new_tokens, max(context - len(given), 0))
        whole = self.ids(given, replace(settings, suffix=None, max_new_tokens=count), tokenizer)
        return prefix + tokenizer.decode(whole[len(given) :]) + suffix

    def _cache_for(self, length: int) -> "KeyValueCache":
        """Return a cache for `length` tokens. It is kept, because a new one has to compile."""
        if self._cache is None or self._cache.capacity < length:
            capacity = max(1 << (length - 1).bit_length(), _SMALLEST_CACHE)
            self._cache = self.backbone.new_cache(min(capacity, self._context))
        return self._cache


def sample(
    logits: NDArray[np.floating], settings: GenerateSettings, rng: np.random.Generator
) -> int:
    """Draw a token. Temperature applies first, then top-k, then top-p, as in transformers."""
    if not np.isfinite(logits.max()):
        raise TokenloomError(
            "the model's output is not finite, so its weights are damaged or have diverged.",
            advice="Use an earlier checkpoint, or train again with a lower --learning-rate.",
        )
    if settings.temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore"):  # a tiny temperature gives minus infinity, and odds of 0
        odds = np.exp((logits.astype(np.float64) - logits.max()) / settings.temperature)
    tokens = np.arange(len(odds))
    if 0 < settings.top_k < len(odds):
        tokens = np.argpartition(-logits, settings.top_k - 1)[: settings.top_k]
    if settings.top_p < 1:
        tokens = tokens[np.argsort(-odds[tokens])]
        held = np.cumsum(odds[tokens])
        tokens = tokens[: np.searchsorted(held, settings.top_p * held[-1]) + 1]
    held = np.cumsum(odds[tokens])
    return int(tokens[np.searchsorted(held, rng.random() * held[-1], side="right")])


def _question(prompt: str, settings: GenerateSettings, tokenizer: Tokenizer) -> list[int]:
    _check_text(settings.system or "")
    system = [Turn(SYSTEM, settings.system)] if settings.system else []
    return encoder_of(tokenizer).prompt([*system, Turn(USER, prompt)])


def _check_text(prompt: str) -> None:
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise TokenloomError(
            f"the prompt is not valid UTF-8 at character {error.start + 1}.",
            advice="Convert it, or set the terminal's encoding to UTF-8.",
        ) from None


def _check_fills_in(tokenizer: Tokenizer, settings: GenerateSettings) -> None:
    if settings.suffix is not None and not tokenizer.fim_ids:
        raise TokenloomError(
            "this model was not trained to fill in the middle, so it cannot use --suffix.",
            advice="Train or fine-tune it on a dataset prepared with --augment fim.",
            option="suffix",
        )
