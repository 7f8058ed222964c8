"""What filters and buckets need of remote shards comes from their tables, or from one pass that is never repeated."""

import io
import os
import shutil

import pyarrow.parquet
import pytest
import yaml
from PIL import Image

import wdsmodule
from tests.helpers.commands import as_tasks
from tests.helpers.killing import is_killed_at
from tests.helpers.making import key
from tests.helpers.reading import logs
from tests.helpers.scraped import (
    SHAPES,
    about,
    captioned,
    checked_steps,
    gb_of,
    numbers_in,
    score_of,
    scraped,
    shape_of,
    write_rows,
    write_scraped,
)
from wdsmodule import AspectBucketsRecipe, ConfigError, Join, ShardError

SHARDS, SIZE = 16, 40
FIRST_SHARD = {"set/00000.tar"}  # which setup reads to find the columns


@pytest.fixture
def filtered(tmp_path, server):
    """Returns a function that makes a DataModule whose cache holds less than half of the set."""

    def make(least=3, **options):
        arguments = {"train_filter": f"score >= {least}", "cache_gb": gb_of(7, tmp_path / "set"), **options}
        return captioned(f"{server.url}/set/", **arguments)

    return make


def fetched(server):
    shards = {name for name in +server.fetches if name.endswith(".tar")}
    server.fetches.clear()
    return shards


def assert_is_a_right_epoch(loader, least=3):
    steps = checked_steps([loader])
    found, wanted = numbers_in(steps), {n for n in range(SHARDS * SIZE) if score_of(n) >= least}

    assert len(set(found)) == len(found) > 0.8 * len(wanted)
    assert set(found) <= wanted
    assert all(shape_of(n) == shape for shape, step in steps for n in step)
    return steps


def config_of(path, train_dir, **options):
    recipe = {"name": "aspect_buckets", "buckets": [list(shape) for shape in SHAPES]}
    data = {"train_dir": str(train_dir), "target_type": "t2i", "recipe": recipe, "train_filter": "score >= 3"}
    path.write_text(yaml.safe_dump({"data": data | options}))
    return path


def test_tables_beside_the_shards_spare_their_download(tmp_path, server, filtered):
    write_scraped(tmp_path / "set", [SIZE] * SHARDS)
    loader = filtered().train_dataloader()

    assert len(loader) > 0
    assert fetched(server) == FIRST_SHARD
    assert_is_a_right_epoch(loader)


def test_tables_and_shards_give_the_same_batches(tmp_path, server, filtered):
    root = write_scraped(tmp_path / "set", [SIZE] * SHARDS)
    with_tables = checked_steps([filtered().train_dataloader()])
    for table in root.glob("*.parquet"):
        table.unlink()

    assert checked_steps([filtered(cache_dir=tmp_path / "other cache").train_dataloader()]) == with_tables


@pytest.mark.parametrize("fault", ["missing", "short", "damaged"])
def test_a_table_that_cannot_serve_gives_way_to_its_shard(tmp_path, server, filtered, fault):
    table = write_scraped(tmp_path / "set", [SIZE] * SHARDS) / "00005.parquet"
    table.unlink()
    if fault == "short":
        write_rows(table, [about(n) for n in range(5 * SIZE, 6 * SIZE - 1)])
    elif fault == "damaged":
        table.write_bytes(b"PAR1 and no more")
    loader = filtered().train_dataloader()

    assert len(loader) > 0
    assert fetched(server) == FIRST_SHARD | {"set/00005.tar"}
    assert_is_a_right_epoch(loader)


def test_tables_that_the_first_shard_contradicts_are_not_used(tmp_path, filtered):
    root = write_scraped(tmp_path / "set", [SIZE] * SHARDS)
    for shard in range(SHARDS):
        write_rows(root / f"{shard:05d}.parquet", [about(shard * SIZE + n) for n in reversed(range(SIZE))])

    assert_is_a_right_epoch(filtered().train_dataloader())


