"""Tables and arrays as people have them, and advice that fits what was found."""

import base64
import io
import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import torch

from tests.helpers.making import (
    encoded,
    flat,
    key,
    noise,
    png,
    safetensors,
    write_files,
    write_shards,
    write_table,
    write_tar,
)
from tests.helpers.reading import colours, generic, identities, module, only_batch, read, targets
from tests.helpers.training import Recorder, trainer
from wdsmodule import ConfigError, Join, SampleWriter, pack

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")

RED, BLUE = (200, 40, 40), (40, 40, 200)
FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}


@pytest.fixture
def photos(tmp_path):
    return write_files(tmp_path / "photos", {"a.png": flat(RED), "b.png": flat(BLUE)})


def arrays(path, **options):
    batch = only_batch(generic(None, path, **options).val_dataloader())
    return batch["image"], batch["target"]


@pytest.mark.parametrize("library", FRAMES)
def test_a_frame_serves_as_a_table_and_as_a_join(photos, library):
    frame = FRAMES[library]({"path": ["b.png", "a.png"], "label": ["sky", "rose"], "score": [0.5, 2.0]})
    texts = FRAMES[library]({"key": ["a", "b"], "caption": ["red", "blue"]})

    assert read(frame, image_root=photos)[0] == [(1, BLUE), (0, RED)]
    assert read(frame, "value", image_root=photos, val_filter="score > 1", target_key="score")[0] == [(2.0, RED)]
    for join in (texts, Join(texts), {"val": [texts]}):
        assert read(photos, "t2i", join=join)[0] == [("red", RED), ("blue", BLUE)]


def test_a_pandas_frame_may_have_paths_gaps_and_its_files_in_the_index(photos):
    frame = pd.DataFrame({"file": [photos / "a.png", photos / "b.png", photos / "b.png"], "label": [1, None, 0]})
    found, dm = read(frame.set_index("file"))

    assert (found, len(dm.bad_samples)) == ([(1, RED), (0, BLUE)], 1)
    with pytest.raises(ConfigError, match="pass a Dataset"):
        read(pd.DataFrame({"image": [flat(RED)], "label": [0]}))


def test_a_frame_resumes_exactly_and_a_changed_one_is_noticed(tmp_path):
    frame = pd.read_csv(write_table(tmp_path, 24) / "metadata.csv")  # once, since a worker reads ahead

    def loader(rows=slice(None)):
        return module(frame[rows], image_root=tmp_path, num_workers=1).train_dataloader()

    batches = iter(first := loader())
    next(batches)
    state, resumed, changed = first.state_dict(), loader(), loader(slice(None, None, -1))
    resumed.load_state_dict(state), changed.load_state_dict(state)

    assert list(map(identities, resumed)) == list(map(identities, batches))
    with pytest.raises(ConfigError, match="the data has changed"):
        list(changed)


def test_a_checkpoint_of_frames_holds_no_data(tmp_path):
    frame = pd.read_csv(write_table(tmp_path, 6) / "metadata.csv")
    (fitter := trainer()).fit(Recorder(tmp_path), module(frame, image_root=tmp_path, join=Join(frame[["file_name"]])))
    fitter.save_checkpoint(tmp_path / "model.ckpt")

    saved = torch.load(tmp_path / "model.ckpt", weights_only=True)["datamodule_hyper_parameters"]
    assert saved["train_dir"] == "<not saved: DataFrame>"


@pytest.mark.slow
def test_pandas_is_not_imported_for_other_data(tmp_path):
    script = (
        "import sys, wdsmodule; wdsmodule.inspect(sys.argv[1]); assert not {'pandas', 'polars'} & sys.modules.keys()"
    )

    assert subprocess.run([sys.executable, "-c", script, write_table(tmp_path, 3)]).returncode == 0


COCO = {
    "info": {},
    "images": [{"id": 9, "file_name": "b.png"}, {"id": 7, "file_name": "a.png"}],
    "annotations": [
        {"image_id": 7, "caption": "red"},
        {"image_id": 9, "caption": "blue"},
        {"image_id": 7, "caption": "rose"},
    ],
}


