"""The options of `tokenloom prepare`."""

import codecs
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.base.options import Settings, Spelling, option

TRAINED = "train:"
AUTO, BASIC = "auto", "basic"
_FORMATS = "text jsonl json csv tsv parquet arrow wiki html warc pdf docx epub xlsx zip tar"
_SMALLEST_VOCABULARY = 257  # the bytes and end-of-text
_LARGEST_VOCABULARY = 1 << 22


def with_format(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Complete a manifest's settings. Up to 0.2.0 none had a --format, and all read as basic."""
    return {"format": BASIC, **stored}


@dataclass(frozen=True)
class ReadSettings(Settings):
    """How files become documents."""

    document: str = option(
        "auto",
        "what a document is in a text file; auto keeps a small file whole and cuts a large one "
        "into passages",
        choices=("auto", "file", "paragraph", "line"),
    )
    encoding: str | None = option(
        None,
        "the encoding of files without a byte-order mark (default: found from the content)",
        metavar="NAME",
    )
    text_field: str | None = option(
        None, "the field or column with the text; a.b is b within a (default: text)", metavar="NAME"
    )
    template: str | None = option(
        None, 'make the text from several fields, as in "{prompt}\\n{reply}"', metavar="TEXT"
    )
    id_field: str | None = option(
        None, "a field to keep in the index as the document's id", metavar="NAME"
    )
    format: str | None = option(
        None,
        "how to read the files, where text keeps markup as it is, and basic skips documents and "
        "archives (default: auto)",
        metavar="NAME",
        choices=(AUTO, BASIC, *_FORMATS.split()),
    )
    chat: bool = option(
        False,
        "read conversations, of which only the replies count: messages, ShareGPT's, Alpaca's, or "
        "prompt and completion",
    )

    def __post_init__(self, spell: Spelling) -> None:
        super().__post_init__(spell)
        if self.text_field is not None and self.template is not None:
            raise TokenloomError(
                f"{spell('text_field')} and {spell('template')} cannot be used together.",
                option="text_field",
            )
        if self.chat and self.template is not None:
            raise TokenloomError(
                f"{spell('chat')} and {spell('template')} cannot be used together.", option="chat"
            )
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, UnicodeError):
                raise TokenloomError(
                    f'there is no encoding "{self.encoding}".',
                    advice="Some common ones are utf-8, utf-16, cp1251, shift_jis and gb18030.",
                    option="encoding",
                ) from None
            object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)


@dataclass(frozen=True)
class CleanSettings(ReadSettings):
    """How documents are changed or dropped before dedup."""

    normalize: str | None = option(
        None, "bring the text into this Unicode form", choices=("NFC", "NFKC", "NFD", "NFKD")
    )
    mask: tuple[str, ...] = option(
        (), "replace such addresses with <EMAIL> or <IP>", choices=("email", "ip")
    )
    min_chars: int | None = option(None, "drop documents with fewer characters", minimum=1)
    max_chars: int | None = option(None, "drop documents with more characters", minimum=1)
    max_repetition: float | None = option(
        None, "drop documents of which more than this share is repetition", minimum=0, maximum=1
    )
    filter: tuple[str, ...] = option(
        (),
        "your function f(text) -> bool, which says whether to keep a document",
        metavar="FILE.py:NAME",
        path=True,
        objects=True,
    )
    exclude: tuple[str, ...] = option(
        (),
        "drop documents that share a run of 13 words with this evaluation set",
        metavar="INPUT",
        path=True,
        objects=True,
    )
    language: tuple[str, ...] = option(
        (), "keep this language, such as de, and remove paragraphs in others", metavar="CODE"
    )
    drop_repeated_lines: bool = option(
        False, "remove lines that recur across documents, such as menus and running heads"
    )

    def __post_init__(self, spell: Spelling) -> None:
        if self.language is False:  # YAML reads a bare `no`, which is Norwegian, as false
            object.__setattr__(self, "language", "no")
        elif isinstance(self.language, list):
            object.__setattr__(self, "language", ["no" if c is False else c for c in self.language])
        super().__post_init__(spell)
        if self.min_chars and self.max_chars and self.min_chars > self.max_chars:
            raise TokenloomError(
                f"{spell('min_chars')} is above {spell('max_chars')}, so nothing would be kept.",
                option="min_chars",
            )


