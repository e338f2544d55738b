"""The keys that a recipe may have, and the one that a mistyped key stands for."""

from dataclasses import dataclass

from tokenloom.base.errors import did_you_mean, listed
from tokenloom.base.options import Option, Settings, meant, option
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.trainer.settings import GenerateSettings, TrainSettings


@dataclass(frozen=True)
class RetrainSettings(Settings):
    """The `retrain` section. The other sections are the settings of their commands."""

    dataset: str | None = option(None, "the dataset (default: OUT/dataset)", path=True)
    min_tokens: int = option(10_000, "new training tokens that a cycle needs", minimum=1)
    min_val_tokens: int = option(
        1000, "validation tokens that the gate needs, unless there is a reference", minimum=1
    )
    replay: float = option(0.5, "share of a cycle's rows that is old text", minimum=0, below=1)
    steps: int | None = option(
        None,
        "steps of each cycle after the first (default: two passes over the new text)",
        minimum=1,
    )
    learning_rate: float | None = option(
        None, "peak rate of each cycle after the first (default: as with --init)", minimum=0
    )
    reference: tuple[str, ...] = option((), "fixed text that must not get worse", path=True)
    margin: float = option(0.02, "share by which a loss may exceed its baseline's", minimum=0)
    against: str = option(
        "best",
        "the baseline: current, or best for the better of that and the best so far",
        choices=("best", "current"),
    )
    max_surprise: float = option(
        1.5,
        "most bits per byte on the new text, as a multiple of the accepted text's; 0 for no limit",
        minimum=0,
    )
    keep_models: int = option(
        3,
        "how many of the last promoted to keep, beside the current, the one before it and the best",
        minimum=1,
    )


FORMAT = 1
RECIPE_SUFFIXES = (".yaml", ".yml")  # these tell a recipe from a text file or a folder
SECTIONS: dict[str, type[Settings]] = {
    "prepare": PrepareSettings,
    "train": TrainSettings,
    "retrain": RetrainSettings,
    "generate": GenerateSettings,
}
# Keys that are not settings: what the commands take as arguments.
OWN_KEYS = {
    "format": Option(f"the version of the recipe format, which is {FORMAT}", optional=True),
    "out": Option("the folder or gs:// URL for all that is written", path=True),
    "gguf": Option(
        "NAME.gguf, for `run` to write the model for llama.cpp too", path=True, optional=True
    ),
    "prepare.inputs": Option(
        "the inputs of `prepare`; `retrain` can do without", path=True, repeatable=True
    ),
    "generate.prompts": Option(
        "a sample is written for each (default: one, unprompted)", repeatable=True
    ),
}
KEYS = OWN_KEYS | {
    f"{section}.{option.name}": option
    for section, settings in SECTIONS.items()
    for option in settings.options()
}


def suggestion(key: str, in_file: bool) -> str:
    """Return a sentence about an unknown key. In `--set`, a key begins with its section."""
    section, _, word = key.rpartition(".")
    names: dict[str, list[str]] = {}
    for known in KEYS:
        names.setdefault(known.rpartition(".")[0], []).append(known.rpartition(".")[2])
    top = [*names[""], *SECTIONS]
    own = names.get(section, []) if section else top
    name, places = meant(word, own, names)
    if name is None:
        if section in SECTIONS:
            return f" Those of {section} are {listed(own)}."
        return did_you_mean(section or word, top) or f" A recipe has {listed(top)}."
    if not in_file:
        keys = (f"{place}.{name}".lstrip(".") for place in places or [section])
        return f" Did you mean {listed(keys, 'or')}?"
    if not places:
        return f" Did you mean {name}?"
    if places == [""]:
        return f" {name} belongs at the top, not indented."
    sections = listed((f'"{place}:"' for place in places), "or")
    return f" {name} belongs under {sections}, indented."
