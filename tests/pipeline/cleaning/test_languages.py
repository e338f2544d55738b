import textwrap
import time

import pytest

from tokenloom.pipeline.batch import DocumentBatch, Drop
from tokenloom.pipeline.cleaning.languages import keep_languages
from tokenloom.pipeline.formats.source import Notes

pytest.importorskip("py3langid")

PROSE = {
    "de": "Am frühen Morgen fuhr der Zug langsam durch das Tal, und niemand sprach ein Wort.",
    "en": "The library stays open late on Fridays, so that students can finish their work.",
    "es": "Mañana vamos a visitar a mis abuelos, que viven en un pueblo pequeño junto al río.",
    "pt": "Amanhã vamos visitar os meus avós, que moram numa aldeia pequena perto do rio.",
    "cs": "Zítra pojedeme navštívit prarodiče, kteří bydlí v malé vesnici u řeky.",
    "sk": "Zajtra pôjdeme navštíviť starých rodičov, ktorí bývajú v malej dedine pri rieke.",
    "no": "Etter middagen gikk hun en lang tur langs sjøen sammen med noen av vennene sine.",
    "da": "Efter aftensmaden gik hun en lang tur langs søen sammen med nogle af sine venner.",
    "ru": "Завтра мы поедем к бабушке, которая живёт в маленькой деревне у реки.",
    "uk": "Завтра ми поїдемо до бабусі, яка живе в маленькому селі біля річки.",
    "zh": "明天我们要去看望爷爷奶奶，他们住在河边的一个小村子里。",
    "ja": "明日は川のそばの小さな村に住んでいる祖父母に会いに行きます。",
    "th": "พรุ่งนี้เราจะไปเยี่ยมคุณยายที่อาศัยอยู่ในหมู่บ้านเล็กๆ ริมแม่น้ำ",
    "ar": "سنذهب غدا لزيارة جدتي التي تعيش في قرية صغيرة بالقرب من النهر.",
    "hi": "कल हम अपनी दादी से मिलने जाएंगे, जो नदी के पास एक छोटे से गाँव में रहती हैं।",
    "mr": "उद्या आम्ही आजीला भेटायला जाणार आहोत, ती नदीजवळच्या एका लहान गावात राहते.",
}
GERMAN, ENGLISH = PROSE["de"], PROSE["en"]
CODE = [
    f"```text\n{ENGLISH}\n\n{ENGLISH}\n```",
    f"~~~\n{ENGLISH}\n~~~",
    "    while the queue is not empty\n        take the first item and print its name",
    f'def close(door):\n    """Close it.\n\n{ENGLISH}\n    """\n    return door.shut()',
    f"/*\n * {ENGLISH}\n */\nint main(void) {{\n  return 0;\n}}",
    f"# {ENGLISH}\n[server]\nlisten = everywhere\nworkers = 4",
    "$ make install\nNothing has to be done for this target, since it is up to date",
    "sudo apt update\nsudo apt install build-essential\ngit clone the-project\ncd the-project",
    "SELECT name, address\nFROM customers\nWHERE country IS NOT NULL\nORDER BY name",
    "| 2019 | 14.5 | 1,200 |\n| 2020 | 15.1 | 1,350 |\n| 2021 | 16.0 | 1,410 |",
    "https://example.org/how-to-keep-the-library-open\n/usr/share/doc/the/whole/manual.txt",
]


def cleaned(text, *wanted):
    """Return what is left of a text, or None."""
    batch = DocumentBatch()
    batch.add(text, 1)
    keep_languages(batch, wanted, Notes())
    return batch.texts[0] if batch.texts else None


def test_removals_are_counted_only_in_documents_that_are_kept():
    batch, notes = DocumentBatch(), Notes()
    texts = [f"{ENGLISH}\n\n{ENGLISH}", f"{ENGLISH}\n\n{GERMAN}\n\n{PROSE['zh']}", GERMAN]
    for line, text in enumerate(texts, 1):
        batch.add(text, line, f"id{line}")
    keep_languages(batch, ["de"], notes)
    assert (batch.texts, batch.ids) == ([GERMAN, GERMAN], ["id2", "id3"])
    assert batch.drops == [Drop(1, "other_language", "en")]
    assert notes.repairs == {"other_language_paragraphs": 2}


@pytest.mark.parametrize("separator", ["\n", "\n\n", "\r\n", "\r\n\r\n"])
@pytest.mark.parametrize("language", PROSE)
def test_each_language_is_picked_out_of_a_text_in_all_of_them(language, separator):
    assert cleaned(separator.join(PROSE.values()), language) == PROSE[language]


