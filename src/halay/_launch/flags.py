"""Every flag and `HOROVOD_*` variable of Horovod's launcher, and what becomes of it here."""

import fnmatch
import math
import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from halay._launch.job import LaunchError


class Kind(NamedTuple):
    """The values that a flag takes."""

    arity: int
    expected: str
    convert: Callable[[str], Any] = str
    accepts: Callable[[Any], bool] = lambda value: True


_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")
SWITCH = Kind(0, "true or false", lambda text: text.lower() == "true")
TEXT = Kind(1, "a value")
PATH = Kind(1, "a path", str, bool)
COUNT = Kind(1, "a whole number of 1 or more", int, lambda value: value >= 1)
WHOLE = Kind(1, "a whole number of 0 or more", int, lambda value: value >= 0)
PORT = Kind(1, "a port from 1 to 65535", int, lambda value: 1 <= value <= 65535)
WORDS = Kind(1, "arguments as a shell would take them", shlex.split)
NUMBER = Kind(1, "a number of 0 or more", float, lambda value: 0 <= value < math.inf)
LEVEL = Kind(1, f"one of {', '.join(_LEVELS)}", str.upper, lambda value: value in _LEVELS)
VARIABLE = Kind(
    1,
    "the name of a variable, such as CUDA_VISIBLE_DEVICES",
    str,
    lambda name: bool(re.fullmatch(r"(?a)(?!\d)\w+", name)),
)
PAIR = Kind(2, "two whole numbers", int)


class Flag(NamedTuple):
    names: str  # Separated by spaces. The first is the flag's key.
    kind: Kind
    variable: str = ""  # The environment variable of the same meaning.
    config: str = ""  # Its place in a --config-file.
    off: str = ""  # The names that turn a switch off.
    ignored: str = ""  # Why it has no effect.
    refused: str = ""  # Why a job cannot have it, and what to do.

    @property
    def key(self) -> str:
        return self.names.split()[0]


class Choice(NamedTuple):
    """A flag's value, and how the user spelled the flag."""

    spelling: str
    value: Any


Choices = dict[str, Choice]

_JSRUN = (
    "Halay does not start ranks through IBM's jsrun. Remove the flag, and it reaches the hosts through SSH. "
    "LSF's slots count cores, so name the hosts with -H or --hostfile to get one rank for each GPU."
)
_OWN_CHOICE = "Halay decides by itself how the ranks exchange data"
_NO_TUNING = "Halay has no cycle or cache, and sizes its buckets without a search"
_NO_LOG = "Halay prints only warnings and errors"

