"""Gathering what a dataset's page shows, and filling dataset.html with it.

Counts of documents, drops, repairs and splits are exact at any size. Sizes leave out augmented
copies. They are exact up to 2 million documents with their copies and 1,000 shards (100 in a
bucket), and beyond that are estimated from the indexes of some shards. Languages, repeated lines
and markup are judged on up to 2 MB and 10,000 documents, drawn by hash, and on the first 32 kB of
each. So the same dataset always gives the same sample. A source's format is told from its name and
`--format`.
"""

from pathlib import Path

from tokenloom.pipeline import extraction
from tokenloom.pipeline.dataset import Dataset
from tokenloom.report import drops
from tokenloom.report.copies import copies_of, marked
from tokenloom.report.findings import Finding, findings_of
from tokenloom.report.page import write_page
from tokenloom.report.sample import Reader, typical
from tokenloom.report.survey import Survey

_KEPT_EXAMPLES = 6


def write_dataset_page(path: Path, title: str, dataset: Dataset) -> list[Finding]:
    """Write the page, and return the findings that it opens with."""
    reader = Reader(dataset)
    survey = Survey.of(reader)
    findings = findings_of(survey)
    write_page(
        path,
        "dataset",
        title,
        survey=survey,
        findings=findings,
        folder=survey.sizes.folder(),
        kept=typical(survey.sample, _KEPT_EXAMPLES),
        drops=drops.with_texts(drops.examples_of(dataset), reader),
        copies=copies_of(reader),
        marked=marked,
        install=extraction.INSTALL,
    )
    return findings
