"""Which globals are dangerous, and why.

This only sharpens the advice and narrows wildcards. A reason completes "it ..." and must be true
of the very name: one that is condemned for the module it lies in is told so.
"""

import os
from functools import cache
from typing import NamedTuple


class _Kind(NamedTuple):
    act: str  # what each of the names does
    names: str
    purpose: str = ""  # what each of the modules is for
    modules: str = ""


_LOADS = "loads another file or pickle, which this check cannot see"
_FILES = "reads or writes files"
_CLOUDPICKLE = """cloudpickle joblib.externals.cloudpickle ray.cloudpickle pyspark.cloudpickle
    srsly.cloudpickle sklearn.externals.joblib.externals.cloudpickle"""

_KINDS = (
    _Kind(
        "runs programs or reaches the operating system",
        """os.system os.popen posix.system posix.popen nt.system subprocess.Popen subprocess.run
        subprocess.call subprocess.check_call subprocess.check_output subprocess.getoutput
        pty.spawn uuid._get_command_stdout uuid._popen""",
        "gives access to programs or the operating system",
        """os posix nt subprocess pty _posixsubprocess _winapi multiprocessing pexpect sh plumbum
        webbrowser antigravity asyncio signal _thread pip ensurepip venv setuptools distutils
        platform pydoc winreg numpy.distutils numpy.f2py torch.utils.collect_env
        torch.utils.bottleneck torch.utils.cpp_extension torch.distributed.run
        torch.distributed.launch torch.distributed.elastic torch.multiprocessing
        accelerate.commands transformers.commands cmdstanpy.install_cmdstan deepspeed.launcher""",
    ),
    _Kind(
        "runs code that the file supplies",
        """builtins.eval builtins.exec builtins.execfile code.InteractiveInterpreter
        code.InteractiveConsole profile.run profile.runctx profile.Profile trace.Trace
        typing.get_type_hints typing._eval_type dataclasses._create_fn pandas.eval sympy.sympify
        sympy.lambdify""",
        "has ways to run code that the file supplies",
        """codeop runpy timeit cProfile pdb bdb doctest marshal logging.config ctypes _ctypes cffi
        numpy.ctypeslib numpy.testing scipy.stats._distn_infrastructure
        scipy.stats._continuous_distns scipy.stats._discrete_distns pandas.core.computation numexpr
        sympy.core.sympify sympy.parsing sympy.utilities.lambdify jinja2 torch.fx torch._dynamo
        torch._inductor torch.ops torch._ops torch.classes torch.jit.unsupported_tensor_ops
        torch.utils._config_module torch.utils.data.datapipes.utils.decoder
        torch.utils.benchmark""",
    ),
    _Kind(
        "parses or compiles code that the file supplies",
        """builtins.compile typing.ForwardRef numpy.safe_eval torch.compile torch.jit.script
        torch.jit.CompilationUnit""",
    ),
    _Kind(
        "can stop at an interactive prompt",
        "builtins.breakpoint builtins.input builtins.help code.interact",
    ),
    _Kind(
        "can make a class or function out of parts that the file supplies",
        """builtins.type builtins.__build_class__ types.CodeType types.FunctionType
        types.LambdaType types.MethodType types.new_class""",
        "stores code inside pickles",
        f"dill {_CLOUDPICKLE}",
    ),
    _Kind(
        "can fetch any object by name, and so any function",
        """builtins.getattr builtins.__import__ builtins.globals builtins.locals builtins.vars
        importlib.import_module pkgutil.resolve_name _operator.attrgetter _operator.methodcaller
        _operator.getitem operator.attrgetter operator.methodcaller operator.getitem
        string.Formatter torch._utils._import_dotted_name numpy._core._ufunc_reconstruct""",
        "gives access to the interpreter's modules and objects",
        """builtins.__main__ importlib imp _imp pkgutil zipimport sys gc inspect hydra.utils
        hydra._internal transformers.dynamic_module_utils pandas.compat._optional""",
    ),
    _Kind(
        "can change any object that it is handed",
        "builtins.setattr builtins.delattr _operator.setitem operator.setitem",
    ),
    _Kind(
        "can call whatever it is handed",
        """builtins.map builtins.filter builtins.iter builtins.apply functools.partial
        functools.reduce _functools.partial _functools.reduce operator.call _operator.call
        itertools.starmap numpy.vectorize numpy.frompyfunc numpy.apply_along_axis
        numpy.fromfunction""",
        "has ways to call any function",
        "functools _functools atexit threading concurrent.futures",
    ),
    _Kind(
        _LOADS,
        """pickle.load pickle.loads _pickle.load _pickle.loads yaml.load yaml.load_all
        yaml.unsafe_load yaml.full_load torch.load torch.serialization.load
        torch.serialization._load torch.serialization._legacy_load torch.storage._load_from_bytes
        torch.jit.load torch.export.load torch._C.import_ir_module
        torch._C.import_ir_module_from_buffer torch.distributed.checkpoint.load
        torch.distributed.distributed_c10d._tensor_to_object numpy.load numpy.loads
        numpy._core.numeric.loads numpy._core.numeric.load pandas.read_pickle pandas.read_hdf
        pandas.HDFStore joblib.load joblib.numpy_pickle.load joblib.numpy_pickle.NumpyUnpickler
        joblib.numpy_pickle._unpickle joblib.numpy_pickle.NDArrayWrapper
        joblib.numpy_pickle.ZNDArrayWrapper sklearn.externals.joblib.numpy_pickle.NDArrayWrapper
        sklearn.externals.joblib.numpy_pickle.ZNDArrayWrapper transformers.pipeline
        transformers.pipelines.pipeline keras.models.load_model""",
        "loads other files or pickles",
        """pickle _pickle shelve jsonpickle yaml.loader torch.jit._serialization torch.package
        torch.hub torch.utils.model_zoo numpy.lib.npyio numpy.lib._npyio_impl numpy.lib.format
        numpy.lib._format_impl pandas.io pandas.compat.pickle_compat joblib.numpy_pickle_compat
        skops.io keras.saving""",
    ),
    _Kind(
        _FILES,
        """builtins.open builtins.file io.open io.open_code io.FileIO _io.open _io.open_code
        _io.FileIO codecs.open logging.FileHandler argparse.FileType numpy.memmap numpy.fromfile
        numpy.loadtxt numpy.genfromtxt numpy.save numpy.savez numpy.savetxt numpy.savez_compressed
        numpy._core.multiarray.fromfile numpy.ndarray.tofile numpy.ndarray.dump numpy.DataSource
        torch.save torch.serialization.save torch.from_file torch.PyTorchFileWriter
        torch._C.PyTorchFileWriter torch.serialization._open_file
        torch.serialization._open_file_like torch.serialization._open_zipfile_writer_file
        joblib.dump joblib.numpy_pickle.dump pandas.ExcelWriter""",
        "gives access to files",
        """gzip bz2 lzma dbm shutil tempfile tarfile zipfile sqlite3 fileinput linecache mmap
        logging.handlers numpy._core.memmap numpy.lib._datasource torch.serialization._opener
        joblib.memory scipy.io h5py fsspec pathlib.Path pathlib.PosixPath pathlib.WindowsPath""",
    ),
    _Kind(
        "reaches the network",
        "torch.distributed.init_process_group urllib.request.urlopen urllib.request.urlretrieve",
        "gives access to the network",
        """socket _socket ssl urllib urllib3 http.client http.server requests httpx aiohttp ftplib
        smtplib imaplib poplib telnetlib xmlrpc paramiko boto3 huggingface_hub.hf_api
        huggingface_hub.file_download torch.distributed.rpc ultralytics.hub nltk.downloader
        ultralytics.utils.downloads ultralytics.yolo.utils.downloads gensim.downloader""",
    ),
)

