"""Which globals are dangerous, and why.

This only sharpens the advice and narrows wildcards. No file passes by being absent from a list.
"""

from functools import cache

# Each reason completes "it ...". An entry covers its own name and everything below it.
_KNOWN = {
    "runs programs or reaches the operating system": """
        os posix nt subprocess pty _posixsubprocess _winapi multiprocessing pexpect sh plumbum
        webbrowser antigravity asyncio signal _thread pip ensurepip venv setuptools distutils
        platform pydoc winreg uuid._get_command_stdout uuid._popen
        numpy.distutils numpy.f2py torch.utils.collect_env torch.utils.bottleneck
        torch.utils.cpp_extension torch.distributed.run torch.distributed.launch
        torch.distributed.elastic torch.multiprocessing accelerate.commands transformers.commands
    """,
    "runs code that the file supplies": """
        builtins.eval builtins.exec builtins.execfile builtins.compile builtins.apply
        builtins.breakpoint builtins.input builtins.help builtins.type builtins.__build_class__
        types.CodeType types.FunctionType types.LambdaType types.MethodType types.new_class
        code.InteractiveInterpreter code.InteractiveConsole code.interact codeop runpy timeit
        cProfile profile.run profile.runctx profile.Profile pdb bdb doctest trace.Trace marshal
        typing.get_type_hints typing.ForwardRef typing._eval_type dataclasses._create_fn
        logging.config ctypes _ctypes cffi numpy.ctypeslib numpy.testing numpy.safe_eval
        scipy.stats._distn_infrastructure scipy.stats._continuous_distns
        scipy.stats._discrete_distns
        pandas.eval pandas.core.computation numexpr sympy.sympify sympy.lambdify
        sympy.core.sympify sympy.parsing sympy.utilities.lambdify jinja2
        torch.fx torch.compile torch._dynamo torch._inductor torch.ops torch._ops torch.classes
        torch.jit.script torch.jit.CompilationUnit torch.jit.unsupported_tensor_ops
        torch.utils._config_module torch.utils.data.datapipes.utils.decoder torch.utils.benchmark
    """,
    "rebuilds a function or class from bytecode in the file": """
        cloudpickle dill joblib.externals.cloudpickle ray.cloudpickle pyspark.cloudpickle
        srsly.cloudpickle sklearn.externals.joblib.externals.cloudpickle
    """,
    "can fetch any object by name, and so any function": """
        builtins.getattr builtins.setattr builtins.delattr builtins.__import__ builtins.globals
        builtins.locals builtins.vars builtins.__main__ importlib imp _imp pkgutil zipimport sys gc
        inspect _operator.attrgetter _operator.methodcaller _operator.getitem _operator.setitem
        operator.attrgetter operator.methodcaller operator.getitem operator.setitem
        string.Formatter hydra.utils hydra._internal transformers.dynamic_module_utils
        torch._utils._import_dotted_name pandas.compat._optional numpy._core._ufunc_reconstruct
    """,
    "calls whatever it is handed": """
        builtins.map builtins.filter builtins.iter functools _functools operator.call
        _operator.call itertools.starmap atexit threading concurrent.futures
        numpy.vectorize numpy.frompyfunc numpy.apply_along_axis numpy.fromfunction
    """,
    "loads another file or pickle, which this check cannot see": """
        pickle _pickle shelve jsonpickle yaml.load yaml.load_all yaml.unsafe_load yaml.full_load
        yaml.loader torch.load torch.serialization.load torch.serialization._load
        torch.serialization._legacy_load torch.storage._load_from_bytes torch.jit.load
        torch.jit._serialization torch.package torch.export.load torch.hub
        torch.utils.model_zoo torch._C.import_ir_module torch._C.import_ir_module_from_buffer
        torch.distributed.checkpoint.load torch.distributed.distributed_c10d._tensor_to_object
        numpy.load numpy.loads numpy.lib.npyio numpy.lib._npyio_impl numpy.lib.format
        numpy.lib._format_impl numpy._core.numeric.loads numpy._core.numeric.load
        pandas.read_pickle pandas.read_hdf pandas.HDFStore pandas.io pandas.compat.pickle_compat
        joblib.load joblib.numpy_pickle.load joblib.numpy_pickle.NumpyUnpickler
        joblib.numpy_pickle._unpickle joblib.numpy_pickle.NDArrayWrapper
        joblib.numpy_pickle.ZNDArrayWrapper joblib.numpy_pickle_compat
        sklearn.externals.joblib.numpy_pickle.NDArrayWrapper
        sklearn.externals.joblib.numpy_pickle.ZNDArrayWrapper transformers.pipeline
        transformers.pipelines.pipeline skops.io keras.models.load_model keras.saving
    """,
    "reads or writes files": """
        builtins.open builtins.file io.open io.open_code io.FileIO _io.open _io.open_code _io.FileIO
        codecs.open gzip bz2 lzma dbm shutil tempfile tarfile zipfile sqlite3 fileinput linecache
        mmap logging.FileHandler logging.handlers argparse.FileType
        numpy.memmap numpy._core.memmap numpy.fromfile numpy.loadtxt numpy.genfromtxt numpy.save
        numpy.savez numpy.savetxt numpy.savez_compressed numpy._core.multiarray.fromfile
        numpy.ndarray.tofile numpy.ndarray.dump numpy.DataSource numpy.lib._datasource
        torch.save torch.serialization.save torch.from_file torch.PyTorchFileWriter
        torch._C.PyTorchFileWriter torch.serialization._open_file torch.serialization._opener
        torch.serialization._open_file_like torch.serialization._open_zipfile_writer_file
        joblib.memory joblib.dump joblib.numpy_pickle.dump pandas.ExcelWriter scipy.io h5py fsspec
    """,
    "reaches the network": """
        socket _socket ssl urllib urllib3 http.client http.server requests httpx aiohttp ftplib
        smtplib imaplib poplib telnetlib xmlrpc paramiko boto3 huggingface_hub.hf_api
        huggingface_hub.file_download torch.distributed.rpc torch.distributed.init_process_group
    """,
}
_REASONS = {name: reason for reason, names in _KNOWN.items() for name in names.split()}

