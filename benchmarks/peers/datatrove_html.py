"""datatrove's extractor, to JSON Lines: datatrove_html.py PAGES OUT WORKERS default|recall."""

import sys
from collections.abc import Iterator
from typing import Any

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.readers.base import BaseDiskReader
from datatrove.pipeline.writers import JsonlWriter


class PageReader(BaseDiskReader):
    """datatrove has no reader for a folder of pages."""

    def read_file(self, filepath: str) -> Iterator[Any]:
        with self.data_folder.open(filepath, "rt", encoding="utf-8") as file:
            yield self.get_document_from_dict({"text": file.read(), "id": filepath}, filepath, 0)


def main(pages: str, out: str, workers: str, mode: str) -> None:
    # By default it favours precision, and leaves out paragraphs that it has seen on other pages.
    options = {"favour_precision": False, "deduplicate": False} if mode == "recall" else {}
    steps = [
        PageReader(pages, glob_pattern="**/*.html"),
        Trafilatura(**options),
        JsonlWriter(out, compression=None),
    ]
    count = int(workers)
    LocalPipelineExecutor(steps, tasks=count, workers=count, logging_dir=f"{out}/logs").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
