"""The names that are known to be dangerous, with the reason for each. `danger` looks them up.

Each list is one string of names with spaces between them, which keeps a long list readable.
"""

from typing import NamedTuple


class Danger(NamedTuple):
    """One way to do harm: the names that do it, and the modules that exist for it."""

    act: str  # what each of the names does; it completes "it ..."
    names: str
    purpose: str = ""  # what each of the modules is for; it completes "it belongs to M, which ..."
    modules: str = ""


LOADS = "loads another file or pickle, which this check cannot see"
_FILES = "reads or writes files"
_RUNS_PROGRAMS = "runs programs or reaches the operating system"
_FOR_PROGRAMS = "gives access to programs or the operating system"
_FOR_BYTECODE = "stores code inside pickles"
_KERAS_ARCHIVE = "loads a Keras archive with safe mode off, so the archive can carry code"
_CLOUDPICKLE = """cloudpickle joblib.externals.cloudpickle ray.cloudpickle pyspark.cloudpickle
    srsly.cloudpickle sklearn.externals.joblib.externals.cloudpickle"""

DANGERS = (
    Danger(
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
    Danger(
        act="runs code that the file supplies",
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
    Danger(
        act="parses or compiles code that the file supplies",
        names="""
            builtins.compile typing.ForwardRef numpy.safe_eval torch.compile torch.jit.script
            torch.jit.CompilationUnit
        """,
    ),
    Danger(
        act="can stop at an interactive prompt",
        names="builtins.breakpoint builtins.input builtins.help code.interact",
    ),
    Danger(
        act="can make a class or function out of parts that the file supplies",
        names="""
            builtins.type builtins.__build_class__ types.CodeType types.FunctionType
            types.LambdaType types.MethodType types.new_class
        """,
        purpose=_FOR_BYTECODE,
        modules=f"dill {_CLOUDPICKLE}",
    ),
    Danger(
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
    Danger(
        act="can change any object that it is handed",
        names="builtins.setattr builtins.delattr _operator.setitem operator.setitem",
    ),
    Danger(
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
    Danger(
        act=LOADS,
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
    Danger(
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
    Danger(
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
HELPERS = {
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
    LOADS: {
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
METHODS = {
    "from_file": LOADS,
    "from_pretrained": LOADS,
    "load_from_checkpoint": LOADS,
    "_unpickle_model": _KERAS_ARCHIVE,
}

# Classes that only hold data, though the lists above cover them. Their methods stay covered.
DATA_CLASSES = """
    inspect.Parameter inspect.Signature inspect._ParameterKind inspect._empty pathlib.Path
    pathlib.PosixPath pathlib.WindowsPath torch._dynamo.decorators._DimRange
"""

# No ordinary object is made of the classes in modules with these purposes.
NEVER_ORDINARY = (_FOR_PROGRAMS, _FOR_BYTECODE)

# Classes that are dangerous by name, but that ordinary objects hold. Each of SciPy's discrete
# distributions keeps one of its own methods in a `vectorize`.
ORDINARY_WRAPPERS = "numpy.vectorize"

# A wildcard does not cover the last name of anything above, since `mine.import_module` is sure to
# be importlib's. These last names are the exception: a package may well have its own.
EVERYDAY_NAMES = """
    CodeType CompilationUnit DataSource ExcelWriter FileHandler FileType Formatter FunctionType
    LambdaType MethodType Profile Trace _load cached_path call check_file check_font download dump
    get_file get_from_cache interact load load_all load_checkpoint load_model load_pickle
    load_pretrained parse_model pipeline run save script unpickle
"""

# More last names that no wildcard covers. Where they are defined, their module condemns them.
UNMISTAKABLE_NAMES = """
    CDLL ExtensionFileLoader LoadLibrary PyDLL SourceFileLoader SourcelessFileLoader Unpickler
    WinDLL cdll chmod chown copyfile copytree create_connection create_subprocess_exec
    create_subprocess_shell dynamic_import execl execle execlp execlpe execv execve execvp execvpe
    find_spec fork_exec get_class_from_dynamic_module getstatusoutput hf_hub_download load_source
    load_state_dict_from_url makedirs module_from_spec posix_spawn posix_spawnp putenv read_pickle
    reload rmdir rmtree run_module run_path snapshot_download spawnl spawnle spawnlp spawnlpe spawnv
    spawnve spawnvp spawnvpe spec_from_file_location startfile symlink unlink unpack_archive
"""
