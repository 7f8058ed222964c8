"""Tables read as spreadsheets and programs save them, and a doubtful one is refused."""

import csv
import io
import json
import pickle

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.making import flat, write_files
from tests.helpers.reading import module, read, targets
from wdsmodule import ConfigError

RED, GREEN = (255, 0, 0), (0, 255, 0)
PLAIN = "file_name,caption\nimg/a.png,NA\nimg/b.png,007\n"


@pytest.fixture
def table(tmp_path):
    write_files(tmp_path, {"img/a.png": flat(RED), "img/b.png": flat(GREEN)})
    return lambda content, name="data.csv": write_files(tmp_path, {name: content}) / name


SPELLINGS = {
    "plain": PLAIN,
    **{f"separator {s!r}": PLAIN.replace(",", s) for s in (";", "\t", "|", ", ")},
    **{f"line end {end!r}": PLAIN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",,\n")},
    **{encoding: PLAIN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "no final line end": PLAIN.strip(),
    "declared separator": "sep=;\n" + PLAIN.replace(",", ";"),
    "header case": PLAIN.replace("file_name,caption", " File Name ,CAPTION"),
    "title rows": "My images, May\n\n,\n" + PLAIN,
    "repeated header": PLAIN.replace("img/b", "file_name,caption\nimg/b"),
    "unknown names": PLAIN.replace("file_name,caption", "Bild,Beschreibung"),
    "no header": PLAIN.partition("\n")[2],
    "open_clip": PLAIN.replace("file_name,caption", "filepath,title").replace(",", "\t"),
    "pandas index": ",caption,image\n0,NA,img/a.png\n1,007,img/b.png\n",
    "all quoted": '"file_name","caption"\n"img/a.png","NA"\n"img/b.png","007"\n',
    "backslashes": PLAIN.replace("img/", ".\\img\\"),
    "another machine": PLAIN.replace("img/", "C:\\Users\\me\\img\\"),
    "no suffix": PLAIN.replace(".png", ""),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_csv_reads_the_same(table, spelling):
    assert read(table(SPELLINGS[spelling]), "t2i")[0] == [("NA", RED), ("007", GREEN)]


@settings(max_examples=40)
@given(
    st.lists(st.text(' ,;|\t"\n\\=aé猫0', max_size=8), min_size=2, max_size=2),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_captions_stay_text_exactly(tmp_path_factory, captions, separator, quoting):
    rows = [("file_name", "caption"), *zip(("a.png", "b.png"), captions, strict=True)]
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows(rows)
    files = {"a.png": flat(RED), "b.png": flat(GREEN), "metadata.csv": text.getvalue()}

    assert targets(write_files(tmp_path_factory.mktemp("table"), files), "t2i") == captions


def test_unquoted_tab_separated_text_keeps_its_quotation_marks(table):
    path = table('file\ttext\nimg/a.png\t"Hi" he said\nimg/b.png\t5" nail\n', "data.tsv")

    assert targets(path, "t2i") == ['"Hi" he said', '5" nail']


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_formats_give_labels_captions_and_extras(table, format):
    rows = [
        {"file_name": "img/a.png", "label": "dog", "caption": "", "score": 1.5},
        {"file_name": "img/b.png", "label": "cat", "caption": "1e3", "score": 2.5},
    ]
    lines = {
        "jsonl": map(json.dumps, rows),
        "csv": [",".join(rows[0]), *(",".join(map(str, r.values())) for r in rows)],
    }
    path = table("\n".join(lines.get(format, "")), f"metadata.{format}")
    if format == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    dm = module(None, path.parent, extras=["score"])
    (batch,) = dm.val_dataloader()

    assert (dm.classes, batch["target"].tolist()) == (["cat", "dog"], [1, 0])
    assert [float(score) for score in batch["score"]] == [1.5, 2.5]
    assert targets(path, "t2i") == ["", "1e3"]


def test_images_may_lie_under_another_root(table, tmp_path):
    path = table(PLAIN.replace("img/", ""), "elsewhere/data.csv")
    with pytest.raises(ConfigError, match="Set image_root"):
        read(path, "t2i")

    assert read(path, "t2i", image_root=tmp_path / "img")[0] == [("NA", RED), ("007", GREEN)]


def test_columns_are_chosen_by_key(table):
    path = table("before,after,short,long\nimg/a.png,img/b.png,x,y\n")
    with pytest.raises(ConfigError, match=r"Set image_key to one of \['before', 'after'\]"):
        read(path, "t2i")
    with pytest.raises(ConfigError, match=r"Set target_key to one of.*long"):
        read(path, "t2i", image_key="after")

    assert read(path, "t2i", image_key="After", target_key="long")[0] == [("y", GREEN)]


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        (PLAIN.replace("NA", "a, b"), "data.csv", "line 2: there are more cells"),
        (PLAIN.replace("NA", '"open'), "data.csv", "line 2: the quotation marks"),
        (PLAIN.replace("NA", '"open').replace("007", 'shut"'), "data.csv", "line 2: a quotation mark"),
        ("file,text,Text\nimg/a.png,x,y\n", "data.csv", "two columns named"),
        ("file_name,caption\n", "data.csv", "no rows"),
        ("", "data.csv", "no rows"),
        (b"PK\x03\x04....", "data.xlsx", "Save the sheet as CSV"),
        ('{"file_name": "img/a.png", "text": "x"}\n{"file_name": "img/b', "data.jsonl", "line 2"),
        (b"PAR1 cut", "data.parquet", "damaged Parquet"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_place(table, content, name, words):
    with pytest.raises(ConfigError, match=f"{name}.*{words}"):
        read(table(content, name), "t2i")


def test_a_row_without_its_file_is_a_bad_sample(table):
    found, dm = read(table(PLAIN + "img/gone.png,x\n,y\n"), "t2i")

    assert len(found) == 2
    assert [sample.key for sample in dm.bad_samples] == ["img/gone.png", "row 4"]


def test_an_edited_table_is_read_anew(table):
    assert targets(table(PLAIN), "t2i") == ["NA", "007"]
    assert targets(table(PLAIN.replace("NA", "no")), "t2i") == ["no", "007"]


def test_what_a_worker_holds_does_not_grow_with_the_rows(table):
    def held(rows):
        path = table("file,text\n" + "".join(f"img/a.png,caption {n}\n" for n in range(rows)), f"{rows}.csv")
        return len(pickle.dumps(module(path, target_type="t2i").train_dataloader()))

    assert held(20_000) < held(20) + 200
