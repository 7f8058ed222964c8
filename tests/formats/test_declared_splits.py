"""The splits that data declares, or that its names give, are followed alike in every container."""

import json
import os
import shutil

import pytest

from tests.helpers.making import CLASSES, key, png, write_files, write_parquet, write_shards, write_tar
from tests.helpers.reading import logs, module, numbers
from wdsmodule import ConfigError

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")


def write_part(root, container, name, first):
    """Three samples, in a file or folder whose name begins with `name`."""
    if container == "tar":
        write_shards(root, [3], first=first, name=name + "-{}.tar")
    elif container == "parquet":
        write_parquet(root, [3], first=first, name=name + "-{}.parquet")
    else:
        write_files(root / name, {f"{CLASSES[n % 3]}/{key(n)}.png": png(n) for n in range(first, first + 3)})


def write_parts(root, container, *names):
    for place, name in enumerate(names):
        write_part(root, container, name, 3 * place)
    return root


def split(path, name, **options):
    argument = "test_dir" if name == "test" else name
    dm = module(**{argument: path}, batch_size=1, **options)
    return sorted(numbers(getattr(dm, f"{name}_dataloader")()))


def card(*configurations):
    return f"---\nlicense: mit\nconfigs: {json.dumps(list(configurations))}\ntags:\n- photos\n---\n# Photos\n"


def configuration(name="default", **patterns):
    return {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in patterns.items()]}


CONTAINERS = ["tar", "parquet", "folder"]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("words", [("train", "dev", "eval"), ("training", "validation", "evaluation")])
def test_split_words_mean_the_same_in_every_container(tmp_path, container, words):
    write_parts(tmp_path, container, *words)

    assert [split(tmp_path, name) for name in ("train", "val", "test")] == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_further_set_to_validate_on_stays_out_of_validation(tmp_path, container):
    assert split(write_parts(tmp_path, container, "train", "val", "val_ood"), "val") == [3, 4, 5]


@pytest.mark.parametrize("container", ["tar", "parquet"])
@pytest.mark.parametrize(("other", "finding"), [("train_extra", "and not ..train_extra"), ("more", "others of none")])
def test_shards_that_may_or_may_not_be_trainings_are_refused_until_patterns_say(tmp_path, container, other, finding):
    write_parts(tmp_path, container, "train", other, "val")
    with pytest.raises(ConfigError, match=f"{finding}.*list of patterns"):
        split(tmp_path, "train")

    assert split([f"{tmp_path}/train-*", f"{tmp_path}/{other}-*"], "train") == list(range(6))


def test_a_tar_for_each_class_may_be_named_like_a_split(tmp_path):
    names = [*"abcdefgh", "bullet_train", "test_tube", "train"]
    for n, name in enumerate(names):
        write_tar(tmp_path / f"{name}.tar", {f"{key(n)}.png": png(n)})

    assert split(tmp_path, "train") == list(range(11))


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_readme_decides_whatever_the_files_are_called(tmp_path, container):
    ending = "/**" if container == "folder" else "-*"
    write_parts(tmp_path, container, "b", "c", "test_time", "d")
    patterns = {"train": [f"b{ending}", f"test_time{ending}"], "test": f"c{ending}", "holdout": f"d{ending}"}
    write_files(tmp_path, {"README.md": card(configuration(**patterns))})

    assert (split(tmp_path, "train"), split(tmp_path, "test")) == ([0, 1, 2, 6, 7, 8], [3, 4, 5])
    with pytest.raises(ConfigError, match=r"\['holdout', 'test', 'train'\] but not 'val'"):
        split(tmp_path, "val")


