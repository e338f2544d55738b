"""All that is measured of a dataset, for findings.py to judge and dataset.html to show."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tokenloom.base.errors import TokenloomError
from tokenloom.report.content import Fit, RepeatedLines, languages_of
from tokenloom.report.sample import Document, Reader
from tokenloom.report.sizes import Sizes


@dataclass(frozen=True)
class Survey:
    summary: Mapping[str, Any]
    sizes: Sizes
    sample: list[Document]
    languages: dict[str, float] | None
    lines: RepeatedLines
    fit: Fit

    @classmethod
    def of(cls, reader: Reader) -> Self:
        dataset, sizes = reader.dataset, Sizes.of(reader)
        if not (sample := reader.sample(sizes.lengths, sizes.weights)):
            raise TokenloomError(f"{dataset.path} holds no documents yet.")
        content = languages_of(sample), RepeatedLines.of(sample), Fit.of(dataset, sample)
        return cls(dataset.summary(), sizes, sample, *content)

    @property
    def settings(self) -> Mapping[str, Any]:
        return dict(self.summary["settings"])

    @property
    def is_whole(self) -> bool:
        """Whether the sample is all of the text."""
        has_all = len(self.sample) == self.summary["documents_kept"]
        return has_all and not any(document.is_cut for document in self.sample)

    def share_of(self, documents: Iterable[Document]) -> float:
        """Estimate the share of the dataset's text that these sampled documents stand for."""
        return sum(d.mass for d in documents) / sum(d.mass for d in self.sample)
