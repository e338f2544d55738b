import pytest

from tokenloom.pipeline.extraction import NoText
from tokenloom.pipeline.extraction.html import main_text, whole_text

FIRST = "Die Fähre nach Föhr fährt im Winter nur zweimal am Tag, und bei Sturm gar nicht. " * 2
SECOND = "Wer übersetzen will, ruft am besten vorher in der Geschäftsstelle am Hafen an. " * 2
BOTH = f"{FIRST.strip()}\n\n{SECOND.strip()}"


@pytest.mark.parametrize(
    ("encoding", "declared"),
    [
        ("utf-8", "utf-8"),
        ("utf-8-sig", "utf-8"),
        ("utf-8", "iso-8859-1"),
        ("cp1252", "iso-8859-1"),
        ("cp1252", "utf-8"),
        ("utf-16", "utf-8"),
    ],
)
def test_a_page_gives_its_main_text_however_it_was_saved(make, encoding, declared):
    page = make.page(FIRST, SECOND, head=f'<meta charset="{declared}">', encoding=encoding)
    assert main_text(page, None) == BOTH


def test_a_short_page_loses_its_navigation_too(make):
    assert main_text(make.page("Closed on Mondays."), None) == "Closed on Mondays."


def test_a_fragment_is_read():
    assert main_text(f"<p>{FIRST}</p>".encode(), None) == FIRST.strip()


def test_paragraphs_that_are_divs_keep_the_words_around_their_inline_elements():
    page = f"<html><body><div>Run <code>ls</code> first. {FIRST}</div><div>{SECOND}</div></body>"
    assert main_text(page.encode(), None) == f"Run ls first. {BOTH}"


def test_a_docbook_page_keeps_its_headings_and_boxes_and_loses_its_banner():
    title = '<div class="titlepage"><h2>{}</h2></div>'.format
    page = (
        '<html><body><div id="top"><a href="/get">Buy the book</a></div><div class="section">'
        f'{title("Ferries")}<div class="para">{FIRST}</div><div class="sidebar">{title("Tip")}'
        f'<div class="para">{SECOND}</div></div></div><ul class="docnav"><li>Next</li></ul></body>'
    )
    assert main_text(page.encode(), None) == f"Ferries\n\n{BOTH}".replace(".\n\n", ".\n\nTip\n\n")


def test_a_listing_keeps_its_indentation(make):
    listing = "<pre>if <b>late</b>:\n    wait(<span>5</span>)</pre>"
    page = make.page(FIRST, SECOND).replace(b"</article>", f"{listing}</article>".encode())
    assert main_text(page, None) == f"{BOTH}\n\nif late:\n    wait(5)"


def test_markup_is_laid_out_as_a_browser_would():
    markup = (
        "<h1>One</h1><p>a <i>b</i>c\n d<br>e&amp;f&nbsp;g</p><ul><li>x</li><li>y</li></ul><table>"
        "<tr><td><p>1</p></td><td>2</td></tr><tr><td>3</td><td>4</td></tr></table>"
        "<p><ruby>漢<rt>かん</rt></ruby>字<script>no()</script></p>"
    )
    expected = "One\n\na bc d\ne&f\xa0g\n\nx\ny\n\n1 | 2\n3 | 4\n\n漢字"
    assert whole_text(markup.encode()) == expected


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "no_text"),
        (b"<html><script>x()</script>", "no_text"),
        (bytes(range(256)) * 9, "broken"),
    ],
    ids=["empty", "script", "binary"],
)
def test_a_page_without_text_says_why(data, reason):
    with pytest.raises(NoText) as caught:
        main_text(data, None)
    assert caught.value.args[0] == reason


def test_a_page_of_several_articles_or_of_comments_gives_them_all(prose):
    posts = prose(6, words=80)
    for tag in ("<article>{}</article>", '<div class="comment">{}</div>'):
        body = "".join(tag.format(f"<p>{post}</p>") for post in posts)
        text = main_text(f"<html><body><h1>Thread</h1>{body}</body></html>".encode(), None)
        assert [post in text for post in posts] == [True] * 6


def test_one_bad_byte_costs_one_character(make):
    page = make.page(FIRST, SECOND).replace(b"Sturm", b"St\xffrm")
    assert main_text(page, None) == BOTH.replace("Sturm", "St\ufffdrm")


def test_powers_and_empty_cells_keep_their_meaning():
    row = "<table><tr><td>a</td><td></td><td>10<sup>6</sup></td></tr></table>"
    assert whole_text(row.encode()) == "a | | 10^6"


@pytest.mark.parametrize("wrapper", ["{}", "<div>{}</div>", "{}<footer><p>Imprint</p></footer>"])
@pytest.mark.parametrize("paragraphs", [["Closed on Mondays."], [FIRST.strip(), SECOND.strip()]])
def test_a_plain_page_keeps_its_heading(wrapper, paragraphs):
    body = wrapper.format("<h1>Ferries</h1>" + "".join(f"<p>{one}</p>" for one in paragraphs))
    page = f'<html><body><nav><a href="/">Home</a></nav>{body}</body></html>'
    assert main_text(page.encode(), None) == "\n\n".join(["Ferries", *paragraphs])
