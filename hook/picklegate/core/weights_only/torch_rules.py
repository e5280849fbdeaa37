"""What torch's restricted loader takes without being told: layouts, opcodes and globals.

The facts are those of `torch/serialization.py` and `torch/_weights_only_unpickler.py`. The interop
tests compare them with the installed torch.
"""

# The releases for which a verdict holds. Where they differ, a file must suit each of them.
VERSIONS = "torch 2.13 and 2.14"

# The layouts that the loader never reads, each with what it is and what to do instead.
OTHER_LAYOUTS = {
    "torchscript": (
        "is a TorchScript archive, which holds code",
        "use `torch.jit.load` if you trust it",
    ),
    "torch-package": (
        "is a torch.package archive, which holds code",
        "use `torch.package` if you trust it",
    ),
    "pt2": (
        "is an exported program, which `torch.load` does not read",
        "use `torch.export.load` if you trust it",
    ),
    "distcp": (
        "is part of a distributed checkpoint, which `torch.load` does not read",
        "gather the parts with torch's `dcp_to_torch_save`",
    ),
    "torch-tar": (
        "is in torch's oldest format, a tar archive",
        "if you trust it, load it with `weights_only=False` and save it again",
    ),
}

# A legacy file is five pickles in a row, of which the fourth is the saved object.
LEGACY_VERSION = 1001
LEGACY_PICKLES = 5
LEGACY_OBJECT = 3

# A zip has one pickle, `ROOT/data.pkl`, and a member `ROOT/data/KEY` for each storage.
ZIP_METHODS = (0, 8)  # stored and deflated
# What torch requires of a zip's small records, where they are present.
ZIP_RECORDS = {
    "version": rb"([1-9]|10)\s*",
    ".data/version": rb"([1-9]|10)\s*",
    "byteorder": rb"little|big",
    ".storage_alignment": rb"\d+\s*",
}

# The opcodes that the loader carries out: most of protocol 2, and next to nothing later.
_OPCODES = """
    PROTO STOP MARK GLOBAL NEWOBJ REDUCE BUILD APPEND APPENDS SETITEM SETITEMS TUPLE TUPLE1 TUPLE2
    TUPLE3 NONE NEWTRUE NEWFALSE EMPTY_TUPLE EMPTY_LIST EMPTY_DICT EMPTY_SET BININT BININT1 BININT2
    BINFLOAT BINUNICODE SHORT_BINSTRING BINPERSID BINGET LONG_BINGET BINPUT LONG_BINPUT LONG1
"""
OPCODES = frozenset(_OPCODES.split())

_NUMBERS = ["BFloat16", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"]
_COMPLEX = ["ComplexDouble", "ComplexFloat"]
_QUANTIZED = ["QInt32", "QInt8", "QUInt2x4", "QUInt4x2", "QUInt8"]

# torch 2.14 adds `bcomplex32`.
_DTYPES = """
    bool bfloat16 float16 float32 float64 complex32 complex64 complex128
    float4_e2m1fn_x2 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    int1 int2 int3 int4 int5 int6 int7 int8 int16 int32 int64
    uint1 uint2 uint3 uint4 uint5 uint6 uint7 uint8 uint16 uint32 uint64
    qint8 qint32 quint8 quint2x4 quint4x2 bits8 bits16 bits1x8 bits2x4 bits4x2
"""
_QUANTIZATION_SCHEMES = """
    per_tensor_affine per_tensor_symmetric
    per_channel_affine per_channel_symmetric per_channel_affine_float_qparams
"""
_REBUILT = """
    tensor tensor_v2 tensor_v3 parameter parameter_with_state qtensor sparse_tensor nested_tensor
    meta_tensor_no_storage wrapper_subclass device_tensor_from_numpy device_tensor_from_cpu_tensor
"""

# A file can store these or pass them, but not call them. The storage classes are among them,
# since the loader puts a mere label in their place.
CONSTANTS = frozenset(
    [
        *(f"torch.{name}" for name in (_DTYPES + _QUANTIZATION_SCHEMES).split()),
        *(f"torch.{name}Storage" for name in ["Bool", *_NUMBERS, *_COMPLEX, *_QUANTIZED]),
        *(f"torch.cuda.{name}Storage" for name in ["Bool", *_NUMBERS, *_COMPLEX]),
    ]
)

# The only objects, beside plain dicts, on which the loader sets items.
MAPPINGS = frozenset(["collections.OrderedDict", "collections.Counter"])

_TENSORS = [
    "torch.Tensor",
    "torch.nn.parameter.Parameter",
    *(f"torch.{name}Tensor" for name in ["Bool", *_NUMBERS]),
    *(f"torch.cuda.{name}Tensor" for name in ["Bool", *_NUMBERS]),
    *(f"torch.sparse.{name}Tensor" for name in _NUMBERS),
    *(f"torch.cuda.sparse.{name}Tensor" for name in _NUMBERS),
]

# The built-in classes whose instances take state. Old versions of torch saved tensors that way.
TAKES_STATE = frozenset(["collections.OrderedDict", *_TENSORS])

BUILT_IN = frozenset(
    [
        *CONSTANTS,
        *MAPPINGS,
        *_TENSORS,
        "_codecs.encode",
        "builtins.bytearray",
        "builtins.complex",
        "builtins.set",
        "torch.Size",
        "torch.device",
        "torch.serialization._get_layout",
        "torch.storage.TypedStorage",
        "torch.storage.UntypedStorage",
        "torch._tensor._rebuild_from_type_v2",
        *(f"torch._utils._rebuild_{name}" for name in _REBUILT.split()),
    ]
)

# The loader refuses the names in these modules even if the user allows them.
BLOCKED_MODULES = ("sys", "os", "posix", "nt")

# Torch translates fewer of Python 2's names than `pickle` does, and at every protocol.
_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "exceptions": "builtins",
    "Queue": "queue",
    "repr": "reprlib",
    "_abcoll": "collections.abc",
    "UserDict": "collections",
    "UserList": "collections",
    "UserString": "collections",
    "whichdb": "dbm",
    "StringIO": "io",
    "cStringIO": "io",
}
_RENAMED_GLOBALS = {
    "__builtin__.basestring": "builtins.str",
    "__builtin__.intern": "sys.intern",
    "__builtin__.long": "builtins.int",
    "__builtin__.reduce": "functools.reduce",
    "__builtin__.unichr": "builtins.chr",
    "__builtin__.unicode": "builtins.str",
    "__builtin__.xrange": "builtins.range",
    "exceptions.StandardError": "builtins.Exception",
    "itertools.ifilter": "builtins.filter",
    "itertools.ifilterfalse": "itertools.filterfalse",
    "itertools.imap": "builtins.map",
    "itertools.izip": "builtins.zip",
    "itertools.izip_longest": "itertools.zip_longest",
    "UserDict.IterableUserDict": "collections.UserDict",
}


def torch_spelling(module: str, name: str) -> str:
    """The text that the loader looks up for a global: `builtins.set` for `__builtin__.set`."""
    if f"{module}.{name}" in _RENAMED_GLOBALS:
        return _RENAMED_GLOBALS[f"{module}.{name}"]
    return f"{_RENAMED_MODULES.get(module, module)}.{name}"
