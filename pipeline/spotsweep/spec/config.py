"""The whole sweep file, with one value in place of each swept setting."""

import math
import re
import unicodedata
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_serializer, model_validator

from spotsweep.formatting import without_password
from spotsweep.spec.recipe import Augment, Balance, Model, Optimizer, Recipe, Regularize, Train
from spotsweep.spec.section import Count, Positive, Section, refuse, setting

SWEEPABLE = ("model", "optimizer", "augment", "regularize", "train", "data.balance")
WARM_START = "search.warm_start"
WEIGHTS = "model.weights"
MAX_TRIALS = 5_000
STACK_NAME = r"^[a-zA-Z][a-zA-Z0-9-]{0,39}$"

Name = Annotated[str, AfterValidator(lambda text: unicodedata.normalize("NFC", text))]  # As macOS may not have it.
Globs = Annotated[list[str], BeforeValidator(lambda globs: [globs] if isinstance(globs, str) else globs)]
Side = Annotated[int, Field(ge=4, le=1024)]
Share = Annotated[float, Field(gt=0, lt=1)]
TaskName = Literal["classification", "multilabel", "regression"]
Metric = Literal[
    "accuracy", "balanced_accuracy", "f1", "macro_f1", "auc", "loss", "map", "micro_f1", "rmse", "mae", "r2"
]


class Data(Section):
    source: str = setting(
        ...,
        "Where the images are: a folder, an archive, a labels file, a `.npz` or Parquet file, an `s3://` address, or "
        "the name of a built-in data set.",
    )
    image_size: Side | tuple[Side, Side] | None = setting(
        None,
        "The size that images are resized to: one side in pixels, or `[height, width]`. By default 224 for a timm "
        "model, and otherwise the images' own size, up to 64.",
    )
    fit: Literal["stretch", "pad", "crop"] = setting("stretch", "How an image with another aspect ratio is resized.")
    val_fraction: Share = setting(
        0.1, "The share of the training images that is held out for validation, if the source has no validation split."
    )
    test_fraction: Share = setting(
        0.1, "The share of the training images that is held out for the test, if the source has no test split."
    )
    split_seed: int = setting(0, "The random seed of the splits. It affects nothing else.")
    group_by: str | Literal[False] | None = setting(
        None,
        "Keeps related images, such as one patient's, in the same split. Give a column, or a regular expression whose "
        "first group finds the group in a file's name. By default, a column such as `patient` or `lesion_id` whose "
        "values repeat. `false` turns that off.",
    )
    labels: str | list[str] | None = setting(
        None,
        "Where the labels come from: `folders`, or the path of a labels file from inside `source`, or a list of such "
        "paths. It is needed only if the source can be read in several ways.",
    )
    label_pattern: str | None = setting(
        None, "A regular expression whose first group, in a file's name, is its label. With a `/`, it sees the path."
    )
    image_column: str | None = setting(
        None, "The column of a labels file that names the images. Set it if the column's name is unusual."
    )
    label_column: str | list[str] | None = setting(
        None,
        "The column of a labels file that holds the labels, or a list of 0/1 columns with one for each tag. Set it if "
        "the column's name is unusual.",
    )
    task: TaskName | None = setting(
        None,
        "What is predicted for an image: one class, any number of tags, or a number. By default it is recognised from "
        "the labels, and labels that can be read in two ways are refused.",
    )
    tag_separator: str | None = setting(
        None, "The text between the tags of one image, in quotes. By default `|`, `;`, a comma or a space is found."
    )
    check_labels: bool = setting(
        True,
        "Refuse a class or a tag spelt in two ways. With `false` and no `task`, each distinct label is a class.",
    )
    exclude: Globs = setting([], "Globs of files and folders to leave out, as in `.gitignore`.")
    keep_masks: bool = setting(False, "Train on files that look like segmentation masks, which are left out otherwise.")
    balance: Balance = setting(
        "none",
        "How uneven classes are balanced in training: by sampling rare classes more often, or by class weights in the "
        "loss. It can be swept.",
    )
    positive: Name | None = setting(
        None,
        "Which of two classes is the positive one, for recall and the false positive rate. By default, the rarer one.",
    )

    @model_validator(mode="after")
    def _leaves_images_to_train_on(self) -> Self:
        if not self.source.strip():
            refuse("source", "is empty. Name a folder of images, or digits.")
        if self.val_fraction + self.test_fraction >= 1:
            refuse("val_fraction", "with test_fraction it leaves nothing to train on. Lower either.")
        return self

    @model_validator(mode="after")
    def _takes_labels_from_one_place(self) -> Self:
        if self.label_pattern and self.labels:
            refuse("label_pattern", "data.labels also says where the labels come from. Remove one of them.")
        for key in ("image_column", "label_column"):
            if getattr(self, key) and (self.label_pattern or self.labels == "folders"):
                other = "label_pattern" if self.label_pattern else "labels"
                refuse(key, f"is for a labels file, and data.{other} says that there is none. Remove one of them.")
        if self.tag_separator == "":
            refuse("tag_separator", """is empty. Put it in quotes, as in "|", or '"|"' after --set.""")
        return self

    @model_validator(mode="after")
    def _has_a_valid_pattern(self) -> Self:
        try:
            re.compile(self.label_pattern or "")
        except re.error as error:
            refuse("label_pattern", f"{self.label_pattern} is not a regular expression ({error}).")
        return self


