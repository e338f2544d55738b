"""Write a commented recipe that suits your text.

It samples the input, and chooses the cleaning, tokenizer, context, model and steps.
"""

from argparse import Namespace
from pathlib import Path

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import say, warn
from tokenloom.cli import output
from tokenloom.cli.arguments import INPUT_HELP, Parser, settings_from
from tokenloom.pipeline.settings import ReadSettings


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s INPUT... [--out FILE] [settings]"
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=INPUT_HELP)
    parser.add_argument(
        "--out",
        default="recipe.yaml",
        metavar="FILE",
        help="the .yaml file to write, which must not exist (default: recipe.yaml)",
    )
    parser.add_settings(ReadSettings, document="reading")


def execute(arguments: Namespace) -> None:
    given, file = settings_from(arguments, ReadSettings), arguments.out

    from tokenloom.recipe.write import Choice, check_new, create, run_command

    check_new(file)
    if "-" in arguments.inputs:
        raise TokenloomError(
            "a recipe cannot read standard input again.", advice="Save it to a file, and name that."
        )

    from tokenloom.pipeline.inputs.listing import list_inputs
    from tokenloom.recipe.suggest.choose import choose
    from tokenloom.recipe.suggest.clean import choose_cleaners, unread_warning
    from tokenloom.recipe.suggest.render import amount, recipe_text
    from tokenloom.recipe.suggest.sample import Sampler, settle

    listing = list_inputs(arguments.inputs, format=given.format)
    if listing.skipped:
        say(f"Skipped {listing.describe_skipped()}.")
    with Sampler(listing) as sampler:
        settings, sample, reasons = settle(sampler, given)
    if warning := unread_warning(listing, sample.notes):
        warn(warning)
    if sample.malformed:
        warn(f"{len(sample.malformed):,} of the sampled records cannot be read. The first:")
        say(f"  {sample.malformed[0]}.")
    reading = [
        Choice(option.name, value, reasons.get(option.name, ""))
        for option in settings.options()
        if (value := getattr(settings, option.name)) != option.default
    ]
    cleaners, sample, remarks = choose_cleaners(sample)
    reading += cleaners
    create(Path(file), recipe_text(file, arguments.inputs, reading, sample, choose(sample)))
    output.show(f"Wrote {file}, for {amount(sample)}.")
    for key, value, reason in reading:
        if reason:
            output.show(f"Chose {key}: {'true' if value is True else value}, since {reason}.")
    if sample.is_chat:
        remarks.append("Fine-tuning gives far better replies. The recipe's last line does that.")
    for remark in remarks:
        output.show(remark)
    output.show(f"Next: {run_command(file)}")
