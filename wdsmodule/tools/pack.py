"""`wdsmodule pack`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np

from wdsmodule.config.class_names import placeholder
from wdsmodule.config.columns import PAIR_KINDS, Column
from wdsmodule.config.sections import Reading, Selection
from wdsmodule.dataset.checks import numbers_that_are_names
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.folds import split_off
from wdsmodule.dataset.losses import Losses, left_out_of, too_much_left_out
from wdsmodule.dataset.selection import all_labels, select
from wdsmodule.dataset.yolo import yolo_labels_beside
from wdsmodule.doubts import Doubt, Doubts
from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.formats.names import field_kind
from wdsmodule.formats.sidecars import UNFINISHED
from wdsmodule.hashing import Groups, Purpose, digest_of, seed_of
from wdsmodule.ids import Ids, chunks
from wdsmodule.kinds.images import levels_of
from wdsmodule.kinds.located import RESIZED_FROM
from wdsmodule.kinds.targets import TargetType
from wdsmodule.parallel import map_processes, map_threads, progress
from wdsmodule.sample import BadSample, Limits
from wdsmodule.sampling.order import choose_layout
from wdsmodule.schema.classes import ClassList, class_labels
from wdsmodule.schema.columns import Example
from wdsmodule.tools.encode import Encoder, checked
from wdsmodule.tools.inputs import Split, command_doubts, open_splits, read_as, refuse_overlap
from wdsmodule.transforms.depth import doubts_of_depth
from wdsmodule.writing.packs import PackOutput, Progress, ShardSize
from wdsmodule.writing.team import Team, team_of_command

SAMPLES_PER_JOB = 32
_READERS = 4
_SAMPLES_PER_READ = 32


def pack(
    src: str | Path,
    out: str | Path,
    *,
    shard_size: int | str = "256MB",
    pattern: str = "shard-%06d.tar",
    sorted: bool = False,
    seed: int = 0,
    image_field: str | None = None,
    target_field: str | None = None,
    classes: Sequence[str | int] | None = None,
    labels: Sequence[int] | None = None,
    max_per_class: int | None = None,
    val_split: float = 0.0,
    resize: int | None = None,
    center_crop: bool = False,
    filter: Literal["bicubic", "bilinear", "lanczos", "box", "nearest"] = "bicubic",
    format: Literal["jpg", "jpeg", "png", "webp"] | None = None,
    quality: int = 90,
    ignore_exif: bool = False,
    verify: bool = False,
    overwrite: bool = False,
    processes: int | None = None,
    target_type: TargetType | None = None,
    image_key: str | None = None,
    target_key: str | None = None,
    image_root: str | Path | None = None,
    paired_images: Sequence[str] | None = None,
    paired_masks: Sequence[str] | None = None,
    split: Split = "train",
    allow: Sequence[str] | None = None,
    max_pixels: int | None = None,
    cache_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Write anything that a DataModule reads as WebDataset shards with a manifest.

    Args:
        src: A folder, table, pattern or URL.
        out: The directory to write to.
        shard_size: Samples per shard, such as 5000, or the most bytes, such as 500MB.
        pattern: The shards' names.
        sorted: Keep the source's order instead of shuffling.
        seed: Seeds the shuffle, the choice within each class and the validation split.
        image_field: The image's field, such as img.png. Images are converted to the format that it names.
        target_field: The label's or caption's field, such as cls.txt.
        classes: Pack only these, by name or label. They keep their labels.
        labels: New labels for those classes, in the same order.
        max_per_class: Pack this many readable samples of each class, or all of a smaller class.
        val_split: Write this share, stratified by class, to OUT/val, and the rest to OUT/train.
        resize: Resize each image so that its short side has this many pixels.
        center_crop: Cut the resized image to a square.
        filter: The filter of the resize.
        format: Convert images to this. By default a resized JPEG, PNG or WebP stays what it is.
        quality: The quality of JPEG and WebP encoding.
        ignore_exif: Do not turn images by their EXIF orientation when they are encoded anew.
        verify: Decode every image. Without it, copied images are checked by their header and last bytes.
        overwrite: Replace an earlier pack in OUT.
        processes: How many processes pack. The default is one for each core. Under a launcher, in each task.
        target_type: The kind of target, as in the DataModule. By default it is detected.
        image_key: The field or column of the image.
        target_key: The field or column of the label or caption.
        image_root: The directory that a table's file names start from.
        paired_images: Fields or file columns to keep as images that are resized with the sample's own.
        paired_masks: Fields or file columns to keep as masks, which are resized by the nearest neighbour.
        split: The split to take, where SRC holds several.
        allow: The names of doubts to go on in spite of.
        max_pixels: Larger images are skipped.
        cache_dir: Where indexes and downloads go.

    Returns:
        The numbers of `samples`, `shards` and `bytes`, the same for each of the `splits`, and the `skipped` inputs.
    """
    size = ShardSize.parse(shard_size)
    out = Path(out)
    encoder = Encoder(
        image_pairs=tuple(paired_images or ()),
        mask_pairs=tuple(paired_masks or ()),
        limits=Limits() if max_pixels is None else Limits(max_pixels=max_pixels),
        image_field=image_field,
        target_field=target_field,
        relabel={},
        resize=resize,
        center_crop=center_crop,
        filter=filter,
        format=format,
        quality=quality,
        exif_transpose=not ignore_exif,
        verify=verify,
    )
    if not 0 <= val_split < 1 or (max_per_class is not None and max_per_class < 1):
        raise ConfigError("--val-split is a share below 1, and --max-per-class is 1 or more. Correct the one you gave.")
    doubts = command_doubts(allow)
    yolo_labels = yolo_labels_beside([src])
    opened = open_splits(
        src,
        split,
        doubts,
        keeps_all_files=True,
        target_type=target_type,
        image_key=image_key,
        target_key=target_key,
        image_root=image_root,
        columns={
            **{f"pair {key}": Column(key, "image", scale=1) for key in paired_images or ()},
            **{f"mask {key}": Column(key, "mask", scale=1) for key in paired_masks or ()},
        },
        join=yolo_labels,
        exif_transpose=not ignore_exif,
        max_pixels=max_pixels,
        cache_dir=cache_dir,
    )
    dataset = opened.whole(src, read_as(split))
    reading = opened.configs[read_as(split)].reading
    if (classes or labels or max_per_class) and not reading.has_labels:
        raise ConfigError(f"{dataset.origin} has no class labels to choose by. Drop that option, or set --target-key.")
    refuse_overlap(dataset, out)
    doubts.settle(too_much_left_out(dataset, training=True))
    team = team_of_command().sharing(out)
    processes = processes or team.cores_of_task()

    class_list = opened.class_resolver.class_list if reading.has_classes else None
    dataset, names, relabel = _chosen_classes(class_list, dataset, classes, labels, doubts)
    encoder = replace(encoder, relabel=relabel)
    skipped = [asdict(sample) for files in left_out_of(dataset) for sample in files.as_bad_samples()]
    if max_per_class:
        dataset, unreadable = _capped(
            dataset, max_per_class, seed=seed, encoder=encoder, processes=processes, doubts=doubts
        )
        skipped += unreadable
    splits = {"": dataset}
    if val_split:
        training, validation = split_off([dataset], Selection(val_split=val_split, split_seed=seed))[0]
        splits = {"train": training, "val": validation}

    revisions = [part.source.revision(of_images=True) for part in dataset.parts]
    if _was_packed_otherwise_before(dataset, encoder):
        revisions.append("with all files and values")
    job = digest_of(
        repr((encoder, size, pattern, sorted, seed, names)), _reading_for_digest(reading).digest(), revisions
    )
    jobs = {folder: digest_of(job, asdict(part.fingerprints)) for folder, part in splits.items()}
    if any(task_jobs != jobs for task_jobs in team.gathered(jobs)):
        raise ConfigError(f"{dataset.origin} is not the same for all tasks. Give a place that all nodes share.")
    output = PackOutput(out, jobs, pattern, size)
    # Releases before 0.4 wrote no `resized_from`, and `jobs` has the digests that they gave a resized pack.
    # Such a pack is finished without the field, or boxes would follow only some of its images.
    # A pack with the field gets other digests, so that the two are never mixed.
    if resize and not overwrite and team.on_first(output.was_begun):
        encoder = replace(encoder, adds_resized_from=False)
    elif resize:
        output = PackOutput(out, {folder: digest_of(job, RESIZED_FROM) for folder, job in jobs.items()}, pattern, size)
    shuffle_seed = None if sorted else seed_of(seed, Purpose.PACK)

    def begin() -> tuple[str, dict[str, Progress]]:
        in_the_way = output.in_the_way(overwrite=overwrite)
        if any(path.name != UNFINISHED for path in in_the_way):
            _rehearse(dataset, encoder)
        if encoder.format_of_8_bits and "deep_images" not in doubts.allow:
            _refuse_lost_levels(dataset, encoder.format_of_8_bits)
        return output.begin(in_the_way)

    with output.workspace.explaining_errors(out):
        report = team.on_first(partial(output.finish_placing, overwrite=overwrite))
        if report is None:
            run, progress_of = team.on_first(begin)
            for folder, part in splits.items():
                encode = partial(_encoded, part, encoder, seed=shuffle_seed, processes=processes, team=team)
                watch = _Watch(part, encoder, doubts, shuffle_seed, progress_of[folder], team)
                output.write(team, run, folder, progress_of[folder], len(part), encode, watch)
            inputs = {folder: len(part) for folder, part in splits.items()}
            label_field = target_field if names else None
            report = team.on_first(partial(output.finish, run, inputs, classes=names, label_field=label_field))
    return {**report, "skipped": skipped + report["skipped"]}


