"""Declares the subcommands and their arguments.

Each imports its implementation lazily, so `--help` is quick.
"""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from shardkeep.cli.output import Result, complain, progress_bar, show, size

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Uri = Annotated[str, Argument(metavar="URI", help="A path, or [format+][layer+]store://location.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Options = Annotated[
    list[str] | None,
    Option("--option", "-o", metavar="NAME=VALUE", help="An option, such as storage_options.anon=true."),
]
SideOptions = Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="An option of this side alone.")]
Keys = Annotated[
    list[str] | None, Option("--keys", "-k", metavar="GLOB", help="Only these keys. May be repeated.")
]
Subtree = Annotated[str | None, Option(metavar="KEY", help="Only what is below this key, without it.")]
RootUri = Annotated[str, Argument(metavar="ROOT", help="The path or URI of the folder that holds step-N.")]
StepNumber = Annotated[int, Argument(metavar="STEP", help="The number of a committed step.")]

_COMMAND = "A program and its arguments, in which {uri} and {step} are filled in."
_FORMAT_HINT = re.compile(r"^\w+\+|\.(pt|pth|bin|safetensors)$")
"""Matches a destination, such as `out.pt` or `hf+out`, that seems meant to choose a format but does not."""


def _finish(result: Result, as_json: bool) -> None:
    raise typer.Exit(show(result, as_json))


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        _finish(Result(None, [f"shardkeep {version('shardkeep')}"]), False)


@app.callback()
def shardkeep(
    traceback: Annotated[bool, Option("--traceback", help="Show the traceback of an error.")] = False,
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """List, inspect, check, compare, convert and prune checkpoints, in any format and store.

    \b
    Exit codes:
      0 success                         4 the checkpoint is damaged
      1 differences, or NaN or Inf      5 the destination is taken
      2 bad arguments                   6 a backend or its storage failed
      3 no checkpoint there             7 an unexpected error
    """


@app.command()
def ls(uri: Uri, option: Options = None, json: Json = False) -> None:
    """List the steps under a root, with incomplete saves."""
    from shardkeep.cli import listing

    _finish(listing.run(uri, option), json)


@app.command()
def inspect(
    uri: Uri,
    keys: Keys = None,
    depth: Annotated[int | None, Option(min=1, metavar="N", help="Levels of the tree to show.")] = None,
    option: Options = None,
    json: Json = False,
) -> None:
    """Show a tree of keys, shapes, dtypes and sizes."""
    from shardkeep.cli import inspecting

    _finish(inspecting.run(uri, option, keys or [], depth), json)


@app.command()
def verify(
    uri: Uri,
    finite: Annotated[bool, Option("--finite", help="Also find the tensors that hold NaN or Inf.")] = False,
    option: Options = None,
    json: Json = False,
) -> None:
    """Read every byte, and name all that is damaged."""
    from shardkeep.cli import verifying

    _finish(verifying.run(uri, option, finite), json)


@app.command()
def diff(
    first: Annotated[str, Argument(metavar="FIRST", help="A path or a URI.")],
    second: Annotated[str, Argument(metavar="SECOND", help="Another, of any format and store.")],
    keys: Keys = None,
    tolerance: Annotated[float, Option(min=0, metavar="X", help="Elements this close count as equal.")] = 0,
    first_subtree: Subtree = None,
    second_subtree: Subtree = None,
    option: Options = None,
    first_option: SideOptions = None,
    second_option: SideOptions = None,
    json: Json = False,
) -> None:
    """Compare keys, shapes, dtypes and every element."""
    from shardkeep.cli import comparing
    from shardkeep.cli.settings import for_each
    from shardkeep.operations.diff import DiffInput

    ours, theirs = for_each(option, (first, first_option, False), (second, second_option, False))
    sources = DiffInput(first, ours, first_subtree), DiffInput(second, theirs, second_subtree)
    _finish(comparing.run(*sources, keys or [], tolerance), json)


@app.command()
def convert(
    src: Annotated[str, Argument(metavar="SRC", help="A path or a URI. Its format is detected.")],
    dst: Annotated[str, Argument(metavar="DST", help="Native, unless it names a format, as hf+file://out.")],
    keys: Keys = None,
    subtree: Subtree = None,
    dtype: Annotated[str | None, Option(metavar="NAME", help="Convert floats, as to bfloat16.")] = None,
    transforms: Annotated[Path | None, Option(metavar="FILE", help="A JSON list of transforms.")] = None,
    invert: Annotated[bool, Option("--invert", help="Undo the transforms.")] = False,
    model: Annotated[
        str | None, Option(metavar="URI", help="A folder whose config.json names the transformers model.")
    ] = None,
    average: Annotated[
        list[str] | None, Option(metavar="URI", help="Average SRC with this checkpoint. May be repeated.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a checkpoint at DST.")] = False,
    timeout: Annotated[float, Option(metavar="SECONDS", help="How long to go without progress.")] = 600,
    option: Options = None,
    src_option: SideOptions = None,
    dst_option: SideOptions = None,
    json: Json = False,
) -> None:
    """Export, consolidate, dequantize or copy a checkpoint."""
    from shardkeep.cli.settings import for_each, read_transforms

    listed = read_transforms(transforms, invert)
    src_options, dst_options = for_each(option, (src, src_option, False), (dst, dst_option, True))
    with progress_bar("Converting") as progress:
        from shardkeep.checkpointer.naming import with_steps
        from shardkeep.operations.convert import convert

        call = partial(
            convert,
            dst=dst,
            keys=keys or None,
            subtree=subtree,
            dtype=dtype,
            transforms=listed,
            model=model,
            overwrite=overwrite,
            timeout=timeout,
            src_options=src_options,
            dst_options=dst_options,
            progress=progress,
        )
        named = [(uri, src_options) for uri in (*(average or ()), src)]
        report = with_steps(lambda *sources: call(sources), named, timeout=timeout)
    if _FORMAT_HINT.search(dst) and "+" not in "".join(dst.split("://")[:-1]):
        complain(
            "warning",
            f"{dst} is a folder in the {report.format} format: only a prefix with :// chooses another, "
            "as in torch+file://model.pt or hf+file://export.",
        )
    line = f"Wrote {size(report.bytes)} to {report.uri} ({report.format}) in {report.seconds['total']:.1f} s."
    _finish(Result(report, [line]), json)


@app.command()
def prune(
    uri: Uri,
    keep_last: Annotated[int | None, Option(min=1, metavar="N", help="Keep the N newest steps.")] = None,
    keep_every: Annotated[int | None, Option(min=1, metavar="N", help="Keep multiples of N.")] = None,
    keep_best: Annotated[int | None, Option(min=1, metavar="N", help="Keep the N best by --metric.")] = None,
    metric: Annotated[str | None, Option(metavar="NAME", help="A metric saved with the steps.")] = None,
    mode: Annotated[str, Option(metavar="min|max", help="Which end of the metric is best.")] = "min",
    pinned: Annotated[
        list[int] | None, Option(metavar="STEP", help="Keep this step. May be repeated.")
    ] = None,
    delete: Annotated[
        list[int] | None,
        Option(metavar="STEP", help="Delete this step, even if it is damaged or pinned. May be repeated."),
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Delete. Without it, only say what would go.")] = False,
    option: Options = None,
    json: Json = False,
) -> None:
    """Delete old steps and stale saves. A dry run without --yes."""
    from shardkeep.checkpointer.retention import Retention
    from shardkeep.cli import pruning

    retention = Retention(
        keep_last=keep_last,
        keep_every=keep_every,
        keep_best=keep_best,
        metric=metric,
        mode=mode,  # type: ignore[arg-type]
        pinned=pinned or (),
    )
    _finish(pruning.run(uri, option, retention, yes, delete or ()), json)


@app.command()
def delete(uri: Uri, option: Options = None, json: Json = False) -> None:
    """Delete one checkpoint, and nothing that Shardkeep did not write."""
    import shardkeep as sk
    from shardkeep.cli.settings import options_from

    if not sk.delete(uri, options=options_from(option)):
        raise sk.CheckpointNotFoundError(f"There is no checkpoint at {uri}.")
    _finish(Result({"deleted": uri}, [f"Deleted {uri}."]), json)


@app.command()
def annotate(
    root: RootUri,
    step: StepNumber,
    metric: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="May be repeated.")] = None,
    pin: Annotated[bool, Option("--pin", help="Keep the step for good.")] = False,
    option: Options = None,
    json: Json = False,
) -> None:
    """Add metrics or a pin to a committed step."""
    from shardkeep.cli import running

    _finish(running.annotate(root, option, step, metric or (), pin), json)


