"""Running trials with `prepare` and `train`, in a folder that remembers their scores.

The recipe's inputs are read, cleaned and split once. Every trial prepares those documents again in
its own way, so all are scored on the same validation text. Only one dataset and one run exist at a
time. The answers to `rewrite` stay in that dataset's folder from trial to trial.

Trials of the same model size, vocabulary and dropout share one compiled step.
"""

import contextlib
import io
import math
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from xxhash import xxh3_64_hexdigest

from tokenloom.base.errors import Diverged, TokenloomError, check_format
from tokenloom.base.progress import duration, say
from tokenloom.pipeline.dataset import Dataset, rewrites
from tokenloom.pipeline.prepare import prepare
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.storage import absolute_storage
from tokenloom.recipe.load import Recipe
from tokenloom.trainer.devices.startup import import_tensorflow, retain_freed_memory
from tokenloom.trainer.devices.topology import choose
from tokenloom.trainer.runs import metrics
from tokenloom.trainer.runs.locate import locate
from tokenloom.trainer.runs.plan import RunPlan, make_plan
from tokenloom.trainer.train import train
from tokenloom.tuning.candidates import Candidate
from tokenloom.tuning.rewriting import for_every_copy, rewrites_of

FORMAT = 1
SCORES, DATASET = "scores.json", "dataset"
# A short trial would not get through more training text, and scores more validation text slowly.
_MOST_BYTES = {"train": 20_000_000, "val": 200_000}
_EVALUATIONS = 5  # in a trial, whose score is the best of them


class Trial(NamedTuple):
    candidate: Candidate
    bits: float  # per byte of validation text; infinite if the trial failed
    seconds: float  # in all
    working_seconds: float  # those that grow with the steps