# These packages import their helpers into many of their modules and move them between releases,
# so each helper is known by its last name anywhere in its package.
_HELPERS = {
    "rebuilds a function or class from bytecode in the file": {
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
    "runs code that the file supplies": {"dill": "_eval_repr", "ultralytics": "parse_model"},
    "runs programs or reaches the operating system": {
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
        "fairseq": "load_checkpoint_to_cpu load_model_ensemble load_model_ensemble_and_task",
    },
    _FILES: {"ultralytics": "unzip_file yaml_load yaml_save"},
}

# Plain data, though they lie in a module above.
_EXCEPTIONS = (
    *("torch._dynamo.decorators._DimRange", "inspect.Parameter", "inspect.Signature"),
    *("inspect._ParameterKind", "inspect._empty"),
    *("pathlib.Path", "pathlib.PosixPath", "pathlib.WindowsPath"),
)
_LOADING_METHODS = ("from_pretrained", "load_from_checkpoint", "from_file")

_ACTS = {name: kind.act for kind in _KINDS for name in kind.names.split()}
_PURPOSES = {module: kind.purpose for kind in _KINDS for module in kind.modules.split()}


def known_danger(dotted: str) -> str | None:
    """Why a canonical name is on our own list, which outranks presets."""
    if dotted in _EXCEPTIONS:
        return None
    if dotted in _ACTS:
        return _ACTS[dotted]
    last = dotted.rpartition(".")[2]
    for package, act in _helpers().get(last, ()):
        if dotted.startswith(package + "."):
            return act
    prefix = ""
    for part in dotted.split("."):
        prefix = f"{prefix}.{part}" if prefix else part
        if about := _PURPOSES.get(prefix) or _ACTS.get(prefix):
            return about if prefix == dotted else f"belongs to `{prefix}`, which {about}"
    if last in _LOADING_METHODS:
        return _LOADS
    return "reads files or reaches the network" if dotted.startswith("pandas.read_") else None


def suspected_danger(module: str, name: str) -> str | None:
    """Why fickling's list of modules condemns a name. An exact preset entry outranks this."""
    unsafe = unsafe_modules()
    package = module.partition(".")[0]
    if package in unsafe:
        return f"belongs to `{package}`, parts of which can run code or reach outside the process"
    # Inner parts of a module's name prove nothing (`imitation.data.types`), but an attribute path
    # walks through whatever that module imported.
    *through, last = name.split(".")
    for index, part in enumerate(through):
        if part in unsafe or known_danger(name.split(".", index)[-1]):
            return f"reaches `{part}` through the attributes of another module"
    if any(part.startswith("__") and part.endswith("__") for part in (*through, last)):
        return "reaches Python's internals through a double-underscore attribute"
    return None


def is_module_alias(name: str) -> bool:
    """Whether a plain name is probably a dangerous module or function that a package imported."""
    if name in _PURPOSES or name in unsafe_modules() or f"builtins.{name}" in _ACTS:
        return True
    # `safe_download` is hardly anyone's own, as `download` or `get_file` may be.
    return "download" in name.split("_") and name != "download" and name in _helpers()


@cache
def unsafe_modules() -> frozenset[str]:
    path = os.path.join(os.path.dirname(__file__), "unsafe_modules.txt")
    with open(path, encoding="utf-8") as file:
        return frozenset(line.strip() for line in file if line[0] != "#")


@cache
def _helpers() -> dict[str, list[tuple[str, str]]]:
    """For each last name, the packages that have such a helper, and what it does there."""
    found: dict[str, list[tuple[str, str]]] = {}
    for act, homes in _HELPERS.items():
        for packages, names in homes.items():
            for name in names.split():
                found.setdefault(name, []).extend((each, act) for each in packages.split())
    return found
