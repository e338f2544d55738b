"""Learning a vocabulary, for `--tokenizer train:N`."""

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tokenloom.base.progress import say, size, warn
from tokenloom.pipeline.text.chat import turns_of
from tokenloom.pipeline.text.long_words import pieces_to_learn
from tokenloom.pipeline.text.tokenizer import CHAT_TOKENS, END_OF_TEXT, FIM_TOKENS, Tokenizer

SAMPLE_BYTES = 32_000_000  # a vocabulary is learned from at most this much text

# GPT-2's own pattern would split a letter from its combining marks, and so every Hindi syllable.
# This one must stay as it is: llama.cpp knows it, as Qwen 3.5's, and `text_dataset` learns anew on
# every call, so that weights which were saved with its ids depend on it.
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def learn_bpe(
    sample: list[bytes], wanted: int, fim_tokens: bool = False, chat: bool = False
) -> Tokenizer:
    """Learn `wanted` tokens, FIM_TOKENS among them if asked, or as many as the text gives.

    With `chat`, the sample holds conversations, and the tokenizer gets a template.
    """
    if chat:  # the template puts the role before each turn, so that is to be learned too
        turns = (turn for text in sample for turn in turns_of(text.decode(errors="ignore")))
        sample = ["\n".join(turn).encode() for turn in turns]
    say(f"Learning a vocabulary of {wanted:,} from {size(sum(map(len, sample)))} of text")
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    learner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=wanted - len(FIM_TOKENS) * fim_tokens - len(CHAT_TOKENS) * chat,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    learner.train_from_iterator(pieces_to_learn(sample), trainer)
    tokenizer = Tokenizer(learner.to_str())
    if fim_tokens:
        tokenizer = tokenizer.with_fim_tokens()
    if chat:
        tokenizer = tokenizer.with_chat_template()
    if tokenizer.vocab_size < wanted:
        warn(f"the text is enough for {tokenizer.vocab_size:,} tokens only, not {wanted:,}.")
    return tokenizer