class Search(Section):
    strategy: Literal["grid", "random", "tpe", "gp"] = setting(
        "tpe", "The search algorithm that chooses each trial's hyperparameters."
    )
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = setting(
        None, "How many trials to run. By default 20, or every point of a `grid`. No point is tried twice."
    )
    pruner: Literal["none", "median", "halving", "hyperband"] = setting(
        "none", "The Optuna pruner that stops unpromising trials early."
    )
    metric: Metric | None = setting(
        None,
        "The validation metric that ranks epochs and trials. By default `accuracy`, or macro F1 when one class has 3 "
        "times the images of another; `map` (mean average precision) for tags; and `rmse` for numbers.",
    )
    repeats: Count = setting(
        1, "Train each trial with this many seeds, and score it by the mean. All trials use the same seeds.", le=100
    )
    folds: Annotated[int, Field(ge=2, le=20)] | None = setting(
        None,
        "Score each trial by cross-validation with this many folds, over the training and validation images together.",
    )
    probe_backbones: bool = setting(
        False,
        "Begin with a linear probe on each pretrained model that `model.name` offers. The trials that follow "
        "fine-tune the best of them, and `trials` counts only those.",
    )
    fine_tune: bool | Literal["auto"] = setting(
        "auto", "Whether fine-tuning follows `probe_backbones`. With `auto` it does on a GPU and on AWS."
    )
    compare: str | None = setting(
        None,
        "A swept key, such as `optimizer.name`, whose values are compared fairly: each gets an equal share of the "
        "trials.",
    )
    warm_start: str | None = setting(
        None,
        "The folder of an earlier sweep. This one keeps its splits, tries its winner first and learns from its trials.",
        min_length=1,
    )
    workers: Count | None = setting(
        None,
        "How many trials run at once on each machine. By default up to 8 on each GPU, or one for each CPU core, "
        "limited by memory.",
        le=256,
    )
    threads: Count | None = setting(
        None,
        "The number of CPU threads in each worker process. By default the workers share the cores equally.",
        le=256,
    )
    max_minutes: Positive | None = setting(
        None, "A local run pauses its trials after this many minutes and tests the best so far. It can be resumed."
    )
    stall_minutes: Positive = setting(
        10.0, "A trial that makes no progress for this long is killed, which counts as a crash. Three crashes fail it."
    )
    storage: str | None = setting(
        None,
        "The URL of a database for Optuna to use in place of the sweep folder. `${NAME}` in it reads an environment "
        "variable.",
        pattern=r"^[\w+]+://",
    )

    @property
    def max_seconds(self) -> float:
        return 60 * (self.max_minutes or math.inf)

    @field_serializer("storage")
    def _keeps_its_password(self, url: str | None) -> str | None:
        return url and without_password(url)


class Evaluate(Section):
    max_fpr: Share | None = setting(
        None, "With two classes, choose a decision threshold that keeps the false positive rate below this."
    )
    min_recall: Share | None = setting(
        None, "With two classes, choose a decision threshold that keeps the positive class's recall above this."
    )
    bagging: Annotated[int, Field(ge=2, le=100)] | None = setting(
        None,
        "Serve an ensemble of this many networks, each trained with the winner's settings on a bootstrap resample.",
    )

    refit: bool | None = setting(
        None,
        "Train the winner again on the training and validation images together, and serve that. By default it is on "
        "with `search.folds`.",
    )

    @model_validator(mode="after")
    def _has_one_operating_point(self) -> Self:
        if self.max_fpr and self.min_recall:
            refuse("min_recall", "one threshold cannot promise max_fpr too. Keep one of them.")
        return self