@pytest.mark.parametrize(
    ("name", "content", "target_type", "expected"),
    [
        ("coco.json", COCO, "t2i", ["blue", "red"]),
        ("records.json", {"b.png": {"caption": "blue"}, "a.png": {"caption": "red"}}, "t2i", ["blue", "red"]),
        ("labels.json", {"b.png": 1, "a.png": 0}, "c2i", [1, 0]),
        ("slashes.txt", "/b.png 1\n/a.png 0\n", "c2i", [1, 0]),
    ],
)
def test_annotation_files_give_each_image_its_own_target(photos, name, content, target_type, expected):
    path = write_files(photos.parent, {name: content}) / name

    assert read(path, target_type, image_root=photos)[0] == list(zip(expected, [BLUE, RED], strict=True))


def test_training_draws_among_cocos_captions_and_a_file_that_lacks_a_field_is_refused(photos):
    boxes = {**COCO, "annotations": [{"image_id": 7, "bbox": [0, 0, 1, 1]}]}
    write_files(photos, {"captions.json": COCO, "instances.json": boxes})
    loader = generic(photos / "captions.json", target_type="t2i").train_dataloader()

    assert {batch["target"][0] for _ in range(12) for batch in loader} == {"red", "rose", "blue"}
    with pytest.raises(ConfigError, match=r"lacks 'category_id'.*DataFrame"):
        targets(photos / "instances.json")


def test_an_object_of_records_beside_each_shard_is_joined(tmp_path):
    write_shards(tmp_path, [1, 1], lambda n: {"png": png(n)})
    write_files(tmp_path, {f"shard-00{n}_long.json": {key(n): {"caption": f"long {n}"}} for n in range(2)})

    assert targets(tmp_path, "t2i", join=tmp_path / "*_long.json") == ["long 0", "long 1"]


@pytest.mark.parametrize("suffix", ["", ".png"])
def test_in_a_list_of_paths_the_folder_is_the_class(tmp_path, suffix):
    write_files(
        tmp_path, {"pie/1.png": flat(RED), "soup/2.png": flat(BLUE), "test.txt": f"soup/2{suffix}\npie/1{suffix}\n"}
    )
    found, dm = read(tmp_path / "test.txt")

    assert (found, dm.classes) == ([(1, BLUE), (0, RED)], ["pie", "soup"])


@pytest.mark.parametrize("text", ["a.png#0\tA red wall .\nb.png#0\tThe sky .\n", "2\nBald Young\n" + "<row>\n" * 3])
def test_a_table_that_cannot_be_parsed_shows_its_first_line_and_offers_a_frame(photos, text):
    with pytest.raises(ConfigError, match="pass a DataFrame") as raised:
        targets(write_files(photos, {"odd.txt": text}) / "odd.txt", "t2i")

    assert repr(text.partition("\n")[0]) in str(raised.value)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32])
def test_safetensors_files_are_read_like_npz(tmp_path, dtype):
    latent = torch.arange(8).reshape(2, 2, 2).to(dtype)
    files = {
        f"{name}/0.safetensors": safetensors(latent=latent + n, scale=torch.ones(1)) for n, name in enumerate("ab")
    }

    for path in (write_files(tmp_path / "set", files), write_tar(tmp_path / "set.tar", files)):
        with pytest.raises(ConfigError, match="safetensors:latent"):
            targets(path)
        found, labels = arrays(path, image_key="safetensors:latent", target_type="c2i")
        assert (found.tolist(), labels.tolist()) == ([latent.tolist(), (latent + 1).tolist()], [0, 1])
        assert found.dtype == (torch.float32 if dtype == torch.bfloat16 else dtype)


def test_a_models_weights_beside_the_data_are_no_sample(tmp_path):
    write_shards(tmp_path / "nested/deep", [3])
    write_files(tmp_path / "nested", {"vae/model.safetensors": safetensors(weight=np.ones(2))})

    assert targets(tmp_path / "nested") == [0, 1, 2]


