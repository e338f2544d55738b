"""The smallest valid files of each kind, written by hand so that no reader checks itself."""

import io
import tarfile
import zipfile
from xml.sax.saxutils import escape

OFFICE = "http://schemas.openxmlformats.org"
RELATED = f"{OFFICE}/officeDocument/2006/relationships"


def page(*paragraphs, head="", encoding="utf-8"):
    body = "".join(f"<p>{text}</p>" for text in paragraphs)
    return (
        f"<!DOCTYPE html><html><head>{head}<title>Site</title><script>var x = 1;</script></head>"
        '<body><nav><a href="/">Home</a> <a href="/shop">Shop</a></nav>'
        f"<article>{body}</article><footer>Imprint</footer></body></html>"
    ).encode(encoding)


def pdf(*pages, trailer=""):
    """Each page is a list of lines, or None for a picture."""
    objects = ["<</Type/Catalog/Pages 2 0 R>>", None]
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>>>>>"
    for lines in pages:
        drawn = "q 500 0 0 700 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 ID x EI Q"
        if lines is not None:
            drawn = f"BT /F 9 Tf 12 TL 40 760 Td {' '.join(f'({line}) Tj T*' for line in lines)} ET"
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources{font}"
            f"/Contents {len(objects) + 2} 0 R>>",
            f"<</Length {len(drawn)}>>stream\n{drawn}\nendstream",
        ]
    kids = " ".join(f"{3 + 2 * n} 0 R" for n in range(len(pages)))
    objects[1] = f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>"
    text, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{content}\nendobj\n"
    size = len(objects) + 1
    end = f"trailer\n<</Size {size}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n%%EOF\n"
    return f"{text}xref\n0 {size}\n{table}{end}".encode("cp1252")


def locked_pdf():
    lock = f"/Encrypt<</Filter/Standard/V 1/R 2/P -1/O<{'ab' * 32}>/U<{'cd' * 32}>>>/ID[<01><01>]"
    return pdf(["Secret."], trailer=lock)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(members, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            data = content.encode() if isinstance(content, str) else content
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def _relationships(*targets):
    links = "".join(
        f'<Relationship Id="r{n}" Type="{RELATED}/{kind}" Target="{target}"/>'
        for n, (kind, target) in enumerate(targets)
    )
    return f'<Relationships xmlns="{OFFICE}/package/2006/relationships">{links}</Relationships>'


def paragraph(text):
    return f"<w:p><w:r><w:t>{escape(text)}</w:t></w:r></w:p>"


def docx(body):
    space = f'xmlns:w="{OFFICE}/wordprocessingml/2006/main"'
    return zipped(
        {
            "_rels/.rels": _relationships(("officeDocument", "word/document.xml")),
            "word/document.xml": f"<w:document {space}><w:body>{body}</w:body></w:document>",
        }
    )


def epub(chapters, others=()):
    """The chapters are stored in reverse, behind a table of contents."""
    names = [f"part {n}.xhtml" for n in range(len(chapters))]
    kind = 'media-type="application/xhtml+xml"'
    items = "".join(
        f'<item id="c{n}" href="part%20{n}.xhtml" {kind}/>' for n in reversed(range(len(names)))
    )
    spine = "".join(f'<itemref idref="c{n}"/>' for n in range(len(names)))
    wrapped = '<?xml version="1.0"?><html><head><title/></head><body>{}</body></html>'.format
    return zipped(
        {
            "META-INF/container.xml": '<container><rootfile full-path="book/a.opf"/></container>',
            "book/a.opf": '<package xmlns="http://www.idpf.org/2007/opf"><manifest>'
            f'<item id="nav" href="nav.xhtml" properties="nav" {kind}/>{items}</manifest>'
            f'<spine><itemref idref="nav"/>{spine}</spine></package>',
            "book/nav.xhtml": wrapped("<p>Contents</p>"),
            **{f"book/{n}": wrapped(c) for n, c in zip(names[::-1], chapters[::-1], strict=True)},
            **dict(others),
        }
    )


def xlsx(**sheets):
    def cell(place, value):
        if isinstance(value, str):
            return f'<c r="{place}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'
        return f'<c r="{place}"><v>{value}</v></c>'

    def sheet(rows):
        cells = (
            "<row>" + "".join(cell(f"{chr(65 + c)}{n}", v) for c, v in enumerate(row)) + "</row>"
            for n, row in enumerate(rows, 1)
        )
        return f"<worksheet><sheetData>{''.join(cells)}</sheetData></worksheet>"

    names = "".join(f'<sheet name="{name}" r:id="r{n}"/>' for n, name in enumerate(sheets))
    targets = [("worksheet", f"worksheets/{name}.xml") for name in sheets]
    return zipped(
        {
            "_rels/.rels": _relationships(("officeDocument", "xl/workbook.xml")),
            "xl/workbook.xml": f'<workbook xmlns:r="{RELATED}"><sheets>{names}</sheets></workbook>',
            "xl/_rels/workbook.xml.rels": _relationships(*targets),
            **{f"xl/worksheets/{name}.xml": sheet(rows) for name, rows in sheets.items()},
        }
    )


def record(kind, url, content, media="text/html", status="200 OK"):
    """One record of a crawl."""
    if kind == "response":
        content = f"HTTP/1.1 {status}\r\nContent-Type: {media}\r\n\r\n".encode() + content
        media = "application/http; msgtype=response"
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nContent-Type: {media}\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content + b"\r\n\r\n"
