"""The lines on each page of a PDF, by PDFium."""

import re
from functools import partial

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from tokenloom.pipeline.extraction import BROKEN, ENCRYPTED, NO_TEXT, SCANNED, NoText

_LOCKED = (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY)
_EVERYWHERE = (-1e6, -1e6, 1e6, 1e6)  # a line may run over the edge of its page
# PDFium puts one of these marks for a hyphen at a line's end.
_BROKEN_WORD = re.compile("(?<![\\w-])([\\w-]*+)[\x02\ufffe\xad](?:\r\n)?(?=([\\w-]*))")
_COMPOUND = re.compile(r"(?<!\w)\w++-\w+")
_UNMAPPED = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ue000-\uf8ff\ufffd\uffff]")
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"})


def pages(data: bytes) -> list[list[str] | None]:
    """Return each page's lines, or None for a page that has pictures and no text."""
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in _LOCKED:
            raise NoText(ENCRYPTED, "it needs a password") from None
        raise NoText(BROKEN, "it is cut short, damaged or no PDF") from None
    with document:
        texts = list(map(_text, document))
    compounds = set(_COMPOUND.findall(" ".join(filter(None, texts)).lower()))
    texts = [text and _BROKEN_WORD.sub(partial(_joined, compounds), text) for text in texts]
    whole = "".join(filter(None, texts))
    if not whole:
        if None in texts:
            raise NoText(SCANNED, "its pages are pictures; run OCR on it first")
        raise NoText(NO_TEXT, "its pages are blank")
    if len(_UNMAPPED.findall(whole)) * 4 > len(whole):
        raise NoText(BROKEN, "its fonts do not say which letters they draw; run OCR on it first")
    return [None if text is None else _lines(text) for text in texts]


def _text(page: pdfium.PdfPage) -> str | None:
    text = page.get_textpage().get_text_bounded(*_EVERYWHERE).strip()
    is_scan = not text and any(page.get_objects([pdfium_c.FPDF_PAGEOBJ_IMAGE]))
    page.close()
    return None if is_scan else text


def _joined(compounds: set[str], word: re.Match[str]) -> str:
    """Keep the hyphen if it belongs to the word, as far as the word or the document shows."""
    left, right = word.groups()
    is_own = "-" in left + right or right.istitle() or f"{left}-{right}".lower() in compounds
    return left + "-" * is_own


def _lines(text: str) -> list[str]:
    lines = _UNMAPPED.sub("", text).translate(_LIGATURES).splitlines()
    return list(filter(None, map(str.strip, lines)))
