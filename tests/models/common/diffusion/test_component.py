import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import StoredWeights
from omnirt.models.common.diffusion.component import Component
from omnirt.parallel.group import Group
from omnirt.parallel.mesh import ParallelConfig
from omnirt.pipelines.diffusion import LoadContext
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.testing.ranks import run_on_mesh
from tests.support.diffusion.dits import DIT_CONFIGS, MODULATION, assert_close
from tests.support.sparse_checkpoints import MetaPlatform, weights_read, write_sparse_safetensors

FILE = "diffusion_pytorch_model.safetensors"
CONTEXT = LoadContext(CpuPlatform(), torch.float32)
TOKENS = torch.tensor([[3, 9, 4, 1, 7]])
_T5 = {"vocab_size": 16, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 3, "num_heads": 2}
_TEXT = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4}
_TEXT |= {"bos_token_id": 0, "eos_token_id": 1}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
QWEN_VL = "Qwen2_5_VLForConditionalGeneration"
ENCODERS = {
    "T5EncoderModel": _T5,
    "UMT5EncoderModel": _T5,
    "CLIPTextModel": _TEXT,
    QWEN_VL: {"text_config": _TEXT | _ROPE | {"num_key_value_heads": 2}, "vision_config": _VISION},
}


def write_encoder(kind, folder, **saving):
    import transformers

    model = getattr(transformers, kind)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        original = model(model.config_class(**json.loads(json.dumps(ENCODERS[kind])))).eval().requires_grad_(False)
    original.save_pretrained(folder / "text_encoder", **saving)
    return original, Component(Checkpoint(str(folder)), "text_encoder")


@pytest.fixture
def copied(dits, tmp_path):
    shutil.copytree(dits["h3"].folder / "h3", tmp_path / "h3")
    return Component(Checkpoint(str(tmp_path)), "h3")


@pytest.mark.parametrize("kind", ENCODERS)
def test_text_encoder_matches_transformers_resident_or_offloaded(kind, tmp_path):
    original, component = write_encoder(kind, tmp_path, max_shard_size="8KB")
    assert (tmp_path / "text_encoder/model.safetensors.index.json").exists()
    resident, offloaded = (component.load(CONTEXT, offload=offload).module(TOKENS)[0] for offload in (False, True))
    assert_close(resident, original(TOKENS)[0])
    assert torch.equal(offloaded, resident)


@pytest.mark.parametrize("kind", ["T5EncoderModel", "UMT5EncoderModel"])
def test_tied_weights_are_held_and_counted_once(kind, tmp_path):
    original, component = write_encoder(kind, tmp_path)
    _configure(tmp_path / "text_encoder", tie_word_embeddings=False)  # as in real ones, where it refers to the decoder
    assert "encoder.embed_tokens.weight" not in load_file(tmp_path / "text_encoder/model.safetensors")
    module = component.load(CONTEXT).module
    assert module.shared.weight is module.encoder.embed_tokens.weight
    assert component.weight_bytes(torch.float32) == 4 * original.num_parameters()


@pytest.mark.parametrize(("dtype", "wo_dtype"), [(torch.float16, torch.float32), (torch.bfloat16, torch.bfloat16)])
def test_float32_modules_of_transformers_stay_float32(dtype, wo_dtype, tmp_path):
    module = write_encoder("T5EncoderModel", tmp_path)[1].load(LoadContext(CpuPlatform(), dtype)).module
    feed_forward = module.encoder.block[0].layer[1].DenseReluDense
    assert (feed_forward.wi.weight.dtype, feed_forward.wo.weight.dtype) == (dtype, wo_dtype)
    assert module(TOKENS)[0].isfinite().all()


