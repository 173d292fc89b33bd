from codecs import BOM_UTF8

import pytest

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.cosyvoice3.config import CONFIG_FILE, read_config
from omnirt.models.cosyvoice3.vocoder.tiny import write_config


@pytest.fixture
def path(tmp_path):
    return write_config(tmp_path) / CONFIG_FILE


def read(path):
    return read_config(Checkpoint(str(path.parent)))


def test_references_and_their_products_are_resolved(path):
    config = read(path)
    assert (config.hift.sampling_rate, config.flow.decoder.estimator.static_chunk_size) == (24000, 50)
    assert (config.llm.sampling.top_p, config.feat_extractor.fmax) == (0.8, None)


def test_a_file_from_a_windows_editor_reads_the_same(path):
    clean, text = read(path), path.read_text().replace("\n", "\r\n")
    for saved in (BOM_UTF8 + text.encode(), text.encode("utf-16")):
        path.write_bytes(saved)
        assert read(path) == clean


def test_tags_construct_nothing(path):
    made, clean = path.parent / "made", read(path)
    path.write_text(f"{path.read_text()}a: !apply:os.mkdir [{made}]\nb: !!python/object/apply:os.mkdir [{made}]\n")
    assert read(path) == clean and not made.exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("      depth: 2\n", "", "missing required field `depth`.*flow.decoder.estimator"),
        ("depth: 2", "depth: deep", "Expected `int`.*estimator.depth"),
        ("depth: 2", "depth: 0", ">= 1.*estimator.depth"),
        ("nsf_alpha: 0.1", "nsf_alpha: nan", "hift.nsf_alpha"),
        ("\nchunk_size: 25", "", "<chunk_size> is not defined"),
        ("\nchunk_size: 25", "\nchunk_size: !ref <chunk_size>", "<chunk_size> refers to itself"),
        ("!ref <chunk_size> * <token_mel_ratio>", "51", "multiple of token_mel_ratio"),
        ("[16, 11, 7]", "[16, 11]", "upsample_kernel_sizes must be as long as upsample_rates"),
        ("num_mels: 80", "num_mels: 64", "num_mels must be equal"),
        ("[8, 5, 3]", "[8, 5, 3", "not valid YAML.*line"),
    ],
)
def test_a_bad_value_is_named(path, old, new, cause):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=f"cosyvoice3.yaml of {path.parent}.*{cause}"):
        read(path)


@pytest.mark.parametrize(("content", "cause"), [(b"", "must hold a mapping"), (b"\x80\x00", "not valid YAML")])
def test_a_file_that_is_no_config_is_refused(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        read(path)