def _first_examples(dataset: Dataset) -> list[Example | BadSample]:
    return dataset.read(np.arange(min(len(dataset), SAMPLES_PER_JOB)), whole=True)


def _was_packed_otherwise_before(dataset: Dataset, encoder: Encoder) -> bool:
    """Say whether release 0.3 wrote other samples, so that continuing its unfinished pack would mix two kinds."""
    if any(part.source.contents.has_fields_after_suffix for part in dataset.parts):
        return True
    examples = (
        [example for example in _first_examples(dataset) if isinstance(example, Example)] if encoder.converts else []
    )
    pictures = [
        data for example in examples for name, data in example.sample.fields.items() if field_kind(name) == "image"
    ]
    has_unnamed_pairs = len(pictures) > len(examples) and not (encoder.image_pairs or encoder.mask_pairs)
    return has_unnamed_pairs or bool(levels_of(pictures, dataset.schemas[0].open_picture))


def _rehearse(dataset: Dataset, encoder: Encoder) -> None:
    """Encode one good sample, so that options that cannot work fail before an earlier pack is removed."""
    for example in _first_examples(dataset):
        if not isinstance(encoder.encode(0, example), BadSample):
            return


def _refuse_lost_levels(dataset: Dataset, format: str) -> None:
    examples = [example for example in _first_examples(dataset) if isinstance(example, Example)]
    levels = levels_of([example.image.value for example in examples], dataset.schemas[0].open_picture)
    for doubt in doubts_of_depth(levels, len(examples)):
        raise ConfigError(
            f"{dataset.origin} {doubt.finding} {format} has only 8 bits, so leave the format unset, or pass "
            "--allow deep_images."
        )