# fmt: off
_FLAGS = (
    Flag("--help -h", SWITCH),
    Flag("--version -v", SWITCH),
    Flag("--check-build -cb", SWITCH),
    Flag("--num-proc -np", COUNT),
    Flag("--hosts -H", TEXT),
    Flag("--hostfile -hostfile", PATH),
    Flag("--dry-run", SWITCH),
    Flag("--ssh-port -p", PORT),
    Flag("--ssh-identity-file -i", PATH),
    Flag("--network-interfaces --network-interface", TEXT, "HOROVOD_GLOO_IFACE"),
    Flag("--gloo", SWITCH),
    Flag("--gloo-timeout-seconds", NUMBER, "HOROVOD_GLOO_TIMEOUT_SECONDS", "library_options.gloo_timeout_seconds"),
    Flag("--mpi", SWITCH),
    Flag("--mpi-args", WORDS),
    Flag("--binding-args", WORDS),
    Flag("--tcp", SWITCH),
    Flag("--config-file", PATH),
    Flag("--output-filename", PATH),
    Flag("--prefix-output-with-timestamp -prefix-timestamp", SWITCH),
    Flag("--verbose", SWITCH),
    Flag("--grace-seconds", NUMBER),
    Flag("--max-restarts", WHOLE, config="max_restarts"),
    Flag("--visible-devices-env", VARIABLE, config="visible_devices_env"),
    Flag("--heartbeat-timeout-seconds", NUMBER, "HALAY_HEARTBEAT_TIMEOUT_SECONDS"),
    Flag("--start-timeout", NUMBER, "HOROVOD_START_TIMEOUT"),
    Flag("--stall-check", SWITCH, "HOROVOD_STALL_CHECK_DISABLE", "stall_check.enabled", "--no-stall-check"),
    Flag("--stall-check-warning-time-seconds", NUMBER, "HOROVOD_STALL_CHECK_TIME_SECONDS",
         "stall_check.warning_time_seconds"),
    Flag("--stall-check-shutdown-time-seconds", NUMBER, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
         "stall_check.shutdown_time_seconds"),

    Flag("--fusion-threshold-mb", WHOLE, "HOROVOD_FUSION_THRESHOLD", "params.fusion_threshold_mb"),
    Flag("--autotune", SWITCH, "HOROVOD_AUTOTUNE", "autotune.enabled", "--no-autotune"),
    Flag("--autotune-log-file", PATH, "HOROVOD_AUTOTUNE_LOG", "autotune.log_file"),

    Flag("--auto", SWITCH),
    Flag("--split-data", SWITCH),
    Flag("--shard", SWITCH),

    Flag("--min-np --min-num-proc", COUNT),
    Flag("--max-np --max-num-proc", COUNT),
    Flag("--host-discovery-script", PATH),
    Flag("--slots-per-host", COUNT),
    Flag("--elastic-timeout", NUMBER, "HOROVOD_ELASTIC_TIMEOUT"),
    Flag("--reset-limit", WHOLE),
    Flag("--blacklist-cooldown-range", PAIR),
    Flag("--checkpoint-dir", PATH, "HALAY_CHECKPOINT_DIR"),
    Flag("--checkpoint-seconds", NUMBER, "HALAY_CHECKPOINT_SECONDS"),

    Flag("--profile", SWITCH),
    Flag("--timeline-filename", PATH, "HOROVOD_TIMELINE", "timeline.filename"),
    Flag("--timeline-mark-cycles", SWITCH, "HOROVOD_TIMELINE_MARK_CYCLES", "timeline.mark_cycles",
         "--no-timeline-mark-cycles"),

    Flag("--jsrun", SWITCH, refused=_JSRUN),

    Flag("--mpi-threads-disable", SWITCH, "HOROVOD_MPI_THREADS_DISABLE",
         "library_options.mpi_threads_disable", "--no-mpi-threads-disable", ignored=_OWN_CHOICE),
    Flag("--num-nccl-streams", WHOLE, "HOROVOD_NUM_NCCL_STREAMS", "library_options.num_nccl_streams",
         ignored=_OWN_CHOICE),
    Flag("--hierarchical-allreduce", SWITCH, "HOROVOD_HIERARCHICAL_ALLREDUCE",
         "params.hierarchical_allreduce", "--no-hierarchical-allreduce", ignored=_OWN_CHOICE),
    Flag("--hierarchical-allgather", SWITCH, "HOROVOD_HIERARCHICAL_ALLGATHER",
         "params.hierarchical_allgather", "--no-hierarchical-allgather", ignored=_OWN_CHOICE),
    Flag("--torus-allreduce", SWITCH, "HOROVOD_TORUS_ALLREDUCE", "params.torus_allreduce",
         "--no-torus-allreduce", ignored=_OWN_CHOICE),
    Flag("--cycle-time-ms", NUMBER, "HOROVOD_CYCLE_TIME", "params.cycle_time_ms", ignored=_NO_TUNING),
    Flag("--cache-capacity", WHOLE, "HOROVOD_CACHE_CAPACITY", "params.cache_capacity", ignored=_NO_TUNING),
    Flag("--autotune-warmup-samples", WHOLE, "HOROVOD_AUTOTUNE_WARMUP_SAMPLES", "autotune.warmup_samples",
         ignored=_NO_TUNING),
    Flag("--autotune-steps-per-sample", WHOLE, "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE",
         "autotune.steps_per_sample", ignored=_NO_TUNING),
    Flag("--autotune-bayes-opt-max-samples", WHOLE, "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES",
         "autotune.bayes_opt_max_samples", ignored=_NO_TUNING),
    Flag("--autotune-gaussian-process-noise", NUMBER, "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE",
         "autotune.gaussian_process_noise", ignored=_NO_TUNING),
    Flag("--thread-affinity", WHOLE, "HOROVOD_THREAD_AFFINITY", "library_options.thread_affinity",
         ignored="Halay has no busy background thread to pin"),
    Flag("--disable-cache", SWITCH, ignored="the launcher caches nothing"),
    Flag("--log-level", LEVEL, "HOROVOD_LOG_LEVEL", "logging.level", ignored=_NO_LOG),
    Flag("--log-with-timestamp --no-log-hide-timestamp", SWITCH, "HOROVOD_LOG_HIDE_TIME",
         "logging.with_timestamp", "--log-without-timestamp --log-hide-timestamp", ignored=_NO_LOG),
)
# fmt: on
FLAGS = {flag.key: flag for flag in _FLAGS}

# The rest of Horovod's variables, as patterns. An empty reason means that the variable gets its way.
OTHER_VARIABLES = {
    "": """HOROVOD_CONTROLLER HOROVOD_CPU_OPERATIONS HOROVOD_DYNAMIC_PROCESS_SETS HOROVOD_ENABLE_XLA_OPS HOROVOD_ELASTIC
        HOROVOD_SPARK_START_TIMEOUT""",
    "it is for building Horovod, and Halay is compiled against no framework": """HOROVOD_WITH_* HOROVOD_WITHOUT_*
        HOROVOD_BUILD_* HOROVOD_GPU HOROVOD_GPU_* HOROVOD_NCCL_* HOROVOD_CUDA_* HOROVOD_ROCM_* HOROVOD_CMAKE
        HOROVOD_DEBUG HOROVOD_ALLOW_MIXED_GPU_IMPL""",
    _OWN_CHOICE: """HOROVOD_GLOO_RENDEZVOUS_* HOROVOD_CCL_* HOROVOD_ADASUM_MPI_CHUNK_SIZE HOROVOD_BATCH_D2D_MEMCOPIES
        HOROVOD_DISABLE_GROUP_FUSION HOROVOD_ENABLE_ASYNC_COMPLETION""",
    "Halay writes no NVTX ranges": "HOROVOD_DISABLE_NVTX_RANGES",
    "Halay has no Spark estimators": "HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX",
}


def why_variable_is_ignored(name: str) -> str:
    """The reason that a `HOROVOD_*` variable has no effect, or "" if it has one."""
    for flag in _FLAGS:
        if flag.variable == name:
            return flag.ignored
    for reason, patterns in OTHER_VARIABLES.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return reason
    return "Halay has no such setting"


def choose(key: str, spelling: str, value: object) -> Choice:
    """Check and convert a value from the command line, a config file or Python."""
    kind = FLAGS[key].kind
    try:
        if kind is SWITCH and not isinstance(value, bool):
            raise ValueError
        if kind is PAIR and isinstance(value, list | tuple):
            return Choice(spelling, [kind.convert(str(part)) for part in value])
        if kind.accepts(converted := kind.convert(str(value))):
            return Choice(spelling, converted)
    except ValueError:
        pass
    raise LaunchError(f"{spelling} takes {kind.expected}, not {value!r}.")
