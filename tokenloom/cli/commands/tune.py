"""Find out by short trials what helps on your text, and write that as a recipe.

It searches augmenters, their rates and shares, regularisation, the vocabulary, the model's size and
the steps, by bits per byte on the validation split. It tunes a baseline without augmentation too,
and picks that if it wins. A page beside the new recipe shows every trial. The same command again
goes on where it stopped.
"""

from argparse import Namespace
from dataclasses import dataclass

from tokenloom.base.options import Settings, option
from tokenloom.cli import output
from tokenloom.cli.arguments import Parser, settings_from
from tokenloom.cli.commands.run import add_recipe


@dataclass(frozen=True)
class TuneSettings(Settings):
    minutes: float = option(
        15.0,
        "time for all trials; the first without augmentation and the first with it always run",
        minimum=0,
    )
    no_augment: bool = option(False, "spend all of the time on the baseline without augmentation")


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s RECIPE --out TUNED.yaml [--minutes N] [--set KEY=VALUE]..."
    add_recipe(parser)
    parser.add_argument(
        "--out", required=True, metavar="FILE", help="the .yaml file to write, which must not exist"
    )
    parser.add_settings(TuneSettings)


def execute(arguments: Namespace) -> None:
    settings, file = settings_from(arguments, TuneSettings), arguments.out

    from tokenloom.recipe.load import load_recipe
    from tokenloom.recipe.write import check_new, run_command

    recipe = load_recipe(arguments.recipe, arguments.set)
    check_new(file)

    from tokenloom.tuning.tune import page_of, tune

    findings = tune(recipe, file, 60 * settings.minutes, not settings.no_augment)
    for title, steps in findings.arms.items():
        rows = [("", ["bits per byte", "change", ""]), *((s.label, s.cells) for s in steps)]
        output.show(output.columns(f"{title}:", rows), end="\n\n")
    output.show("\n".join(findings.sentences), end="\n\n")
    output.show(f"Wrote {file}, and the report to {page_of(file)}")
    output.show(f"Next: {run_command(file)}")
