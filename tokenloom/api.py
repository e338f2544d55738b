"""The functions for Python callers. `prepare` and `train` take their commands' options."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, overload

from tokenloom.base.errors import Detached, TokenloomError
from tokenloom.base.progress import say
from tokenloom.pipeline.settings import PrepareSettings, ReadSettings
from tokenloom.trainer.settings import Custom, TrainSettings, whole_number

if TYPE_CHECKING:
    import tensorflow as tf

    from tokenloom.pipeline.augment import Augmentation
    from tokenloom.trainer.data.in_memory import Texts
    from tokenloom.trainer.train import TrainResult

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class PrepareResult:
    """What `prepare` returns. Its counts are of the whole dataset, as in `inspect --json`."""

    path: str  # `out`
    seq_len: int  # tokens per row
    vocab_size: int  # the number of token ids
    documents_read: int  # those kept and those dropped
    documents_kept: int  # without augmented copies
    dropped: dict[str, int]  # a count for each reason
    splits: dict[str, dict[str, Any]]  # for "train" and "val": "rows", "tokens" and "fill"
    documents_added: int  # how many of the kept ones this call added


def prepare(
    inputs: Any = (), out: PathLike | None = None, *, texts: Any = None, **options: Any
) -> PrepareResult | None:
    """Turn text into a dataset at `out`, as `tokenloom prepare` does.

    `inputs` is a file, a folder, a glob, a URL, a generator function, a table, or a list of those.
    A table is a list of dicts, or comes from pandas, Arrow or `datasets`. `texts` is documents as
    strings. `tokenizer` may be an object from `tokenizers` or `transformers`, and an `augment` a
    function f(text, rng) -> str | None. The result is None only if a Dataflow job is written and
    not run, as with `dry_run`.

        prepare("notes.jsonl", out="dataset", tokenizer="train:8192", seq_len=256)
        prepare(texts=["One document.", "Another."], out="dataset")
    """
    from tokenloom.pipeline import prepare as pipeline
    from tokenloom.pipeline.inputs.tables import Table, is_table

    settings = prepare_settings(options, "texts")
    sources = _inputs(inputs)
    if isinstance(texts, bytes) or not (
        texts is None or isinstance(texts, Iterable) or is_table(texts)
    ):
        raise TokenloomError(f"texts is a list of strings, not a {type(texts).__name__}.")
    if texts is not None:
        sources.append(Table([texts] if isinstance(texts, str) else texts, "<texts>"))
    try:
        prepared = pipeline.prepare(sources, path_of(out, "out is a path"), settings)
    except Detached as outcome:
        say(str(outcome))
        return None
    summary = prepared.dataset.summary()
    counts = ("seq_len", "vocab_size", "documents_read", "documents_kept", "dropped")
    return PrepareResult(
        path=prepared.path,
        **{name: summary[name] for name in counts},
        splits={
            split: {name: totals[name] for name in ("rows", "tokens", "fill")}
            for split, totals in summary["splits"].items()
        },
        documents_added=prepared.commit.documents_kept if prepared.commit else 0,
    )


def train(
    data: PathLike | Iterable[PathLike] | Mapping[Any, float],
    out: PathLike,
    *,
    loss: Any = None,
    metrics: Iterable[Any] = (),
    **options: Any,
) -> "TrainResult":
    """Train a model in the folder `out`, as `tokenloom train` does.

    `data` is a folder that `prepare` wrote, a list of those, or a dict of their weights. The same
    call again resumes the run. `loss` and each of `metrics` is a Keras object, or a function of
    (targets, logits) with a value for each token. `learning_rate` may be a Keras schedule.

        train("dataset", out="run", model="small", steps=2000)
    """
    schedule = options.pop("learning_rate") if callable(options.get("learning_rate")) else None
    settings = TrainSettings.from_mapping(options, "loss", "metrics", prepare=PrepareSettings)
    if schedule is not None and settings.warmup_steps is not None:
        raise TokenloomError(
            "warmup_steps cannot be used with a schedule, which gives the rate of every step.",
            advice="Put the warm-up in the schedule, as CosineDecay's warmup_steps does.",
            option="warmup_steps",
        )
    if isinstance(schedule, type):
        raise TokenloomError(
            f"the schedule is the class {schedule.__name__}.",
            advice="Pass an instance.",
            option="learning_rate",
        )

    from tokenloom.pipeline.usercode.fingerprint import describe

    own = {"loss": loss, "learning_rate": schedule}
    descriptions = {name: describe(code) for name, code in own.items() if code is not None}
    listed = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics or ())
    custom = Custom(loss, listed, schedule, descriptions)

    expected = "data is the path of a dataset"
    if isinstance(data, Mapping):
        datasets = [f"{path_of(item, expected)}:{weight}" for item, weight in data.items()]
    else:
        datasets = [path_of(item, expected) for item in _several(data)]

    from tokenloom.trainer import train as trainer

    return trainer.train(datasets, path_of(out, "out is a path"), settings, custom)


def text_dataset(
    texts: "Texts",
    tokenizer: Any,
    *,
    seq_len: int = 128,
    batch_size: int = 8,
    augment: Any = (),
    seed: int = 0,
) -> "tf.data.Dataset":
    """Batches as `load_dataset` gives them, from a generator function, a list or a tf.data.Dataset.

    `texts` may also be a column, or a table with the column "text", as from pandas or `datasets`.
    `tokenizer` and `augment` are as in `prepare`. Every epoch holds each text once and, with
    `augment`, a new copy of it. The result has the attribute `tokenizer`.

        data = text_dataset(sentences, "train:1000", seq_len=64)
        model = GPT2(GPT2Config(data.tokenizer.vocab_size, 64, n_embd=64, n_layer=2, n_head=2))
        model.tokenizer = data.tokenizer
    """
    from tokenloom.pipeline.augment import Augmentation
    from tokenloom.pipeline.batch import DocumentBatch
    from tokenloom.pipeline.text.pretrained import load_tokenizer
    from tokenloom.pipeline.usercode.fingerprint import name_of
    from tokenloom.pipeline.usercode.load import blamed
    from tokenloom.trainer.data import in_memory

    batch_size = whole_number("batch_size", batch_size)
    given = {"tokenizer": tokenizer, "seq_len": seq_len, "augment": augment or (), "seed": seed}
    settings = PrepareSettings.from_mapping(given)
    seq_len, seed = settings.seq_len, settings.seed
    augmentation = Augmentation.from_specs(settings.augment, settings.copies or 0, seed)
    if augmentation.rewrites:
        raise TokenloomError(
            "text_dataset makes new copies in every epoch, so rewrite would pay for each again.",
            advice="Use it with prepare, which keeps the answers, and then load_dataset.",
            option="augment",
        )
    reader = in_memory.text_reader(texts, seed, name_of, blamed)
    if augmentation.samples:
        augmentation = augmentation.taught(reader.read())
    if wanted := settings.vocabulary_to_learn:
        tokenizer = augmentation.learn_tokenizer(in_memory.vocabulary_sample(reader), wanted)
    else:
        tokenizer = augmentation.fitted(load_tokenizer(settings.tokenizer))

    def copies(group: list[bytes], ids: list[Any], epoch_seed: int) -> tuple[list[Any], list[int]]:
        # An error names a document by its source and line. Here its own beginning has to do.
        starts = [repr(text[:40].decode(errors="ignore")) for text in group]
        documents = DocumentBatch(group, {"source": starts, "line": [1] * len(group)})
        made = replace(augmentation, seed=epoch_seed).copies_of(documents, ids, tokenizer, seq_len)
        return made.ids, made.variants

    copier = copies if settings.augment else None
    return in_memory.packed_dataset(reader, tokenizer, copier, seq_len, batch_size, seed)


@overload
def augment(texts: str, augmenters: Any, *, seed: int = 0) -> str: ...
@overload
def augment(texts: Iterable[str], augmenters: Any, *, seed: int = 0) -> list[str]: ...
def augment(texts: str | Iterable[str], augmenters: Any, *, seed: int = 0) -> str | list[str]:
    """Return each text's first copy, as `prepare` makes it with these augmenters and this seed.

    A string gives a string, and a list a list. A text whose copy is discarded comes back as it is.
    `ngram` learns from the texts given, and `rewrite` keeps no answers between calls.

        augment("The quick brown fox.", ["typo:rate=0.1", "word_swap"])
    """
    result = first_copies(text_augmentation(augmenters, seed), texts)
    return result[0] if isinstance(texts, str) else result


def evaluate(model: Any, inputs: Any, **options: Any) -> dict[str, float]:
    """Score a model, and return what `tokenloom eval --json` prints.

    `model` is a run, an exported folder, a hub name, a `GPT2` or a `Llama`. `inputs` is as for
    `prepare`, or one dataset, whose validation split is scored. `options` say how to read, as
    `text_field` and `chat` do.

        evaluate("run/best", "test.jsonl")["bits_per_byte"]
        evaluate(model, lambda: ["Texts in a list", "need a function around them."])
    """
    from tokenloom.evaluation.score import score_inputs

    settings, sources = ReadSettings.from_mapping(options), _inputs(inputs)
    with contextlib.ExitStack() as stack:
        if hasattr(model, "save_pretrained"):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            model.save_pretrained(folder)
            model = folder
        name = path_of(model, "a model is a path, a hub name, a GPT2 or a Llama")
        return asdict(score_inputs(name, sources, settings))


def prepare_settings(options: dict[str, Any], *arguments: str) -> PrepareSettings:
    """Check `prepare`'s keywords. `arguments` are the calling function's own."""
    from tokenloom.pipeline.inputs.tables import Table, is_table

    for name in ("val", "exclude"):
        if is_table(given := options.get(name)):
            options[name] = Table(given, f"<{name}>")
        elif isinstance(given, list | tuple):
            options[name] = [Table(item, f"<{name}>") if is_table(item) else item for item in given]
    return PrepareSettings.from_mapping(options, *arguments, train=TrainSettings)


def text_augmentation(augmenters: Any, seed: int) -> "Augmentation":
    from tokenloom.pipeline.augment import Augmentation

    settings = PrepareSettings.from_mapping({"augment": augmenters, "seed": seed})
    augmentation = Augmentation.from_specs(settings.augment, 1, settings.seed)
    if augmentation.token_steps:
        raise TokenloomError(
            f"{augmentation.token_steps[0].name} changes tokens, and augment returns text.",
            advice="Use it with prepare or text_dataset, and see it with tokenloom preview.",
            option="augment",
        )
    return augmentation


def first_copies(augmentation: "Augmentation", texts: Any) -> list[str]:
    given = _strings(texts)
    distinct = [text for text in dict.fromkeys(given) if text and not text.isspace()]
    made = augmentation.taught(distinct).first_copies(distinct) if distinct else []
    copies = dict(zip(distinct, made, strict=True))
    return [copies.get(text, text) for text in given]


def _strings(texts: Any) -> list[str]:
    if isinstance(texts, str):
        texts = [texts]
    if (
        isinstance(texts, bytes | Mapping)
        or hasattr(texts, "columns")
        or not isinstance(texts, Iterable)
    ):
        raise TokenloomError(f"texts is a string or a list of them, not a {type(texts).__name__}.")
    given = list(texts)
    for number, text in enumerate(given, 1):
        if not isinstance(text, str):
            raise TokenloomError(f"text {number:,} is a {type(text).__name__}, not a string.")
        try:
            text.encode()
        except UnicodeError:
            raise TokenloomError(f"text {number:,} has a lone surrogate.") from None
    return given


def _inputs(inputs: Any) -> list[Any]:
    from tokenloom.pipeline.inputs.tables import Table, is_table

    expected = (
        "an input is a path, a table or a generator function (the function itself, not called)"
    )
    return [
        Table(item) if is_table(item) else item if callable(item) else path_of(item, expected)
        for item in ([inputs] if is_table(inputs) else _several(inputs))
    ]


def _several(value: Any) -> list[Any]:
    if isinstance(value, str | bytes | os.PathLike) or not isinstance(value, Iterable):
        return [value]
    if isinstance(value, list | tuple):
        return list(value)
    # Path.glob() gives paths, in no fixed order. A called generator gives text, maybe for ever.
    paths = []
    for item in value:
        if not isinstance(item, os.PathLike):
            return [value]
        paths.append(item)
    return sorted(paths, key=os.fspath)


def path_of(value: Any, expected: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TokenloomError(f"{expected}, not a {type(value).__name__}.")
    return os.fsdecode(value)
