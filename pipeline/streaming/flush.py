"""A flush: commit what is new in some files, whatever is wrong with the others.

Nobody watches a stream, so a bad file must hold up no other. Yet a file is rejected only if the
fault is its own, and nothing is rejected or frozen until there is enough text for a first commit.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import size
from tokenloom.pipeline import formats
from tokenloom.pipeline.dataset.schema import MESSAGES
from tokenloom.pipeline.formats.fields import NoSuchField
from tokenloom.pipeline.formats.source import CutShort, Notes, Part, Source
from tokenloom.pipeline.inputs.changes import Changes, Positions
from tokenloom.pipeline.inputs.digests import digest_of
from tokenloom.pipeline.inputs.listing import list_inputs
from tokenloom.pipeline.inputs.tasks import read_batches
from tokenloom.pipeline.job import Fault, Faulty, Job, Policy
from tokenloom.pipeline.prepare import Writer
from tokenloom.pipeline.settings import PrepareSettings, ReadSettings
from tokenloom.pipeline.storage.base import SourceChanged, StoreError, StoreOutage
from tokenloom.pipeline.text.vocabulary import SAMPLE_BYTES

# A backlog goes in flushes of about this size, so that its text can soon be trained on, and a
# request to stop is soon heeded.
LARGEST_FLUSH = 256_000_000


# The kinds of `Fault`. The first three are the file's own, and the last two may pass.
UNREADABLE, CUT_SHORT, NO_SUCH_FIELD = "unreadable", "cut short", "no such field"
CHANGED, UNAVAILABLE = "changed", "unavailable"

_CHANGED = (SourceChanged, FileNotFoundError, IsADirectoryError, NotADirectoryError)
_NOT_THE_CONTENT = (*_CHANGED, OSError, StoreError, MemoryError)

# With less text, the last merges of a vocabulary are learned from words that occur once or twice.
_BYTES_PER_ENTRY = 200
_NGRAM_BYTES = 10_000  # The first commit freezes the n-gram model, which with less only recites.
_HOW_TO_BEGIN_SOONER = (
    "Nothing is lost meanwhile. To begin sooner, name a finished tokenizer, such as "
    "--tokenizer gpt2, or a smaller vocabulary."
)


class NotYet(TokenloomError):
    """The first commit has to wait, because it freezes the tokenizer and the settings.

    `waits_for` names what is missing, and stays the same while the counts in the message change.
    `left` has the files that were no part of the attempt, as in `Flushed`.
    """

    def __init__(self, cause: str, *, waits_for: str = "", advice: str = "") -> None:
        super().__init__(cause, advice=advice)
        self.waits_for = waits_for
        self.left: Mapping[str, Fault] = {}


class StreamPolicy(Policy):
    """Reads past bad files and records, and puts the first commit off while text is lacking."""

    tolerates_bad_records = True
    is_increment = True

    def on_bad_file(self, part: Part, settings: PrepareSettings, error: Exception) -> Fault:
        if isinstance(error, StoreOutage):  # every further object would fail too, after minutes
            raise error
        return diagnose(part, settings, error)

    def is_transient(self, source: str) -> bool:
        return source.startswith(MESSAGES)

    def on_no_documents(self, reasons: str, examples: str) -> None:
        raise NotYet(
            f"there is no document to keep so far ({reasons or 'no record'}), and nothing is "
            "rejected before there is one.",
            waits_for="a document",
            advice=examples.rstrip(),
        )

    def require_text(self, job: Job, training_bytes: Callable[[int], int]) -> None:
        entries = job.settings.vocabulary_to_learn or 0
        needed = max(min(entries * _BYTES_PER_ENTRY, SAMPLE_BYTES), 1)
        found = training_bytes(needed)
        if found < needed and entries:
            raise NotYet(
                f"there is too little text to learn a vocabulary of {entries:,} from: "
                f"{size(found)} of distinct training text, and it takes {size(needed)}.",
                waits_for="more text",
                advice=_HOW_TO_BEGIN_SOONER,
            )
        if found < needed:
            raise NotYet(
                "every document so far falls in the validation split, and the first commit needs "
                "one to train on. Nothing is lost meanwhile.",
                waits_for="a training document",
            )
        if job.augmentation.samples and (found := training_bytes(_NGRAM_BYTES)) < _NGRAM_BYTES:
            raise NotYet(
                f"there is too little text for --augment ngram to learn from: {size(found)} of "
                f"distinct training text, and it takes {size(_NGRAM_BYTES)}.",
                waits_for="more text",
                advice="Nothing is lost meanwhile.",
            )

    def require_vocabulary(self, settings: PrepareSettings, learned: int, text_bytes: int) -> None:
        entries = settings.vocabulary_to_learn or 0
        if learned < entries and text_bytes < SAMPLE_BYTES:  # more than that would not be used
            raise NotYet(
                f"the text so far is too uniform to learn a vocabulary of {entries:,} from: it "
                f"gives {learned:,} entries.",
                waits_for="more varied text",
                advice=_HOW_TO_BEGIN_SOONER,
            )


def diagnose(part: Part, settings: ReadSettings, error: Exception) -> Fault:
    """Say why a file failed. It is at fault if it can be fetched whole and still does not parse."""
    if not isinstance(error, _NOT_THE_CONTENT):
        try:
            try:
                deque(read_batches(part, settings, Notes()), maxlen=0)
            finally:
                digest_of(part.source)
        except _NOT_THE_CONTENT as outside:
            error = outside
        except NoSuchField as again:
            return Fault(NO_SUCH_FIELD, str(again))
        except CutShort as again:
            return Fault(CUT_SHORT, str(again))
        except TokenloomError as again:
            return Fault(UNREADABLE, str(again))
        except Exception as again:  # unlike our own errors, it does not name the file
            return Fault(UNREADABLE, f"{part.source.name}: {describe(again)}")
    return Fault(CHANGED if isinstance(error, _CHANGED) else UNAVAILABLE, describe(error))


def describe(error: Exception) -> str:
    """Word any error for the log, for /healthz or for a reject."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) if isinstance(error, TokenloomError) else f"{type(error).__name__}: {error}"


