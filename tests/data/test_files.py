import gzip
import json

import datasets
import pytest

from card_hf import InputError
from card_hf.data.files import EVALUATION_SPLITS, load_rows
from card_hf.data.options import DatasetPart

ROWS = [{"chosen": "NA", "rejected": "007"}, {"chosen": 'a "b",\nc é', "rejected": "1.50"}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "a.jsonl.gz", "a.csv.gz", "a[1].jsonl"])
def test_every_file_type_gives_the_same_text(tmp_path, name):
    path, table = tmp_path / name, datasets.Dataset.from_list(ROWS).to_pandas()
    if ".jsonl" in name:
        data = "\n".join(map(json.dumps, ROWS)).encode()
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    elif ".json" in name:
        path.write_text(json.dumps(ROWS, indent=2))
    elif ".csv" in name:
        table.to_csv(path, index=False)
    else:
        table.to_parquet(path)
    assert list(load_rows(path)) == ROWS


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffchosen,rejected\r\nNA,007\r\n"a ""b"",\r\nc é",1.50\r\n',
        '\n;\n Chosen ;REJECTED\nNA;007\n\n;\n"a ""b"",\nc é";1.50',
        'chosen\trejected\nNA\t007\t\n"a ""b"",\nc é"\t1.50\n',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert list(load_rows(tmp_path / "a.csv")) == ROWS


def test_rows_before_a_fault_are_handed_out_before_it_is_read(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"response": "a"}\nbroken')
    assert next(iter(load_rows(tmp_path / "a.jsonl"))) == {"response": "a"}


def test_text_that_looks_like_a_date_stays_text(jsonl):
    rows = [{"response": "2020-01-01"}, {"response": "1969-07-20"}]
    assert list(load_rows(jsonl(rows))) == rows


def test_a_changed_file_is_read_anew(jsonl):
    assert len(list(load_rows(jsonl(ROWS)))) == 2
    assert len(list(load_rows(jsonl(ROWS * 2)))) == 4


def test_saved_folders_give_the_split_that_suits_the_job(tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert list(load_rows(tmp_path)) == ROWS
    assert list(load_rows(tmp_path, EVALUATION_SPLITS)) == ROWS[:1]
    assert list(load_rows(tmp_path / "test")) == ROWS[:1]


def test_class_labels_become_their_names():
    features = datasets.Features({"topic": datasets.ClassLabel(names=["a", "b", "c"])})
    assert list(load_rows(datasets.Dataset.from_dict({"topic": [2, 0]}, features))) == [{"topic": "c"}, {"topic": "a"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "no such file"),
        ("a.jsonl", "", "no rows"),
        ("a.json", "[]", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", "chosen,rejected\n", "no rows"),
        ("a.jsonl", '{"chosen": "a"}\n{"chosen": ', "line 2 is not one JSON object"),
        ("a.xlsx", "x", "must end in"),
        ("a.csv", "chosen,rejected\na,b\nc,d,e\n", "row 2: it has 3 cells"),
        ("a.csv", "chosen,rejected\na\n", "row 1: it has 1 cells"),
        ("a.csv", 'chosen,rejected\na,"b\nc,d\n', "line 2 opens a quotation mark"),
        ("a.csv", "chosen,chosen\na,b\n", "'chosen' twice"),
        ("a.csv", "chosen,rejected\né,b\n", "not UTF-8"),
        ("a.csv.gz", "chosen,rejected\n", "gzip"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content, encoding="latin-1")
    with pytest.raises(InputError, match=message):
        list(load_rows(tmp_path / name))


@pytest.mark.parametrize("hint", ["sep=;\r\n", '"sep=;"\n', "\ufeffSEP=;;\n\n"])
def test_a_sep_line_names_the_delimiter(tmp_path, hint):
    (tmp_path / "a.csv").write_bytes(f"{hint}chosen;rejected;a,b,c,d\nx;y;z\n".encode())
    assert list(load_rows(tmp_path / "a.csv")) == [{"chosen": "x", "rejected": "y", "a,b,c,d": "z"}]


@pytest.mark.parametrize("title", ["Our pairs", "Our pairs,", "Our pairs, March\nBy the team\n", "# Our pairs;"])
def test_a_title_above_the_header_is_named(tmp_path, title):
    (tmp_path / "a.csv").write_text(f"\n{title}\nchosen,rejected\na,b\n")
    with pytest.raises(InputError, match=rf"line 2, .*Our pairs.*the header is in line {3 + title.count(chr(10))}"):
        load_rows(tmp_path / "a.csv")


@pytest.mark.parametrize("depth", [200, 2000])
def test_deep_nesting_is_refused(tmp_path, depth):
    (tmp_path / "a.jsonl").write_text(f'{{"response": "a", "meta": {"[" * depth}{"]" * depth}}}')
    with pytest.raises(InputError, match="nested more than 100 levels"):
        load_rows(tmp_path / "a.jsonl")


def test_a_config_and_a_split_can_be_chosen(tmp_path):
    configs = "".join(
        f"- config_name: {name}\n  data_files:\n  - split: train\n    path: {name}1.jsonl\n"
        f"  - split: extra\n    path: {name}2.jsonl\n"
        for name in "ab"
    )
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    for name in ("a1", "a2", "b1", "b2"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"response": name}))
    assert list(load_rows(tmp_path, part=DatasetPart("b"))) == [{"response": "b1"}]
    assert list(load_rows(tmp_path, part=DatasetPart("a", "extra"))) == [{"response": "a2"}]
    with pytest.raises(InputError, match="dataset_config"):
        load_rows(tmp_path)
    with pytest.raises(InputError, match="no split to choose"):
        load_rows(tmp_path / "a1.jsonl", part=DatasetPart(split="test"))


def test_a_folder_of_numbered_files_is_read_in_their_order_and_one_with_splits_by_its_split(tmp_path):
    for name in ("10", "9"):
        (tmp_path / f"{name}.jsonl").write_text(f'{{"response": "00{name}"}}')
    (tmp_path / "info.json").write_text("{}")
    assert [row["response"] for row in load_rows(tmp_path)] == ["009", "0010"]
    (tmp_path / "train.jsonl").write_text('{"response": "Rest."}')
    assert [row["response"] for row in load_rows(tmp_path)] == ["Rest."]