@app.command()
def hold(
    root: RootUri,
    step: StepNumber,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help=_COMMAND)],
    lease: Annotated[float, Option(metavar="SECONDS", help="How long a hold outlives its process.")] = 300,
    option: Options = None,
) -> None:
    """Keep a step from being pruned while a command runs."""
    from shardkeep.cli import running

    raise typer.Exit(running.hold(root, option, step, lease, command))


@app.command()
def follow(
    root: RootUri,
    command: Annotated[list[str] | None, Argument(metavar="[-- COMMAND...]", help=_COMMAND)] = None,
    after: Annotated[int | None, Option(metavar="STEP", help="Skip the steps up to this one.")] = None,
    poll: Annotated[float, Option(metavar="SECONDS", help="How often to look.")] = 10,
    idle: Annotated[float | None, Option(metavar="SECONDS", help="End if no step comes this long.")] = None,
    option: Options = None,
    json: Json = False,
) -> None:
    """Print each step as it commits, or hold it and run a command."""
    from shardkeep.cli import running

    raise typer.Exit(running.follow(root, option, after, poll, idle, command or (), json))


@app.command()
def copy(
    src: Annotated[str, Argument(metavar="SRC", help="The root of a run.")],
    dst: Annotated[str, Argument(metavar="DST", help="A root on any store.")],
    mirror: Annotated[
        bool, Option("--mirror", help="Also delete copies of steps that SRC has pruned.")
    ] = False,
    option: Options = None,
    src_option: SideOptions = None,
    dst_option: SideOptions = None,
    json: Json = False,
) -> None:
    """Copy the steps that DST lacks, with pins and metrics."""
    from shardkeep.cli import running

    _finish(running.copy([(src, src_option), (dst, dst_option)], option, mirror), json)


@app.command()
def drop(
    root: RootUri,
    step: StepNumber,
    keys: Annotated[list[str], Argument(metavar="KEY...", help="Top-level keys, such as optim.")],
    option: Options = None,
    json: Json = False,
) -> None:
    """Remove the optimizer, or other keys, from an old step."""
    from shardkeep.cli import running

    _finish(running.drop(root, option, step, keys), json)


@app.command()
def backends(
    uri: Annotated[str | None, Argument(metavar="[URI]", help="Show only what applies to this URI.")] = None,
    option: Options = None,
    json: Json = False,
) -> None:
    """Show each scheme, its package and options, and load failures."""
    from shardkeep.cli import backends

    _finish(backends.everything(option) if uri is None else backends.of_uri(uri, option), json)
