"""Sizing and loading a pipeline component: a diffusers or transformers model in a subfolder of a checkpoint."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from omnirt.errors import ConfigError, first_line
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import StoredWeights
from omnirt.models.common.diffusion import modules, tensor_parallel
from omnirt.models.common.diffusion.offload import HostWeight, LayerwiseOffload, WeightGroup
from omnirt.models.common.diffusion.tensor_parallel import PlatformLinear, ShardSpec, TensorParallelPlan
from omnirt.parallel.group import Group
from omnirt.pipelines.diffusion import LoadContext

T = TypeVar("T")


class _MetaWeights(TorchFunctionMode):
    """Creates weights on the meta device. Buffers that a constructor computes are in no file, so they stay real."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            return func(*args, **kwargs | {"device": "meta"})
        if getattr(func, "__name__", "").endswith(("normal_", "uniform_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


@dataclass(frozen=True, slots=True)
class _WeightSpec:
    names: Sequence[str]  # several if the weight is tied
    meta: Tensor
    dtype: torch.dtype
    shard: ShardSpec | None


class LoadedComponent:
    """One rank's part of a component. `module` is an instance of the library's own class."""

    def __init__(self, module: nn.Module, offload: LayerwiseOffload, precomputed: LayerwiseOffload) -> None:
        self.module: Any = module
        self.offload, self._precomputed = offload, precomputed
        self.outputs: Mapping[str, Any] = {}  # what each precomputed module returns instead of running, by path
        offload.attach(module)
        self._forwards = {path: module.get_submodule(path).forward for path in precomputed.layers}
        for path in precomputed.layers:
            module.get_submodule(path).forward = partial(self._get_output, path)

    def precompute(self, compute: Callable[[modules.Forward], T]) -> dict[str, T]:
        """Bring each precomputed module to the device in turn, and return `compute(its real forward)` by path."""
        results = {}
        with self._precomputed.forward_pass():
            for path, forward in self._forwards.items():
                with self._precomputed.on_device(path):
                    results[path] = compute(forward)
        return results

    def _get_output(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        if path not in self.outputs:
            raise RuntimeError(f"{path} is precomputed, but this step has no output for it")
        return self.outputs[path]


class Component:
    """A model in a checkpoint's subfolder. It can be sized and checked without reading its weights."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        subfolder: str,
        class_name: str | None = None,  # a transformers class to use instead of the one in the config
        *,
        tp_plan: TensorParallelPlan | None = None,  # to use instead of the class's own
        adapt: Callable[[Any], None] | None = None,  # edits the module before loading, for example to drop layers
    ) -> None:
        self.checkpoint, self.subfolder = checkpoint, subfolder.rstrip("/")
        self._class_name, self._tp_plan, self._adapt = class_name, tp_plan, adapt

    @cached_property
    def meta_module(self) -> Any:
        """The module with its weights on the meta device."""
        return self._build()

    @property
    def config(self) -> Any:
        """The library's config object, with the class's defaults filled in."""
        return self.meta_module.config

    @property
    def tp_plan(self) -> TensorParallelPlan:
        """The tensor parallel plan, which is empty if the model has none."""
        return modules.get_tp_plan(self.meta_module) if self._tp_plan is None else self._tp_plan

    def download(self) -> None:
        """Fetch the weight files, and reject them if a weight is missing, damaged or of the wrong shape."""
        self._map_weights(self.meta_module, _group_weights(self.meta_module, torch.float32, {}, ())[""])

    def check_tensor_parallel(self, ranks: int) -> None:
        tensor_parallel.plan_shards(self.meta_module, self.tp_plan, Group(0, ranks), self.subfolder)

    def weight_bytes(
        self, dtype: torch.dtype, ranks: int = 1, offload: bool = False, precomputed: Sequence[str] = ()
    ) -> int:
        """Return the peak size of the weights on one rank's device."""
        root = self.meta_module
        shards = tensor_parallel.plan_shards(root, self.tp_plan, Group(0, ranks), self.subfolder)
        offloaded = modules.find_layers(root) if offload else {}
        transient = _expand_patterns(root, precomputed)
        sizes: Counter[str] = Counter()
        for path, specs in _group_weights(root, dtype, shards, {*offloaded, *transient}).items():
            sizes[path] = sum(spec.meta.numel() * spec.dtype.itemsize // (ranks if spec.shard else 1) for spec in specs)
        # With prefetch, two offloaded modules are on the device at once.
        return sizes[""] + max(sum(sorted(sizes[path] for path in paths)[-2:]) for paths in (offloaded, transient))

    def load(
        self,
        context: LoadContext,
        group: Group | None = None,  # the tensor parallel group
        offload: bool = False,
        precomputed: Sequence[str] = (),  # patterns of modules that run only in `LoadedComponent.precompute`
    ) -> LoadedComponent:
        root, group = self._build(), group or Group()
        shards = tensor_parallel.plan_shards(root, self.tp_plan if group.size > 1 else {}, group, self.subfolder)
        layers, transient = modules.find_layers(root), _expand_patterns(root, precomputed)
        specs = _group_weights(root, context.dtype, shards, {*layers, *transient})
        stored = self._map_weights(root, [spec for path in specs for spec in specs[path]])
        tensor_parallel.adapt_to_shards(root, shards, group)
        for path, module in list(root.named_modules()):
            # Little time is spent outside the layers, and some modules there read a linear's weight directly.
            pack = context.dtype is not torch.float32 and not layers.keys().isdisjoint(modules.parent_paths(path))
            if type(module) is nn.Linear and (path in shards or pack):
                root.set_submodule(path, PlatformLinear(module, shards.get(path), group))
        weights = {
            path: WeightGroup([_host_weight(root, spec, stored, group) for spec in specs[path]], context.platform)
            for path in ("", *layers, *transient)
        }
        weights[""].make_resident()
        if not offload:
            for path in layers:
                weights[path].make_resident()
        for name, buffer in list(root.named_buffers(remove_duplicate=False)):
            if name not in stored:
                setattr(*_resolve(root, name), context.platform.upload(buffer))
        offloaded = LayerwiseOffload({path: weights[path] for path in layers} if offload else {})
        return LoadedComponent(root.eval(), offloaded, LayerwiseOffload({path: weights[path] for path in transient}))

    def _build(self) -> Any:
        where = f"{self.subfolder}/config.json of {self.checkpoint.source}"
        config = self.checkpoint.json(f"{self.subfolder}/config.json")
        if config.get("quantization_config"):
            raise ConfigError(f"{where} describes a quantized model, which omnirt cannot run; use the original")
        if name := config.get("_class_name"):
            import diffusers

            library, base = diffusers, diffusers.ModelMixin
        else:
            import transformers

            name = self._class_name or next(iter(config.get("architectures") or ()), None)
            library, base = transformers, transformers.PreTrainedModel
        model_class: Any = getattr(library, str(name), None)
        if base not in getattr(model_class, "__mro__", ()):
            raise ConfigError(f"{where} names {name}, which is no model of {library.__name__} {library.__version__}")
        if "_class_name" in config:
            build = partial(model_class.from_config, config)
        else:
            build = partial(model_class, self.checkpoint.config_in(f"{self.subfolder}/"))
        try:
            # The deprecation warnings are meant for the library's authors.
            with _MetaWeights(), warnings.catch_warnings(action="ignore", category=FutureWarning):
                root = build()
        except Exception as error:
            raise ConfigError(f"{where} does not describe a {name}: {first_line(error)}") from error
        if self._adapt:
            self._adapt(root)
        return root

    def _map_weights(self, root: nn.Module, specs: Sequence[_WeightSpec]) -> dict[str, Tensor]:
        """Return views of the memory-mapped files, under every name that the module has for them."""
        stem = "diffusion_pytorch_model" if modules.is_diffusers(root) else "model"
        files = StoredWeights(self.checkpoint, stem=f"{self.subfolder}/{stem}")
        keys = modules.map_checkpoint_keys(root, files)
        stored: dict[str, Tensor] = {}
        for spec in specs:
            key = next((keys[name] for name in spec.names if name in keys), spec.names[0])
            tensor = files.stored(key, *spec.meta.shape)
            if spec.meta.is_floating_point() and (tensor.itemsize == 1 or not tensor.is_floating_point()):
                raise ConfigError(f"{key} of {self.checkpoint.source}/{self.subfolder} is quantized; use the original")
            stored |= dict.fromkeys(spec.names, tensor)
        return stored


def _expand_patterns(root: nn.Module, patterns: Sequence[str]) -> list[str]:
    return [path for pattern in patterns for path in modules.find_modules(root, pattern)]


def _group_weights(
    root: nn.Module, dtype: torch.dtype, shards: Mapping[str, ShardSpec], paths: Collection[str]
) -> dict[str, list[_WeightSpec]]:
    """Group the weights by their nearest enclosing module in `paths`. Other weights, and tied ones, go under ""."""
    state, tied = root.state_dict(keep_vars=True), defaultdict(list)
    for name, meta in state.items():
        tied[id(meta)].append(name)
    fp32_modules, groups = modules.get_fp32_modules(root, dtype), defaultdict(list)
    for names in tied.values():
        meta, parents = state[names[0]], modules.parent_paths(names[0])
        float_dtype = dtype if fp32_modules.isdisjoint(names[0].split(".")) else torch.float32
        shard = shards.get(parents[0])
        if shard and not shard.applies_to(meta):
            shard = None
        owner = next((path for path in parents if path in paths and len(names) == 1), "")
        groups[owner].append(_WeightSpec(names, meta, float_dtype if meta.is_floating_point() else meta.dtype, shard))
    return groups


def _resolve(root: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return root.get_submodule(path), attribute


def _host_weight(root: nn.Module, spec: _WeightSpec, stored: Mapping[str, Tensor], group: Group) -> HostWeight:
    tensor = stored[spec.names[0]]
    slices, dim = (spec.shard.slices(tensor, group), spec.shard.dim) if spec.shard else ([tensor], 0)
    return HostWeight([_resolve(root, name) for name in spec.names], slices, dim, spec.dtype)
