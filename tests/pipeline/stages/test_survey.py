import pytest

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline import formats
from tokenloom.pipeline.extraction import process

BANNER = "Welcome to the Harbour Gazette"


def test_lines_are_counted_across_tasks_and_go_before_dedup(
    prepare, prose, folder_of, texts_of, files_of, monkeypatch
):
    bodies = prose(12)
    files = {f"{n}.txt": f"{BANNER}\n{body}" for n, body in enumerate(bodies)}
    folder = folder_of(files | {"same.txt": bodies[0], "only.txt": BANNER})
    whole = prepare(folder, out="whole", drop_repeated_lines=True)
    monkeypatch.setattr(formats, "PART_BYTES", 1000)
    dataset = prepare(folder, drop_repeated_lines=True, workers=2)
    assert texts_of(dataset) == sorted(bodies)
    summary = dataset.summary()
    assert summary["dropped"] == {"boilerplate": 1, "duplicate": 1}
    assert summary["repairs"] == {"repeated_lines": 13}
    assert files_of(dataset.path, "train") == files_of(whole.path, "train")


def test_lines_are_counted_across_commits(prepare, prose, folder_of, texts_of, capsys):
    def add(number):
        files = {f"{number}.txt": f"{BANNER}\n{bodies[number]}"}
        return prepare(folder_of(files), drop_repeated_lines=True)

    bodies = prose(5)
    for number in range(4):
        dataset = add(number)
    assert texts_of(dataset) == sorted([f"{BANNER}\n{body}" for body in bodies[:2]] + bodies[2:4])
    [census] = dataset.storage.names("lines")
    dataset.verify()
    dataset.storage.write(census, b"damaged")
    with pytest.raises(TokenloomError, match=f"{census} is damaged"):
        dataset.verify()
    dataset.storage.delete(census)
    assert f"{BANNER}\n{bodies[4]}" in texts_of(add(4))
    assert "earlier commits no longer count" in capsys.readouterr().err
    assert not prepare(folder_of({}), overwrite=True).storage.names("lines")


def test_a_document_is_extracted_once(make, prepare, prose, folder_of, texts_of, monkeypatch):
    calls, call, bodies = [], process.call, prose(4, words=60)
    monkeypatch.setattr(process, "call", lambda *given: calls.append(given) or call(*given))
    pages = {f"{n}.html": make.page(BANNER, body) for n, body in enumerate(bodies)}
    files = {"site.zip": make.zipped(pages | {"logo.png": ""}), "scan.pdf": make.pdf(None)}
    dataset = prepare(folder_of(files), drop_repeated_lines=True)
    assert (texts_of(dataset), len(calls)) == (sorted(bodies), 5)
    assert dataset.summary()["repairs"] == {"repeated_lines": 4, "skipped_members": 1}
    assert dataset.summary()["dropped"] == {"scanned": 1}


def test_validation_inputs_are_cleaned_but_not_counted(prepare, prose, texts_of):
    train, held_out = prose(9), prose(9, seed=1)
    val = [{"text": f"{BANNER}\n{body}\nSeen only in this set"} for body in held_out]
    dataset = prepare(
        (), texts=[f"{BANNER}\n{b}" for b in train], val=val, drop_repeated_lines=True
    )
    assert texts_of(dataset, "val") == sorted(f"{body}\nSeen only in this set" for body in held_out)
