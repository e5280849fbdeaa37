"""Which globals are dangerous, and why.

No pass depends on these lists being complete, since a name that nothing allows fails anyway. They
decide how hard a name is to allow: `fix` never adds a dangerous name, and no wildcard covers one.

    danger_of          the answer for one sighting, from the lists below and from its uses
    known_danger       our own tables, at the end of this file; no preset has a name from them
    suspected_danger   fickling's list of modules; a preset outranks it
    is_plain_value     the exception to both, such as an enum in the module `signal`

Each reason completes "it ...", and is true of the very name. `os.system` "runs programs", whereas
`os.getcwd` only "belongs to `os`, which gives access to programs". No answer depends on the policy.
"""

import os
import re
import sys
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from picklegate.core.names import (
    GETATTR,
    LOAD_FROM_BYTES,
    LOAD_TYPE,
    PARTIALS,
    is_dunder,
    is_python2_name,
)
from picklegate.core.policy import catalog
from picklegate.core.records import Sighting, Use

UNREVIEWED = "is unreviewed"  # how a reason starts if only the name's module is in doubt

# CapWords, or the way SciPy names its distributions: `norm_gen` and `rv_continuous_frozen`.
_CLASS_NAME = r"_*[A-Z]\w*|\w+_(gen|frozen)|rv_\w+"

# These could do anything, but the reader follows their ordinary uses. Each has those uses, and what
# any other use amounts to.
_PARTIAL: tuple[set[Use], str] = (
    {"called", "given-state"},
    "wraps something that this check cannot follow, and calls it with arguments from the file",
)
_FOLLOWED: dict[str, tuple[set[Use], str]] = {
    GETATTR: (
        {"called"},
        "is used for more than a constant attribute of a global, so it can fetch anything",
    ),
    LOAD_TYPE: (
        {"called"},
        "fetches a type by name, which can be that of functions or of bytecode",
    ),
    LOAD_FROM_BYTES: ({"called"}, "loads bytes that this check could not read as a nested file"),
    **dict.fromkeys(PARTIALS, _PARTIAL),
}

# None of these runs a class's constructor.
_RESTORING: set[Use] = {"instantiated", "given-state", "given-items", "appended", "hooked"}


def danger_of(sighting: Sighting, presets: Sequence[str] = ()) -> str | None:
    """Why a global is dangerous as it is used. `presets` says where to look first for marks."""
    name = sighting.canonical
    if name in _FOLLOWED:
        ordinary_uses, danger = _FOLLOWED[name]
        return None if sighting.uses <= ordinary_uses else danger

    marks = catalog.marks(name, presets)
    if marks is None:
        return known_danger(name) or _suspicion(sighting)
    if marks.effects and not sighting.uses <= _RESTORING:
        return "is used for more than restoring its state, and its constructor has effects"
    return None


def _suspicion(sighting: Sighting) -> str | None:
    # Split the name where the file does, since what follows the module is an attribute path.
    if sighting.canonical.endswith("." + sighting.name):
        module = sighting.canonical.removesuffix("." + sighting.name)
    else:
        module = sighting.canonical.rpartition(".")[0]  # Python 3 has another name for it
    if is_python2_name(module):
        module = ""  # the name is free for anyone's own module now
    return suspected_danger(module, sighting.name)


def runs_code(dotted: str) -> bool:
    """Whether a name is of the gravest kind: it runs a program or code that the file supplies."""
    return _act_of(dotted) in (_RUNS_PROGRAMS, _RUNS_CODE, _REBUILDS_BYTECODE)


def depends_on_use(name: str) -> bool:
    """Whether some uses of a canonical name are dangerous, and others are not."""
    if name in _FOLLOWED:
        return True
    marks = catalog.marks(name)
    return marks is not None and marks.effects


def known_danger(dotted: str) -> str | None:
    """Why a canonical name is on our own list, or None if it is not."""
    if dotted in _DATA_CLASSES.split():
        return None
    reason = _act_of(dotted) or _inherited_reason(dotted)
    if reason and not is_plain_value(dotted):
        return reason
    return None


def suspected_danger(module: str, name: str) -> str | None:
    """Why fickling's list of modules casts doubt on a name, or None if it does not.

    `name` is what the loader looks up in `module`. It can be a path of attributes, such as
    `os.system` in a module that imported `os`.
    """
    package = module.partition(".")[0]
    # Only the package counts. The `types` in `imitation.data.types` is not the standard one.
    is_in_unsafe_package = package in unsafe_modules()
    if is_in_unsafe_package and is_plain_value(f"{module}.{name}"):
        return None
    attributes = name.split(".")
    for index, attribute in enumerate(attributes[:-1]):
        if attribute in unsafe_modules() or known_danger(".".join(attributes[index:])):
            return f"reaches `{attribute}` through the attributes of another module"
    if any(map(is_dunder, attributes)):
        return "reaches Python's internals through a double-underscore attribute"
    if is_in_unsafe_package:
        return (
            f"{UNREVIEWED}, and other names in `{package}` can run code;"
            " look it up, and if it is harmless, use `picklegate allow --dangerous`"
        )
    return None