def test_several_languages_can_be_wanted():
    assert cleaned("\n".join(PROSE.values()), "de", "en") == f"{GERMAN}\n{ENGLISH}"


def test_a_hard_wrapped_paragraph_goes_or_stays_whole():
    german, english = (textwrap.fill(f"{text} {text}", 41) for text in (GERMAN, ENGLISH))
    assert cleaned(f"{german}\n\n{english}\nThanks.\n\n{german}\n", "de") == (
        f"{german}\n\n{german}\n"
    )


def test_a_cut_does_not_join_the_paragraphs_around_it():
    assert cleaned(f"{GERMAN}\n{ENGLISH}\n\n  {GERMAN}", "de") == f"{GERMAN}\n\n  {GERMAN}"


def test_a_text_with_nothing_to_remove_is_unchanged():
    text = f"\n \tTitel \r\n\r\n\r\n{GERMAN}  \n\x0c\nThank you!\u2028{GERMAN}\n\n "
    assert cleaned(text, "de") == text


@pytest.mark.parametrize("language", ["de", "zh"])
@pytest.mark.parametrize("code", CODE)
def test_code_is_kept_alone_and_among_prose(code, language):
    assert cleaned(code, language) == code
    own = PROSE[language]
    assert cleaned(f"{own}\n\n{code}\n\n{ENGLISH}", language) == f"{own}\n\n{code}"


def test_code_and_headings_do_not_save_a_foreign_document():
    assert cleaned("\n\n".join(["Overview", ENGLISH, *CODE]), "de") is None


def test_the_underline_of_a_heading_opens_no_fence():
    assert cleaned(f"Usage\n~~~~~\n\n{ENGLISH}\n\nNotes\n~~~~~\n", "de") is None


@pytest.mark.parametrize("text", ["OK", "Thank you very much!", "你好", "12345", "🙂" * 50])
def test_very_short_or_wordless_text_is_kept(text):
    assert cleaned(text, "de") == text


@pytest.mark.parametrize("separator", ["\n", "\n\n", "\n    "])
def test_short_lines_are_judged_together(separator):
    english = separator.join(["Where were you?", "In the garden.", "Why so long?", "I was tired."])
    german = separator.join(["Wo warst du?", "Im Garten.", "Warum so lange?", "Ich war müde."])
    assert cleaned(english, "de") is None
    assert cleaned(f"{german}\n\n{ENGLISH}", "de") == german


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("de", "Mit git commit, git push und git pull request wird der feature branch gemergt."),
        (
            "de",
            "Danach muss man noch `make clean install` mit --enable-shared-libs aufrufen lassen.",
        ),
        ("ru", "Запустите Windows Subsystem for Linux и откройте Visual Studio Code."),
        ("zh", "请先安装 Visual Studio Code 和 Windows Subsystem for Linux，然后重新启动。"),
        ("zh", "這個軟體套件可以讓你在不同的電腦之間同步檔案，而且不需要伺服器。"),
        ("ja", "東京都千代田区立図書館利用案内及び開館時間一覧"),
        ("no", "Det er en god dag, og vi kan se solen over byen fra huset."),
        ("da", "Det er en god dag, og vi kan se solen over byen fra huset."),
        ("hr", "Sutra idemo kod bake koja živi u malom selu pored rijeke."),
        ("bs", "Sutra idemo kod bake koja živi u malom selu pored rijeke."),
        ("id", "Kami akan pergi ke rumah nenek yang tinggal di kampung dekat sungai."),
        ("ms", "Kami akan pergi ke rumah nenek yang tinggal di kampung dekat sungai."),
    ],
)
def test_borrowed_names_and_close_neighbours_cost_a_language_nothing(language, text):
    assert cleaned(text, language) == text
    assert cleaned(f"{text}\n\n{ENGLISH}", language) == text


def test_a_document_in_a_neighbour_does_not_live_on_as_its_ambiguous_sentences():
    text = "\n\n".join([PROSE["da"]] * 8 + ["Det er en god dag, og vi kan se solen over byen."])
    assert cleaned(text, "no") is None


@pytest.mark.parametrize("unit", ["a", " ", "\n", " \n", "a ", "/* ", "`", "<!--\n", "a@", "字"])
def test_hostile_text_takes_linear_time(unit):
    cleaned(GERMAN, "de")
    began = time.process_time()
    cleaned(f"x\n{unit * 100_000}", "de")
    assert time.process_time() - began < 5
