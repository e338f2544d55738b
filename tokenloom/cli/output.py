"""What a command prints on stdout when it ends."""

import shlex
import sys
import textwrap
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from tokenloom.base.options import Spelling
from tokenloom.base.progress import counted, duration, escaped

if TYPE_CHECKING:
    from tokenloom.pipeline.prepare import Prepared
    from tokenloom.trainer.inference.score import Score
    from tokenloom.trainer.train import TrainResult

_CELL = 32  # characters


def show(text: object = "", end: str = "\n") -> None:
    """Print a result. A terminal gets control characters spelled out, and a pipe does not."""
    print(escaped(str(text), keep="\n\t") if sys.stdout.isatty() else text, end=end)


def prepared(result: "Prepared") -> str:
    commit, summary = result.commit, result.dataset.summary()
    if commit is None:
        title = f"{result.path} is up to date: its inputs hold nothing new."
    elif commit.number == 1:
        title = f"Prepared {result.path} in {duration(result.seconds)}."
    else:
        added = _accounting(commit.documents_read, commit.documents_kept, commit.dropped)
        title = f"Added to {result.path} in {duration(result.seconds)}: {added}. It now holds:"
    return table(title, dataset_rows(summary))


def dataset_rows(summary: Mapping[str, Any]) -> dict[str, str]:
    counts = (summary[name] for name in ("documents_read", "documents_kept", "dropped"))
    noun = "conversations" if summary["settings"].get("chat") else "documents"
    rows = {noun: _accounting(*counts)}
    rows |= {name: _by_kind(summary[name]) for name in ("repairs", "copies") if summary[name]}
    for split, totals in summary["splits"].items():
        rows[split] = "empty"
        if totals["rows"]:
            rows[split] = (
                f"{counted(totals['rows'], 'row')} of {summary['seq_len']:,}, "
                f"{counted(totals['tokens'], 'token')}, {totals['fill']:.2%} full"
            )
    return rows


def trained(result: "TrainResult", planned_steps: int, spell: Spelling) -> str:
    steps = counted(result.step, "step")
    title = f"Trained {result.path} to {steps} in {duration(result.wall_seconds)}."
    if not result.trained:
        title = f"{result.path} has its {steps} already. A larger {spell('steps')} extends it."
    if result.step < planned_steps:
        title = title if result.trained else f"{result.path} has its {steps} already."
        title += f" It stopped early, as {spell('patience')} says."
    rows = {"parameters": f"{result.parameters:,}", "training loss": f"{result.loss:.3f}"}
    if result.val_loss is not None:
        rows["validation loss"] = (
            f"{result.val_loss:.3f} ({result.val_bits_per_byte:.3f} bits per byte)"
        )
    if result.best_step not in (None, result.step):
        best = f"{result.path.rstrip('/')}/best"
        rows["best"] = f"{result.best_val_loss:.3f} at step {result.best_step:,}, kept as {best}"
    return table(title, rows | {"speed": f"{result.tokens_per_second:,.0f} tokens/s"})


def scored(score: "Score", model: str, text: str) -> str:
    rows = {
        "loss": f"{score.loss:.4f} nats per token",
        "perplexity": f"{score.perplexity:,.2f}",
        "bits per byte": f"{score.bits_per_byte:.4f}",
        "tokens": f"{score.tokens:,}",
    }
    return table(f"Scored {model} on {text}.", rows)


def exported_gguf(run: str, out: str) -> str:
    serving = f"\nNext: {shlex.join(['llama-server', '--model', out])}"
    return f"Exported {run} to {out}, for llama.cpp." + (
        " Download it to serve it." if "://" in out else serving
    )


def gate_rows(figures: Mapping[str, Any]) -> dict[str, str]:
    rows = {
        f"{text} loss": f"{scores['loss']:.4f} ({scores['against']}: {scores['baseline']:.4f})"
        for text in ("validation", "reference")
        if (scores := figures.get(text))
    }
    if new := figures.get("new"):
        rows["new text"] = f"{new['surprise']:.2f} times as surprising as the accepted"
    return rows


def table(title: str, rows: Mapping[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join([title, *(f"  {name:<{width}}  {value}" for name, value in rows.items())])


def columns(title: str, rows: Sequence[tuple[str, Sequence[str]]]) -> str:
    """Lay out labelled rows of cells. A cell of several long words takes several lines."""
    lines: list[tuple[str, ...]] = []
    for label, cells in rows:
        wrapped = [
            textwrap.wrap(escaped(cell), _CELL, break_long_words=False, break_on_hyphens=False)
            or [""]
            for cell in cells
        ]
        lines += zip_longest([escaped(label)], *wrapped, fillvalue="")
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ("  ".join(["", *map(str.ljust, line, widths)]).rstrip() for line in lines)
    return "\n".join([title, *padded])


def next_command(*words: str) -> str:
    return f"Next: {shlex.join(['tokenloom', *words])}"


def next_generate(model: str, chat: bool) -> str:
    return next_command("generate", model, *(("Hello!", "--chat") if chat else ("The",)))


def beside(path: str, suffix: str) -> str:
    """Suggest a name for what is made from `path`."""
    stem = path.rstrip("/")
    return f"{stem}/../{suffix}" if stem.rpartition("/")[2] in (".", "..") else f"{stem}-{suffix}"


def _accounting(read: int, kept: int, dropped: Mapping[str, int]) -> str:
    reasons = f" ({_by_kind(dropped)})" if dropped else ""
    return f"{read:,} read = {kept:,} kept + {sum(dropped.values()):,} dropped{reasons}"


def _by_kind(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in counts.items())