@dataclass
class Flushed:
    number: int | None = None  # of the commit, or None if nothing was new
    left: dict[str, Fault] = field(default_factory=dict)  # files neither committed nor rejected


def flush(
    writer: Writer,
    files: Sequence[Source],
    listed: Callable[[str], Source | None] | None = None,
    may_go_on: Callable[[Source], bool] = lambda source: False,
    messages: Callable[[Positions], Iterable[Part]] = lambda known: (),
) -> Flushed:
    """Make one commit, or raise `NotYet`. Flushing the same files twice is harmless.

    `listed` finds any file of the source by its name, which is how a renamed file is recognised.
    A file that is cut short is left, and not rejected, while its writer `may_go_on`. `messages`
    gives further parts for the commit, which can be neither left nor rejected as a whole.
    """
    attempt = _Attempt(writer.settings, files, listed, may_go_on)
    try:
        while True:
            try:
                number = writer.add(lambda known: [*attempt.unread(known), *messages(known)])
                return Flushed(number, attempt.left)
            except Faulty as faulty:
                attempt.note(faulty.faults)
    except NotYet as waiting:
        waiting.left = attempt.left
        raise


class _Attempt:
    """The files of one flush, and what has gone wrong with them so far."""

    def __init__(
        self,
        settings: PrepareSettings,
        files: Sequence[Source],
        listed: Callable[[str], Source | None] | None,
        may_go_on: Callable[[Source], bool],
    ) -> None:
        self._settings, self._listed, self._may_go_on = settings, listed, may_go_on
        self._files = {source.name: source for source in files}
        self._rejected: dict[str, Fault] = {}
        self.left: dict[str, Fault] = {}

    def unread(self, known: Positions) -> list[Part]:
        """Return what is new in the files, with the validation files first."""
        files = dict(self._files)
        changes, parts = Changes(known, files, self._listed, self._settings), []
        for name, source in files.items():
            try:
                if part := changes.unread(source):
                    formats.split(part, self._settings)  # this may refuse a large file
                    parts += [part, *changes.displaced(part)]
            except StoreOutage:
                raise
            except Exception as error:
                if name not in self._rejected:
                    self.note({name: diagnose(Part(source), self._settings, error)})
                if name in self._files:
                    parts.append(Part(source))
        if len(self._files) < len(files):  # a copy may have counted on a file that is now left
            return self.unread(known)
        if not known:
            self._require_the_text_field()
        return sorted(map(self._marked, parts), key=lambda part: not part.source.validation)

    def note(self, faults: Mapping[str, Fault]) -> None:
        """Leave each of these files for a later flush, or mark it to be rejected."""
        for name, fault in faults.items():
            if name not in self._files:  # it is a batch of messages
                raise TokenloomError(fault.cause)
            unfinished = fault.kind == CUT_SHORT and self._may_go_on(self._files[name])
            if unfinished or fault.kind in (CHANGED, UNAVAILABLE):
                self.left[name] = fault
                del self._files[name]
                self._rejected.pop(name, None)
            elif name in self._rejected:  # even rejecting it has failed
                raise TokenloomError(fault.cause)
            else:
                self._rejected[name] = fault

    def _require_the_text_field(self) -> None:
        """Keep one README from freezing a --text-field that none of the records beside it has."""
        names = [name for name, fault in self._rejected.items() if fault.kind == NO_SUCH_FIELD]
        lacking = [self._files[name] for name in names]
        rest = [source for name, source in self._files.items() if name not in self._rejected]
        only_prose = all(not formats.may_have_fields(source.path) for source in rest)
        if only_prose and sum(s.size for s in lacking) > sum(s.size for s in rest):
            raise NotYet(
                "no record so far has the text's field, and nothing is rejected before one has.",
                waits_for="the text's field",
                advice=self._rejected[names[0]].cause,
            )

    def _marked(self, part: Part) -> Part:
        fault = self._rejected.get(part.source.name)
        return replace(part, source=replace(part.source, fault=fault.cause)) if fault else part


def validation_files(settings: PrepareSettings, out: str) -> list[Source]:
    """List --val. A stream does so once, and commits these files with its first flush."""
    if not settings.val:
        return []
    listing = list_inputs(settings.val, settings.val, out, "scoring", settings.format)
    if listing.generators or listing.feeds:
        raise TokenloomError(
            "the --val of a stream must be files.",
            advice="Save its text to a file first.",
            option="val",
        )
    return listing.files
