"""Result storage under concurrent writers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from common_lib import records
from common_lib.records import load_records, pack_records, save_record

RESULTS = Path("results")


def make_record(seed, **outcome):
    return dict(script="a.py", env_id="A-v0", seed=seed, command=f"a.py --seed={seed}", code="0", **outcome)


def test_a_failure_never_supersedes_a_finished_run():
    for packs in (False, True):
        save_record(RESULTS, make_record(1, score=5))
        if packs:
            pack_records(RESULTS)
        save_record(RESULTS, make_record(1, error="did not finish"))
        assert load_records(RESULTS) == [make_record(1, score=5)]


def test_packing_keeps_failures_and_leaves_other_files():
    save_record(RESULTS, make_record(1, error="it broke"))
    (RESULTS / "notes.json").write_text("[1]")
    assert pack_records(RESULTS) == 1
    assert [path.name for path in RESULTS.glob("*.json")] == ["notes.json"]
    assert load_records(RESULTS / "runs.jsonl") == [make_record(1, error="it broke")]


def test_a_record_saved_during_packing_survives(monkeypatch):
    write_jsonl = records.write_jsonl

    def save_and_write(*args):
        save_record(RESULTS, make_record(1, error="timeout"))
        write_jsonl(*args)

    save_record(RESULTS, make_record(1, error="did not finish"))
    monkeypatch.setattr(records, "write_jsonl", save_and_write)
    pack_records(RESULTS)
    assert load_records(RESULTS) == [make_record(1, error="timeout")]


def test_concurrent_saving_and_packing_loses_no_run():
    def save_and_pack(seed):
        save_record(RESULTS, make_record(seed, error="did not finish"))
        save_record(RESULTS, make_record(seed, score=seed))
        if seed % 5 == 0:
            pack_records(RESULTS)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save_and_pack, [*range(40)] * 2))
    assert sorted(record["score"] for record in load_records(RESULTS)) == [*range(40)]


@pytest.mark.parametrize("name", ["run.json", "runs.jsonl"])
def test_a_damaged_file_is_named(name):
    Path(name).write_text('{"script": ')
    with pytest.raises(SystemExit, match=f"{name} is not valid JSON"):
        load_records(Path())
