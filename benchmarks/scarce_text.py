"""What `init`, `tune` and `run` make of three small corpora, beside counting 6-grams.

Each corpus is a folder with train.jsonl, test.jsonl and more.jsonl. Only train.jsonl chooses
anything, test.jsonl gives the scores, and more.jsonl is the further text of the last method.
Finished runs are kept in the folder --work, so the benchmark goes on where it was stopped. Delete
that folder after changing tokenloom.

What did not help, or too little to become a setting:

These trials are of one seed each, on validation text split from the training text. Differences
under about 0.5% may be noise.

- Ending on the originals alone, for the last tenth of the steps: 0.3% worse in English, and
  2.4% in German.
- More steps or a larger model with the same mixture learned the originals by heart. In German,
  4,500 steps did no better than 2,000. Three times the tokens with 63% of the rows sampled, not
  40%, gained 2 to 3%.
- Three times the tokens, or 3 layers of width 96, in English: all within 0.5% of the first
  recipe.
- Averaging the weights of the last 2 to 16 checkpoints, 100 steps apart, gained at most 0.3% in
  German. A weight decay that rises from zero gained 0.4%.
- Sinusoids as the first position table gained 0.4% in German, and rotating each row's
  positions cost 4%. Sampled documents of the model's own length gained 0.6%.
- Sampled text without edited copies cost 0.9% in German, and edits without
  `sentence_shuffle` 1.3%.
- No originals and edits twice as strong cost 1.5 to 2% in German and Russian. Only the English,
  at 40 kB, gained from them.
- Misspelled copies gained 0.6% in English, and cost 0.9% in German. Token noise in their place
  did as well or better in German and Russian.
- A context of 128 in place of 64, at the same tokens a step: 2% worse in German.
- Dropout of 0.1 beside the mixture, and bytes as tokens, in English.
- `case`, and nearly so `resegment` and `crop`, each alone on 36 kB of English.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from measuring import machine, measure, verdict

from tokenloom.pipeline.text.ngram import NgramModel

TOKENLOOM = [sys.executable, "-m", "tokenloom"]
METHODS = {
    "init": "`init`, `run`",
    "plain": "the same without augmentation",
    "tune": "`tune`, `run`",
    "more": "`tune --no-augment`, `run`, on more text",
}
# The baseline gets this many times the text, and should still not beat the tuned model.
MORE_TEXT = {"english-40k": 2.5, "german-200k": 1.5, "russian-700k": 1.25}
MOST_SECONDS, TUNED_GAIN = 600, 0.03

Results = dict[tuple[str, str], list[dict[str, float]]]  # by corpus and method, one for each seed


def texts_of(path: Path) -> list[str]:
    return [json.loads(line)["text"] for line in path.read_bytes().splitlines()]


def training_file(corpus: Path, method: str, folder: Path) -> Path:
    texts = texts_of(corpus / "train.jsonl")
    room = (MORE_TEXT[corpus.name] - 1) * len("".join(texts).encode()) * (method == "more")
    for text in texts_of(corpus / "more.jsonl"):
        if room <= 0:
            break
        texts.append(text)
        room -= len(text.encode())
    path = folder / "text.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def result_of(corpus: Path, method: str, seed: int, minutes: float, work: Path) -> dict[str, float]:
    folder = work / f"{corpus.name}-{method}-{seed}"
    if not (stored := folder / "result.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        recipe, out = folder / "recipe.yaml", folder / "out"
        recipe.unlink(missing_ok=True)
        text = training_file(corpus, method, folder)
        seconds = measure([*TOKENLOOM, "init", text, "--out", recipe]).seconds
        changes = [f"--set=prepare.seed={seed}", f"--set=train.seed={seed}"]
        changes += ["--set=prepare.augment=null", "--set=train.token_noise=0"] * (method == "plain")
        if method in ("tune", "more"):
            options = [*changes, f"--minutes={minutes}", *["--no-augment"] * (method == "more")]
            if not (tuned := folder / "tuned.yaml").exists():
                measure([*TOKENLOOM, "tune", recipe, "--out", tuned, *options])
            recipe, out = tuned, folder / "tuned-out"
        seconds += measure([*TOKENLOOM, "run", recipe, "--overwrite", *changes]).seconds
        scoring = [*TOKENLOOM, "eval", str(out / "model"), str(corpus / "test.jsonl"), "--json"]
        score = json.loads(subprocess.check_output(scoring, stderr=subprocess.DEVNULL))
        stored.write_text(json.dumps({"bits": score["bits_per_byte"], "seconds": seconds}))
    result: dict[str, float] = json.loads(stored.read_text())
    print(f"{folder.name}: {result['bits']:.4f}, in {result['seconds']:.0f} s", flush=True)
    return result


def mean(runs: list[dict[str, float]]) -> float:
    return statistics.fmean(run["bits"] for run in runs)


def table(results: Results, counted: dict[str, float], methods: list[str]) -> Iterator[str]:
    yield f"| | {' | '.join(counted)} |\n|---|{'--:|' * len(counted)}"
    yield f"| the 6-gram | {' | '.join(f'{bits:.3f}' for bits in counted.values())} |"
    for method in methods:
        cells = []
        for name, bits in counted.items():
            scores = [run["bits"] for run in results[name, method]]
            spread = f" ± {statistics.stdev(scores):.3f}" if len(scores) > 1 else ""
            average = mean(results[name, method])
            cells.append(f"{average:.3f}{spread} ({average / bits - 1:+.1%})")
        yield f"| {METHODS[method]} | {' | '.join(cells)} |"


def verdicts(results: Results, name: str, counted: float) -> Iterator[str]:
    init, plain, tune, more = (results.get((name, method)) for method in METHODS)
    if init:
        seconds = max(run["seconds"] for run in init)
        yield f"init and run take {seconds:.0f} s: {verdict(seconds <= MOST_SECONDS)}"
        yield f"that is at or under the 6-gram: {verdict(mean(init) <= counted)}"
    if init and plain:
        yield f"and no worse than without augmentation: {verdict(mean(init) <= mean(plain))}"
    if tune:
        yield f"tuned, it is 3% under: {verdict(mean(tune) <= (1 - TUNED_GAIN) * counted)}"
    if tune and more:
        met = verdict(mean(tune) <= mean(more))
        yield f"the baseline needs {MORE_TEXT[name]}× the text or more: {met}"


def plot(results: Results, counted: dict[str, float], methods: list[str], path: Path) -> None:
    import matplotlib.pyplot as pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    width = 0.8 / len(methods)
    for number, method in enumerate(methods):
        changes = [100 * (mean(results[name, method]) / counted[name] - 1) for name in counted]
        places = [at - 0.4 + (number + 0.5) * width for at in range(len(counted))]
        bars = axes.bar(places, changes, width, label=METHODS[method].replace("`", ""))
        axes.bar_label(bars, fmt="%+.1f%%", fontsize=8)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set_xticks(range(len(counted)), list(counted))
    axes.set_ylabel("bits per byte, against the 6-gram (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.12)
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=str(__doc__).partition("What did not help")[0])
    parser.add_argument("root", type=Path, help="the folder that holds the corpora")
    parser.add_argument("--corpora", nargs="+", choices=MORE_TEXT, default=list(MORE_TEXT))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--work", type=Path, default=Path("out/scarce-text"))
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    print(machine())
    counted = {
        name: NgramModel(texts_of(given.root / name / "train.jsonl")).bits_per_byte(
            texts_of(given.root / name / "test.jsonl")
        )
        for name in given.corpora
    }
    results: Results = {}
    for seed in range(given.seeds):
        for method in given.methods:
            for name in given.corpora:
                result = result_of(given.root / name, method, seed, given.minutes, given.work)
                results.setdefault((name, method), []).append(result)
    print(*table(results, counted, given.methods), sep="\n")
    for name, bits in counted.items():
        print(f"{name}:", *verdicts(results, name, bits), sep="\n  ")
    if given.plot:
        plot(results, counted, given.methods, given.plot)


if __name__ == "__main__":
    main()