@pytest.mark.slow
def test_a_readme_is_read_as_the_datasets_library_reads_it(tmp_path):
    import datasets

    root = write_parts(tmp_path / "set/parts", "parquet", "a", "b", "c", "d").parent
    default = {
        **configuration("small", train="[ac]-*", validation=["b-0.parquet"]),
        "data_dir": "parts",
        "default": True,
    }
    write_files(root, {"README.md": card(configuration("large", train="parts/*"), default)})
    theirs = datasets.load_dataset(str(root), cache_dir=str(tmp_path / "theirs"))

    with logs("declares no split for ..d-0.parquet"):
        for ours, name in (("train", "train"), ("val", "validation")):
            assert list(map(key, split(root, ours))) == list(theirs[name]["__key__"])


def test_a_configuration_is_chosen_by_its_folder(tmp_path):
    write_parts(tmp_path / "one", "parquet", "a", "b")
    write_parts(tmp_path / "two", "parquet", "b", "a")
    both = [configuration(name, train=f"{name}/a-*", test=f"{name}/b-*") for name in ("one", "two")]
    write_files(tmp_path, {"README.md": card(*both)})
    with pytest.raises(ConfigError, match=r"several configurations, \['one', 'two'\]"):
        split(tmp_path, "train")

    assert (split(tmp_path / "one", "train"), split(tmp_path / "two", "train")) == ([0, 1, 2], [3, 4, 5])


def test_loose_files_that_a_readme_divides_are_refused_until_each_split_has_its_pattern(tmp_path):
    write_files(tmp_path, {f"{'ab'[n % 2]}_{key(n)}.png": png(n) for n in range(4)})
    write_files(tmp_path, {"README.md": card(configuration(train="a_*.png", test="b_*.png"))})
    with pytest.raises(ConfigError, match=r"declares its splits by patterns.*a_\*.png"):
        split(tmp_path, "train", target_type="none")

    assert split(tmp_path / "a_*.png", "train", target_type="none") == [0, 2]


@pytest.mark.slow
def test_the_readme_of_a_repository_on_the_hub_is_followed(tmp_path, hub):
    root = write_parts(tmp_path / "set/data", "parquet", "a", "b").parent
    write_files(root, {"README.md": card(configuration(train="data/b-*", test="data/a-*"))})
    hub.push(root)

    assert split("hf://datasets/org/name", "train") == [3, 4, 5]


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_any_first_word_of_the_hubs_names_is_a_split(tmp_path, suffix):
    write = write_shards if suffix == "tar" else write_parquet
    for place, name in enumerate(["train", "holdout", "train_extra"]):
        write(tmp_path / "data", [3], first=3 * place, name=name + "-{:05d}-of-00001." + suffix)

    assert split(tmp_path, "train") == [0, 1, 2]


@pytest.mark.slow
def test_the_splits_of_save_to_disk_may_have_any_name(tmp_path):
    import datasets

    write_parts(tmp_path / "parts", "parquet", "train", "holdout")
    files = {name: str(tmp_path / f"parts/{name}-0.parquet") for name in ("train", "holdout")}
    datasets.load_dataset("parquet", data_files=files, cache_dir=str(tmp_path / "theirs")).save_to_disk(
        tmp_path / "set"
    )

    assert (split(tmp_path / "set", "train"), split(tmp_path / "set/holdout", "val")) == ([0, 1, 2], [3, 4, 5])


def wids(**content):
    return {"__kind__": "wids-shard-index-v1", "wids_version": 1, **content}


def listing(*names):
    return [{"url": f"{name}-0.tar", "nsamples": 3} for name in names]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_wids_index_may_have_a_base_and_point_to_others(tmp_path, server, is_remote):
    write_parts(tmp_path / "shards", "tar", "a", "b", "c")
    os.renames(tmp_path / "shards/c-0.tar", tmp_path / "shards/more/c-0.tar")
    datasets = [{"shardlist": listing("b")}, {"source_url": "more/index.json"}]
    write_files(tmp_path, {"index.json": wids(base="shards", shardlist=listing("a"), datasets=datasets)})
    write_files(tmp_path, {"shards/more/index.json": wids(shardlist=listing("c"))})

    assert split(f"{server.url if is_remote else tmp_path}/index.json", "val", num_classes=3) == list(range(9))


