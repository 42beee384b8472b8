"""Every key of the sweep folder. The spellings are part of the stored format, so none may change.

A cloud sweep also has `launches/`, `heartbeats/` and `supervisors/`, which belong to `spotsweep_aws`.
"""

METADATA = "sweep.json"
MANIFEST = "manifest.json"
WARM_START = "warm_start.json"
FILES = "files"  # The user's code, and the weights that training starts from.
DATA = "data"  # The prepared arrays, where a Ray cluster reads them from.
LOGS = "logs"
SCRATCH = ".scratch"

# The search.
JOURNAL_SNAPSHOT = "journal.json"
CLAIMS = "claims"
ENDED = "ended"
TRIALS = "trials"
TRIALS_SUMMARY = "summary.json"
CHECKPOINTS = "checkpoints"
LOGITS = "logits"
FINALS = "finals"

# The outputs, which a cloud sweep also copies to its local folder.
RESULT = "result.json"
REPORT = "report.html"
BEST_YAML = "best.yaml"
NEXT_YAML = "next.yaml"
TABLE = "table.csv"
PREDICTIONS = "predictions.csv"
MODEL = "model"
MODEL_SETTINGS = f"{MODEL}/model.json"
MODEL_README = f"{MODEL}/README.md"

# Controlling a run.
CANCEL = "cancel"  # Every controller and worker stops while it exists.
LAST_CANCEL = "cancelled.json"  # It is never deleted, so no run can delete a request that it has not read.
CONTROLLERS = "controllers"  # In S3: the local folders that the sweep has been run from.
LOCK = ".lock"  # In the local folder of any sweep.
POINTER = "remote.json"  # In the local folder of a sweep that lives in S3.


def file(name: str) -> str:
    return f"{FILES}/{name}"


def log(machine: str) -> str:
    return f"{LOGS}/{machine}.log"


def journal_entry(number: int) -> str:
    return f"journal/{number:08}"


def claim(task: str, attempt: int) -> str:
    return f"{CLAIMS}/{task}.{attempt:04}"


def claimed_task(claim_key: str) -> str:
    return claim_key.removeprefix(f"{CLAIMS}/").rpartition(".")[0]


def ended(machine_or_owner: str) -> str:
    return f"{ENDED}/{machine_or_owner}"


def trial(number: int) -> str:
    return f"{TRIALS}/{number:05}.json"


def weights(trial_number: int) -> str:
    return f"weights/{trial_number:05}.safetensors"


def logits(trial_number: int) -> str:
    return f"{LOGITS}/{trial_number:05}.safetensors"


def checkpoints(name: str) -> str:
    return f"{CHECKPOINTS}/{name}"


def checkpoint(name: str, step: int) -> str:
    return f"{checkpoints(name)}/{step:012}"


def final_outcome(name: str) -> str:
    return f"{FINALS}/{name}/outcome.json"


def final_outputs(name: str) -> str:
    return f"{FINALS}/{name}/outputs.safetensors"


def final_weights(name: str) -> str:
    return f"{FINALS}/{name}/weights.safetensors"


def final_onnx(name: str) -> str:
    return f"{FINALS}/{name}/network.onnx"


def model_file(name: str) -> str:
    return f"{MODEL}/{name}"


def controller(name: str) -> str:
    return f"{CONTROLLERS}/{name}.json"


def stop_request(name: str) -> str:
    return f"stops/{name}"
