"""The interface that a device implements. Whatever a platform leaves out falls back to the reference ops."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar, Protocol

import torch
from torch import Tensor

from omnirt.device.collectives import Collectives, TorchCollectives
from omnirt.kernels import reference
from omnirt.kernels.operands import DecoderLayer, Experts, KvLayer, PagedBatch, Rotary

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from omnirt.runner.model_runner import ModelRunner

Linear = Callable[[Tensor], Tensor]
"""Maps [..., inputs] to [..., outputs], in the dtype of its argument: the weight's, or float32."""


@dataclass(frozen=True, slots=True)
class KvShape:
    layers: int
    kv_heads: int
    head_dim: int

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * dtype.itemsize


@dataclass(frozen=True, slots=True)
class Confinement:
    environment: dict[str, str]
    cpus: frozenset[int] | None = None  # its affinity


@dataclass(frozen=True, slots=True)
class VaeTile:
    size: int  # of a side, in pixels
    overlap: int  # with each neighbour


class LayerStack(Protocol):
    """A run of decoder layers. It returns the residual stream, in its input's dtype or in float32."""

    def __call__(
        self,
        hidden: Tensor,  # [rows, hidden]; left unchanged
        cos: Tensor,  # from `rope_table`
        sin: Tensor,
        cache: Sequence[KvLayer],
        batch: PagedBatch,
    ) -> Tensor: ...


