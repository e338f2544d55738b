"""The main text of a web page, by trafilatura, and all the text of any markup."""

import re
from typing import Any

import chardet
import trafilatura
from lxml import etree
from lxml.html import HtmlElement

from tokenloom.pipeline.extraction import BROKEN, NO_TEXT, NoText

# Both HTML's names and those of trafilatura's output are here.
_LINES = {"br", "lb", "li", "item", "tr", "row", "dt", "dd"}
_CELLS = {"td", "th", "cell"}
_BLOCKS = {
    *("p", "div", "head", "h1", "h2", "h3", "h4", "h5", "h6", "hr", "blockquote", "quote"),
    *("ul", "ol", "dl", "list", "table", "caption", "figure", "figcaption", "address"),
    *("article", "section", "main", "aside", "header", "footer", "nav", "form", "pre"),
}
_GAPS = ("", " ", " | ", "\n", "\n\n")
_WORD, _CELL, _LINE, _PARAGRAPH = range(1, len(_GAPS))
_SILENT = ("head", "script", "style", "svg", "rt", "rp")  # the last two gloss Japanese kanji
_STYLES = ("b", "i", "u", "em", "strong", "code", "kbd", "samp", "tt", "var")
_LEAST_SHARE, _SHORT = 0.3, 250  # of a page's paragraphs; characters
_SPACE = re.compile(r"[ \t\n\r\f]+")  # not \s, which would take no-break spaces too
_BINARY = re.compile("[\0-\x08\x0e-\x1a]")
# XHTML may close these at once. To an HTML parser they would stay open, and hide the whole page.
_CLOSED_AT_ONCE = re.compile(r"<(?:title|script|style)\b[^<>]*/>")
_POWER = re.compile(r"<sup>(?<=\d<sup>)([-−]?\d+)</sup>")
_NAVIGATION = etree.XPath(
    "(//nav | //*[@role='navigation' or @role='banner' or @class='footer' or @id='footer'])"
    "[not(.//article or .//main)]"
)
_MAIN = etree.XPath("//main | //*[@role='main']")
# This holds a heading and paragraphs, and nothing on its page marks the main text.
_PLAIN_HOLDERS = etree.XPath(
    "/html[not(.//article or .//main or .//@role='main')]"
    "//*[self::body or self::div[not(@class or @id)]][h1 or h2][p]"
)
_DOCBOOK_PARTS = etree.XPath("/html/body/div[div/@class='titlepage']")


def main_text(data: bytes, encoding: str | None) -> str:
    """Return a page's text without its navigation, with a blank line between paragraphs."""
    page = _parse(data, encoding)
    _simplify(page)
    # The fallback extractors take half as long again, and score no better on articles. They are
    # for a page of several articles, or for a thread, which is all comments.
    text, prose = _extracted(page, fast=True), sum(map(_own_text, page.iter("p")))
    if len(text) < _LEAST_SHARE * prose:
        text = max(text, _extracted(page, comments=len(text) < _SHORT), key=len)
    if not text:
        raise NoText(NO_TEXT, "the page has no main text, or a script writes it")
    return text


def _extracted(page: HtmlElement, fast: bool = False, comments: bool = False) -> str:
    options = {"fast": fast, "include_comments": comments, "output_format": "txt"}
    found: Any = trafilatura.bare_extraction(page, **options)  # type: ignore[arg-type]
    parts = (found.body, found.commentsbody) if found else ()
    return "\n\n".join(filter(None, (_laid_out(part, "code") for part in parts)))


def whole_text(data: bytes) -> str:
    """Return all the text of some markup, such as a book's chapter."""
    page = _parse(data, None)
    etree.strip_elements(page, *_SILENT, with_tail=False)
    return _laid_out(page, "pre")


def decoded(data: bytes, encoding: str | None) -> str:
    """Text that is mostly UTF-8 is UTF-8. Otherwise chardet heeds a page's <meta charset>."""
    text = data.decode("utf-8-sig", "replace")
    invalid = text.count("\ufffd") - data.count(b"\xef\xbf\xbd")
    beyond_ascii = invalid and len(text) - len(text.encode("ascii", "ignore"))
    if b"\0" not in data[:4] and 2 * invalid <= beyond_ascii:
        return text
    if encoding in (None, "utf-8", "ascii", "iso8859-1"):  # servers say these of anything
        encoding = chardet.detect(data, prefer_superset=True)["encoding"]
    return data.decode(encoding or "utf-8", "replace")


