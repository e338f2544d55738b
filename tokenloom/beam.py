"""Transforms for a Beam pipeline of your own."""

from collections.abc import Iterator
from typing import Any

from tokenloom import api
from tokenloom.base.errors import TokenloomError, check_platform
from tokenloom.pipeline.batch import BATCH_BYTES
from tokenloom.pipeline.runners.beam import beam as _beam
from tokenloom.pipeline.runners.parcel import Enclosure
from tokenloom.pipeline.sink import write_dataset

__all__ = ["Augment", "WriteDataset"]

_OF_THE_PIPELINE = ("runner", "beam_options", "workers", "dry_run")
_MOST_TEXTS = 4096  # that are augmented in one call


class Augment(_beam.PTransform):
    """Map a PCollection of strings as `tokenloom.augment` does, each to its first copy.

    A copy depends on its text and the seed alone, and keeps the text's timestamp and window. Your
    own augmenters travel with the graph. `ngram` is refused, since it learns from all the text.

        texts | tokenloom.beam.Augment(["typo:rate=0.1", "word_swap"])
    """

    def __init__(self, augmenters: Any, seed: int = 0) -> None:
        super().__init__()
        augmentation = api.text_augmentation(augmenters, seed)
        if augmentation.samples:
            raise TokenloomError(
                "ngram learns from all the text, and Augment sees a few texts at a time.",
                advice='Use tokenloom.beam.WriteDataset(out, augment="ngram").',
                option="augment",
            )
        self._augmentation = Enclosure.of(augmentation)

    def expand(self, texts: _beam.PCollection) -> _beam.PCollection:
        return texts | _beam.ParDo(_Augment(self._augmentation)).with_output_types(str)


class _Augment(_beam.DoFn):
    """Augments many texts in one call. Beam's `BatchElements` would lose their timestamps."""

    def __init__(self, augmentation: Enclosure) -> None:
        self._augmentation = augmentation

    def start_bundle(self) -> None:
        self._held: list[Any] = []
        self._size = 0

    def process(
        self,
        text: Any,
        timestamp: Any = _beam.DoFn.TimestampParam,
        window: Any = _beam.DoFn.WindowParam,
        pane: Any = _beam.DoFn.PaneInfoParam,
    ) -> Iterator[Any]:
        if not isinstance(text, str):
            raise TokenloomError(
                f"Augment takes strings, and got a {type(text).__name__}.",
                advice='Choose the text first, as with beam.Map(lambda row: row["text"]).',
            )
        self._held.append(_beam.utils.windowed_value.WindowedValue(text, timestamp, [window], pane))
        self._size += len(text)
        if self._size >= BATCH_BYTES or len(self._held) >= _MOST_TEXTS:
            yield from self.finish_bundle()

    def finish_bundle(self) -> Iterator[Any]:
        held, self._held, self._size = self._held, [], 0
        with self._augmentation.opened() as augmentation:
            copies = api.first_copies(augmentation, [one.value for one in held])
        return (one.with_value(copy) for one, copy in zip(held, copies, strict=True))


class WriteDataset(_beam.PTransform):
    """Add a bounded PCollection of strings or dicts to the dataset at `out`, as one commit.

    `options` are those of `prepare`, except `runner`, `beam_options`, `workers` and `dry_run`. The
    shards are those that `prepare` makes of the same documents. Every worker must reach `out`. The
    result has one element, the dataset's path, which comes once the commit is made.

        rows | tokenloom.beam.WriteDataset("gs://my-bucket/data", text_field="body", seq_len=256)
    """

    def __init__(self, out: api.PathLike, **options: Any) -> None:
        super().__init__()
        if name := next((name for name in _OF_THE_PIPELINE if name in options), None):
            raise TokenloomError(
                f"WriteDataset takes no {name}, since it runs wherever your pipeline does.",
                advice="Use the pipeline's own options.",
                option=name,
            )
        self._out, self._settings = api.path_of(out, "out is a path"), api.prepare_settings(options)

    def expand(self, documents: _beam.PCollection) -> _beam.PCollection:
        if not documents.is_bounded:
            raise TokenloomError(
                "WriteDataset commits once, and this PCollection never ends.",
                advice="Publish the documents to Pub/Sub, and read that with tokenloom stream.",
            )
        return write_dataset(documents, self._out, self._settings)


check_platform()