def is_plain_value(dotted: str) -> bool:
    """Whether a canonical name is an enum, named tuple, text method or logger of Python's own.

    Such a name needs an entry like any other, but it is harmless whatever its module, and even
    if the file calls it. An enum's member counts too: `signal.Signals.SIGTERM`.
    """
    plain_values = _listed_in("plain_values.txt")
    owner, _, last = dotted.rpartition(".")
    return dotted in plain_values or (last.isupper() and owner in plain_values)


def is_library_class(module: str, name: str) -> bool:
    """Whether a dangerous name is a class that a library's ordinary objects can be made of.

    A frozen SciPy distribution is one: it is dangerous only for what a crafted state would make it
    do. Functions, the standard library, bytecode, and classes that exist to run programs or to
    open files are not.
    """
    dotted = f"{module}.{name}"
    if dotted in _ORDINARY_WRAPPERS:
        return True
    if not re.fullmatch(_CLASS_NAME, name) or is_imported_danger(name) or _act_of(dotted):
        return False
    if module.partition(".")[0] in sys.stdlib_module_names:
        return False
    if any(_purposes().get(prefix) in _NEVER_ORDINARY for prefix in _prefixes(dotted)):
        return False
    return bool(known_danger(dotted) or suspected_danger(module, name))


def is_library_method(dotted: str) -> bool:
    """Whether a name is a method of such a class, and has no danger of its own besides.

    A frozen `scipy.stats.randint` keeps its own `randint_gen._entropy` among its attributes.
    """
    owner, _, method = dotted.rpartition(".")
    if is_dunder(method) or is_imported_danger(method) or _act_of(dotted):
        return False
    module, _, class_name = owner.rpartition(".")
    return is_library_class(module, class_name)


def is_imported_danger(name: str) -> bool:
    """Whether a name in some package is probably a dangerous one that the package imported.

    After `from importlib import import_module` in `mine`, a pickle can name `mine.import_module`.
    So a wildcard must not cover `import_module`, nor `os` or `eval`.
    """
    return name in _purposes() or name in unsafe_modules() or name in _unmistakable_names()


def unsafe_modules() -> frozenset[str]:
    """The modules that fickling holds unsafe."""
    return _listed_in("unsafe_modules.txt")


def _act_of(dotted: str) -> str | None:
    """What this very name does, if the tables say."""
    if dotted in _acts():
        return _acts()[dotted]
    last = dotted.rpartition(".")[2]
    for package, act in _helpers().get(last, ()):
        if dotted.startswith(f"{package}."):
            return act
    if dotted.startswith("pandas.read_"):
        return "reads files or reaches the network"
    return _METHODS.get(last)


def _inherited_reason(dotted: str) -> str | None:
    """Why the module or class that a name lies in is dangerous."""
    for prefix in _prefixes(dotted):
        reason = _purposes().get(prefix) or _acts().get(prefix)
        if reason and prefix == dotted:
            return reason
        if reason:
            return f"belongs to `{prefix}`, which {reason}"
    return None


