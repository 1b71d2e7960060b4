"""All that the simulation knows of the product's internals."""

import logging
from contextlib import ExitStack, contextmanager
from importlib.metadata import entry_points
from unittest import mock

from shardkeep.backend import register_plugin
from shardkeep.checkpointer.retention import Retention
from shardkeep.cli import pruning
from shardkeep.coordinator import group, hosted, launch, timed_calls, topology
from shardkeep.registry import plugins, target, text
from shardkeep_backends.formats.native import bundles
from simulation import scheduler
from simulation.key_value import HostedStore
from simulation.substitution import per_process, product_modules, substituted

MANIFEST = "shardkeep.json"


def prune(root, rules, stale_after):
    """`shardkeep prune --yes`."""
    pruning.run(root, [f"stale_after={stale_after}"], Retention(**rules), True)


def _coordinator():
    process = scheduler.active.current.process
    if process.size == 1:
        return group.alone()
    ranks = range(process.size)
    made = group.Coordinator(process.kv, process.rank, ranks, collectives=lambda: process.collectives)
    made.builds_tree = bool(process.job.ranks_per_node)
    return made


def _host_of(_):
    process = scheduler.active.current.process
    return f"node{process.rank // process.job.ranks_per_node}"


def _start_server(public):
    return HostedStore(scheduler.active, scheduler.active.current.process.job.faults)


def _remembering(function, key):
    results = {}

    def remembered(*arguments, **keywords):
        name = key(*arguments, **keywords)
        if name not in results:
            results[name] = function(*arguments, **keywords)
        return results[name]

    return remembered


def _built_in(group):
    return [point for point in entry_points(group=group) if point.value.startswith("shardkeep_backends.")]


@contextmanager
def product_simulated(plugin):
    """Run the product on the scheduler, with its built-in plugins and `plugin`."""
    product_modules()
    own = per_process(_coordinator)
    extra = {
        group.coordinator_of: lambda _: own(),
        # Resolving URIs and options is pure, and would take much of the running time.
        target.resolve: _remembering(target.resolve, lambda *given, **named: repr((given, named))),
        hosted.host_of: _host_of,
        hosted.start_server: _start_server,
        hosted.connect: lambda address, _: scheduler.active.servers[address[1]],
        pruning.complain: lambda *_: None,
        launch.process_start: lambda: scheduler.active.current.process.started,
    }
    settings = _remembering(
        target.Target.settings, lambda t, format: (t.scheme, t.location, repr(t.given), id(format))
    )
    replacements = [
        # A registry of its own, so that no installed observer hears of simulated steps.
        (plugins, "_registry", None),
        (plugins, "entry_points", _built_in),
        (plugins.Registry, "formats", _remembering(plugins.Registry.formats, id)),
        (target.Target, "settings", settings),
        # Results are remembered by the repr of the options, so it must show the value of a command's option.
        (text.Text, "__repr__", lambda option: f"Text({option.text!r})"),
        # The simulated key-value store always answers, so no thread is needed to give up on it.
        (timed_calls.TimedCaller, "call", lambda _, function, *__: function()),
        (topology, "FAN_OUT", 2),
        # Each subtree gets objects of its own, as a large one does.
        (bundles, "_TINY", 0),
        (logging.getLogger("shardkeep"), "disabled", True),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        stack.enter_context(register_plugin(plugin, "simulation"))
        stack.enter_context(substituted(extra, shared={plugins.__name__}))
        yield
