"""Word files, e-books and workbooks, each of which is a zip file of XML."""

import io
import posixpath
import re
from collections.abc import Iterator
from datetime import datetime, time
from typing import Any
from urllib.parse import unquote
from zipfile import BadZipFile, ZipFile

from tokenloom.pipeline.extraction import BROKEN, ENCRYPTED, NO_TEXT, OVER_LIMIT, NoText

_LINK_BACK = re.compile(r'<a href="#(?:foot|end)note-ref-\d+">↑</a>')  # from a note
_MOST_XML_BYTES = 1_000_000_000
_MOST_CELLS = 100_000_000  # calamine fills in the whole rectangle around a sheet's cells
# Office keeps an encrypted file in its older container, in a stream of this name.
_CONTAINER, _ENCRYPTED_STREAM = b"\xd0\xcf\x11\xe0", "EncryptedPackage".encode("utf-16-le")


def word_text(data: bytes) -> str:
    """Return the body with its tables and notes, without headers, comments and deleted text."""
    import mammoth

    from tokenloom.pipeline.extraction.html import whole_text

    _opened(data)
    no_pictures = mammoth.images.img_element(lambda image: {})
    markup = mammoth.convert_to_html(
        io.BytesIO(data), convert_image=no_pictures, include_embedded_style_map=False
    ).value
    if not (text := whole_text(_LINK_BACK.sub("", markup).encode())):
        raise NoText(NO_TEXT, "it has no text")
    return text


def chapters(data: bytes) -> list[str]:
    """Return the text of an EPUB's parts in reading order, without the contents page."""
    from lxml import etree

    from tokenloom.pipeline.extraction.html import whole_text

    def elements(name: str, tag: str) -> Iterator[Any]:
        parser = etree.XMLParser(resolve_entities=False, recover=True)
        return etree.fromstring(book.read(name), parser).iter(f"{{*}}{tag}")

    book = _opened(data)
    package = next(elements("META-INF/container.xml", "rootfile")).get("full-path")
    paths = {
        item.get("id"): posixpath.join(posixpath.dirname(package), unquote(item.get("href")))
        for item in elements(package, "item")
        if "html" in item.get("media-type", "") and "nav" not in item.get("properties", "").split()
    }
    order = (reference.get("idref") for reference in elements(package, "itemref"))
    names = list(dict.fromkeys(posixpath.normpath(paths[id]) for id in order if id in paths))
    if (locks := "META-INF/encryption.xml") in book.namelist():  # it may list only fonts
        locked = {unquote(part.get("URI")) for part in elements(locks, "CipherReference")}
        if locked.intersection(names):
            raise NoText(ENCRYPTED, "it is protected by DRM")
    if missing := sorted(set(names) - set(book.namelist())):
        raise NoText(BROKEN, f"its chapter {missing[0]} is missing")
    found = [text for name in names if (text := whole_text(book.read(name)))]
    if not found:
        raise NoText(NO_TEXT, "it has no text")
    return found


def sheets(data: bytes) -> list[tuple[str, list[list[str]]]]:
    """Return the name and the rows of each visible sheet, from its row 1 on. Every cell is text."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    _opened(data)
    book, found = CalamineWorkbook.from_filelike(io.BytesIO(data)), []
    for about in book.sheets_metadata:
        if about.visible == SheetVisibleEnum.Visible:
            sheet = book.get_sheet_by_name(about.name)
            if (sheet.total_height + 1) * (sheet.total_width + 1) > _MOST_CELLS:
                raise NoText(OVER_LIMIT, f"a sheet spans over {_MOST_CELLS:,} cells")
            rows = sheet.to_python(skip_empty_area=False)
            found.append((about.name, [list(map(_cell, row)) for row in rows]))
    return found


def _cell(value: Any) -> str:
    if isinstance(value, float):  # Excel shows 15 digits
        return f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(value).replace("\r\n", "\n")


def _opened(data: bytes) -> ZipFile:
    if data.startswith(_CONTAINER):
        if _ENCRYPTED_STREAM in data:
            raise NoText(ENCRYPTED, "it needs a password")
        raise NoText(BROKEN, "it is in Office's older format; save it again as .docx or .xlsx")
    try:
        archive = ZipFile(io.BytesIO(data))
    except BadZipFile:
        raise NoText(BROKEN, "it is cut short, damaged or of another format") from None
    if sum(member.file_size for member in archive.infolist()) > _MOST_XML_BYTES:
        raise NoText(OVER_LIMIT, f"it unpacks to over {_MOST_XML_BYTES:,} bytes")
    return archive
