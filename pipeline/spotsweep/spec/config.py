"""The whole sweep file, with one value in place of each swept setting."""

import math
import re
import unicodedata
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_serializer, model_validator

from spotsweep.passwords import without_password
from spotsweep.spec.recipe import Augment, Balance, Model, Optimizer, Recipe, Regularize, Train
from spotsweep.spec.section import Count, Positive, Section, refuse, setting

SWEEPABLE = ("model", "optimizer", "augment", "regularize", "train", "data.balance")
MAX_TRIALS = 5_000
STACK_NAME = r"^[a-zA-Z][a-zA-Z0-9-]{0,39}$"

Name = Annotated[str, AfterValidator(lambda text: unicodedata.normalize("NFC", text))]  # As macOS may not have it.
Side = Annotated[int, Field(ge=4, le=1024)]
Share = Annotated[float, Field(gt=0, lt=1)]
Metric = Literal["accuracy", "balanced_accuracy", "f1", "auc", "loss"]


class Data(Section):
    source: str = setting(..., "A folder, archive, labels file, `.npz`, Parquet file, `s3://` address or name.")
    image_size: Side | tuple[Side, Side] | None = setting(
        None, "A side, or `[height, width]`. Unless set: 224 for a timm model, else the images' own up to 64."
    )
    fit: Literal["stretch", "pad", "crop"] = setting("stretch", "How an image of another shape is made to fit.")
    val_fraction: Share = setting(0.1, "Carved from train when the source names no validation split.")
    test_fraction: Share = setting(0.1, "Carved from train when the source names no test split.")
    split_seed: int = setting(0, "Seeds the splits, and nothing else.")
    group_by: str | None = setting(None, "A column, or a regular expression on file names, that names each group.")
    image_column: str | None = setting(None, "The column of file names or images, when its name is unusual.")
    label_column: str | None = setting(None, "The column of labels, when its name is unusual.")
    balance: Balance = setting("none", "`oversample` or `weights` evens out the training classes. Can be swept.")
    positive: Name | None = setting(None, "The positive one of two classes; the rarer one unless set.")

    @model_validator(mode="after")
    def _leaves_images_to_train_on(self) -> Self:
        if not self.source.strip():
            refuse("source", "is empty. Name a folder of images, or digits.")
        if self.val_fraction + self.test_fraction >= 1:
            refuse("val_fraction", "with test_fraction it leaves nothing to train on. Lower either.")
        return self


class Search(Section):
    strategy: Literal["grid", "random", "tpe", "gp"] = setting("tpe", "How the next trial's settings are chosen.")
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = setting(
        None, "20, or the whole of a `grid`, unless set. A space with fewer points gets each of them once."
    )
    pruner: Literal["none", "median", "halving", "hyperband"] = setting("none", "How weak trials are cut short.")
    metric: Metric | None = setting(
        None, "What ranks epochs and trials: `accuracy`, or `balanced_accuracy` when a class is 3 times another."
    )
    repeats: Count = setting(1, "Score each trial by its mean over this many paired seeds.", le=100)
    compare: str | None = setting(None, "A swept key whose values each get an equal share of the trials.")
    workers: Count | None = setting(
        None,
        "How many trials run at once on each machine. By default up to 8 on each GPU, or one for each CPU core, as "
        "far as memory goes.",
        le=256,
    )
    threads: Count | None = setting(
        None, "CPU threads for each worker process. By default they share the cores.", le=256
    )
    max_minutes: Positive | None = setting(None, "A local run stops its trials after this long, and can be resumed.")
    stall_minutes: Positive = setting(
        10.0, "A trial that makes no progress for this long is killed, which counts as a crash. Three crashes fail it."
    )
    storage: str | None = setting(
        None, "An Optuna database URL, in place of the journal. `${NAME}` reads a variable.", pattern=r"^[\w+]+://"
    )

    @property
    def max_seconds(self) -> float:
        return 60 * (self.max_minutes or math.inf)

    @field_serializer("storage")
    def _keeps_its_password(self, url: str | None) -> str | None:
        return url and without_password(url)