def test_arrays_stored_as_lists_are_read_bucketed_and_packed(tmp_path):
    rows = [{"class_id": n, "tokens": [n, 7, 9]} for n in range(2)]
    write_files(tmp_path, {"rows.jsonl": "\n".join(map(json.dumps, rows))})
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with pytest.raises(ConfigError, match=r"image_key.*tokens"):
        targets(tmp_path / "rows.jsonl")
    pack(tmp_path / "rows.jsonl", tmp_path / "packed", image_key="tokens", sorted=True)

    for name, image_key in [("rows.jsonl", "tokens"), ("rows.parquet", "tokens"), ("packed", None)]:
        tokens, labels = arrays(
            tmp_path / name, image_key=image_key, target_type="c2i", recipe="aspect_buckets", image_size=64
        )
        assert (tokens.tolist(), tokens.dtype, labels.tolist()) == ([[0, 7, 9], [1, 7, 9]], torch.int64, [0, 1])


def test_the_parquet_table_of_sample_writer_is_trained_on_and_joined(tmp_path):
    class Encoder(Recorder):
        def predict_step(self, batch):
            return {"latents": batch["image"][:, :, :1, :1]}

    write_files(tmp_path / "set", {"ant/a.png": flat(RED), "bee/b.png": flat(BLUE)})
    trainer(callbacks=[SampleWriter(out := tmp_path / "out.parquet")]).predict(
        Encoder(tmp_path), generic(predict_dir=tmp_path / "set", target_type="c2i")
    )

    for path, join in [(out, None), (tmp_path / "set", out)]:
        latents, labels = arrays(path, join=join, image_key="latents", target_type="c2i")
        assert (colours(latents), latents.dtype, labels.tolist()) == ([RED, BLUE], torch.float32, [0, 1])


def cell(colour):
    return {"bytes": flat(colour), "path": None}


def test_images_nested_in_parquet_are_named_by_their_way(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"images": [cell(RED)], "text": "red"}]), tmp_path / "one.parquet")
    pq.write_table(
        pa.Table.from_pylist([{"views": {"left": cell(RED), "right": cell(BLUE)}}]), tmp_path / "two.parquet"
    )

    assert read(tmp_path / "one.parquet", "t2i")[0] == [("red", RED)]
    with pytest.raises(ConfigError, match=r"views\.right"):
        read(tmp_path / "two.parquet", "none")
    batch = only_batch(
        generic(
            None, tmp_path / "two.parquet", image_key="views.right", paired_images={"left": "views.left"}
        ).val_dataloader()
    )
    assert (colours(batch["image"]), colours(batch["left"])) == ([BLUE], [RED])


def test_a_partitions_folder_is_a_column(tmp_path):
    for name, colour in {"bee": BLUE, "ant": RED}.items():
        (tmp_path / f"label={name}").mkdir()
        pq.write_table(pa.Table.from_pylist([{"image": cell(colour)}]), tmp_path / f"label={name}/part-0.parquet")

    assert read(tmp_path)[0] == [(0, RED), (1, BLUE)]


def test_failed_downloads_are_named_with_the_filter_that_leaves_them_out(tmp_path):
    rows = [{"jpg": flat(RED), "caption": "red", "status": "success"}, {"jpg": None, "caption": "", "status": "failed"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "0.parquet")

    assert "the filter 'status == success'" in read(tmp_path, "t2i")[1].bad_samples[0].reason
    found, dm = read(tmp_path, "t2i", val_filter="status == success")
    assert (found, dm.bad_samples) == ([("red", RED)], [])


def whole_set():
    np.savez(buffer := io.BytesIO(), x=np.zeros((9, 4, 4), np.uint8), y=np.arange(9))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("files", "finding"),
    [
        (
            {"rows.csv": f"image,label\n{base64.b64encode(png(0, 64, 64)).decode()},0"},
            "has base64 text in 'image'.*Dataset",
        ),
        ({"rows.csv": "image,label\nhttp://127.0.0.1/a.jpg,0"}, "has URLs in 'image'"),
        (
            {"rows.jsonl": json.dumps({"image": [0.125] * 4096, "label": 0})},
            "has lists in 'image'.*set image_key='image'",
        ),
        ({"rows.csv": "file,label\na.pt,0", "a.pt": b"\x80\x02"}, "'a.pt'.*pickles, which are never loaded"),
        ({"set/ant/a.pt": b"\x80\x02"}, r"\['.pt'\].*pickles, which are never loaded"),
        ({"set/a.dcm": b""}, r"\['.dcm'\].*pass a Dataset"),
        ({"digits.npz": whole_set()}, "a whole data set.*Pass a Dataset"),
    ],
    ids=["base64", "urls", "embeddings", "named pickles", "pickles", "unknown files", "one npz"],
)
def test_a_refusal_says_in_few_words_what_was_found(tmp_path, files, finding):
    with pytest.raises(ConfigError, match=finding) as raised:
        targets(write_files(tmp_path, files) / next(iter(files)).partition("/")[0])

    assert len(str(raised.value)) < 500
    assert "Check the path" not in str(raised.value) and "image_root" not in str(raised.value)


