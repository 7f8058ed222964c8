"""Which members of a tar form one sample."""

from __future__ import annotations

import re
from functools import lru_cache

from wdsmodule.formats.names import SAFETENSORS, alternatives, field_kind, is_hidden, is_media_field
from wdsmodule.formats.tar.headers import Member, Members

Group = tuple[bytes, dict[bytes, Member]]  # a key and its fields

_METADATA = re.compile(rb"__[^/]*__(/|$)")  # what the webdataset library passes over
_MOST_VIEWS = 16  # more images than this under one key are separate files with dots in their names


def as_text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


@lru_cache(maxsize=1024)
def _is_hidden_folder(folder: bytes) -> bool:
    return any(is_hidden(as_text(part)) for part in folder.split(b"/")) or bool(_METADATA.match(folder))


def key_and_field(name: bytes, *, in_hidden_folders: bool = False) -> tuple[bytes, bytes] | None:
    """Cut a name at the first dot of its last part. Litter and names without a dot give None."""
    base = name.rfind(b"/") + 1
    dot = name.find(b".", base)
    if dot <= base or name.endswith((b"/", b"Thumbs.db", b"desktop.ini")):
        return None
    if base and not in_hidden_folders and _is_hidden_folder(name[:base]):
        return None
    return name[:dot], name[dot + 1 :].lower()


@lru_cache(maxsize=1024)
def _census(fields: tuple[bytes, ...], main_field: str | None) -> tuple[int, int, bool]:
    """Count the images and the rest, and say whether `main_field` picks a field."""
    names = [as_text(field) for field in fields]
    media = sum(is_media_field(name) and not name.endswith(SAFETENSORS) for name in names)
    picked = main_field is not None and any(field in names for field, _ in alternatives(main_field))
    return media, len(names) - media, picked


def _at_last_dot(members: dict[bytes, Member]) -> list[Group]:
    groups: dict[bytes, dict[bytes, Member]] = {}
    for member in members.values():
        key, _, field = member[0].rpartition(b".")
        groups.setdefault(key, {})[field.lower()] = member
    return list(groups.items())


def _has_image_and_target(members: dict[bytes, Member]) -> bool:
    kinds = {field_kind(as_text(field)) for field in members}
    return bool(kinds & {"image", "array"}) and bool(kinds & {"label", "caption", "json"})


def regrouped(group: Group, main_field: str | None, *, loose_files: bool) -> list[Group]:
    """Split a group whose dots turn out to be part of its files' names."""
    members = group[1]
    media, others, picked = _census(tuple(members), main_field)
    if media < 2 or picked:
        return [group]
    if not others and (loose_files or media > _MOST_VIEWS):
        return [piece for field, member in members.items() for piece in _at_last_dot({field: member})]
    pieces = _at_last_dot(members)
    return pieces if sum(_has_image_and_target(fields) for _, fields in pieces) > 1 else [group]


def group_members(contents: Members, main_field: str | None) -> tuple[list[Group], str | None]:
    """Return the whole samples in stored order, and what is wrong with the shard."""
    groups, repeated = _by_key(contents.members, in_hidden_folders=False)
    if not groups:  # the whole data set may have been packed from under a hidden folder
        groups, repeated = _by_key(contents.members, in_hidden_folders=True)
    problem = contents.problem
    if problem and groups:
        cut = key_and_field(contents.cut_member or b"")
        if cut:
            groups = [group for group in groups if group[0] != cut[0]]
        elif len(groups) > 1 and groups[-1][1].keys() < groups[-2][1].keys():
            groups.pop()
    if repeated:
        problem = problem or f"has a duplicate key, {as_text(next(iter(repeated)))!r}"
        # Copies with equal fields are whole samples; otherwise there is no telling which member is whose.
        shapes: dict[bytes, set[frozenset[bytes]]] = {}
        for key, members in groups:
            shapes.setdefault(key, set()).add(frozenset(members))
        groups = [group for group in groups if len(shapes[group[0]]) == 1]

    censuses = [_census(fields, main_field) for fields in {tuple(members) for _, members in groups}]
    with_media = [others for media, others, _ in censuses if media]
    archived_folder = bool(with_media) and not any(with_media) and any(b"/" in key.lstrip(b"./") for key, _ in groups)
    if archived_folder:  # as on disk, a README beside the images is no sample
        groups = [group for group in groups if _census(tuple(group[1]), main_field)[0]]
    if any(media > 1 for media, _, _ in censuses):
        groups = [piece for group in groups for piece in regrouped(group, main_field, loose_files=archived_folder)]
    return groups, problem


def _by_key(members: list[Member], *, in_hidden_folders: bool) -> tuple[list[Group], dict[bytes, None]]:
    groups: list[Group] = []
    latest: dict[bytes, dict[bytes, Member]] = {}
    repeated: dict[bytes, None] = {}
    for member in members:
        if (parts := key_and_field(member[0], in_hidden_folders=in_hidden_folders)) is None:
            continue
        key, field = parts
        fields = latest.get(key)
        if fields is None or field in fields:
            if fields is not None:
                repeated[key] = None
            fields = latest[key] = {}
            groups.append((key, fields))
        fields[field] = member
    return groups, repeated
