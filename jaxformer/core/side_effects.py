"""What is known of the libraries that the user's code calls. Anything that is not listed here may change anything."""

import re
import sys
from functools import cache
from typing import Any

from jaxformer.core.statements import Name

REGISTER = {("jaxformer", "register"), ("jaxformer", "core", "registry", "register")}


def _any_of(patterns: str) -> re.Pattern[str]:
    """Matches these dotted names and whatever is under them."""
    return re.compile(rf"({'|'.join(patterns.replace('.', '[.]').split())})([.]|$)")


_QUIET_ON_IMPORT = _any_of(
    "jaxformer jax jaxlib flax optax orbax grain numpy ml_collections scipy einops chex jaxtyping typing_extensions"
    " pandas matplotlib sklearn tqdm rich yaml absl"
)
# These never call what they are given.
_WRAPPERS = _any_of(
    r"builtins.(property|staticmethod|classmethod|object) typing abc enum dataclasses.(dataclass|field) jaxtyping"
    r" functools.(partial|cache|lru_cache|cached_property|wraps) contextlib.contextmanager jaxformer.setting"
    r" jaxformer.core.settings.(setting|choice) flax.struct flax.linen.(compact|nowrap|remat|Module)"
    r" jax.(jit|vmap|grad|value_and_grad|checkpoint|remat|custom_vjp|custom_jvp|named_call)"
)
# These only compute a result.
_FUNCTIONS = _any_of(
    r"builtins.(abs|all|any|bool|bytes|callable|chr|complex|dict|divmod|enumerate|float|format|frozenset|hasattr|int"
    r"|isinstance|issubclass|len|list|max|min|ord|pow|print|range|repr|reversed|round|set|slice|sorted|str|sum|super"
    r"|tuple|zip|[A-Z]\w+) math cmath fractions string textwrap re json.(loads?|dumps) copy dataclasses pprint"
    r" itertools.(product|combinations|permutations|pairwise|chain) collections.(namedtuple|OrderedDict|Counter)"
    r" pathlib.Path os.(path|getenv|environ.get|fspath) logging.(getLogger|basicConfig|info|warning)"
    r" numpy.(?!random)\w+ numpy.random.(default_rng|RandomState) scipy.(special|linalg) einops optax flax.linen chex"
    r" ml_collections glob sysconfig statistics"
    r" jax.(numpy|nn|lax|random|scipy|image|tree|Array|vjp|jvp|named_scope|device_count|devices|default_backend)"
    r" jaxformer.(Experiment|Range|UserError|grid|named|zipped|product|search|one_at_a_time|leave_one_out|load_config"
    r"|default_config|add_loss|log_scalar|sweep|train|report|dataframe|plan|plan_sweep|layers|models|objectives"
    r"|kernels|rewards|adaptation|evaluation|tokenization|data|pretrained.hf|inference.samplers"
    r"|training.(optimizers|schedules|callbacks))"
)
# Within those, these change their argument, the library's state or a file.
_CHANGES = re.compile(
    r"set(err|bufsize|default|attr|item|_\w+)?|(enable|disable|register|save|use|put)\w*|copyto|fill(_diagonal)?|place"
    r"|update|append|extend|insert|remove|pop(item)?|clear|discard|sort|reverse|shuffle|seed|at|def(vjp|jvps?)"
)
_READS = re.compile(
    r"astype|reshape|transpose|squeeze|flatten|ravel|sum|mean|std|var|max|min|cumsum|clip|tolist|item|copy|items|keys"
    r"|values|get|join|format|split|splitlines|strip|lower|upper|startswith|endswith|encode|decode|with_name"
    r"|with_suffix|resolve|exists|read_text|read_bytes"
)
_WRITES_FILE = re.compile(r"(write|save|dump|to_?file|to_csv|to_json|to_parquet|unlink|rename|touch|open)\w*")
_OPENS_REGISTRY = _any_of(
    r"jaxformer.(core.registry(?!.(register|Option)$)|core.settings.choice|load|generate|evaluate|Trainer|api"
    r"|inference.loading|pretrained.(?!hf)\w+|models.heads.options)"
)
_READS_NAMESPACE = _any_of(
    r"builtins.(globals|locals|eval|exec|compile|help|__import__) sys.(modules|_getframe) importlib runpy pkgutil gc"
    r" pickle cloudpickle pydoc __main__"
)
_READS_TEXT = _any_of(r"inspect(?!.(signature|is\w+)$) linecache dis traceback")
_NAMESPACE_WORDS = {"__doc__", "__globals__", "__subclasses__", "__module__", "__builtins__", "f_globals", "f_locals"}
_TEXT_WORDS = {"__code__", "__firstlineno__", "f_lineno", "f_code"}


@cache
def _is(pattern: re.Pattern[str], name: Name) -> bool:
    return bool(pattern.match(".".join(name)))


def is_quiet_on_import(module: Name) -> bool:
    return not module or module[0] in sys.stdlib_module_names or _is(_QUIET_ON_IMPORT, module)


def is_wrapper(name: Name) -> bool:
    return _is(_WRAPPERS, name)


def only_computes(name: Name, arguments: tuple[Any, ...] = ()) -> bool:
    """Whether calling it leaves everything as it is."""
    if name == ("builtins", "open"):
        return arguments[1:] in ((), ("r",), ("rb",), (("encoding",),))
    if name[-1].startswith("__"):
        return False
    if name[:2] in (("jax", "numpy"), ("jax", "lax")):  # Arrays of JAX cannot change.
        return not name[-1].startswith(("set_", "save"))
    of_object = any(part[0].isupper() or part[0] == "_" for part in name[1:-1])
    changes = name[:-1] != ("builtins",) and may_change(name[-1])
    return is_wrapper(name) or (_is(_FUNCTIONS, name) and not (changes or (of_object and not only_reads(name[-1]))))


def is_plain_value(name: Name) -> bool:
    """Whether it is such as `jnp.tanh` or `math.pi`, which has no items or methods that change a library."""
    if name[0] == "builtins":
        return len(name) > 1 and (name[1].startswith("__") or (name[1] != "open" and only_computes(name)))
    return name[0] != "jaxformer" and only_computes(name)


def changes_settings(name: Name) -> bool:
    """Whether calling it is known to change the process as a whole."""
    is_of_tables = name[0] in ("jaxformer", "os") and may_change(name[-1])
    is_of_libraries = "config" in name[:-1] and may_change(name[-1])
    return name in REGISTER or is_of_tables or is_of_libraries or name[-1] == "seed" or "mock" in name


def may_change(method: str) -> bool:
    return bool(_CHANGES.fullmatch(method))


def only_reads(method: str) -> bool:
    return bool(_READS.fullmatch(method))


def writes_file(method: str) -> bool:
    return bool(_WRITES_FILE.fullmatch(method))


def opens_registry(name: Name) -> bool:
    """Whether it may reach any registered option."""
    return _is(_OPENS_REGISTRY, name) or name in (("jaxformer",), ("jaxformer", "core"))


def reads_namespace(names: set[Name], words: set[str]) -> bool:
    """Whether code with these references may reach definitions that it does not name, or docstrings."""
    return bool(words & _NAMESPACE_WORDS) or ("sys",) in names or any(_is(_READS_NAMESPACE, name) for name in names)


def reads_text(names: set[Name], words: set[str]) -> bool:
    return bool(words & _TEXT_WORDS) or any(_is(_READS_TEXT, name) for name in names)
