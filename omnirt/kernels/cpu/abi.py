"""The C interface, for ctypes. This mirrors abi.h and the entry points of kernels.h."""

from ctypes import Structure, c_double, c_int64, c_void_p

from omnirt.errors import ConfigError

ABI_VERSION = 4

PANEL = 16
STRIP = 32
WIDEST_CHUNK = 32
BLOCK = 32
STRIP_WORDS = 3  # 64-bit words in a `Strip`; the first is its start


class Matrix(Structure):
    _fields_ = (
        ("panels", c_void_p),
        ("strips", c_void_p),
        ("bias", c_void_p),
        ("scales", c_void_p),
        ("outputs", c_int64),
        ("inputs", c_int64),
        ("gated", c_int64),
    )


class Cache(Structure):
    _fields_ = (
        ("keys", c_void_p),
        ("values", c_void_p),
        ("blocks", c_int64),
        ("kv_heads", c_int64),
        ("head_dim", c_int64),
    )


class Batch(Structure):
    _fields_ = (
        ("query_starts", c_void_p),
        ("context_lengths", c_void_p),
        ("block_tables", c_void_p),
        ("slots", c_void_p),
        ("rows", c_int64),
        ("sequences", c_int64),
        ("table_width", c_int64),
    )


class Heads(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("shape", c_int64 * 4),
        ("strides", c_int64 * 3),
    )


class Mlp(Structure):
    _fields_ = (
        ("gate_up", Matrix),
        ("down", Matrix),
    )


class Layer(Structure):
    _fields_ = (
        ("qkv", Matrix),
        ("output", Matrix),
        ("router", Matrix),
        ("mlps", c_void_p),
        ("experts", c_int64),
        ("top_k", c_int64),
        ("normalize", c_int64),
        ("attention_norm", c_void_p),
        ("mlp_norm", c_void_p),
        ("query_norm", c_void_p),
        ("key_norm", c_void_p),
        ("heads", c_int64),
        ("eps", c_double),
    )


_POINTER, _INT = c_void_p, c_int64
# Every entry point takes the thread count after these, and returns a status.
ARGUMENTS = {
    "start": (),
    "measure": (_POINTER, _POINTER),
    "pack": (_POINTER, _POINTER),
    "linear": (_POINTER, _POINTER, _POINTER, _INT, _INT),
    "rms_norm": (_POINTER, _POINTER, _POINTER, _INT, _INT, _INT, c_double),
    "write_kv": (_POINTER, _POINTER, _POINTER, _INT, _POINTER, _INT),
    "paged_attention": (_POINTER, _POINTER, _POINTER, _INT, _POINTER, _INT, c_double),
    "dense_attention": (_POINTER, _POINTER, _POINTER, _POINTER, c_double),
    "layers": (_POINTER, _POINTER, _INT, _POINTER, _POINTER, _POINTER, _POINTER),
}

FAILURES: dict[int, tuple[type[Exception], str]] = {
    1: (MemoryError, "no memory is left for a kernel's scratch space"),
    2: (ValueError, "query_starts must rise from 0 to the number of tokens"),
    3: (ValueError, "a context length is shorter than its new tokens or longer than its block table"),
    4: (IndexError, "a block table names a block outside the cache"),
    5: (IndexError, "a slot lies outside the cache"),
    6: (ConfigError, "Linux does not let this process use AMX, which takes version 5.16 or later"),
}
