"""Prepare, train, evaluate, export and sample, as a recipe says.

Writes OUT/dataset, OUT/run with its reports, and OUT/model, which is the checkpoint with the
lowest validation loss. The same command again goes on where it stopped.
"""

import os
from argparse import Namespace

from tokenloom.base.options import Spelling
from tokenloom.cli import output
from tokenloom.cli.arguments import Parser


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s RECIPE [--set KEY=VALUE]... [--overwrite]"
    add_recipe(parser)
    parser.add_argument(
        "--overwrite", action="store_true", help="make the dataset and the run afresh"
    )


def add_recipe(parser: Parser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, such as `init` writes")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key, as in train.steps=500; a path here is relative to the current folder "
        "(repeatable)",
    )


def execute(arguments: Namespace) -> None:
    from tokenloom.recipe.load import load_recipe

    afresh = ["prepare.overwrite=true", "train.overwrite=true"] if arguments.overwrite else []
    recipe = load_recipe(arguments.recipe, [*arguments.set, *afresh])
    dataset = recipe.dataset
    run, model = (os.path.join(recipe.out, name) for name in ("run", "model"))

    from tokenloom.pipeline.mismatch import OtherSettings
    from tokenloom.pipeline.prepare import prepare

    try:
        prepared = prepare(recipe.inputs, dataset, recipe.prepare)
    except OtherSettings as error:
        raise error.mismatch.error(in_recipe=True) from None
    output.show(output.prepared(prepared), end="\n\n")

    from tokenloom.trainer.train import train

    result = train([dataset], run, recipe.train)
    output.show(output.trained(result, recipe.train.steps, Spelling("train.")), end="\n\n")

    from tokenloom.report.report import write_report
    from tokenloom.trainer.inference.generate import generate_text
    from tokenloom.trainer.inference.score import score_dataset
    from tokenloom.trainer.runs.export import export
    from tokenloom.trainer.runs.mirror import fetched
    from tokenloom.trainer.runs.run import Run

    # A run of format 1 was begun when its last checkpoint was the one to export.
    is_past_best = result.best_step not in (None, result.step)
    chosen = f"{run}/best" if is_past_best and Run.read(fetched(run)).format > 1 else run
    if prepared.dataset.shards("val"):
        score = score_dataset(chosen, dataset)
        output.show(output.scored(score, chosen, "the whole validation split"), end="\n\n")
    export(chosen, model)
    for prompt in recipe.prompts:
        output.show(f"Sample:\n{generate_text(model, prompt, recipe.generate)}", end="\n\n")
    output.show(f"Wrote the report to {write_report(run)}")
    output.show(f"Exported the model to {model}, in Hugging Face's format.")
    if recipe.gguf:
        export(chosen, recipe.gguf)
        output.show(output.exported_gguf(chosen, recipe.gguf))
    else:
        output.show(output.next_generate(model, recipe.prepare.chat))