class Cloud(Section):
    instance_types: list[str] = setting(
        ["g6.xlarge", "g5.xlarge", "g4dn.xlarge"],
        "The EC2 instance types to choose from. The one that has capacity and does the work cheapest is launched.",
        min_length=1,
    )
    spot_only: bool = setting(False, "Wait for spot capacity, and never fall back to on-demand instances.")
    instances: Count = setting(1, "How many instances run at once.", le=64)
    max_cost_usd: Positive = setting(
        10.0, "The most that the sweep may spend on instances, in US dollars, over all its launches."
    )
    max_hours: Positive = setting(5.0, "The most wall-clock hours during which the sweep may have an instance running.")
    stack: str = setting(
        "spotsweep", "The name of the CloudFormation stack that `spotsweep deploy` made.", pattern=STACK_NAME
    )
    region: str | None = setting(None, "The AWS region. By default, that of your AWS profile.")
    tags: dict[str, str] = setting({}, "Tags to add to the sweep's instances and volumes.", max_length=40)
    image: str | None = setting(
        None, "The tag or digest of a worker image in the stack's repository. With it, no image is built."
    )
    build: Literal["auto", "local", "codebuild"] = setting(
        "auto",
        "Where the worker's dependencies are built. `auto` uses CodeBuild unless this computer has a container engine "
        "of the instances' architecture.",
    )

    @model_validator(mode="after")
    def _has_own_tags(self) -> Self:
        for key in self.tags:
            if key.lower().startswith(("aws:", "spotsweep:")):
                refuse("tags", f"{key} has a reserved prefix. Rename it.")
        return self


class Mlflow(Section):
    experiment: str | None = setting(
        None, "The MLflow experiment that the trials are logged to. By default, the sweep's name.", max_length=256
    )
    model_name: str | None = setting(
        None, "The name under which the model is registered in MLflow. By default, the sweep's name."
    )

    @model_validator(mode="after")
    def _has_a_name_fit_for_the_registry(self) -> Self:
        if self.model_name and not re.fullmatch(r"[^\s./:][^/:]{0,255}", self.model_name):
            refuse("model_name", "use up to 256 characters, with no / or : and no dot or space in front.")
        return self


class Schedule(Section):
    cron: str | None = setting(
        None, "When `spotsweep schedule` runs the sweep, as a cron expression such as `'0 2 * * *'`."
    )
    timezone: str = setting("UTC", "The time zone of `cron`, as an IANA name such as `Europe/Berlin`.")


class Notify(Section):
    webhook_env: str | None = setting(
        None, "The name of an environment variable that holds a webhook's URL. Each run posts its outcome there."
    )

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        if self.webhook_env is not None and not self.webhook_env.isidentifier():
            refuse("webhook_env", "takes the name of an environment variable. Put the URL in that variable.")
        return self


class Config(Section):
    name: Name = setting(
        "sweep", "The name of the output folder and of the MLflow experiment. By default, the sweep file's name."
    )
    seed: int = setting(0, "The random seed of training and of the search.")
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
    def refits(self) -> bool:
        return bool(self.search.folds) if self.evaluate.refit is None else self.evaluate.refit

    @property
    def earlier_sweeps(self) -> dict[str, str]:
        """The address of each sweep that this one builds on, by the key that names it."""
        addresses = {WARM_START: self.search.warm_start, WEIGHTS: self.model.weights}
        return {key: address for key, address in addresses.items() if address}

    @property
    def recipe(self) -> Recipe:
        sections = {key: getattr(self, key) for key in Recipe.model_fields if key != "balance"}
        return Recipe(**sections, balance=self.data.balance)

    @model_validator(mode="after")
    def _has_a_name_fit_for_a_folder(self) -> Self:
        if not re.fullmatch(r"\w[\w .-]{0,79}", self.name):
            refuse("name", f"{self.name!r} cannot name a folder. Use up to 80 letters, digits, spaces, - _ and dots.")
        return self