_EXCEPTIONS = ("torch._dynamo.decorators._DimRange",)  # plain data, in jagged nested tensors
# Whole families of names, which are too many to list.
_PREFIXES = {"pandas.read_": "reads files or reaches the network"}
_PATH_CLASSES = ("pathlib.Path.", "pathlib.PosixPath.", "pathlib.WindowsPath.")
_LOADING_METHODS = ("from_pretrained", "load_from_checkpoint", "from_file")


def known_danger(dotted: str) -> str | None:
    """Why a canonical name is on our own list, which outranks presets."""
    if dotted in _EXCEPTIONS:
        return None
    prefix = ""
    for part in dotted.split("."):
        prefix = f"{prefix}.{part}" if prefix else part
        if prefix in _REASONS:
            return _REASONS[prefix]
    if dotted.startswith(_PATH_CLASSES):
        return "reads or writes files"
    if part in _LOADING_METHODS:
        return "loads another file or pickle, which this check cannot see"
    return next((why for start, why in _PREFIXES.items() if dotted.startswith(start)), None)


def suspected_danger(module: str, name: str) -> str | None:
    """Why fickling's list of modules condemns a name. An exact preset entry outranks this."""
    unsafe = _fickling_modules()
    package = module.partition(".")[0]
    if package in unsafe:
        return f"belongs to `{package}`, which can run code or reach outside the process"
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
    """Whether a plain name is probably a dangerous module or builtin that a package imported."""
    return name in _REASONS or name in _fickling_modules() or f"builtins.{name}" in _REASONS


@cache
def _fickling_modules() -> frozenset[str]:
    from fickling.fickle import UNSAFE_IMPORTS

    return frozenset(UNSAFE_IMPORTS)