@dataclass(frozen=True)
class PrepareSettings(CleanSettings):
    tokenizer: str = option(
        "gpt2",
        "a hub name, a tokenizer.json or its folder, bytes, or train:VOCAB_SIZE to learn one",
        metavar="NAME",
        path=True,
        objects=True,
    )
    seq_len: int = option(
        1024, "tokens per row, and so a new model's context", minimum=2, maximum=1 << 20
    )
    val_fraction: float | None = option(
        None,
        "share of documents for validation (default: 0.05, more below 200 kB, "
        "less above 40 MB; 0 with --val)",
        minimum=0,
        below=1,
    )
    val: tuple[str, ...] = option(
        (), "an input that is all for validation", metavar="INPUT", path=True, objects=True
    )
    dedup: str = option(
        "exact",
        "drop equal documents, or nearly equal ones too, or none",
        choices=("exact", "near", "off"),
    )
    augment: tuple[str, ...] = option(
        (),
        "an augmenter such as typo:rate=0.05, or yours as FILE.py:NAME; "
        "each copy passes through all, in order",
        metavar="SPEC",
        path=True,
        objects=True,
    )
    copies: int | None = option(
        None,
        "augmented copies of each training document (default: 1 with --augment)",
        minimum=0,
        maximum=1_000_000,
    )
    seed: int = option(0, "decides augmentation and the order of rows", minimum=0, below=2**63)
    max_reject_fraction: float = option(
        0.05,
        "fail if more than this share of the records is malformed",
        minimum=0,
        maximum=1,
        affects_result=False,
    )
    workers: int | None = option(
        None,
        "processes on this machine (default: one per core, or one for a small job)",
        minimum=1,
        affects_result=False,
    )
    runner: str = option(
        "local",
        "where the Beam graph runs",
        choices=("local", "dask", "dataflow"),
        affects_result=False,
    )
    beam_options: tuple[str, ...] = option(
        (),
        "an option for Beam; on a command line, put them last instead, after a -- on its own",
        metavar="OPTION",
        affects_result=False,
    )
    dry_run: bool = option(
        False, "write the Dataflow job, and do not send it", affects_result=False
    )
    overwrite: bool = option(
        False, "replace the dataset at --out, once the new one is ready", affects_result=False
    )

    def __post_init__(self, spell: Spelling) -> None:
        super().__post_init__(spell)
        if self.copies and not self.augment:
            augment = spell("augment")
            raise TokenloomError(
                f"{spell('copies')} needs an {augment}, such as {augment} typo.", option="copies"
            )
        if self.copies is None:
            object.__setattr__(self, "copies", 1 if self.augment else 0)
        if isinstance(self.tokenizer, str):
            _check_tokenizer(self.tokenizer, spell)
        object.__setattr__(self, "runner", _checked_runner(self.runner, self.beam_options))
        if self.dry_run and self.runner != "dataflow":
            raise TokenloomError(
                f"{spell('dry_run')} writes a Dataflow job, "
                f"so it needs {spell('runner')} dataflow.",
                advice="To see what would be read, use tokenloom preview.",
                option="dry_run",
            )

    @property
    def is_remote(self) -> bool:
        """Whether the stages run on a runner's own workers, as on Dask, Dataflow or Flink."""
        return self.runner != "local" or beam_option(self.beam_options, "runner") is not None

    @property
    def vocabulary_to_learn(self) -> int | None:
        """The N of `--tokenizer train:N`, or None for any other tokenizer."""
        if isinstance(self.tokenizer, str) and self.tokenizer.startswith(TRAINED):
            return int(self.tokenizer.removeprefix(TRAINED))
        return None


