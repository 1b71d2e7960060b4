"""Matches the parameters of a live optimizer to those of a saved one, by name or else by position."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardkeep.planner.keys import Part, Path, dotted
from shardkeep.state.modules import without_wrappers
from shardkeep.state.optimizer_naming import GROUPS, NamedOptimizer, Parameter
from shardkeep.state.saved import Saved, SavedLeaf


def saved_parameter(saved: Saved, parameter: Parameter) -> SavedLeaf | None:
    """Return the saved leaf that holds the parameter's weights, or None if the checkpoint has none."""
    found = (saved.locate(path) for path in parameter.paths)
    return next((saved.leaves[at] for at in found if at in saved.leaves), None)


class SavedNames:
    """The names that the optimizer saved at `root` uses for its parameters.

    `listed` is its `param_groups` list if it was saved in torch's layout, and otherwise None.
    """

    def __init__(self, saved: Saved, root: Path, listed: Sequence[Mapping[str, Any]] | None) -> None:
        self._saved = saved
        self._listed = listed
        pairs: list[tuple[Any, Any]] = []
        if listed is not None:
            for group in listed:
                pairs += zip(group["params"], group["params"], strict=True)
                pairs += zip(group.get("param_names", ()), group["params"], strict=False)
        else:
            depth = len(root) + 1
            below = [at for at, _ in saved.under((*root, GROUPS))]
            below += [at for at in saved.kept if at[:depth] == (*root, GROUPS)]
            pairs = [(at[depth], at[depth]) for at in below if len(at) > depth]
        self.names: list[Part] = list(dict.fromkeys(name for _, name in pairs))
        """The saved names (or integer keys), in the saved order."""
        # The first release kept the `_forward_module.` of Fabric's wrapper in these names.
        bare = {
            without_wrappers(s).removeprefix("_forward_module.").removeprefix("module."): name
            for s, name in pairs
            if isinstance(s, str)
        }
        self._by_spelling: dict[Any, Part] = bare | dict(pairs)

    def match(self, named: NamedOptimizer, path: Path) -> list[Part | None]:
        """Return the saved name of each live parameter, or None. Mismatches are added to `Saved.problems`."""
        if not any(isinstance(spelling, str) for spelling in self._by_spelling):
            return self._by_position(named, path)
        found = self._by_name(named.parameters, path)
        if not any(p.paths or name is not None for p, name in zip(named.parameters, found, strict=True)):
            self._saved.problems.append(
                f"{dotted(path)} was saved by parameter name: put its model in the state too"
            )
        return found

    def _by_position(self, named: NamedOptimizer, path: Path) -> list[Part | None]:
        ordered = named.parameters
        if named.fsdp1_module:
            # FSDP1 reorders parameters when it flattens them. Sort them into the order of the saved model,
            # which is the order that the saved optimizer had.
            indexes = {id(p): leaf.index if (leaf := saved_parameter(self._saved, p)) else 0 for p in ordered}
            ordered = sorted(ordered, key=lambda p: (p.group, indexes[id(p)]))
        keys: list[Any] = list(range(len(self.names)))
        if self._listed is not None:
            keys = [key for group in self._listed for key in group["params"]]
            saved_sizes = [len(group["params"]) for group in self._listed]
            if named.sizes != saved_sizes:
                self._saved.problems.append(
                    f"{dotted(path)} was saved by position with groups of {saved_sizes} parameters, "
                    f"but has groups of {named.sizes}"
                )
        by_id = {id(parameter): key for parameter, key in zip(ordered, keys, strict=False)}
        return [by_id.get(id(parameter)) for parameter in named.parameters]

    def _by_name(self, parameters: Sequence[Parameter], path: Path) -> list[Part | None]:
        # Try the path that the weights were saved under first, so that optimizer state follows a rename.
        leaves = [saved_parameter(self._saved, parameter) for parameter in parameters]
        places = [
            [leaf.path, *p.paths] if leaf else p.paths for p, leaf in zip(parameters, leaves, strict=True)
        ]
        long = [self._first([dotted(at) for at in paths]) for paths in places]
        short = [self._first([str(at[-1]) for at in paths]) for paths in places]
        last = [self._first([parameter.label, parameter.name]) for parameter in parameters]
        # One parameter's full path may equal another's name within its module, so try first whichever of the
        # two spellings matches more parameters.
        choices = [*sorted((long, short), key=lambda names: names.count(None)), last]
        found: list[Part | None] = [None] * len(parameters)
        taken: dict[Part, tuple[int, Parameter]] = {}
        # Parameters whose weights are in the checkpoint choose first. The others get the names left over.
        turns = [(names, known) for known in (True, False) for names in choices]
        for turn, (names, known) in enumerate(turns):
            for index, (parameter, name) in enumerate(zip(parameters, names, strict=True)):
                if name is None or found[index] is not None or (leaves[index] is not None) != known:
                    continue
                its_turn, owner = taken.setdefault(name, (turn, parameter))
                if owner.live is parameter.live and owner.paths == parameter.paths:
                    found[index] = name
                elif its_turn == turn:
                    self._saved.problems.append(
                        f"{dotted(path)} has state for one {name}, which could be that of {owner.name} or "
                        f"of {parameter.name}: load it with the parameters that it was saved with"
                    )
        return found

    def _first(self, spellings: Sequence[Any]) -> Part | None:
        return next((self._by_spelling[s] for s in spellings if s in self._by_spelling), None)
