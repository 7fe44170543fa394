"""Entry points in the group "zoo" -> the one plugin that owns a model."""

import copy
import difflib
import json
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points, version
from importlib.resources import files
from typing import Any

import pluggy
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from zoo_core import hookspecs
from zoo_core.discovery.catalog import Family, NamedModel
from zoo_core.discovery.model_hooks import FamilyHooks
from zoo_core.errors import ZooError, first_line
from zoo_core.host.importing import import_pypto


@dataclass(frozen=True)
class Plugin:
    """One entry point that loaded. A distribution may have several."""

    distribution: str
    version: str
    entry_point: str
    family: Family
    _manager: pluggy.PluginManager
    module: object

    def call(self, hook: str, **arguments: object) -> Any:
        if hook != "list_models":
            import_pypto()  # quietly, before the plugin does
        return _call_only(self._manager, self.module, hook, arguments)


def _call_only(
    manager: pluggy.PluginManager, module: object, hook: str, arguments: dict[str, object]
) -> Any:
    others = manager.get_plugins() - {module}
    return manager.subset_hook_caller(hook, remove_plugins=others)(**arguments)


@dataclass(frozen=True)
class BrokenPlugin:
    distribution: str
    version: str
    reason: str


class Registry:
    """The installed plugins, or those of `points`. One that fails to load harms no other."""

    def __init__(self, points: Iterable[EntryPoint] | None = None) -> None:
        self.plugins: list[Plugin] = []
        self.broken: list[BrokenPlugin] = []
        self._manager = pluggy.PluginManager("zoo")
        self._manager.add_hookspecs(hookspecs)
        self._hooks = set(vars(self._manager.hook))
        # pluggy's own loader catches no errors, and silently skips duplicate names.
        found = entry_points(group="zoo") if points is None else points
        for point in sorted(found, key=lambda point: point.name):
            origin = (point.dist.name, point.dist.version) if point.dist else (point.name, "")
            try:
                with redirect_stdout(sys.stderr):  # a stray print would spoil --json
                    self.plugins.append(self._load(point, *origin))
            except (Exception, SystemExit) as error:
                kind = "" if isinstance(error, ZooError) else f"{type(error).__name__}: "
                self.broken.append(BrokenPlugin(*origin, kind + first_line(error)))

    def _load(self, point: EntryPoint, distribution: str, version: str) -> Plugin:
        _require_this_core(point)
        module = point.load()
        if isinstance(hooks := getattr(module, "hooks", None), FamilyHooks):
            module = copy.copy(hooks)  # pluggy registers an object only once
        name = f"{distribution}:{point.name}"
        try:
            self._manager.register(module, name)
            self._check_hooks(module)
            family = _call_only(self._manager, module, "list_models", {})
            if not isinstance(family, Family):
                raise ZooError("list_models must return a zoo_core.Family")
        except BaseException:
            self._manager.unregister(name=name)
            raise
        return Plugin(distribution, version, point.name, family, self._manager, module)

    def _check_hooks(self, module: object) -> None:
        implemented = {hook.name for hook in self._manager.get_hookcallers(module) or ()}
        for unknown in sorted(implemented - self._hooks):
            nearest = "".join(difflib.get_close_matches(unknown, self._hooks, n=1))
            raise ZooError(f"there is no hook {unknown}{nearest and f' (did you mean {nearest}?)'}")
        if missing := sorted(hookspecs.REQUIRED - implemented):
            raise ZooError(f"it does not implement {', '.join(missing)}")

    def only(self, distribution: str | None) -> "Registry":
        """With just the plugin that a user chose, if they chose one."""
        if distribution is None:
            return self
        chosen, wanted = copy.copy(self), canonicalize_name(distribution)
        chosen.plugins = [p for p in self.plugins if canonicalize_name(p.distribution) == wanted]
        if not chosen.plugins:
            names = ", ".join(plugin.distribution for plugin in self.plugins) or "none"
            raise ZooError(
                f"there is no plugin {distribution!r} (loaded: {names}).{self._about_broken()}"
            )
        return chosen

    def models(self) -> list[tuple[Plugin, NamedModel]]:
        return [(plugin, model) for plugin in self.plugins for model in plugin.family.models]

    def named(self, name: str) -> tuple[Plugin, NamedModel] | None:
        found = [pair for pair in self.models() if pair[1].name.casefold() == name.casefold()]
        _refuse_rivals([plugin for plugin, _ in found], f"the model {name}")
        return found[0] if found else None

    def serving(self, model_type: object) -> Plugin:
        found = [plugin for plugin in self.plugins if model_type in plugin.family.model_types]
        _refuse_rivals(found, f"model_type {model_type!r}")
        if not found:
            served = sorted({t for plugin in self.plugins for t in plugin.family.model_types})
            known = _known_plugins().items()
            package = next((name for name, row in known if model_type in row["model_types"]), None)
            advice = (
                f"The package {package} serves it" if package else "`zoo new-plugin` starts one"
            )
            raise ZooError(
                f"no installed plugin serves model_type {model_type!r} "
                f"(served: {', '.join(served) or 'none'}). {advice}.{self._about_broken()}"
            )
        return found[0]

    def unknown_model(self, name: str) -> ZooError:
        installed = {canonicalize_name(plugin.distribution) for plugin in self.plugins}
        for package, row in _known_plugins().items():
            if package not in installed and name.casefold().startswith((*row["name_prefixes"],)):
                return ZooError(
                    f"no installed plugin lists the model {name!r}. "
                    f"Its family is in the package {package}.{self._about_broken()}"
                )
        names = [model.name for _, model in self.models()]
        nearest = difflib.get_close_matches(name.casefold(), names)
        hint = f"Did you mean {', '.join(nearest)}?" if nearest else "`zoo list` shows the names."
        return ZooError(
            f"unknown model {name!r}: not a listed name, a folder or a hub id. "
            f"{hint}{self._about_broken()}"
        )

    def _about_broken(self) -> str:
        return "".join(f" Plugin {p.distribution} did not load: {p.reason}." for p in self.broken)


def _known_plugins() -> Any:
    """For each package, its model types and how the names of its models start."""
    return json.loads((files(__package__) / "known_plugins.json").read_text())


def _require_this_core(point: EntryPoint) -> None:
    core = version("zoo-core")
    for needed in map(Requirement, point.dist.requires or () if point.dist else ()):
        applies = canonicalize_name(needed.name) == "zoo-core" and not needed.marker
        if applies and not needed.specifier.contains(core, prereleases=True):
            raise ZooError(f"it needs zoo-core{needed.specifier}, and this is {core}")


def _refuse_rivals(plugins: list[Plugin], claimed: str) -> None:
    if len(plugins) > 1:
        rivals = " and ".join(plugin.distribution for plugin in plugins)
        raise ZooError(f"{rivals} both claim {claimed}: choose one with --plugin")