@pytest.mark.parametrize("change", [{"score": 9}, {"height": 100, "width": 10}])
def test_a_wrong_table_stops_the_run_before_its_samples_and_a_recount_mends_that(tmp_path, server, filtered, change):
    root = write_scraped(tmp_path / "set", [SIZE] * SHARDS)
    write_rows(root / "00009.parquet", [about(n) | change for n in range(9 * SIZE, 10 * SIZE)])
    with pytest.raises(ShardError, match=r"00009.tar has other .* than its table.*--recount"):
        for batch in filtered().train_dataloader():
            assert not set(numbers_in(checked_steps([[batch]]))) & set(range(9 * SIZE, 10 * SIZE))

    wdsmodule.index(config_of(tmp_path / "job.yaml", f"{server.url}/set/"), out=tmp_path / "index", recount=True)
    os.environ["WDSMODULE_INDEX_DIR"] = str(tmp_path / "index")

    assert_is_a_right_epoch(filtered().train_dataloader())


def test_one_pass_within_the_cache_serves_other_thresholds_and_buckets(tmp_path, server, filtered, cache):
    root = write_scraped(tmp_path / "set", [SIZE] * SHARDS, tables=False)
    with logs("GiB are read once"):
        assert len(filtered(recipe="adm").train_dataloader()) == 448 // 6
    assert server.fetches == {f"set/{shard:05d}.tar": 1 for shard in range(SHARDS)}
    assert 0 < sum(path.stat().st_size for path in (cache / "bounded").iterdir()) <= gb_of(7, root) * 2**30

    server.fetches.clear()
    others = [filtered(6), filtered(recipe=AspectBucketsRecipe(buckets=SHAPES[1:]))]
    assert all(len(dm.train_dataloader()) for dm in others)
    assert not fetched(server)
    assert_is_a_right_epoch(others[0].train_dataloader(), 6)


def test_a_killed_pass_goes_on(tmp_path, server, filtered, cache):
    write_scraped(tmp_path / "set", [SIZE] * SHARDS, tables=False)

    assert is_killed_at(300, cache, lambda: len(filtered().train_dataloader()))
    before = fetched(server)
    loader = filtered().train_dataloader()
    assert len(loader) > 0
    assert 6 <= len(before) < SHARDS
    assert len(fetched(server) & before) <= 4  # those that were under way
    assert_is_a_right_epoch(loader)


@pytest.mark.parametrize(("limit", "tables"), [("_MOST_BYTES_AT_START", False), ("_MOST_TABLES_AT_START", True)])
def test_a_large_pass_is_left_to_the_command_whose_tasks_share_it(
    tmp_path, server, filtered, monkeypatch, limit, tables
):
    def take_own_cache(task):
        os.environ["WDSMODULE_CACHE_DIR"] = str(tmp_path / f"cache of node {task}")
        return ()

    root = write_scraped(tmp_path / "set", [SIZE] * SHARDS, tables=tables)
    monkeypatch.setattr(f"wdsmodule.dataset.surveys.{limit}", 5)
    with pytest.raises(ConfigError, match=r"wdsmodule index CONFIG --out DIR.*WDSMODULE_INDEX_DIR=DIR"):
        filtered().train_dataloader()
    assert fetched(server) == FIRST_SHARD

    config = config_of(tmp_path / "job.yaml", f"{server.url}/set/", cache_gb=gb_of(7, root))
    assert as_tasks(3, "index", config, "--out", tmp_path / "index", own_words=take_own_cache) == [0] * 3
    assert {server.fetches[f"set/{shard:05d}.tar"] for shard in range(1, SHARDS)} == {0 if tables else 1}

    server.fetches.clear()
    os.environ["WDSMODULE_INDEX_DIR"] = str(tmp_path / "index")
    loaders = {least: filtered(least, cache_dir=tmp_path / "new node").train_dataloader() for least in (3, 5)}
    assert all(map(len, loaders.values()))
    assert fetched(server) == FIRST_SHARD
    for least, loader in loaders.items():
        assert_is_a_right_epoch(loader, least)


