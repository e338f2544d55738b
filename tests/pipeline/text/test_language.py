import pytest

from tokenloom import TokenloomError
from tokenloom.pipeline.text.language import bytes_by_language, checked_codes

pytest.importorskip("py3langid")

GERMAN = "Am frühen Morgen fuhr der Zug langsam durch das Tal, und niemand sprach ein Wort.\n\n"
ENGLISH = "The library stays open late on Fridays, so that students can finish their work.\n\n"


def test_codes_are_taken_as_people_type_them():
    typed = ["pt_BR", "DE", "de-DE", " zh-Hans-CN", "nb", "en_US.UTF-8"]
    assert checked_codes(typed) == ("de", "en", "no", "pt", "zh")
    assert checked_codes([]) == ()


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("german", "Use --language de."),
        ("deu", "Use --language de."),
        ("jp", "Use --language ja."),
        ("de,en", "Use --language de --language en."),
        ("de-DE,en-US", "once for each"),
        ("klingon", " de dz el en "),
        ("zxx", " de dz el en "),
        ("", " de dz el en "),
    ],
)
def test_a_wrong_code_is_refused_with_the_right_one(typed, advice):
    with pytest.raises(TokenloomError) as refusal:
        checked_codes([typed])
    assert refusal.value.option == "language"
    assert advice in refusal.value.advice


def test_every_byte_is_counted_once():
    code = "```\nprint('the work is done')\n```\n"
    assert bytes_by_language(GERMAN * 3 + "Ja.\n\n" + ENGLISH + code) == {
        "de": 3 * len(GERMAN.encode()),
        "en": len(ENGLISH),
        "": len("Ja.\n\n" + code),
    }
    assert bytes_by_language("") == {}
    assert bytes_by_language(" \n\ud800") == {"": 5}


def test_a_paragraph_that_fits_a_neighbour_counts_for_the_language_of_its_text():
    norwegian = (
        "Vi skal reise til fjellet i helgen, men det er ikke sikkert at været blir bra nok.\n\n"
        "Etter middagen gikk hun en lang tur langs sjøen sammen med noen av vennene sine.\n\n"
    )
    danish_too = "Det er en god dag, og vi kan se solen over byen fra huset.\n"
    assert set(bytes_by_language(norwegian + danish_too)) == {"no"}


def test_short_lines_have_a_language_only_together():
    lines = ["Wo warst du?", "Im Garten.", "Und warum so lange?", "Ich habe nachgedacht."]
    assert set(bytes_by_language(lines[0])) == {""}
    assert set(bytes_by_language("\n".join(lines))) == {"de"}
