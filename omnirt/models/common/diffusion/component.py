"""A module of diffusers or transformers in a checkpoint's subfolder: its sizes without its weights, and its loading."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from omnirt.errors import ConfigError, first_line
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import StoredWeights
from omnirt.models.common.diffusion import declared, splitting
from omnirt.models.common.diffusion.modules import Forward, ancestors, around, matching
from omnirt.models.common.diffusion.offload import Offload
from omnirt.models.common.diffusion.parts import Part, Projection, Weight
from omnirt.models.common.diffusion.splitting import Cut, Plan
from omnirt.parallel.group import Group
from omnirt.pipelines.diffusion import LoadContext

T = TypeVar("T")


class _Hollow(TorchFunctionMode):
    """Weights are made on the meta device. The tables that a constructor computes, which no file holds, are real."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            return func(*args, **kwargs | {"device": "meta"})
        if getattr(func, "__name__", "").endswith(("normal_", "uniform_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


@dataclass(frozen=True, slots=True)
class _Slot:
    """Where a weight goes."""

    names: Sequence[str]  # several, if it is tied
    blank: Tensor
    dtype: torch.dtype
    cut: Cut | None


class Loaded:
    """One rank's part of a component. `module` is the library's own."""

    def __init__(self, module: nn.Module, offload: Offload, left_out: Offload) -> None:
        self.module: Any = module
        self.offload, self._left_out = offload, left_out
        self._modules = {path: module.get_submodule(path) for path in left_out.parts}
        self._visited: str | None = None
        self._answers: Mapping[str, Any] = {}
        offload.attach(module)
        for path, absent in self._modules.items():
            around(absent, partial(self._answer, path))

    def visit(self, work: Callable[[nn.Module], T]) -> dict[str, T]:
        """By path, what `work` makes of each module that was left out, whose weights are on the device meanwhile."""
        made = {}
        with self._left_out.passing():
            for path, module in self._modules.items():
                try:
                    self._visited = path
                    with self._left_out.turn(path):
                        made[path] = work(module)
                finally:
                    self._visited = None
        return made

    @contextmanager
    def answering(self, answers: Mapping[str, Any]) -> Iterator[None]:
        """Meanwhile each module that was left out returns what `answers` has for its path."""
        self._answers = answers
        try:
            yield
        finally:
            self._answers = {}

    def _answer(self, path: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if path == self._visited:
            return forward(*args, **kwargs)
        if path not in self._answers:
            raise RuntimeError(f"{path} was left out, and is called without an answer")
        return self._answers[path]


class Component:
    def __init__(
        self,
        checkpoint: Checkpoint,
        subfolder: str,
        kind: str | None = None,  # a class of transformers, if not the one that the config names
        *,
        plan: Plan | None = None,  # for tensor parallelism, if not the class's own
        adapt: Callable[[Any], None] | None = None,  # changes the module before it has weights, as by dropping layers
    ) -> None:
        self.checkpoint, self.subfolder = checkpoint, subfolder.rstrip("/")
        self._kind, self._plan, self._adapt = kind, plan, adapt

    @cached_property
    def blank(self) -> Any:
        """The module with its weights on the meta device."""
        return self._build()

    @property
    def config(self) -> Any:
        """The library's own, with the class's defaults."""
        return self.blank.config

    @property
    def plan(self) -> Plan:
        """Empty if it cannot be split."""
        return declared.tensor_plan(self.blank) if self._plan is None else self._plan

    def download(self) -> None:
        """Also refuses files in which a weight is missing, damaged or misshapen."""
        self._stored(self.blank, self._slots(self.blank, torch.float32, {}, ())[""])

    def check_split(self, ranks: int) -> None:
        splitting.cuts(self.blank, self.plan, Group(0, ranks), self.subfolder)

    def weight_bytes(
        self, dtype: torch.dtype, ranks: int = 1, offload: bool = False, left_out: Sequence[str] = ()
    ) -> int:
        """The most that one rank has on its device."""
        cuts = splitting.cuts(self.blank, self.plan, Group(0, ranks), self.subfolder)
        layers, absent = declared.layers(self.blank) if offload else {}, self._absent(self.blank, left_out)
        sizes: Counter[str] = Counter()
        for path, slots in self._slots(self.blank, dtype, cuts, {*layers, *absent}).items():
            sizes[path] = sum(slot.blank.numel() * slot.dtype.itemsize // (ranks if slot.cut else 1) for slot in slots)
        return sizes[""] + max(sum(sorted(sizes[path] for path in paths)[-2:]) for paths in (layers, absent))

    def load(
        self,
        studio: LoadContext,
        group: Group | None = None,  # the ranks that share its weights
        offload: bool = False,
        left_out: Sequence[str] = (),  # patterns of modules that are on the device only in `Loaded.visit`
    ) -> Loaded:
        root, group = self._build(), group or Group()
        cuts = splitting.cuts(root, self.plan if group.size > 1 else {}, group, self.subfolder)
        layers, absent = declared.layers(root), self._absent(root, left_out)
        slots = self._slots(root, studio.dtype, cuts, {*layers, *absent})
        stored = self._stored(root, [slot for some in slots.values() for slot in some])
        splitting.fit(root, cuts, group)
        for path, module in list(root.named_modules()):
            # Elsewhere little time is spent, and some modules use a linear layer's weight without calling it.
            repeated = studio.dtype is not torch.float32 and not layers.keys().isdisjoint(ancestors(path))
            if type(module) is nn.Linear and (path in cuts or repeated):
                root.set_submodule(path, Projection(module, cuts.get(path), group))
        parts = {
            path: Part([_weight(root, slot, stored[slot.names[0]], group) for slot in slots[path]], studio.platform)
            for path in ("", *layers, *absent)
        }
        for path in ("", *(() if offload else layers)):
            parts[path].move_in()
        for name, table in list(root.named_buffers(remove_duplicate=False)):
            if name not in stored:
                setattr(*_place(root, name), studio.platform.upload(table))
        away = ({path: parts[path] for path in paths} for paths in (layers if offload else (), absent))
        return Loaded(root.eval(), *map(Offload, away))

    def _build(self) -> Any:
        where = f"{self.subfolder}/config.json of {self.checkpoint.source}"
        settings = self.checkpoint.json(f"{self.subfolder}/config.json")
        if settings.get("quantization_config"):
            raise ConfigError(f"{where} is that of a quantized model, which omnirt cannot run; use the original")
        if name := settings.get("_class_name"):
            import diffusers

            library, base = diffusers, diffusers.ModelMixin
        else:
            import transformers

            name = self._kind or next(iter(settings.get("architectures") or ()), None)
            library, base = transformers, transformers.PreTrainedModel
        kind: Any = getattr(library, str(name), None)
        if base not in getattr(kind, "__mro__", ()):
            raise ConfigError(f"{where} names {name}, which is no model of {library.__name__} {library.__version__}")
        if "_class_name" in settings:
            build = partial(kind.from_config, settings)
        else:
            build = partial(kind, self.checkpoint.config_in(f"{self.subfolder}/"))
        try:
            with _Hollow(), warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # They are meant for the library's authors.
                root = build()
        except Exception as error:
            raise ConfigError(f"{where} does not describe a {name}: {first_line(error)}") from error
        if self._adapt:
            self._adapt(root)
        return root

    def _absent(self, root: nn.Module, left_out: Sequence[str]) -> list[str]:
        return [path for pattern in left_out for path in matching(root, pattern)]

    def _slots(
        self, root: nn.Module, dtype: torch.dtype, cuts: Mapping[str, Cut], parts: Collection[str]
    ) -> dict[str, list[_Slot]]:
        """By the nearest of `parts` that they lie in, or else under ""."""
        state, tied = root.state_dict(keep_vars=True), defaultdict(list)
        for name, blank in state.items():
            tied[id(blank)].append(name)
        wide, slots = declared.kept_in_float32(root, dtype), defaultdict(list)
        for names in tied.values():
            blank, above = state[names[0]], ancestors(names[0])
            own = dtype if wide.isdisjoint(names[0].split(".")) else torch.float32
            cut = cut if (cut := cuts.get(above[0])) and cut.divides(blank) else None
            part = next((path for path in above if path in parts and len(names) == 1), "")
            slots[part].append(_Slot(names, blank, own if blank.is_floating_point() else blank.dtype, cut))
        return slots

    def _stored(self, root: nn.Module, slots: Sequence[_Slot]) -> dict[str, Tensor]:
        """Views of the files, by every name that the module has for them."""
        stem = "diffusion_pytorch_model" if declared.is_diffusers(root) else "model"
        weights = StoredWeights(self.checkpoint, stem=f"{self.subfolder}/{stem}")
        known, stored = declared.stored_names(root, weights), dict[str, Tensor]()
        for slot in slots:
            name = next((known[name] for name in slot.names if name in known), slot.names[0])
            tensor = weights.stored(name, *slot.blank.shape)
            if slot.blank.is_floating_point() and (tensor.itemsize == 1 or not tensor.is_floating_point()):
                raise ConfigError(f"{name} of {self.checkpoint.source}/{self.subfolder} is quantized; use the original")
            stored |= dict.fromkeys(slot.names, tensor)
        return stored


def _place(root: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return root.get_submodule(path), attribute


def _weight(root: nn.Module, slot: _Slot, stored: Tensor, group: Group) -> Weight:
    pieces, dim = (slot.cut.pieces(stored, group), slot.cut.dim) if slot.cut else ([stored], 0)
    return Weight([_place(root, name) for name in slot.names], pieces, dim, slot.dtype)
