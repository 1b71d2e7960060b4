"""Describes the public surface as text. Run it to add the new lines to public_surface.txt."""

import ast
import dataclasses
import inspect
import io
import json
import re
import tempfile
import types
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

import msgspec
import torch
import typer

import shardkeep as sk
from shardkeep.backend import BlockLayerBackend, FormatBackend, LayerBackend, StoreBackend
from shardkeep.cli import main
from shardkeep.cli.commands import app
from shardkeep.cli.exits import Exit
from shardkeep.registry import hooks
from shardkeep.registry.options import CORE_OPTIONS
from shardkeep.registry.plugins import registry

SNAPSHOT = Path(__file__).with_name("public_surface.txt")
FRAMEWORKS = ("accelerate", "lightning", "transformers", "ray", "torchtitan")
MODULES = ["shardkeep", "shardkeep.backend", "shardkeep.dcp", "shardkeep.testing", "shardkeep.transforms"]
MODULES += [f"shardkeep.integrations.{name}" for name in FRAMEWORKS]
INTERNAL = {
    *("Catalog.holds", "Catalog.pieces_held", "Registration.__init__", "Tier.expired"),
    *("FormatContract.subject", "LayerContract.subject", "StoreContract.open_store", "StoreContract.store"),
}
"""Members that only Shardkeep itself uses."""
SPECIAL = {"__init__", "__enter__", "__exit__"}