def _order(dataset: Dataset, seed: int | None) -> Callable[[Ids], Ids]:
    """Return what gives the id of the sample at each place of the pack."""
    if seed is None:
        return lambda places: places
    return choose_layout(dataset.extent, None, 1, dataset.extent.cache_limit).shuffle(dataset.extent, seed).ids


class _Watch:
    """Stops a pack that loses more than training would tolerate, or whose source has gone."""

    def __init__(
        self, dataset: Dataset, encoder: Encoder, doubts: Doubts, seed: int | None, progress: Progress, team: Team
    ) -> None:
        self._dataset = dataset
        self._decodes = encoder.decodes
        self._ids_at = _order(dataset, seed)
        self._losses = Losses(dataset, len(dataset), doubts, self._is_good, training=True, is_shuffled=False)
        self._team = team
        self._earlier: Progress | None = progress
        self._last_good_place: int | None = None

    def _is_good(self, number: int) -> bool:
        """All tasks must stop at the same sample, although only one may have lost the source."""
        return all(self._team.gathered(self._is_good_here(number)))

    def _is_good_here(self, number: int) -> bool:
        (example,) = self._dataset.read(np.array([number]))
        with suppress(SampleError):
            if isinstance(example, Example):
                checked(example, decode=self._decodes)
                return True
        return False

    def __call__(self, place: int, bad: BadSample | None) -> None:
        if earlier := self._earlier:  # a refusal from here rewinds the pack to its first loss
            self._earlier = None
            self._losses.add([BadSample(**sample) for sample in earlier.skipped], [], earlier.done)
        if bad is None:
            self._last_good_place = place
            return
        number, witness = self._ids_at(np.array([place, self._last_good_place or 0])).tolist()
        if self._last_good_place is not None and not self._is_good(witness):
            raise SampleError(
                f"{self._dataset.origin} has gone while it was packed: {bad}. Restore it, and run this again."
            )
        self._losses.add([bad], [number], 1)


