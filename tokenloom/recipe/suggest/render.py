"""Turning the choices into the commented text of a recipe."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tokenloom.base.progress import counted, escaped, size
from tokenloom.pipeline.text.chat import USER, turns_of
from tokenloom.recipe.paths import in_recipe
from tokenloom.recipe.suggest.choose import Choices
from tokenloom.recipe.suggest.sample import Sample
from tokenloom.recipe.write import Choice, lines, opening, out_of, run_command

# What fine-tuning undoes of the choices for a new model, and the value that does so.
_UNDONE = dict.fromkeys(("augment", "model", "layers", "heads", "width"), "null")
_UNDONE |= {"optimizer": "null", "learning_rate": "null", "token_noise": "0"}
_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def recipe_text(
    file: str, inputs: Sequence[str], reading: list[Choice], sample: Sample, choices: Choices
) -> str:
    """Every key that is commented out is valid as it stands, alone or with any of the others."""
    folder, out = Path(file).parent.resolve(), out_of(file)
    paths = [in_recipe(item, folder) for item in inputs]
    prompt = (_question if sample.is_chat else _prompt)(sample.texts)
    fine_tuning = _fine_tuning(
        file, os.path.join(os.path.dirname(file), out), choices, sample.is_chat
    )
    parts = [
        *opening(file, f"For {amount(sample)}", out),
        "",
        "prepare:",
        *lines("  ", Choice("inputs", paths), *reading, *choices.prepare),
        *lines(
            "  # ",
            Choice("dedup", "near", "drops nearly equal documents too, not only equal ones"),
            Choice("mask", "email", "writes <EMAIL> in place of an address"),
            Choice("val_fraction", 0.1, "the share held out for validation"),
        ),
        "",
        "train:",
        *lines("  ", *choices.train),
        *lines("  # ", Choice("eval_every", 100, "steps between evaluations, each with a sample")),
        "",
        "generate:",
        *lines("  ", Choice("prompts", [prompt], "a sample is written for each")),
        "",
        "# For `tokenloom retrain`, which trains on when the inputs have grown:",
        "# retrain:",
        *lines(
            "#   ",
            Choice("min_tokens", 10_000, "new tokens to wait for"),
            Choice("replay", 0.5, "the share of old text, against forgetting"),
        ),
        "",
        "# To fine-tune SmolLM2 instead, which is slower but answers far better:"
        if sample.is_chat
        else "# To fine-tune GPT-2 instead, which is slower but writes far better English:",
        f"#   {escaped(fine_tuning)}",
    ]
    return "\n".join(parts) + "\n"


def _prompt(texts: list[str]) -> str:
    """Take the start of a line that no other document has, and if possible of a sentence."""
    each = [dict.fromkeys(map(str.strip, text.split("\n"))) for text in texts]
    counts = Counter(line for lines in each for line in lines if line)
    line = min(counts, key=lambda line: (counts[line] > 1, not line[0].isalpha(), len(line) < 40))
    first, *second = line.split()[:2]
    return both if len(both := " ".join([first, *second])) <= 16 else first[:16]


def _question(texts: list[str]) -> str:
    """Take the first question that fits on a line, or else the shortest."""
    firsts = (next((t.content for t in turns_of(text) if t.role == USER), "") for text in texts)
    return min(filter(None, firsts), key=lambda text: max(len(text), 80), default="Hello!")


def amount(sample: Sample) -> str:
    if sample.is_whole:
        noun = "conversation" if sample.is_chat else "document"
        return f"{size(sample.text_bytes)} of text in {counted(len(sample.texts), noun)}"
    return f"{'over' if sample.is_open_ended else 'about'} {size(sample.text_bytes)} of text"


def _fine_tuning(file: str, out: str, choices: Choices, chat: bool) -> str:
    """Give a command, since `init: gpt2` needs the size and the tokenizer changed as well."""
    model, name = (_CHAT_MODEL, "smollm2") if chat else ("gpt2", "gpt2")
    changes = [f"out={out}-{name}", f"prepare.tokenizer={model}", f"train.init={model}"]
    undone = {key: value for key, value in _UNDONE.items() if not (chat and key == "augment")}
    for section, chosen in (("prepare", choices.prepare), ("train", choices.train)):
        changes += [f"{section}.{c.key}={undone[c.key]}" for c in chosen if c.key in undone]
    changes.append(f"train.steps={min(max(choices.tokens // 5000, 6 if chat else 2), 20) * 10}")
    if chat:
        changes.append(f"gguf={out}-{name}/assistant.gguf")
    return run_command(file, *(word for change in changes for word in ("--set", change)))
