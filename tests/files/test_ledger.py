import gzip
import random
import shutil
from pathlib import Path

import pytest

from keystitch.errors import UsageError
from keystitch.files.ledger import FILE, Entry, Ledger, read_ledger
from support.catalogues import asked, change_csv, read_csv, varied
from support.stand_in import serving

STORED = Path(__file__).parents[1] / "stored/ledger-1"


def aligned_by_hand(old, new):
    spare, found = list(enumerate(old)), [None] * len(new)
    for part in (slice(0, 2), slice(0, 1), slice(1, 2)):
        for at, row in enumerate(new):
            match = next((one for one in spare if one[1][part] == row[part]), None) if found[at] is None else None
            if match:
                spare.remove(match)
                found[at] = match[0]
    return ["" if index is None else str(index) for index in found], len(spare)


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_matched_by_id_and_content_then_by_id_then_by_content(seed):
    draw = random.Random(seed)
    keys = [draw.getrandbits(64) for _ in range(6)]
    old, new = ([(draw.choice(keys), draw.choice(keys)) for _ in range(draw.randrange(12))] for _ in range(2))
    ledger = Ledger()
    for index, marks in enumerate(old):
        ledger.append(Entry(str(index), *marks))
    left = ledger.align([row[0] for row in new], [row[1] for row in new])
    assert ([entry.id for entry in ledger], left) == aligned_by_hand(old, new)


def test_a_damaged_ledger_and_a_newer_one_are_refused(tmp_path):
    (tmp_path / FILE).write_bytes((STORED / ".texts.csv.keystitch" / FILE).read_bytes()[:-20])
    with pytest.raises(UsageError, match="is damaged"):
        read_ledger(str(tmp_path))
    (tmp_path / FILE).write_bytes(gzip.compress(b'{"format_version": 2}\n'))
    with pytest.raises(UsageError, match="newer release"):
        read_ledger(str(tmp_path))


@pytest.mark.parametrize(
    ("job", "sheet"),
    [
        (["--recipe", "recipe.yaml", "--out", "filled.csv"], "filled.review.csv"),
        (
            ["--template", "Describe {Body}", "--keywords-column", "Title", "--no-grounded", "--out", "texts.csv"],
            "texts.csv",
        ),
    ],
)
def test_a_stored_ledger_still_knows_its_rows_and_their_reviews(cli, tmp_path, job, sheet):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    change_csv(sheet, {"02": {"review": "rejected"}})
    before = read_csv(sheet)
    with serving(varied, "plain") as server:
        result = cli("generate", "products.csv", "--server", server.url, "--model", "tiny", *job, "--update")
        assert result.status == 0 and asked(server) == ["Sock"], result.err
    assert [row == now for row, now in zip(before, read_csv(sheet), strict=True)] == [True, True, False, True]
