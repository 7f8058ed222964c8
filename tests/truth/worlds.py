"""What Hypothesis draws: a container, a layout and the way in which a user names it."""

from dataclasses import dataclass, replace

from hypothesis import strategies as st

from tests.truth.containers import CONTAINERS, SERVED, TABLES, TARS, WITH_COLUMNS, WITH_FIELDS

SPELLINGS = {
    "none": ["nothing"],
    "c2i": ["number", "name", "decimal", "nested", "cls", "cls and a rival", "declared", "folder", "inner folder"],
    "t2i": ["caption", "txt", "list", "drawn"],
    "multilabel": [
        "marks",
        "marks as text",
        "signed marks",
        "too many marks",
        "labels",
        "names",
        "separated names",
        "columns",
    ],
    "value": ["score", "array"],
}
_NEED_FIELDS = ("cls", "cls and a rival", "folder", "txt")
_NEVER_JOINED = ("nothing", "cls", "cls and a rival", "declared", "folder", "inner folder")
OTHER_ARGUMENTS = ("no target", "captions", "other classes", "outer folders", "fewer classes", "other split", "stored")
_ARRAYS = ("npy", "npz alternatives", "npz weights", "npz of any size", "safetensors")


@dataclass(frozen=True)
class Joins:
    """How the data that is joined lies, and how it is named."""

    layout: str  # "one for all splits", "mapping" or "split folders"
    container: str
    has_one_folder_name: bool
    name_ending: str  # that its keys have besides the samples'
    names_the_join: bool  # in its keys, as in `masks.png`


@dataclass(frozen=True)
class World:
    container: str
    is_remote: bool
    names_repeat: bool  # each split numbers its files from 0
    train_samples: int
    main: str
    has_other_image: bool  # which `extras` names, and so leaves the right one
    target_type: str
    spelling: str
    target_is_joined: bool
    classes: int
    given: str | None  # which of `classes` and `num_classes` is set
    own: tuple[str, ...]  # the roles that lie beside the image
    joined: tuple[str, ...]
    joins: Joins
    recipe: str
    ranks: int
    validation: str  # "val_dir", "val_size", "val_split" or "fold"
    predicts: bool  # on bare images
    users_code: str | None
    transform: str | None  # the library whose pipeline takes the place of the recipe
    has_checkpoint: bool  # whose class list serves a validation without training data
    warmed_by: tuple[str, ...]  # other arguments that have used the cache before
    trains_without_target: bool  # which only validation then has
    steering: str | None  # what is done to the run after its first step
    names_the_image: bool  # in `image_key`, even where it would be found without
    change: str | None  # between a checkpoint at an epoch's end and its resume
    trap: str | None = None  # what makes the plain reading wrong or doubtful, so that setup must refuse
    remedy: tuple[tuple[str, object], ...] = ()  # the arguments that refusals have advised

    @property
    def holds_arrays(self):
        return self.main in _ARRAYS

    @property
    def has_buckets(self):
        return self.recipe == "buckets"

    @property
    def has_unlabelled_sample(self):
        """It is an extra one in validation, whose rival value must not pass for its label."""
        has_room_for_it = self.validation == "val_dir" and self.ranks == 1 and not self.has_buckets
        return self.spelling == "cls and a rival" and has_room_for_it

    @property
    def has_unmoved_array(self):
        """It lies beside an image that training flips or crops at random."""
        has_array = "latent" in (*self.own, *self.joined) or self.spelling == "array"
        has_caption = self.target_type == "t2i" and not self.trains_without_target
        is_fixed = self.recipe == "centre crop" and has_caption and not self.transform
        return has_array and not self.holds_arrays and not is_fixed

    @property
    def holds_out(self):
        return self.validation in ("val_split", "fold")

    @property
    def has_joins(self):
        return bool(self.joined) or self.target_is_joined


def _mains(container):
    if container in WITH_FIELDS:
        return ["png", "jpg", "alternating", *_ARRAYS]
    return ["png", "jpg", "alternating", *(["npy"] if container in (*TABLES, "dataset") else [])]


def _spellings(target_type, container):
    impossible = {
        *(() if container in WITH_FIELDS else _NEED_FIELDS),
        *(() if container in TARS else ["inner folder"]),
        *(() if container in (*TARS, *WITH_COLUMNS) else ["declared"]),
        *(["nested", "list"] * (container in ("csv", "ids"))),
    }
    return [spelling for spelling in SPELLINGS[target_type] if spelling not in impossible]


