"""Element types. The package knows them by the names that PyTorch and NumPy share."""

from tiepoint._shard import Shape

# The name in a safetensors header, and the bytes in one element.
_TABLE = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float4_e2m1fn_x2": ("F4", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
    "complex64": ("C64", 8),
}
STORED_NAME = {name: stored for name, (stored, _) in _TABLE.items()}
FROM_STORED_NAME = {stored: name for name, stored in STORED_NAME.items()}
ITEM_SIZE = {name: size for name, (_, size) in _TABLE.items()}

# PyTorch counts pairs of these elements along the last axis, and the files count single ones.
PACKED_PAIRS = "float4_e2m1fn_x2"


def in_single_elements(shape: Shape) -> Shape:
    return (*shape[:-1], shape[-1] * 2) if shape else shape


def in_pairs(shape: Shape) -> Shape:
    return (*shape[:-1], shape[-1] // 2) if shape else shape


def is_plain_float(dtype: str) -> bool:
    """Whether values mean something without a scale, so that a change of precision is sound."""
    return dtype in ("float16", "bfloat16", "float32", "float64")