def test_a_bad_sample_with_a_huge_name_is_told_of_briefly(photos):
    table = write_files(photos, {"rows.csv": f"file,label\na.png,0\n{'x' * 50_000}.png,0"}) / "rows.csv"

    assert len(str(read(table)[1].bad_samples[0])) < 1200


def deep_png(values):
    """Pillow writes no colours of 16 bits."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, {3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def levels(channels, dtype=np.uint16):
    return np.random.default_rng(0).integers(0, 4096, (5, 7, channels)).astype(dtype)


@pytest.mark.parametrize(
    ("values", "encode"),
    [
        (levels(1), lambda values: encoded(values[..., 0])),
        (levels(3), deep_png),
        (levels(4), deep_png),
        (levels(4, np.uint8), encoded),
        (levels(1, np.float32), lambda values: encoded(values[..., 0], "TIFF")),
        (levels(3), tiff),
        (levels(6), lambda values: tiff(values, photometric="minisblack", planarconfig="contig")),
        (levels(2, np.int16), lambda values: tiff(values.transpose(2, 0, 1), photometric="minisblack")),
    ],
    ids=["grey", "rgb", "rgba", "8 bits", "float", "rgb tiff", "bands", "pages"],
)
def test_stored_images_keep_their_channels_and_depth(tmp_path, values, encode):
    images, _ = arrays(write_files(tmp_path, {"a.png": encode(values)}), image_mode="stored")

    assert images.numpy().dtype == values.dtype
    assert images[0].tolist() == values.transpose(2, 0, 1).tolist()


def test_stored_images_are_bucketed_by_their_shapes(tmp_path):
    write_files(tmp_path, {f"{n}.png": png(n, 4 + n % 2, 6) for n in range(4)})
    loader = generic(None, tmp_path, image_mode="stored", recipe="aspect_buckets", image_size=64).val_dataloader()

    assert [batch["key"] for batch in loader] == [["0.png", "2.png"], ["1.png", "3.png"]]


@pytest.mark.parametrize(
    ("data", "finding"),
    [
        (encoded(levels(1)[..., 0]), "lose most of their levels"),
        (deep_png(levels(3)), "lose most of their levels"),
        (encoded(levels(1, np.int32)[..., 0] - 1024, "TIFF"), "clipped"),
    ],
    ids=["grey", "rgb", "signed"],
)
def test_a_conversion_that_crushes_or_clips_is_refused(tmp_path, data, finding):
    with pytest.raises(ConfigError, match=f"{finding}.*image_mode='stored'"):
        read(write_files(tmp_path / "deep", {"a.png": data, "b.png": data}), "none")

    assert read(write_files(tmp_path / "full", {"a.png": encoded(np.full((8, 8), 65535, np.uint16))}), "none")[0] == [
        (0, (255,) * 3)
    ]


def test_an_arithmetic_coded_jpeg_may_be_large(tmp_path):
    """Any bytes are a valid arithmetic scan. Comments push this one's past the 64 KiB that Pillow reads at once."""
    huffman = encoded(noise(0, 64, 64), "JPEG")
    small = huffman.replace(b"\xff\xc0", b"\xff\xc9", 1)[: huffman.index(b"\xff\xda") + 14] + bytes(40) + b"\xff\xd9"
    length = 65536 - len(small) + 20
    large = small[:2] + b"\xff\xfe" + length.to_bytes(2, "big") + bytes(length - 2) + small[2:]
    images, _ = arrays(write_files(tmp_path, {"large.jpg": large, "small.jpg": small}))

    assert len(images) == 2 and torch.equal(images[0], images[1])
