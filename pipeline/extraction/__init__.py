"""Getting the text out of web pages, PDFs, Word files, e-books and workbooks.

The libraries for that make up the extra `documents`. They run in a process of their own, so that a
file on which one hangs or crashes costs that file only. That process imports this package alone.
"""

from functools import cache
from importlib.util import find_spec

INSTALL = "pip install 'tokenloom[documents]'"
_LIBRARIES = ("trafilatura", "pypdfium2", "mammoth", "python_calamine", "warcio", "py3langid")

# The reasons for which a whole file, or a record of a crawl, is dropped.
SCANNED, ENCRYPTED, BROKEN = "scanned", "encrypted", "broken"
NO_TEXT, OVER_LIMIT, TIMED_OUT = "no_text", "over_limit", "timed_out"
LOSSES = (SCANNED, ENCRYPTED, BROKEN, OVER_LIMIT, TIMED_OUT)  # these may have held text


class NoText(Exception):
    """A document gave no text. The arguments are one of the reasons above, and the cause."""


@cache
def is_installed() -> bool:
    return all(map(find_spec, _LIBRARIES))