def _prefixes(dotted: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    parts = dotted.split(".")
    return [".".join(parts[: index + 1]) for index in range(len(parts))]


@cache
def _acts() -> dict[str, str]:
    return {name: each.act for each in _DANGERS for name in each.names.split()}


@cache
def _purposes() -> dict[str, str]:
    return {module: each.purpose for each in _DANGERS for module in each.modules.split()}


@cache
def _helpers() -> dict[str, list[tuple[str, str]]]:
    """For each last name, the packages that have such a helper, and what it does there."""
    found: dict[str, list[tuple[str, str]]] = {}
    for act, homes in _HELPERS.items():
        for packages, names in homes.items():
            for name in names.split():
                found.setdefault(name, []).extend((each, act) for each in packages.split())
    return found


@cache
def _unmistakable_names() -> set[str]:
    last_names = {dotted.rpartition(".")[2] for dotted in _acts()}
    last_names.update(_helpers(), _UNMISTAKABLE_NAMES.split())
    return last_names.difference(_EVERYDAY_NAMES.split())


@cache
def _listed_in(file_name: str) -> frozenset[str]:
    """The names in a text file beside this module."""
    with open(os.path.join(os.path.dirname(__file__), file_name), encoding="utf-8") as file:
        return frozenset(line.strip() for line in file if not line.startswith("#"))


# The tables. A list is one string of names with spaces between them, which keeps it readable.


class _Danger(NamedTuple):
    """One way to do harm: the names that do it, and the modules that exist for it."""

    act: str  # what each of the names does; it completes "it ..."
    names: str
    purpose: str = ""  # what each of the modules is for; it completes "it belongs to M, which ..."
    modules: str = ""


_LOADS = "loads another file or pickle, which this check cannot see"
_FILES = "reads or writes files"
_RUNS_PROGRAMS = "runs programs or reaches the operating system"
_RUNS_CODE = "runs code that the file supplies"
_REBUILDS_BYTECODE = "rebuilds a function or class from bytecode in the file"
_FOR_PROGRAMS = "gives access to programs or the operating system"
_FOR_BYTECODE = "stores code inside pickles"
_KERAS_ARCHIVE = "loads a Keras archive with safe mode off, so the archive can carry code"
_CLOUDPICKLE = """cloudpickle joblib.externals.cloudpickle ray.cloudpickle pyspark.cloudpickle
    srsly.cloudpickle sklearn.externals.joblib.externals.cloudpickle"""

_DANGERS = (
    _Danger(
        act=_RUNS_PROGRAMS,
        names="""
            os.system os.popen posix.system posix.popen nt.system subprocess.Popen subprocess.run
            subprocess.call subprocess.check_call subprocess.check_output subprocess.getoutput
            pty.spawn uuid._get_command_stdout uuid._popen
        """,
        purpose=_FOR_PROGRAMS,
        modules="""
            os posix nt subprocess pty _posixsubprocess _winapi multiprocessing pexpect sh plumbum
            webbrowser antigravity asyncio signal _thread pip ensurepip venv setuptools distutils
            platform pydoc winreg numpy.distutils numpy.f2py torch.utils.collect_env
            torch.utils.bottleneck torch.utils.cpp_extension torch.distributed.run
            torch.distributed.launch torch.distributed.elastic torch.multiprocessing
            accelerate.commands transformers.commands cmdstanpy.install_cmdstan deepspeed.launcher
        """,
    ),
    _Danger(
        act=_RUNS_CODE,
        names="""
            builtins.eval builtins.exec builtins.execfile code.InteractiveInterpreter
            code.InteractiveConsole profile.run profile.runctx profile.Profile trace.Trace
            typing.get_type_hints typing._eval_type dataclasses._create_fn pandas.eval sympy.sympify
            sympy.lambdify
        """,
        purpose="has ways to run code that the file supplies",
        modules="""
            codeop runpy timeit cProfile pdb bdb doctest marshal logging.config ctypes _ctypes cffi
            numpy.ctypeslib numpy.testing scipy.stats._distn_infrastructure
            scipy.stats._continuous_distns scipy.stats._discrete_distns pandas.core.computation
            numexpr sympy.core.sympify sympy.parsing sympy.utilities.lambdify jinja2 torch.fx
            torch._dynamo torch._inductor torch.ops torch._ops torch.classes
            torch.jit.unsupported_tensor_ops torch.utils._config_module
            torch.utils.data.datapipes.utils.decoder torch.utils.benchmark
        """,
    ),
    _Danger(
        act="parses or compiles code that the file supplies",
        names="""
            builtins.compile typing.ForwardRef numpy.safe_eval torch.compile torch.jit.script
            torch.jit.CompilationUnit
        """,
    ),
    _Danger(
        act="can stop at an interactive prompt",
        names="builtins.breakpoint builtins.input builtins.help code.interact",
    ),
    _Danger(
        act="can make a class or function out of parts that the file supplies",
        names="""
            builtins.type builtins.__build_class__ types.CodeType types.FunctionType
            types.LambdaType types.MethodType types.new_class
        """,
        purpose=_FOR_BYTECODE,
        modules=f"dill {_CLOUDPICKLE}",
    ),
    _Danger(
        act="can fetch any object by name, and so any function",
        names="""
            builtins.getattr builtins.__import__ builtins.globals builtins.locals builtins.vars
            importlib.import_module pkgutil.resolve_name _operator.attrgetter _operator.methodcaller
            _operator.getitem operator.attrgetter operator.methodcaller operator.getitem
            string.Formatter torch._utils._import_dotted_name numpy._core._ufunc_reconstruct
        """,
        purpose="gives access to the interpreter's modules and objects",
        modules="""
            builtins.__main__ importlib imp _imp pkgutil zipimport sys gc inspect hydra.utils
            hydra._internal transformers.dynamic_module_utils pandas.compat._optional
        """,
    ),
    _Danger(
        act="can change any object that it is handed",
        names="builtins.setattr builtins.delattr _operator.setitem operator.setitem",
    ),
    _Danger(
        act="can call whatever it is handed",
        names="""
            builtins.map builtins.filter builtins.iter builtins.apply functools.partial
            functools.reduce _functools.partial _functools.reduce operator.call _operator.call
            itertools.starmap numpy.vectorize numpy.frompyfunc numpy.apply_along_axis
            numpy.fromfunction
        """,
        purpose="has ways to call any function",
        modules="functools _functools atexit threading concurrent.futures",
    ),
    _Danger(
        act=_LOADS,
        names="""
            pickle.load pickle.loads _pickle.load _pickle.loads yaml.load yaml.load_all
            yaml.unsafe_load yaml.full_load torch.load torch.serialization.load
            torch.serialization._load torch.serialization._legacy_load
            torch.storage._load_from_bytes torch.jit.load torch.export.load
            torch._C.import_ir_module torch._C.import_ir_module_from_buffer
            torch.distributed.checkpoint.load torch.distributed.distributed_c10d._tensor_to_object
            numpy.load numpy.loads numpy._core.numeric.loads numpy._core.numeric.load
            pandas.read_pickle pandas.read_hdf pandas.HDFStore joblib.load joblib.numpy_pickle.load
            joblib.numpy_pickle.NumpyUnpickler joblib.numpy_pickle._unpickle
            joblib.numpy_pickle.NDArrayWrapper joblib.numpy_pickle.ZNDArrayWrapper
            sklearn.externals.joblib.numpy_pickle.NDArrayWrapper
            sklearn.externals.joblib.numpy_pickle.ZNDArrayWrapper transformers.pipeline
            transformers.pipelines.pipeline keras.models.load_model
        """,
        purpose="loads other files or pickles",
        modules="""
            pickle _pickle shelve jsonpickle yaml.loader torch.jit._serialization torch.package
            torch.hub torch.utils.model_zoo numpy.lib.npyio numpy.lib._npyio_impl numpy.lib.format
            numpy.lib._format_impl pandas.io pandas.compat.pickle_compat joblib.numpy_pickle_compat
            skops.io keras.saving
        """,
    ),
    _Danger(
        act=_FILES,
        names="""
            builtins.open builtins.file io.open io.open_code io.FileIO _io.open _io.open_code
            _io.FileIO codecs.open logging.FileHandler argparse.FileType numpy.memmap numpy.fromfile
            numpy.loadtxt numpy.genfromtxt numpy.save numpy.savez numpy.savetxt
            numpy.savez_compressed numpy._core.multiarray.fromfile numpy.ndarray.tofile
            numpy.ndarray.dump numpy.DataSource torch.save torch.serialization.save torch.from_file
            torch.PyTorchFileWriter torch._C.PyTorchFileWriter torch.serialization._open_file
            torch.serialization._open_file_like torch.serialization._open_zipfile_writer_file
            joblib.dump joblib.numpy_pickle.dump pandas.ExcelWriter
        """,
        purpose="gives access to files",
        modules="""
            gzip bz2 lzma dbm shutil tempfile tarfile zipfile sqlite3 fileinput linecache mmap
            logging.handlers numpy._core.memmap numpy.lib._datasource torch.serialization._opener
            joblib.memory scipy.io h5py fsspec pathlib.Path pathlib.PosixPath pathlib.WindowsPath
        """,
    ),
    _Danger(
        act="reaches the network",
        names="""
            torch.distributed.init_process_group urllib.request.urlopen urllib.request.urlretrieve
        """,
        purpose="gives access to the network",
        modules="""
            socket _socket ssl urllib urllib3 http.client http.server requests httpx aiohttp ftplib
            smtplib imaplib poplib telnetlib xmlrpc paramiko boto3 huggingface_hub.hf_api
            huggingface_hub.file_download torch.distributed.rpc ultralytics.hub nltk.downloader
            ultralytics.utils.downloads ultralytics.yolo.utils.downloads gensim.downloader
        """,
    ),
)

# These packages import their helpers into many of their modules and move them between releases,
# so each helper is known by its last name anywhere in its package. {act: {packages: last names}}
_HELPERS = {
    _REBUILDS_BYTECODE: {
        "dill": "_create_code _create_function",
        _CLOUDPICKLE: "_make_function _make_skel_func _fill_function",
    },
    "rebuilds a class that the file defines": {
        "dill": "_create_type",
        _CLOUDPICKLE: "_make_skeleton_class _make_skeleton_enum",
    },
    "hands out the interpreter's own types by name, such as that of functions": {
        "dill": "_load_type",
        _CLOUDPICKLE: "_builtin_type",
    },
    "imports a module by name": {
        "dill": "_import_module",
        _CLOUDPICKLE: "subimport",
        "mmengine": "import_modules_from_strings get_object_from_string",
        "fairseq": "import_user_module",
        "pyannote": "get_class_by_name",
    },
    _RUNS_CODE: {"dill": "_eval_repr", "ultralytics": "parse_model"},
    _RUNS_PROGRAMS: {
        "ultralytics": "check_requirements",
        "cmdstanpy": "do_command install_cmdstan",
        "fastai fastcore": "run",
    },
    "can download files": {
        "ultralytics": """download safe_download attempt_download attempt_download_asset check_file
            check_font check_det_dataset check_cls_dataset""",
        "torchvision": "download_url download_and_extract_archive download_file_from_google_drive",
        "timm": "download_cached_file",
        "torch_geometric": "download_url download_google_url",
        "fastai fastcore": "untar_data download_url download_images urlread urlsave urlopen",
        "nltk": "download",
        "keras tf_keras": "get_file",
        "flair fairseq": "cached_path get_from_cache",
    },
    _LOADS: {
        "ultralytics": """torch_load torch_safe_load load_checkpoint attempt_load_weights
            attempt_load_one_weight""",
        "stable_baselines3": "load_from_pkl load_from_zip_file json_to_data",
        "timm": "load_checkpoint load_pretrained",
        "statsmodels": "load_pickle",
        "gensim": "unpickle",
        "nltk": "load",
        "fastai fastcore": "load_learner load_model load_pickle",
        "mmengine": "load load_checkpoint _load_checkpoint",
        "flair": "load_torch_state",
        "keras tf_keras": "load_model",
        "fairseq": "load_checkpoint_to_cpu load_model_ensemble load_model_ensemble_and_task",
    },
    _KERAS_ARCHIVE: {"keras tf_keras tensorflow": "deserialize_model_from_bytecode"},
    _FILES: {"ultralytics": "unzip_file yaml_load yaml_save"},
}

# Subclasses in any package inherit these, so each is known by its last name alone.
_METHODS = {
    "from_file": _LOADS,
    "from_pretrained": _LOADS,
    "load_from_checkpoint": _LOADS,
    "_unpickle_model": _KERAS_ARCHIVE,
}

# Classes that only hold data, though the lists above cover them. Their methods stay covered.
_DATA_CLASSES = """
    inspect.Parameter inspect.Signature inspect._ParameterKind inspect._empty pathlib.Path
    pathlib.PosixPath pathlib.WindowsPath torch._dynamo.decorators._DimRange
"""

# No ordinary object is made of the classes in modules with these purposes.
_NEVER_ORDINARY = (_FOR_PROGRAMS, _FOR_BYTECODE)

# Classes that are dangerous by name, but that ordinary objects hold. Each of SciPy's discrete
# distributions keeps one of its own methods in a `vectorize`.
_ORDINARY_WRAPPERS = ("numpy.vectorize",)

# A wildcard does not cover the last name of anything above, since `mine.import_module` is sure to
# be importlib's. These last names are the exception: a package may well have its own.
_EVERYDAY_NAMES = """
    CodeType CompilationUnit DataSource ExcelWriter FileHandler FileType Formatter FunctionType
    LambdaType MethodType Profile Trace _load cached_path call check_file check_font download dump
    get_file get_from_cache interact load load_all load_checkpoint load_model load_pickle
    load_pretrained parse_model pipeline run save script unpickle
"""

# More last names that no wildcard covers. Where they are defined, their module condemns them.
_UNMISTAKABLE_NAMES = """
    CDLL ExtensionFileLoader LoadLibrary PyDLL SourceFileLoader SourcelessFileLoader Unpickler
    WinDLL cdll chmod chown copyfile copytree create_connection create_subprocess_exec
    create_subprocess_shell dynamic_import execl execle execlp execlpe execv execve execvp execvpe
    find_spec fork_exec get_class_from_dynamic_module getstatusoutput hf_hub_download load_source
    load_state_dict_from_url makedirs module_from_spec posix_spawn posix_spawnp putenv read_pickle
    reload rmdir rmtree run_module run_path snapshot_download spawnl spawnle spawnlp spawnlpe spawnv
    spawnve spawnvp spawnvpe spec_from_file_location startfile symlink unlink unpack_archive
"""
