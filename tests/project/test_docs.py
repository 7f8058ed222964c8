"""Every YAML, Python and `wdsmodule` example in the README and docs runs, on data under the names that it uses."""

import io
import re
import runpy
import shlex
import shutil
from itertools import islice

import numpy as np
import pytest

from tests.helpers.argument_reference import reference
from tests.helpers.latents import kohya, repa
from tests.helpers.making import encoded, key, noise, npy, png, write_files, write_parquet, write_shards, write_zip
from tests.helpers.processes import REPOSITORY, run_in_session, start_processes_as_macos, start_processes_as_python_3_14
from tests.helpers.scenes import write_coco
from wdsmodule.cli.main import main
from wdsmodule.tools.inputs import load_datamodule

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
SERVICES = r"hf://datasets/org/name|s3://bucket|https://example\.com"
SIDES = [("low", 12), ("high", 48)]

pytestmark = pytest.mark.slow


def examples(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
        if language != "sh" or text.startswith("wdsmodule ")
    ]


def scripts():
    """The Python blocks of a page form one script."""
    blocks = {page.stem: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES}
    return [pytest.param("\n".join(own), id=page) for page, own in blocks.items() if own]


def paired(number):
    return {"png": png(number), "cond.png": png(number + 1), "mask.png": png(number + 2), "txt": f"picture {number}"}


def embedded(number):
    return {"npy": npy(np.zeros((4, 3, 3), np.float32)), "t5.npy": npy(np.ones((1 + number % 3, 5), np.float32))}


def scraped(number):
    about = {"aesthetic": 4 + number % 4, "original_width": 600}
    return {"jpg": encoded(np.full((16, 16, 3), number, np.uint8), "JPEG"), "txt": f"picture {number}", "json": about}


def latent(number):
    np.savez(buffer := io.BytesIO(), latents=np.full((2, 4, 3, 3), number, np.float16), scale=np.ones(1))
    return {"npz": buffer.getvalue(), "cls": number % 3}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    root = tmp_path_factory.mktemp("examples")
    write_shards(root / "shards", [40] * 4, name="train-{:04d}.tar")
    write_shards(root / "shards", [5, 6], first=160, name="val-{:04d}.tar")
    write_shards(root / "laion", [12, 12], scraped, name="{:05d}.tar")
    for name in ("web", "curated"):
        write_shards(root / "shards" / name, [24, 24], scraped, name="{:05d}.tar", manifest=True)
    write_shards(root / "latents", [12], latent)
    pets = [f"pets/{split}/{kind}" for split in ("train", "val") for kind in ("cat", "dog", "fish")]
    write_files(root, {f"{folder}/{n}.png": png(n) for folder in [*pets, "photos", "captioned"] for n in range(10)})
    write_files(root, {f"captioned/{n}.txt": f"picture {n}\n" for n in range(10)})
    table = "file,caption\n" + "".join(f"{n}.png,picture {n}\n" for n in range(10))
    write_files(root, {"tables/captions.csv": table, "config.yaml": "data: {train_dir: shards, batch_size: 8}"})
    for first, split in enumerate(("train", "val")):
        write_files(root, {f"scenes/{split}/images/{n}.png": png(10 * first + n) for n in range(8)})
        write_files(root, {f"scenes/{split}/masks/{n}.png": png(100 + 10 * first + n) for n in range(8)})
    scans = "id,patient,label,fold\n" + "".join(f"{n},p{n // 2},{n % 2},{n // 2}\n" for n in range(10))
    write_files(root, {"tables/scans.csv": scans})
    people = "".join(f"{n}.png,{['glad', 'sad'][n % 2]},{['', 'dark', 'fair'][n % 3]},{20 + n}\n" for n in range(10))
    write_files(root, {"tables/people.csv": "file,mood,hair,age\n" + people})
    write_files(
        root, {f"div2k/{name}/{n}.png": encoded(noise(n, side, side)) for name, side in SIDES for n in range(8)}
    )
    write_coco(root / "coco", range(8))
    repa(root / "repa")
    kohya(root / "kohya")
    write_shards(root / "pairs", [8], paired)
    write_shards(root / "embedded", [8], embedded)
    write_zip(root / "pets.zip", {f"{folder}/{n}.png": png(n) for folder in pets for n in range(4)})
    write_parquet(root / "photos-repository/data", [8], name="train-{:05d}-of-00001.parquet")
    write_parquet(root / "photos-repository/data", [4], first=8, name="validation-{:05d}-of-00001.parquet")
    captions = "key,long,quality\n" + "".join(f"{key(n)},a long caption,0.{n % 5 + 5}\n" for n in range(24))
    overlay = "data: {recipe: torchvision_v1}"
    write_files(root, {"tables/recaptions.csv": captions, "overlay.yaml": overlay})
    words = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1}, "[UNK]"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]").save_pretrained(root / "models/tokenizer")
    return root


@pytest.fixture
def localised(prepared, tmp_path, server, monkeypatch):
    """Enters the data's directory, and returns a function that points an example's URLs at the loopback server."""
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    counts = {f"train-{shard:04d}.tar": 40 for shard in range(4)}
    write_files(tmp_path, {"shards/sizes.json": counts})
    monkeypatch.chdir(tmp_path)
    server.lists = True
    return lambda text: re.sub(SERVICES, f"{server.url}/shards", text)


@pytest.mark.filterwarnings("ignore:.*ImageNet-1k has")
@pytest.mark.parametrize("text", examples("yaml"))
def test_yaml_examples_give_batches(text, localised, tmp_path, request):
    if "hf://datasets/org/photos" in text:
        request.getfixturevalue("hub").push(tmp_path / "photos-repository")
        text = text.replace("org/photos", "org/name")
    else:
        text = localised(text)
    dm = load_datamodule(write_files(tmp_path, {"example.yaml": text}) / "example.yaml")
    dm.batch_size, dm.num_workers = 4, 0
    dm.setup("fit")
    validation = dm.val_dataloader()
    loaders = [dm.train_dataloader(), *(validation.values() if isinstance(validation, dict) else [validation])]
    firsts = [batch for loader in loaders for batch in islice(loader, 1)]
    sizes = [len(batch["image"] if isinstance(batch, dict) else batch[0]) for batch in firsts]

    assert sizes[0] == 4
    assert (len(sizes) > 1) == (dm.val_dir is not None or dm.val_split > 0)
    assert not dm.bad_samples


def run_as_main(script, choose_system):
    choose_system()
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("text", scripts())
def test_python_examples_run(text, localised, tmp_path):
    script = write_files(tmp_path, {"example.py": localised(text)}) / "example.py"

    assert run_in_session(run_as_main, script, start_processes_as_python_3_14).exitcode == 0


@pytest.mark.parametrize("text", [script for script in scripts() if script.id in ("README", "tutorial", "command")])
def test_the_first_pages_run_on_macos(text, localised, tmp_path):
    script = write_files(tmp_path, {"example.py": localised(text)}) / "example.py"

    assert run_in_session(run_as_main, script, start_processes_as_macos).exitcode == 0


@pytest.mark.parametrize("text", examples("sh"))
def test_commands_succeed(text, localised):
    assert {main(shlex.split(line)[1:]) for line in localised(text).splitlines()} == {0}


def test_the_reference_is_current():
    assert (REPOSITORY / "docs/arguments.md").read_text() == reference(), "Run `make reference`."


def test_links_lead_somewhere():
    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]

    assert links
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), page
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], page