def _encoded(
    dataset: Dataset, encoder: Encoder, stretches: Sequence[range], *, seed: int | None, processes: int, team: Team
) -> Iterator[bytes | BadSample]:
    ids_at = _order(dataset, seed)

    def batches() -> Iterator[tuple[Ids, Ids]]:
        pieces = (chunks(stretch.start, stretch.stop, 128 * SAMPLES_PER_JOB) for stretch in stretches)
        for places in chain.from_iterable(pieces):
            ids = ids_at(places)
            for start_of_job in range(0, len(ids), SAMPLES_PER_JOB):
                job = slice(start_of_job, start_of_job + SAMPLES_PER_JOB)
                yield places[job], ids[job]

    encode = partial(_encoded_batch, dataset, encoder)
    if encoder.decodes:
        results = map_processes(encode, batches(), processes)
    else:  # a plain copy costs less than sending its bytes from another process
        results = map_threads(encode, batches(), min(processes - 1, _READERS) or 1)
    title = "Packing" if team.size == 1 else f"Packing, first of {team.size} tasks"
    with progress(title, sum(map(len, stretches)), "sample", shown=team.rank == 0) as bar:
        for sample in chain.from_iterable(results):
            bar.update()
            yield sample


def _encoded_batch(dataset: Dataset, encoder: Encoder, batch: tuple[Ids, Ids]) -> list[bytes | BadSample]:
    places, ids = batch
    examples = zip(places.tolist(), dataset.read(ids, whole=True), strict=True)
    return [encoder.encode(place, example) for place, example in examples]


def _reading_for_digest(reading: Reading) -> Reading:
    """Return `reading` in the form that earlier releases digested, so that their unfinished packs can be continued."""
    images, masks = ({key: key for key in reading.keys_of(kind)} or None for kind in PAIR_KINDS)
    return replace(reading, paired_images=images, paired_masks=masks, exif_transpose=True)


def _chosen_classes(
    known: ClassList | None,
    dataset: Dataset,
    classes: Sequence[str | int] | None,
    labels: Sequence[int] | None,
    doubts: Doubts,
) -> tuple[Dataset, Sequence[str] | None, dict[int, int]]:
    """Return the subset, the class list for its manifest, and the labels that change."""
    if labels and (len(labels) != len(classes or ()) or min(labels) < 0 or len(set(labels)) < len(labels)):
        raise ConfigError(f"--labels {list(labels)} does not fit --classes. Give each class its own label, 0 or more.")
    if known is None or not classes:
        return dataset, known.names if known else None, {}
    chosen = class_labels(classes, known.names, known.count)
    doubts.settle(numbers_that_are_names(classes, known.names))
    subset = select(dataset, chosen, [])
    if not labels:
        return subset, known.names, {}
    named = {new: known.names[old] for old, new in zip(chosen, labels, strict=True)} if known.names else {}
    names = [named.get(label, placeholder(label)) for label in range(max(labels) + 1)] if named else None
    return subset, names, dict(zip(chosen, labels, strict=True))


def _capped(
    dataset: Dataset, most: int, *, seed: int, encoder: Encoder, processes: int, doubts: Doubts
) -> tuple[Dataset, list[dict[str, str]]]:
    """Take each class's samples in a seeded order until `most` have proved readable."""
    checker = replace(encoder, resize=None, center_crop=False, format=None, image_field=None, verify=True)
    groups = Groups(all_labels(dataset))
    choose = partial(_first_readable, dataset, groups, checker, most=most, seed=seed)
    keep, skipped = np.zeros(len(dataset), bool), list[dict[str, str]]()
    with progress("Choosing", len(groups.sizes), "class") as bar:
        for good, bad in map_processes(choose, range(len(groups.sizes)), min(processes, len(groups.sizes))):
            if not good:
                finding = f"{dataset.origin} has a class of which no sample can be read, such as {bad[0]}."
                doubts.settle([Doubt("lost_samples", finding, "Mend them, or choose the others with --classes.")])
            keep[good] = True
            skipped += map(asdict, bad)
            bar.update()
    if not keep.any():
        raise SampleError(f"{dataset.origin} has no readable sample with a label. Check it with `wdsmodule inspect`.")
    return dataset.where(keep), skipped


def _first_readable(
    dataset: Dataset, groups: Groups, checker: Encoder, group: int, *, most: int, seed: int
) -> tuple[list[int], list[BadSample]]:
    """Return the ids of one class's chosen samples, and the bad samples that came before the last of them."""
    good, bad, size = list[int](), list[BadSample](), int(groups.sizes[group])
    order = groups.shuffled(np.full(size, group), np.arange(size), seed)
    while len(good) < most and len(good) + len(bad) < size:
        ids = order[len(good) + len(bad) :][: min(_SAMPLES_PER_READ, most - len(good))]
        for number, example in zip(ids.tolist(), dataset.read(ids), strict=True):
            result = checker.encode(number, example)
            if isinstance(result, BadSample):
                bad.append(result)
            else:
                good.append(number)
    return good, bad