def _parse(data: bytes, encoding: str | None) -> HtmlElement:
    markup = decoded(data, encoding)
    if len(_BINARY.findall(markup, 0, 4096)) > 40:
        raise NoText(BROKEN, "it is not a web page")
    markup = _POWER.sub(r"^\1", _CLOSED_AT_ONCE.sub("", markup))
    if (page := trafilatura.load_html(markup)) is None:  # it is a fragment
        page = trafilatura.load_html(f"<html><body>{markup}</body></html>")
    return page


def _simplify(page: HtmlElement) -> None:
    """Put a page into the form that trafilatura expects of an article.

    Left as it is, a manual whose paragraphs are <div>s loses the words before each inline element.
    The smaller tree is also quicker to search.
    """
    for listing in page.iter("pre"):
        for br in listing.iter("br"):
            br.tail = "\n" + (br.tail or "")
        etree.strip_tags(listing, "*")
    for anchor in page.xpath("//a[not(@href)]"):
        anchor.tag = "b"
    etree.strip_tags(page, *_STYLES)
    for listing in list(page.iter("pre")):  # trafilatura keeps the spacing only of <pre><code>
        etree.SubElement(listing, "code").text, listing.text = listing.text, None
    for menu in _NAVIGATION(page):  # of a short page, trafilatura would keep these too
        menu.clear(keep_tail=True)
    if parts := _DOCBOOK_PARTS(page):
        _as_article(parts)
    main = next(iter(_MAIN(page)), page)
    divs = [div for div in main.iter("div") if _own_text(div) and not _holds_blocks(div)]
    if sum(map(_own_text, divs)) > sum(map(_own_text, main.iter("p"))):
        for div in divs:
            div.tag = "p"
    _mark_plain_article(page)


def _mark_plain_article(page: HtmlElement) -> None:
    """Make an article of what holds most of a plain page's paragraphs, and a heading.

    Where trafilatura finds no article, it gathers the paragraphs and leaves the headings out.
    """
    for holder in _PLAIN_HOLDERS(page):
        if 2 * sum(map(_own_text, holder.findall("p"))) > sum(map(_own_text, page.iter("p"))):
            article = holder.makeelement("article", {})
            article.text, holder.text = holder.text, None
            article.extend(list(holder))
            holder.append(article)


def _as_article(parts: list[HtmlElement]) -> None:
    """Keep only these parts of a DocBook page, and all of them.

    Their classes and ids, such as "sidebar" or "sect.follow-news", would be taken for a site's.
    """
    body = parts[0].getparent()
    body.clear()
    article = etree.SubElement(body, "article")
    article.extend(parts)
    etree.strip_attributes(article, "class", "id")


def _own_text(element: HtmlElement) -> int:
    """Count the characters that stand directly in an element, and so in no link."""
    pieces = [element.text, *(child.tail for child in element)]
    return sum(len(piece.strip()) for piece in pieces if piece)


def _holds_blocks(element: HtmlElement) -> bool:
    return next(element.iterdescendants(*_BLOCKS), None) is not None


def _laid_out(root: HtmlElement, verbatim: str) -> str:
    """Lay out an element's text as a browser would. Only `verbatim` elements keep their spacing.

    A list's item and a table's row take a line each, and a bar stands between cells.
    """
    pieces: list[str] = []
    gap = cells = 0  # the widest gap since the last word, and how many cells are open
    walk = etree.iterwalk(root, events=("start", "end"))
    for event, element in walk:
        tag, starts = element.tag, event == "start"
        cells += (tag in _CELLS) * (1 if starts else -1)
        if tag == verbatim or tag in _BLOCKS:
            gap = max(gap, _WORD if cells and tag != verbatim else _PARAGRAPH)
        elif tag in _LINES or tag in _CELLS:
            gap = max(gap, _LINE if tag in _LINES else _CELL)
        if starts and tag in _CELLS and gap == _CELL and not "".join(element.itertext()).strip():
            pieces.append(" |")  # or the next cell would seem to be in this column
        if starts and tag == verbatim:
            walk.skip_subtree()
            words = spaced = "".join(element.itertext()).rstrip().lstrip("\n")
        else:
            spaced = _SPACE.sub(" ", (element.text if starts else element.tail) or "")
            words = spaced.strip(" ")
        gap = max(gap, _WORD * spaced.startswith(" "))
        if words and not words.isspace():
            pieces += [_GAPS[gap] if pieces else "", words]
            gap = _WORD * spaced.endswith(" ")
    return "".join(pieces)