@pytest.mark.parametrize(
    ("kind", "old_name"),
    [
        ("CLIPTextModel", lambda name: f"text_model.{name.removeprefix('text_model.')}"),
        (QWEN_VL, lambda name: name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")),
    ],
)
def test_checkpoint_with_old_transformers_weight_names_loads(kind, old_name, tmp_path):
    original, component = write_encoder(kind, tmp_path)
    state = {old_name(name): weight for name, weight in original.state_dict().items()}
    save_file(state, tmp_path / "text_encoder/model.safetensors")
    assert_close(component.load(CONTEXT).module(TOKENS)[0], original(TOKENS)[0])


@pytest.mark.parametrize("offload", [False, True])
def test_text_encoder_is_sharded_by_its_class_tp_plan(offload, tmp_path):
    original, component = write_encoder(QWEN_VL, tmp_path)

    def work(mesh):
        module = component.load(CONTEXT, mesh.tensor, offload).module
        return module(TOKENS)[0], mesh.tensor.num_all_reduces

    for logits, reductions in run_on_mesh(ParallelConfig(tensor=2), work):
        assert_close(logits, original(TOKENS)[0])
        assert reductions == 2 * 3
    with pytest.raises(ConfigError, match=r"2 KV heads of the text_encoder .* cannot be split over 4 ranks"):
        component.check_tensor_parallel(4)


def test_unsupported_tp_plan_is_rejected(copied):
    def check(plan, ranks=2):
        Component(copied.checkpoint, "h3", tp_plan=plan).check_tensor_parallel(ranks)

    with pytest.raises(ConfigError, match=r"40 channels of the h3 \(transformer_blocks.0.ff.net.2\) .* 3 ranks"):
        check({"transformer_blocks.*.ff.net.2": "rowwise"}, 3)
    with pytest.raises(ConfigError, match="cannot shard proj_in as diagonal"):
        check({"proj_in": "diagonal"})


def test_dropped_layers_are_neither_counted_nor_loaded(dits, copied):
    def shorten(dit):
        del dit.transformer_blocks[2:]

    path = copied.checkpoint.folder / "h3" / FILE
    remaining = {name: weight.clone() for name, weight in load_file(path).items() if ".2.attn" not in name}
    save_file(remaining, path)
    short = Component(copied.checkpoint, "h3", adapt=shorten)
    dropped = 2 * sum(weight.nbytes for weight in dits["h3"].original.transformer_blocks[0].parameters())
    assert short.weight_bytes(torch.float32) == copied.weight_bytes(torch.float32) - dropped
    assert len(short.load(CONTEXT).module.transformer_blocks) == 2


def test_a_dit_saved_in_shards_loads_from_the_hubs_cache(dits, tmp_path, monkeypatch):
    dit, repository, commit = dits["wan"], tmp_path / "models--some--dit", "a" * 40
    dit.original.save_pretrained(repository / "snapshots" / commit / "transformer", max_shard_size="40KB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    module = Component(Checkpoint("some/dit"), "transformer").load(CONTEXT).module
    assert_close(module(**dit.inputs()), dit.original(**dit.inputs()))


def _rewrite(folder, change):
    state = {name: weight.clone() for name, weight in load_file(folder / FILE).items()}
    save_file({name: weight for name, weight in (state | change).items() if weight is not None}, folder / FILE)


def _configure(folder, **change):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))


def _index(folder, content):
    (folder / FILE).rename(folder / "first.safetensors")
    (folder / f"{FILE}.index.json").write_text(json.dumps(content))