def test_shards_without_counts_are_counted_and_surveyed_in_the_same_pass(tmp_path, server, filtered):
    root = write_scraped(tmp_path / "set", [SIZE] * SHARDS, tables=False, counts=False)
    config = config_of(tmp_path / "job.yaml", f"{server.url}/set/", cache_gb=gb_of(7, root))
    report = wdsmodule.index(config, out=tmp_path / "index", cache_dir=tmp_path / "cache of the command")

    assert report["samples"] == {"train": 448}
    assert {server.fetches[f"set/{shard:05d}.tar"] for shard in range(1, SHARDS)} == {1}

    server.fetches.clear()
    os.environ["WDSMODULE_INDEX_DIR"] = f"{server.url}/index"
    loader = filtered().train_dataloader()
    assert len(loader) > 0
    assert fetched(server) == FIRST_SHARD
    assert_is_a_right_epoch(loader)


def test_an_index_beside_the_shards_is_published_with_them(tmp_path, server, filtered, monkeypatch):
    local = write_scraped(tmp_path / "local", [SIZE] * SHARDS, tables=False, counts=False)
    before = checked_steps([captioned(local, train_filter="score >= 3").train_dataloader()])
    wdsmodule.index(config_of(tmp_path / "job.yaml", local), beside=True, cache_dir=tmp_path / "cache of the command")
    shutil.copytree(local, tmp_path / "set")
    monkeypatch.setattr("wdsmodule.dataset.surveys._MOST_BYTES_AT_START", 0)

    loader = filtered().train_dataloader()
    assert len(loader) > 0
    assert fetched(server) == FIRST_SHARD
    assert_is_a_right_epoch(loader)
    assert checked_steps([captioned(local, train_filter="score >= 3").train_dataloader()]) == before


def test_an_index_cannot_be_written_beside_remote_shards(tmp_path, server):
    write_scraped(tmp_path / "set", [SIZE] * 2)

    with pytest.raises(ConfigError, match="Give --out instead"):
        wdsmodule.index(config_of(tmp_path / "job.yaml", f"{server.url}/set/"), beside=True)


def test_a_replaced_shard_is_surveyed_anew_and_alone(tmp_path, server, filtered):
    root = write_scraped(tmp_path / "set", [SIZE] * SHARDS, tables=False)
    assert len(filtered().train_dataloader()) > 0
    other = write_scraped(tmp_path / "other", [SIZE], first=1003, tables=False)
    shutil.copy(other / "00000.tar", root / "00007.tar")
    server.fetches.clear()
    loader = filtered().train_dataloader()

    assert len(loader) > 0
    assert fetched(server) == FIRST_SHARD | {"set/00007.tar"}
    steps = checked_steps([loader])
    assert all(shape_of(n) == shape and score_of(n) >= 3 for shape, step in steps for n in step)
    assert max(numbers_in(steps)) > 1000


def test_other_nodes_read_local_shards_by_their_index_until_a_shard_changes(tmp_path, monkeypatch):
    def steps(cache):
        options = {"train_weights": [1, 1], "train_filter": "score >= 3", "cache_dir": tmp_path / cache}
        return checked_steps([captioned(roots, **options).train_dataloader()])

    def index():
        for root in roots:
            wdsmodule.index(config_of(tmp_path / "job.yaml", root), beside=True)

    def steps_without_a_scan(cache):
        with monkeypatch.context() as patched:
            patched.delattr("wdsmodule.dataset.scan.Scan.measured")
            return steps(cache)

    roots = [write_scraped(tmp_path / name, [SIZE] * 3, first) for name, first in (("a", 0), ("b", 1000))]
    before = steps("without an index")
    index()
    assert steps_without_a_scan("second node") == before

    size = (roots[0] / "00001.tar").stat().st_size
    shutil.copy(write_scraped(tmp_path / "other", [SIZE], first=503) / "00000.tar", roots[0] / "00001.tar")
    changed = steps("third node")
    assert (roots[0] / "00001.tar").stat().st_size == size
    assert all(shape_of(n) == shape and score_of(n) >= 3 for shape, step in changed for n in step)
    index()
    assert steps_without_a_scan("fourth node") == changed != before


