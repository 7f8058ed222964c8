"""Parsing the command line, and printing reports."""

from __future__ import annotations

import collections.abc
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from importlib.metadata import version
from inspect import Parameter, getdoc, signature
from typing import Any, Literal, get_args, get_origin, get_type_hints

import docstring_parser
from jsonargparse import ArgumentError, ArgumentParser

from wdsmodule.errors import DataError, DataWarning
from wdsmodule.sample import BadSample
from wdsmodule.storage.secrets import redact
from wdsmodule.tools.bench import bench
from wdsmodule.tools.cache import cache
from wdsmodule.tools.dump import dump
from wdsmodule.tools.index import index
from wdsmodule.tools.inspect import inspect
from wdsmodule.tools.pack import pack
from wdsmodule.writing.team import Team, with_other_tasks

COMMANDS: dict[str, Callable[..., dict[str, Any]]] = {f.__name__: f for f in (pack, index, inspect, dump, bench, cache)}
_TEAM_COMMANDS = ("pack", "index")  # the tasks of a launcher share the work of these
_MOST_SHOWN = 12  # entries of a mapping, outside --json


def _parsing_options(hint: Any) -> dict[str, Any]:
    """Say how to parse a parameter. Paths and names stay plain strings, never YAML."""
    if hint is bool:
        return {"action": "store_true"}
    if get_origin(hint) is Literal:
        return {"choices": list(get_args(hint))}
    if get_origin(hint) is collections.abc.Sequence:
        return {"nargs": "+", **_parsing_options(get_args(hint)[0])}
    kinds = [kind for kind in get_args(hint) if kind is not type(None)]
    if kinds:
        return _parsing_options(str if str in kinds else kinds[0])
    return {} if hint is str else {"type": hint}


def command_parser(function: Callable[..., Any]) -> ArgumentParser:
    docs, hints = docstring_parser.parse(getdoc(function) or ""), get_type_hints(function)
    helps = {param.arg_name.lstrip("*"): (param.description or "").replace("%", "%%") for param in docs.params}
    parser = ArgumentParser(description=docs.short_description, exit_on_error=False)
    for name, parameter in signature(function).parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            parser.add_argument(name, metavar=name.upper(), nargs="*", default=[], help=helps[name])
        elif parameter.default is Parameter.empty:
            parser.add_argument(name, metavar=name.upper(), help=helps[name])
        else:
            flag = "--" + name.replace("_", "-")
            parser.add_argument(flag, default=parameter.default, help=helps[name], **_parsing_options(hints[name]))
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    return parser


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="wdsmodule", description="Make, check and time image data sets.", exit_on_error=False)
    parser.add_argument("--version", action="version", version=f"wdsmodule {version('wdsmodule')}")
    commands = parser.add_subcommands(dest="command")
    for name, function in COMMANDS.items():
        subparser = command_parser(function)
        commands.add_subcommand(name, subparser, help=subparser.description)
    return parser


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        shown = [f"{name} {_inline(item)}" for name, item in list(value.items())[:_MOST_SHOWN]]
        return ", ".join(shown) + (f", and {len(value) - _MOST_SHOWN:,} more" if len(value) > _MOST_SHOWN else "")
    if value is None:
        return "unknown"
    return f"{value:,}" if isinstance(value, (int, float)) else str(value)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    for key, value in report.items():
        name = key.replace("_", " ")
        if key == "yaml":
            yield from ("", *value.splitlines())
        elif key == "doubts":
            yield f"doubts: {len(value):,}"
            yield from (f"  {doubt['name']}: {doubt['finding']} {doubt['remedy']}" for doubt in value)
        elif isinstance(value, list):
            yield f"{name}: {len(value):,}" if key != "sweep" else f"{name}:"
            for item in value:
                yield f"  {BadSample(**item) if isinstance(item, dict) and 'reason' in item else _inline(item)}"
        elif key == "splits":
            yield from (f"{split}: {_inline(totals)}" for split, totals in value.items())
        elif value is not None or key in ("samples", "classes"):
            yield f"{name}: {_inline(value)}"


def _printable(line: str) -> str:
    """Names come from the data, and must not reach the terminal as control sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)


def _fail(message: object) -> None:
    print(_printable(f"wdsmodule: error: {' '.join(str(message).split())}"), file=sys.stderr)


def _dashed(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _call(function: Callable[..., dict[str, Any]], options: dict[str, Any]) -> dict[str, Any]:
    """Pass the options by name, even where the function takes one of them as `*args`."""
    call = signature(function).bind_partial()
    call.arguments.update(options)
    return function(*call.args, **call.kwargs)


def main(arguments: Sequence[str] | None = None) -> int:
    words = [_dashed(word) for word in (sys.argv[1:] if arguments is None else arguments)]
    try:
        parsed = _parser().parse_args(words or ["--help"])
    except ArgumentError as error:
        _fail(f"{redact(str(error))}. See `wdsmodule {words[0] + ' ' if words[0] in COMMANDS else ''}--help`.")
        return 2
    options = parsed[parsed.command].as_dict()
    as_json = options.pop("json")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            _printable(f"wdsmodule: warning: {message}"), file=sys.stderr
        )
        try:
            with with_other_tasks(words) if parsed.command in _TEAM_COMMANDS else nullcontext(Team()) as team:
                if team.rank:
                    warnings.simplefilter("ignore", DataWarning)  # the first task gives the same warnings
                report = _call(COMMANDS[parsed.command], options)
        except (DataError, OSError) as error:
            _fail(error)
            return 1
        except KeyboardInterrupt:
            _fail("interrupted")
            return 130
    if team.rank:
        return 0
    text = json.dumps(report, indent=2) if as_json else "\n".join(map(_printable, _lines(report)))
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at its exit
    fails_verification = options.get("verify") and report.get("bad_samples")
    return 1 if report.get("doubts") or report.get("bad_shards") or fails_verification else 0