FAULTS = {
    f"has no h3/{FILE}": lambda folder: (folder / FILE).unlink(),
    "has no h3/config.json": lambda folder: (folder / "config.json").unlink(),
    f"h3/{FILE} is damaged or incomplete": lambda folder: os.truncate(folder / FILE, 20_000),
    "h3 lacks the weight proj_out.bias": lambda folder: _rewrite(folder, {"proj_out.bias": None}),
    r"proj_in.bias of .*h3 is \[3\], and its config implies \[24\]": lambda folder: _rewrite(
        folder, {"proj_in.bias": torch.zeros(3)}
    ),
    "proj_in.bias of .*h3 is quantized": lambda folder: _rewrite(
        folder, {"proj_in.bias": torch.zeros(24, dtype=torch.int8)}
    ),
    "has no h3/second.safetensors": lambda folder: _index(
        folder, {"weight_map": {"a": "first.safetensors", "b": "second.safetensors"}}
    ),
    "has no weight_map": lambda folder: _index(folder, {"metadata": {}}),
    "names Homemade, which is no model of diffusers": lambda folder: _configure(folder, _class_name="Homemade"),
    "does not describe a MiniMaxH3Transformer3DModel": lambda folder: _configure(folder, hidden_size="wide"),
    "a quantized model": lambda folder: _configure(folder, quantization_config={"quant_method": "bitsandbytes"}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_checkpoint_is_reported_before_anything_is_loaded(copied, message):
    FAULTS[message](copied.checkpoint.folder / "h3")
    with pytest.raises(ConfigError, match=message):
        copied.download()
    with pytest.raises(ConfigError, match=message):
        copied.load(LoadContext(None, torch.float32))  # no platform, so it must fail before any copy


class ReadCounter(TorchFunctionMode):
    """Counts the bytes that are read from the mapped files. Taking a view reads none."""

    def __init__(self):
        super().__init__()
        self.files, self.bytes = set(), 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not self._in_file(result):
            self.bytes += sum(one.nbytes for one in torch.utils._pytree.tree_leaves(args) if self._in_file(one))
        return result

    def _in_file(self, value):
        return isinstance(value, torch.Tensor) and value.untyped_storage().data_ptr() in self.files


@pytest.mark.parametrize("name", DIT_CONFIGS)
def test_a_rank_reads_no_more_of_the_file_than_it_holds(dits, name, monkeypatch):
    component, reads, stored = dits[name].component(), ReadCounter(), StoredWeights.stored

    def record(*args):
        reads.files.add((tensor := stored(*args)).untyped_storage().data_ptr())
        return tensor

    monkeypatch.setattr(StoredWeights, "stored", record)
    with reads:
        module = component.load(CONTEXT, Group(1, 4)).module
    assert reads.bytes == sum(weight.nbytes for weight in module.parameters())
    assert reads.bytes == component.weight_bytes(torch.float32, 4) < 0.7 * component.weight_bytes(torch.float32)


def test_the_real_h3_is_sized_from_its_config_and_loads_to_that_size(tmp_path):
    (tmp_path / "transformer").mkdir()
    (tmp_path / "transformer/config.json").write_text('{"_class_name": "MiniMaxH3Transformer3DModel"}')
    component = Component(Checkpoint(str(tmp_path)), "transformer")

    def gigabytes(**diffusion_config):
        return round(component.weight_bytes(torch.bfloat16, **diffusion_config) / 1e9, 1)

    assert (gigabytes(), gigabytes(precomputed=MODULATION), gigabytes(offload=True)) == (66.3, 41.3, 2.8)
    with pytest.raises(ConfigError, match=r"56 attention heads of the transformer .* over 16 ranks"):
        component.check_tensor_parallel(16)

    class CountingPlatform(MetaPlatform):
        packed_bytes = 0

        def linear(self, weight, bias=None):
            self.packed_bytes += weight.nbytes
            return super().linear(weight, bias)

    shapes = [(name, list(weight.shape)) for name, weight in component.meta_module.state_dict().items()]
    files = {f"{index}.safetensors": dict(shapes[index::61]) for index in range(61)}
    for file, held in files.items():
        write_sparse_safetensors(tmp_path / "transformer" / file, held)
    index = {"weight_map": {name: file for file, held in files.items() for name in held}}
    (tmp_path / "transformer" / f"{FILE}.index.json").write_text(json.dumps(index))
    with weights_read():
        module = component.load(LoadContext(platform := CountingPlatform(), torch.bfloat16), Group(3, 8)).module
    held = platform.packed_bytes + sum(weight.nbytes for weight in module.parameters())
    assert held == component.weight_bytes(torch.bfloat16, 8) < 8.5e9