def _check_tokenizer(name: str, spell: Spelling) -> None:
    given = f"{spell('tokenizer')} {name}"
    if f"{name}:".startswith(TRAINED):
        size = name.removeprefix(TRAINED)
        if not size.isdecimal() or not _SMALLEST_VOCABULARY <= float(size) <= _LARGEST_VOCABULARY:
            raise TokenloomError(
                f"{given} needs a vocabulary size from {_SMALLEST_VOCABULARY} to "
                f"{_LARGEST_VOCABULARY:,}, as in train:8192.",
                option="tokenizer",
            )
    elif (number := re.fullmatch(r"(?:[A-Za-z]+[:=])?(\d+)", name)) and not os.path.exists(name):
        raise TokenloomError(
            f"{given} names none. Did you mean {TRAINED}{number[1]}?", option="tokenizer"
        )


# Beam's options are read here without Beam, so that a mistake in them is refused at once.
_GS_FOLDER = (r"gs://[a-z0-9][-_.a-z0-9]+[a-z0-9]/.*", "gs://BUCKET/FOLDER")
_DATAFLOW_NEEDS = ("project", "region", "temp_location")
_DATAFLOW_FORMS = {
    "project": (r"[a-z][-a-z0-9:.]+[a-z0-9]", "a project's id, such as my-project"),
    "region": (r"[a-z]+(-[a-z]+)+\d+", "a region, such as us-central1"),
    "temp_location": _GS_FOLDER,
    "staging_location": _GS_FOLDER,
    "job_name": (
        r"[a-z]([-a-z0-9]*[a-z0-9])?",
        "lower-case letters, digits and hyphens, with a letter first and no hyphen last",
    ),
}


def beam_option(words: Sequence[str], name: str) -> str | None:
    """Return an option's last value, as Beam would. An option without a value gives ""."""
    value = None
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if word == f"--{name}":
            value = "" if following.startswith("--") else following
        elif word.startswith(f"--{name}="):
            value = word.partition("=")[2]
    return value


def _checked_runner(runner: str, words: Sequence[str]) -> str:
    """Check Beam's options, and return the runner, which Beam's own --runner may have chosen."""
    for at, word in enumerate(words):
        follows_name = at and words[at - 1].startswith("--") and "=" not in words[at - 1]
        if not (
            re.fullmatch(r"--[\w.-]+(=.*)?", word, re.S) or (follows_name and word[:2] != "--")
        ):
            raise TokenloomError(
                f'"{word}" is not a Beam option.',
                advice="Write each as --NAME=VALUE, in a recipe as an item of a list, and put "
                "inputs before the --.",
                option="beam_options",
            )
    if beam_option(words, "dry_run") is not None or beam_option(words, "dry-run") is not None:
        raise TokenloomError(
            "--dry-run belongs before the --, not among the Beam options.", option="beam_options"
        )
    if (named := beam_option(words, "runner")) is not None:
        short = named.lower().removesuffix("runner")
        if runner not in ("local", short):
            raise TokenloomError(
                f"--runner {runner} and the Beam option --runner={named} disagree.",
                advice="Leave one out.",
                option="runner",
            )
        runner = short if short in ("dataflow", "dask") else runner
    if runner == "dataflow":
        _check_dataflow(words)
    return runner


def _check_dataflow(words: Sequence[str]) -> None:
    if missing := [f"--{name}" for name in _DATAFLOW_NEEDS if beam_option(words, name) is None]:
        raise TokenloomError(
            f"--runner dataflow needs {listed(missing)} among the Beam options, as in:",
            advice="-- --project=my-project --region=us-central1 "
            "--temp_location=gs://my-bucket/temp",
            option="runner",
        )
    for name, (form, in_words) in _DATAFLOW_FORMS.items():
        value = beam_option(words, name)
        if value is not None and not re.fullmatch(form, value):
            raise TokenloomError(
                f'the Beam option --{name} must be {in_words}, not "{value}".',
                option="beam_options",
            )