def test_the_data_sets_of_a_wids_index_may_be_its_splits(tmp_path):
    write_parts(tmp_path, "tar", "a", "b")
    datasets = [{"name": "test", "shardlist": listing("a")}, {"name": "train", "shardlist": listing("b")}]
    write_files(tmp_path, {"index.json": wids(datasets=datasets)})

    assert (split(tmp_path / "index.json", "train"), split(tmp_path / "index.json", "test")) == ([3, 4, 5], [0, 1, 2])


@pytest.mark.parametrize(
    ("dataset", "finding"),
    [
        ({"source_url": "index.json"}, "point to each other"),
        ({"source_url": "pipe:touch x"}, "lists a command"),
        ({"shardlist": [{"url": "a-0.tar"}]}, "no valid wids index.*nsamples"),
    ],
)
def test_a_wids_index_that_cannot_be_followed_is_refused(tmp_path, dataset, finding):
    write_files(tmp_path, {"index.json": wids(datasets=[dataset])})
    with pytest.raises(ConfigError, match=finding):
        split(tmp_path / "index.json", "train")


def test_one_table_above_the_folders_of_splits_gives_each_its_rows(tmp_path):
    write_parts(tmp_path, "folder", "train", "val")
    rows = [f"{path.relative_to(tmp_path)},{path.parent.name}\n" for path in sorted(tmp_path.rglob("*.png"))]
    write_files(tmp_path, {"metadata.csv": "file_name,label\n" + "".join(rows)})

    assert (split(tmp_path, "train"), split(tmp_path, "val")) == ([0, 1, 2], [3, 4, 5])


@pytest.mark.parametrize("container", ["table", "shards"])
@pytest.mark.parametrize(
    ("column", "values"),
    [("split", ("train", "test")), ("Data Set", ("training", "holdout")), ("is_valid", (False, True))],
)
def test_a_column_of_splits_is_refused_until_the_filter_that_the_error_gives_uses_it(
    tmp_path, container, column, values
):
    rows = [{"file": f"{key(n)}.png", "label": n % 2, column: values[n > 3]} for n in range(6)]
    path = write_shards(tmp_path / "set", [6], lambda n: {"png": png(n), "json": rows[n]})
    if container == "table":
        shutil.rmtree(path)
        path = write_files(path, {"rows.json": rows, **{row["file"]: png(0) for row in rows}}) / "rows.json"
    with pytest.raises(ConfigError, match="nothing chooses by it") as refusal:
        split(path, "train")
    advised = str(refusal.value).partition("train_filter='")[2].partition("'")[0]

    assert split(path, "train", train_filter=advised) == [0, 1, 2, 3]


def test_one_test_row_among_thousands_is_found_unless_another_filter_drops_it(tmp_path):
    rows = "".join(f"{key(0)}.png,{n % 2},{'test' if n == 777 else 'train'},{n}\n" for n in range(3000))
    write_files(tmp_path, {"rows.csv": f"file,label,split,year\n{rows}", f"{key(0)}.png": png(0)})
    with pytest.raises(ConfigError, match="nothing chooses by it"):
        module(tmp_path / "rows.csv", train_filter="year > 5").setup("fit")

    assert len(module(tmp_path / "rows.csv", train_filter="year < 600").train_dataloader()) == 100


@pytest.mark.parametrize("way", ["several tars", "a stream"])
def test_folders_of_splits_in_tars_that_cannot_be_divided_are_refused(tmp_path, server, way):
    members = {
        f"{'train' if n < 60 else 'val'}/{key(n)}.{field}": value
        for n in range(70)
        for field, value in (("png", png(0)), ("cls", 0))
    }
    write_tar(tmp_path / "set/0.tar", members)
    if way == "a stream":
        dm = module(f"{server.url}/set/0.tar", streaming=True, train_size=72, num_classes=2)
    else:
        dm = module(write_tar(tmp_path / "set/1.tar", members).parent)

    with pytest.raises(ConfigError, match=r"in the folders \['train', 'val'\]"):
        list(dm.train_dataloader())