class Evaluate(Section):
    max_fpr: Share | None = setting(None, "Choose a threshold that keeps the false positive rate below this.")
    min_recall: Share | None = setting(None, "Choose a threshold that keeps recall above this.")
    bagging: Annotated[int, Field(ge=2, le=100)] | None = setting(
        None, "Serve the mean of this many copies of the winner, trained on bootstrap resamples."
    )

    @model_validator(mode="after")
    def _has_one_working_point(self) -> Self:
        if self.max_fpr and self.min_recall:
            refuse("min_recall", "one threshold cannot promise max_fpr too. Keep one of them.")
        return self


class Cloud(Section):
    instance_types: list[str] = setting(
        ["g6.xlarge", "g5.xlarge", "g4dn.xlarge"], "The cheapest of these that has capacity is launched.", min_length=1
    )
    instances: Count = setting(1, "How many run at once.", le=64)
    max_cost_usd: Positive = setting(10.0, "For all instances and relaunches together.")
    max_hours: Positive = setting(5.0, "Wall-clock time with an instance running.")
    stack: str = setting("spotsweep", "The stack that `deploy` made.", pattern=STACK_NAME)
    region: str | None = setting(None, "Your AWS profile's region unless set.")
    tags: dict[str, str] = setting({}, "Added to instances and volumes.", max_length=40)
    image: str | None = setting(None, "A ready worker image in the stack's repository, so that nothing is built.")

    @model_validator(mode="after")
    def _has_own_tags(self) -> Self:
        for key in self.tags:
            if key.lower().startswith(("aws:", "spotsweep:")):
                refuse("tags", f"{key} has a reserved prefix. Rename it.")
        return self


class Mlflow(Section):
    experiment: str | None = setting(None, "The sweep's name unless set.", max_length=256)
    model_name: str | None = setting(None, "The registered model; the sweep's name unless set.")

    @model_validator(mode="after")
    def _has_a_name_fit_for_the_registry(self) -> Self:
        if self.model_name and not re.fullmatch(r"[^\s./:][^/:]{0,255}", self.model_name):
            refuse("model_name", "use up to 256 characters, with no / or : and no dot or space in front.")
        return self


class Schedule(Section):
    cron: str | None = setting(None, "When `spotsweep schedule` fires, such as `'0 2 * * *'`.")
    timezone: str = setting("UTC", "An IANA name, such as `Europe/Berlin`.")


class Notify(Section):
    webhook_env: str | None = setting(None, "The name of a variable that holds a URL to post the outcome to.")

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        if self.webhook_env is not None and not self.webhook_env.isidentifier():
            refuse("webhook_env", "takes the name of an environment variable. Put the URL in that variable.")
        return self


class Config(Section):
    name: Name = setting("sweep", "Names the output folder and the MLflow experiment. The file's name unless set.")
    seed: int = setting(0, "Seeds training and search.")
    data: Data
    model: Model = Model()
    optimizer: Optimizer = Optimizer()
    augment: Augment = Augment()
    regularize: Regularize = Regularize()
    train: Train = Train()
    search: Search = Search()
    evaluate: Evaluate = Evaluate()
    cloud: Cloud = Cloud()
    mlflow: Mlflow = Mlflow()
    schedule: Schedule = Schedule()
    notify: Notify = Notify()

    @property
    def recipe(self) -> Recipe:
        sections = {key: getattr(self, key) for key in Recipe.model_fields if key != "balance"}
        return Recipe(**sections, balance=self.data.balance)

    @model_validator(mode="after")
    def _has_a_name_fit_for_a_folder(self) -> Self:
        if not re.fullmatch(r"\w[\w .-]{0,79}", self.name):
            refuse("name", f"{self.name!r} cannot name a folder. Use up to 80 letters, digits, spaces, - _ and dots.")
        return self