class Trials:
    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self._recipe, self._folder = recipe, folder
        self.seq_len, self.batch_size = recipe.prepare.seq_len, recipe.train.batch_size
        self._prepared: tuple[PrepareSettings, str] | None = None
        self.storage = absolute_storage(str(folder / DATASET))
        self._rewrites = rewrites_of(recipe)
        source = self._read_inputs()
        self.texts = {split: self._extract(source, split) for split in _MOST_BYTES}
        self._write_texts("half", self.texts["train"][::2])
        self.training_bytes = int(source.totals("train")["text_bytes"])

        given = {key: value for key, value in recipe.values.items() if key != "out"}
        if self._rewrites:  # a prompt may change while its path stays
            given["rewrites"] = list(map(str, self._rewrites.values()))
        self._identity = xxh3_64_hexdigest(ascii((given, source.fingerprint)).encode())
        self._scores: dict[str, list[Any]] = {}  # bits per byte, seconds and working seconds
        self._setup_seconds: float | None = None
        self._read_scores()
        self._settings = replace(recipe.train, overwrite=True, follow=False, patience=None)
        if choose(self._settings).workers > 1:
            raise TokenloomError("tune runs on one machine, and TF_CONFIG names several.")
        # The recipe's own tokenizer, without copies, gives the defaults and the size of a token.
        plain = self._dataset({}, "train")
        init = locate(recipe.train.init) if recipe.train.init else None
        self.plan: RunPlan = make_plan(self._settings, [plain], init)
        self._token_bytes = plain.totals("train")["text_bytes"] / plain.totals("train")["tokens"]

        retain_freed_memory(self.plan.config.parameters)
        import_tensorflow(choose(self._settings).tpu)
        from tokenloom.trainer.loop.reuse import MOST_STEPS, Learners

        self._learners, self.most_steps = Learners(), MOST_STEPS

    def fetch_rewrites(self) -> None:
        """Get the answers that trials need, so that no trial's time includes waiting for them."""
        if self._rewrites:
            say("Rewriting the training text, once for all trials.")
            rewrites.copy(absolute_storage(self._recipe.dataset), self.storage)
            copies = max(step.versions or 1 for step in self._rewrites.values())
            values = {"augment": for_every_copy(list(self._rewrites)), "copies": copies}
            self._dataset(values | {"tokenizer": "bytes"}, "train", is_quiet=False)

    def budget(self, seconds: float, setup_seconds: float) -> float:
        """Return the time for trials. A resumed search must get the same as the first did."""
        self._setup_seconds = self._setup_seconds or setup_seconds
        return seconds - self._setup_seconds

    def epochs(self, candidate: Candidate, text_bytes: int) -> float:
        """Estimate how often a candidate's steps would get through this much text."""
        tokens: float = (
            candidate.steps * (candidate.batch_size or self.plan.batch_size) * self.seq_len
        )
        if candidate.vocabulary:  # a token's length grows about as the vocabulary's logarithm
            tokens *= (math.log2(candidate.vocabulary) - 4) / (
                math.log2(self._recipe.prepare.vocabulary_to_learn or 0) - 4
            )
        return tokens * self._token_bytes / text_bytes

    def take(self, candidate: Candidate, label: str, seed: int = 0, text: str = "train") -> Trial:
        """Run a trial, unless its score is known. `seed` is added to the recipe's."""
        key = xxh3_64_hexdigest(ascii((candidate, seed, text)).encode())
        if key not in self._scores:
            began = time.monotonic()
            say(f"Trial {len(self._scores) + 1}: {label}.")
            bits, working = self._run(candidate, seed, text)
            self._scores[key] = [bits, time.monotonic() - began, working]
            self._write_scores()
            outcome = "it failed" if bits is None else f"{bits:.4f} bits per byte"
            say(f"  {outcome}, in {duration(time.monotonic() - began)}")
        bits, seconds, working = self._scores[key]
        return Trial(candidate, math.inf if bits is None else bits, seconds, working)

    def _run(self, candidate: Candidate, seed: int, text: str) -> tuple[float | None, float]:
        size = sum(len(one.encode()) for one in self.texts["train"])
        choices = candidate.prepare_choices(self.epochs(candidate, size))
        dataset = self._dataset({key: value for key, value, _ in choices}, text)
        values = {"shares": None, "token_noise": 0.0, "model": None}
        values |= {key: value for key, value, _ in candidate.train_choices()}
        settings = replace(
            self._settings,
            **values,  # type: ignore[arg-type]
            seed=(self._settings.seed + seed) % 2**31,
            warmup_steps=min(self.plan.warmup_steps, candidate.steps // 10),
            eval_every=-(-candidate.steps // _EVALUATIONS),
            log_every=candidate.steps,
            checkpoint_every=candidate.steps,
            eval_rows=0,
            sample_tokens=0,
        )
        run = self._folder / "run"
        shutil.rmtree(run, ignore_errors=True)
        try:
            with _quietly():
                train([dataset.path], str(run), settings, learners=self._learners)
        except TokenloomError as error:
            if isinstance(error, Diverged) or error.option == "batch_size":
                return None, 0.0
            raise
        lines = metrics.read(run)
        return min(line.get("val_bits_per_byte", math.inf) for line in lines), lines[-1]["seconds"]

    def _dataset(self, values: dict[str, Any], text: str, is_quiet: bool = True) -> Dataset:
        given, out = self._recipe.prepare, self._folder / DATASET
        kept = {name: getattr(given, name) for name in ("tokenizer", "seq_len", "seed", "workers")}
        val = (str(self._folder / "val.jsonl"),)
        settings = PrepareSettings(**kept | values, val=val, dedup="off")
        if self._prepared != (settings, text):
            self._prepared = None
            for path in set(out.glob("*")) - {out / rewrites.FOLDER}:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            with _quietly() if is_quiet else contextlib.nullcontext():
                prepare([str(self._folder / f"{text}.jsonl")], str(out), settings)
            self._prepared = settings, text
        return Dataset.open(out)

    def _read_inputs(self) -> Dataset:
        """Clean and split the inputs as the recipe does. Bytes are the quickest tokens."""
        settings = replace(
            self._recipe.prepare,
            tokenizer="bytes",
            seq_len=1024,
            augment=(),
            copies=0,
            runner="local",
            beam_options=(),
            dry_run=False,
            overwrite=True,
        )
        say("Reading the inputs.")
        dataset = prepare(self._recipe.inputs, str(self._folder / "inputs"), settings).dataset
        if not dataset.shards("val"):
            raise TokenloomError(
                "tune decides by validation text, and this recipe holds none out.",
                advice="Raise prepare.val_fraction, or cut the text into more documents with "
                "prepare.document.",
            )
        return dataset

    def _extract(self, source: Dataset, split: str) -> list[str]:
        """Write a split's first documents to a file. Their order is that of their hashes."""
        texts, room = [], _MOST_BYTES[split]
        for document in source.documents(split):
            texts.append(document["text"][:room])
            if (room := room - len(texts[-1].encode())) <= 0:
                break
        self._write_texts(split, texts)
        return texts

    def _write_texts(self, name: str, texts: list[str]) -> None:
        lines = (orjson.dumps({"text": text}) + b"\n" for text in texts)
        (self._folder / f"{name}.jsonl").write_bytes(b"".join(lines))

    def _read_scores(self) -> None:
        path = self._folder / SCORES
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            stored = orjson.loads(path.read_bytes())
            check_format(path, stored["format"], FORMAT)
            if stored["identity"] == self._identity:
                say(f"Going on after {len(stored['scores'])} finished trials.")
                self._scores, self._setup_seconds = dict(stored["scores"]), stored["setup_seconds"]
            else:
                say("The recipe or its text has changed, so the trials begin again.")

    def _write_scores(self) -> None:
        partial = self._folder / f"{SCORES}.partial"
        stored = {"format": FORMAT, "identity": self._identity, "scores": self._scores}
        partial.write_bytes(orjson.dumps(stored | {"setup_seconds": self._setup_seconds}))
        partial.replace(self._folder / SCORES)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with contextlib.redirect_stderr(io.StringIO()):
        yield