def signature(function):
    """Names, kinds and defaults. Annotations may be spelt anew without breaking a caller."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([p for p in parameters if p.name not in ("self", "cls")]))
    return re.sub(r"<function .*? at 0x\w+>", "<function>", text)


def describe_class(name, cls, public):
    bases = [base.__name__ for base in cls.__mro__[1:] if base in public or base is Exception]
    yield f"class {name}" + (f"({bases[0]})" if bases else "")
    fields = ()
    if issubclass(cls, msgspec.Struct):
        # Its signature cannot be asked for, since some annotations name torch without importing it.
        fields, defaults = cls.__struct_fields__, cls.__struct_defaults__
        required = len(fields) - len(defaults)
        optional = [f"{field}={value!r}" for field, value in zip(fields[required:], defaults, strict=True)]
        yield f"{name}({', '.join([*fields[:required], *optional])})"
    elif dataclasses.is_dataclass(cls):
        fields = [field.name for field in dataclasses.fields(cls)]
        yield f"{name}{signature(cls)}"
    members = {}
    for base in reversed(cls.__mro__):
        # What a public base has is listed there.
        if base is cls or (base.__module__.startswith("shardkeep") and base not in public):
            members |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    for key, member in members.items():
        hidden = key.startswith(("_", "test_")) and (key not in SPECIAL or fields)
        dictated = key != "__init__" and any(
            key in vars(base) for base in cls.__mro__ if base.__module__.startswith("torch.")
        )
        if hidden or dictated or key in fields or f"{cls.__name__}.{key}" in INTERNAL:
            continue
        if isinstance(member, types.FunctionType | staticmethod | classmethod):
            if member.__module__.startswith("shardkeep"):
                abstract = " abstract" * (key in getattr(cls, "__abstractmethods__", ()))
                yield f"{name}.{key}{signature(getattr(cls, key))}{abstract}"
        else:
            yield f"{name}.{key}" + (f" = {member!r}" if isinstance(member, int | str) else "")


def python_names():
    found = {}
    for module in MODULES:
        imported = import_module(module)
        found |= {f"{module}.{name}": getattr(imported, name) for name in imported.__all__}
    classes = [value for value in found.values() if isinstance(value, type)]
    described = {}
    for name, value in found.items():
        if isinstance(value, type) and described.setdefault(value, name) != name:
            yield f"{name} is {described[value]}"
        elif isinstance(value, type):
            yield from describe_class(name, value, classes)
        elif inspect.isfunction(value):
            yield f"{name}{signature(value)}"
        else:
            yield name + (f" = {value}" if isinstance(value, int) else "")


def plugin_names():
    yield from (f"hook {n}{signature(f)}" for n, f in vars(hooks).items() if n.startswith("shardkeep_"))
    yield from (f"option {option.name} = {option.default!r}" for option in CORE_OPTIONS)
    ours = [plugin for plugin in registry().plugins if plugin.distribution == "shardkeep"]
    for plugin in sorted(ours, key=lambda plugin: plugin.name):
        yield f"plugin {plugin.name}"
        for backend in plugin.declarations:
            kind = type(backend).__name__.removesuffix("Backend").lower()
            for name in backend.schemes if isinstance(backend, StoreBackend) else [backend.name]:
                yield f"{kind} {name}"
                if isinstance(backend, StoreBackend | FormatBackend | LayerBackend | BlockLayerBackend):
                    yield from (f"{kind} {name}: option {o.name} = {o.default!r}" for o in backend.options)


def command_names():
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        name = f"command shardkeep {name}".strip()
        yield " ".join([name, *(p.name.upper() for p in command.params if p.param_type_name == "argument")])
        for flag in (p for p in command.params if p.param_type_name == "option"):
            yield f"{name} {' '.join(flag.opts)} = {flag.default!r}"
    yield from (f"exit code {code.value} {code.name}" for code in Exit)


def json_fields(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from json_fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            # Below these are the user's own names, or a format's.
            if key not in ("details", "metrics", "seconds", "value"):
                yield from json_fields(item, f"{path}.{key}")


def json_names():
    with tempfile.TemporaryDirectory() as root:
        for step, value in [(1, 0.0), (2, torch.nan)]:
            sk.save(f"{root}/step-{step}", {"weight": torch.tensor([value])})
        one, two = f"{root}/step-1", f"{root}/step-2"
        calls = {
            "ls": [root],
            "inspect": [one],
            "verify": [two, "--finite"],
            "diff": [one, two],
            "convert": [one, f"{root}/copy"],
            "prune": [root],
            "delete": [f"{root}/copy"],
            "backends": [],
            "backends URI": [f"peer+file://{root}"],
        }
        for name, arguments in calls.items():
            with redirect_stdout(io.StringIO()) as output:
                main([name.split()[0], *arguments, "--json"])
            fields = sorted(set(json_fields(json.loads(output.getvalue()))))
            yield from (f"json of {name}: {field}" for field in fields)


def describe():
    return [*python_names(), *plugin_names(), *command_names(), *json_names()]


def parameters(line):
    """Split a line into its name, its positional parameters, and the text of each parameter's default."""
    name, text = re.fullmatch(r"([\w.]+)(\(.*\))", line).groups()
    found = ast.parse(f"def f{re.sub('<(factory|function)>', '...', text)}: pass").body[0].args
    positional = [parameter.arg for parameter in found.args]
    names = [*positional, *(parameter.arg for parameter in found.kwonlyargs)]
    defaults = [*[None] * (len(positional) - len(found.defaults)), *found.defaults, *found.kw_defaults]
    return name, positional, {n: d and ast.unparse(d) for n, d in zip(names, defaults, strict=True)}


def extends(line, recorded):
    """Whether the signature `line` takes every call that `recorded` took, with the same meaning.

    A hook or a method of a backend class cannot be extended, because plugins implement the recorded form.
    """
    if not all(re.fullmatch(r"[\w.]+\(.*\)", text) for text in (line, recorded)):
        return False
    name, old_positional, old = parameters(recorded)
    if not line.startswith(f"{name}(") or re.fullmatch(r"shardkeep\.backend\.\w+\.(?!__init__)\w+", name):
        return False
    _, positional, new = parameters(line)
    return (
        positional[: len(old_positional)] == old_positional
        and old.items() <= new.items()
        and all(new[added] is not None for added in new.keys() - old.keys())
    )


if __name__ == "__main__":
    recorded = SNAPSHOT.read_text().splitlines()
    SNAPSHOT.write_text("\n".join([*recorded, *(line for line in describe() if line not in recorded)]) + "\n")