class Platform(ABC):
    """Where it cannot run, its constructor raises `ConfigError` with the cause and the cure.

    The members that docs/platforms.md lists are public. These serve omnirt's own platforms, and may change:
    `cached_share`, `convolving_dtype`, `fuse_layers`, `host_threads`, `int8_linear`, `max_sessions`.
    """

    name: ClassVar[str]
    block_size: ClassVar[int] = 32
    cached_share: ClassVar[float] = 1.0  # of the KV blocks, how many may keep a prefix that no request holds
    collective_backend: ClassVar[str] = "gloo"
    asynchronous: ClassVar[bool] = False  # ops return before they have run, so the host can prepare the next step
    dedicated_memory: ClassVar[bool] = False  # the device's memory is not the host's
    vllm_plugin: ClassVar[str | None] = None  # the module that vLLM needs for this device
    ray_resource: ClassVar[str] = "CPU"  # what a Ray cluster counts its devices as
    vae_tile: ClassVar[VaeTile | None] = None  # None leaves it to the model

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def device_count(self) -> int:
        """Zero where the hardware or its driver is absent."""

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Free and total bytes of the device."""

    @abstractmethod
    def dtypes(self) -> Sequence[torch.dtype]:
        """The dtypes that the device computes in; `--dtype auto` takes the first."""

    @abstractmethod
    def runner_class(self) -> "type[ModelRunner]": ...

    def describe(self, dtype: torch.dtype) -> str:
        """One line for start-up: which kernels will run."""
        return f"{self.name}, reference ops"

    def memory_from_outside(self, device: int = 0) -> tuple[int, int]:
        """`memory` of any device, for the front end, which should hold none of it."""
        return self.memory()

    def fault(self) -> str | None:
        """Asked after a step has raised: why the device is of no more use to this process, if that is so."""
        return None

    def versions(self) -> dict[str, str]:
        """The hardware, its driver and its libraries, for `omnirt check`."""
        return {}

    def visibility(self, devices: Sequence[int]) -> dict[str, str]:
        """Variables that leave a new process only these of the devices that this one sees."""
        return {}

    def confinement(self, devices: Sequence[int], in_use: Sequence[int]) -> Confinement:
        """What keeps a worker to `devices`, on a host whose workers have `in_use` between them."""
        return Confinement(self.worker_environment() | self.visibility(devices))

    def worker_environment(self) -> dict[str, str]:
        """Variables that a worker needs before it imports torch."""
        return {}

    def collectives(self, mesh: "DeviceMesh") -> Collectives:
        """For one group of ranks. `mesh` has one dimension, and its process group is on `collective_backend`."""
        return TorchCollectives(mesh)

    def host_threads(self) -> int:
        """How many cores host-side model work, such as an ONNX session, may use."""
        return torch.get_num_threads()

    def max_sessions(self) -> int | None:
        """How many realtime sessions to admit by default, where time runs out before memory does."""
        return None

    def convolving_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What a vocoder that is loaded in `dtype` should convolve in."""
        return dtype

    def upload(self, tensor: Tensor) -> Tensor:
        """`tensor` on the device. Within a step every copy from the host goes through here, and should not wait."""
        return tensor.to(self.device)

    def download(self, *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
        """Start copying to the host. Calling the result waits for these copies, and for no work queued since."""
        copies = [tensor.cpu() for tensor in tensors]
        return lambda: copies

    def prefetch(self, *tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
        """Start copying from the host, beside the work that follows. Calling the result gives contiguous copies.

        `tensors` may be strided views of mapped files. The result is always called before it is dropped.
        """
        copy = partial(Tensor.to, device=self.device, copy=True, memory_format=torch.contiguous_format)
        return self._copier.submit(lambda: [copy(tensor) for tensor in tensors]).result

    @cached_property
    def _copier(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "prefetch")

    def peak_memory(self, work: Callable[[], None]) -> int | None:
        """Run `work` and return how many more bytes it needed at its peak. None, without running it, if unknown."""
        return None

    def graphed(self, step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`step`, replayed from graphs where the device has them.

        It takes tensors and returns one, each with a row for every request. Rows do not affect each other, and it
        reads no state that changes, no tensor on the host, and no paged cache.
        """
        return step

    def allocate_kv(self, shape: KvShape, blocks: int, dtype: torch.dtype) -> list[KvLayer]:
        size = (blocks, self.block_size, shape.kv_heads, shape.head_dim)
        zeros = partial(torch.zeros, size, dtype=dtype, device=self.device)  # A kernel may multiply by unused slots.
        return [KvLayer(zeros(), zeros()) for _ in range(shape.layers)]

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Take over a weight of [outputs, inputs], which the platform may repack."""
        return partial(reference.linear, weight=weight, bias=bias)

    def int8_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """As `linear`, keeping only what `reference.quantize` makes of the weight."""
        levels, scales = reference.quantize(weight)
        return partial(reference.int8_linear, levels=levels, scales=scales, bias=bias, dtype=weight.dtype)

    def moe(self, experts: Experts) -> Linear:
        """Take over a mixture of experts, as `linear` does a weight. It maps [rows, hidden] to the same."""
        return partial(reference.moe, experts=experts)

    def fuse_layers(self, layers: Sequence[DecoderLayer]) -> LayerStack | None:
        """Replace a run of decoder layers with one call, or return None to have them run op by op."""
        return None

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return reference.rms_norm(x, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = x + residual
        return self.rms_norm(total, weight, eps), total

    def rope_table(self, positions: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
        """Only `rope` and fused layers read the result, so a platform that brings its own may lay it out freely."""
        return reference.rope_table(positions, rotary)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return reference.rope(x, cos, sin)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return reference.swiglu(gate_up)

    def write_kv(self, keys: Tensor, values: Tensor, cache: KvLayer, batch: PagedBatch) -> None:
        reference.write_kv(keys, values, cache, batch)

    def paged_attention(self, queries: Tensor, cache: KvLayer, batch: PagedBatch, scale: float) -> Tensor:
        return reference.paged_attention(queries, cache, batch, scale)

    def dense_attention(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return reference.dense_attention(queries, keys, values, scale)

    def dense_attention_with_lse(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        return reference.dense_attention_with_lse(queries, keys, values, scale)

    def least_kept(self, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        return reference.least_kept(weights, top_k, top_p)

    def argmax(self, logits: Tensor) -> Tensor:
        return reference.argmax(logits)