def test_a_photo_that_exif_turns_goes_to_its_table_s_bucket_and_stops_nothing(tmp_path, server, filtered):
    def sample(n):
        fields = scraped(n)
        if n in turned:
            exif = Image.Exif()
            exif[0x0112] = 6
            Image.open(io.BytesIO(fields["png"])).save(content := io.BytesIO(), "png", exif=exif)
            fields["png"] = content.getvalue()
        return fields

    oblong = [n for n in range(SHARDS * SIZE) if shape_of(n) != SHAPES[0]]
    turned = {oblong[0], *oblong[100::20]}
    write_scraped(tmp_path / "set", [SIZE] * SHARDS, sample=sample)
    loader = filtered().train_dataloader()

    assert len(loader) > 0
    assert fetched(server) == FIRST_SHARD
    assert turned & set(numbers_in(assert_is_a_right_epoch(loader)))


def test_a_column_that_only_the_tables_have_is_refused_before_any_pass(tmp_path, server, filtered):
    root = write_scraped(tmp_path / "set", [SIZE] * SHARDS)
    for shard in range(SHARDS):
        write_rows(root / f"{shard:05d}.parquet", [about(shard * SIZE + n) | {"watermark": 0.1} for n in range(SIZE)])

    with pytest.raises(ConfigError, match=r"only in the tables.*Join a local copy"):
        filtered(train_filter="watermark < 0.5").train_dataloader()
    assert fetched(server) == FIRST_SHARD


def test_groups_to_hold_out_come_from_the_tables(tmp_path, server, filtered):
    write_scraped(tmp_path / "set", [SIZE] * SHARDS)
    dm = filtered(val_split=0.1, split_by="site")

    assert len(dm.train_dataloader()) > 0
    assert fetched(server) == FIRST_SHARD


def test_exclude_and_val_split_work_together_beyond_the_cache(tmp_path, filtered):
    write_scraped(tmp_path / "set", [SIZE] * SHARDS)
    excluded = set(range(0, SHARDS * SIZE, 3))
    dm = filtered(0, val_split=0.2, exclude=list(map(key, excluded)))
    trained, validated = (
        set(numbers_in(checked_steps([each]))) for each in (dm.train_dataloader(), dm.val_dataloader())
    )

    assert len(trained) > 250
    assert len(validated) > 50
    assert not trained & validated
    assert not (trained | validated) & excluded


def test_samples_without_a_match_are_refused_or_skipped_beyond_the_cache(tmp_path, filtered):
    def rated(unmatched):
        return filtered(join=Join(tmp_path / "ratings.csv", unmatched=unmatched), train_filter="stars >= 2")

    write_scraped(tmp_path / "set", [SIZE] * SHARDS)
    stars = {n: n % 5 for n in range(SHARDS * SIZE) if not 400 <= n < 420}
    (tmp_path / "ratings.csv").write_text("key,stars\n" + "".join(f"{key(n)},{star}\n" for n, star in stars.items()))
    with pytest.raises(ConfigError, match=r"has no match.*unmatched to 'skip'"):
        rated("raise").train_dataloader()
    found = numbers_in(checked_steps([rated("skip").train_dataloader()]))

    assert len(set(found)) == len(found) > 300
    assert all(stars[n] >= 2 for n in found)


def test_an_index_directory_that_does_not_exist_is_refused(tmp_path, filtered):
    write_scraped(tmp_path / "set", [SIZE] * 2)
    os.environ["WDSMODULE_INDEX_DIR"] = str(tmp_path / "typo")

    with pytest.raises(ConfigError, match="typo, which is no directory"):
        filtered().train_dataloader()


def test_a_table_of_float32_stops_nothing_at_a_threshold_that_it_rounds(tmp_path, filtered):
    def sample(n):
        return scraped(n) | {"json": about(n) | {"score": score_of(n) + 0.1}}

    for path in write_scraped(tmp_path / "set", [SIZE] * SHARDS, sample=sample).glob("*.parquet"):
        table = pyarrow.parquet.read_table(path)
        place = table.column_names.index("score")
        pyarrow.parquet.write_table(table.set_column(place, "score", table["score"].cast("float32")), path)
    found = numbers_in(checked_steps([filtered(5.1).train_dataloader()]))

    assert set(map(score_of, found)) - {5} == {6, 7, 8, 9}