def _may_lie_beside(role, container):
    if container == "packed":
        return False
    return role != "latent" or container in (*WITH_FIELDS, "dataset")


@st.composite
def worlds(draw):
    return world_from(lambda choices: draw(st.sampled_from(choices)))


def world_from(choose):
    def one_of(*choices):
        return choose(choices)

    container = one_of(*CONTAINERS, *TARS, *TARS)
    is_remote = container in SERVED and one_of(False, True)
    main = one_of(*_mains(container))
    target_type = one_of("none", "c2i", "c2i", "c2i", "t2i", "multilabel", "multilabel", "value")
    spelling = one_of(*_spellings(target_type, container))
    roles = ["latent"] if main in _ARRAYS else ["mask", "control", "latent"]
    places = {role: one_of(None, "joined", "own" if _may_lie_beside(role, container) else None) for role in roles}
    target_is_joined = spelling == "array" or (spelling not in _NEVER_JOINED and one_of(False, True))
    may_have_other_image = container in TARS and main not in _ARRAYS
    has_other_image = may_have_other_image and one_of(False, True)
    has_classes = target_type in ("c2i", "multilabel")
    # The folders in remote tars are not read in advance.
    must_be_given = spelling in ("too many marks", "inner folder") or (is_remote and spelling == "folder")
    recipe = one_of("centre crop", "random crop", "random resized crop", "buckets", "buckets")
    has_buckets = recipe == "buckets"
    given = one_of("classes", *([] if must_be_given else ["num_classes", None])) if has_classes else None
    has_pairs = places.get("mask") or places.get("control")
    transforms = [None, None, None, "v2", "albumentations", *([] if has_pairs else ["views", "wrapped albumentations"])]
    # Without training's labels, only `classes` can name the class that validation lacks.
    may_ignore_target = spelling not in ("nothing", "too many marks") and (given == "classes" or not has_classes)
    validation = one_of("val_dir", "val_dir", "val_size", "val_split", "fold")
    may_have_lone_sample = has_buckets and validation in ("val_split", "fold")  # in a bucket, which none can replace
    other_arguments = [*OTHER_ARGUMENTS, *(["the other image"] if has_other_image else [])]
    world = World(
        container=container,
        is_remote=is_remote,
        names_repeat=one_of(False, True),
        train_samples=one_of(8, 9, 10),
        main=main,
        has_other_image=has_other_image,
        target_type=target_type,
        spelling=spelling,
        target_is_joined=target_is_joined,
        classes=one_of(2, 3, 4),
        given=given,
        own=tuple(role for role in roles if places[role] == "own"),
        joined=tuple(role for role in roles if places[role] == "joined"),
        joins=Joins(
            layout=one_of("one for all splits", "split folders", "mapping"),
            container=one_of("folder", "shards"),
            has_one_folder_name=one_of(False, False, True),
            name_ending=one_of("", "", "_more"),
            names_the_join=one_of(False, True),
        ),
        recipe=recipe,
        transform=None if has_buckets or main in _ARRAYS else one_of(*transforms),
        ranks=one_of(1, 2, 3),
        validation=validation,
        predicts=main not in _ARRAYS and one_of(False, True),
        users_code=one_of(None, None, "sample_transform", "collate_fn"),
        has_checkpoint=one_of(False, True),
        warmed_by=tuple(one_of(*other_arguments) for _ in range(one_of(0, 1, 2))),
        trains_without_target=may_ignore_target and not target_is_joined and one_of(False, True),
        steering=one_of(None, "batch size", None if may_have_lone_sample else "exclude"),
        change=one_of(None, None, "grown", "shrunk", "split seed", "exclude", "size"),
        names_the_image=container in WITH_FIELDS and one_of(False, True),
    )
    return replace(world, trap=one_of(None, None, None, *_traps(world)))


def _traps(world):
    if world.validation == "val_split" and not world.has_joins:
        yield "one path for both splits"
    has_values = world.spelling not in ("folder", "inner folder", "declared") and not world.has_unlabelled_sample
    if has_values and not world.holds_out and not world.has_joins and not world.names_repeat:
        yield "a column of splits"
    if world.spelling == "folder" and world.container in ("folder", "zip") and world.given != "classes":
        yield "a table beside the folders"
    if world.container == "packed":
        yield "a damaged manifest"


def names_columns(container):
    return container in (*TABLES, *WITH_COLUMNS)
