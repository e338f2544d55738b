"""The built-in augmenters that work on text. A new one is added here."""

from tokenloom.pipeline.augment.base import TextAugmenter
from tokenloom.pipeline.augment.confusions import Accents, Case, Lookalike, Ocr, Punctuation
from tokenloom.pipeline.augment.documents import Crop, ParagraphShuffle, SentenceShuffle
from tokenloom.pipeline.augment.keyboard import Typo
from tokenloom.pipeline.augment.noise import Noise
from tokenloom.pipeline.augment.substitution import Substitute
from tokenloom.pipeline.augment.words import Spacing, WordDelete, WordSwap

TEXT_AUGMENTERS: tuple[type[TextAugmenter], ...] = (
    Typo,
    Ocr,
    Case,
    Accents,
    Lookalike,
    Spacing,
    Punctuation,
    Noise,
    WordDelete,
    WordSwap,
    Substitute,
    SentenceShuffle,
    ParagraphShuffle,
    Crop,
)
