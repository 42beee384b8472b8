import pytest
from hypothesis import given
from hypothesis import strategies as st

from spotsweep.errors import BadInput
from spotsweep.hashing import digest
from spotsweep.spec import space
from spotsweep.spec.load import load
from spotsweep.spec.spec import Spec
from spotsweep_flows.scheduling.scheduled_run import naming_settings
from support import ROOT

BASE = "data: {source: digits}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        (path := tmp_path / "sweep.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(path, overrides)

    return read


def test_scientific_notation_is_a_number(read):
    assert read(BASE + "optimizer: {lr: 1e-3}").config.optimizer.lr == 0.001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding):
    clean = BASE + "name: café\naugment:\n  flip: true\n"
    saved = "---\n" + clean.replace("true", "Yes  # mirror").replace("é", "e\u0301") + "regularize:\n\n"
    assert read(saved.replace("\n", "\r\n").encode(encoding)).tree == read(clean).tree


@pytest.mark.parametrize(
    ("text", "key", "fix"),
    [
        ("optimiser: {lr: 1}", "optimiser", "Did you mean optimizer?"),
        ("train: {epoch: 3}", "train.epoch", "Did you mean epochs?"),
        ("epochs: 3", "epochs", "Indent it under train"),
        ("schedule:\n  cron: */30 * * * *", "line 3", "put in quotes"),
        ("schedule:\n  cron: @daily", "line 3", "put in quotes"),
        ("optimizer: {learning_rate: 1}", "optimizer.learning_rate", "Did you mean lr?"),
        ("optimizer: {name: Adam}", "optimizer.name", "Did you mean adam?"),
        ("optimizer: {lr: {log: [1, 0.1]}}", "optimizer.lr", "lower end first"),
        ("optimizer: {lr: {log: [0, 1]}}", "optimizer.lr", "above 0"),
        ("optimizer: {lr: {choise: [1, 2]}}", "optimizer.lr", "Did you mean choice?"),
        ("optimizer: {lr: [0.1, 0.2]}", "optimizer.lr", "{choice: [0.1, 0.2]}"),
        ("optimizer:\n  lr: 0,001", "optimizer.lr", "decimal point"),
        ("optimizer: {lr: .nan}", "optimizer.lr", "finite"),
        ("optimizer: {name: {choice: [adam, sgd]}, momentum: 0.8}", "optimizer.momentum", "its own block"),
        ("regularize: {dropout: {uniform: [0, 1.5]}}", "regularize.dropout", "less than 1"),
        ("train: {epochs: {uniform: [1, 9]}}", "train.epochs", "choice or int"),
        ("train: {epochs: true}", "train.epochs", "a number"),
        ("search: {trials: {int: [1, 2]}}", "search.trials", "cannot be swept"),
        ("search: {strategy: grid}\naugment: {zoom: {uniform: [0, 0.1]}}", "augment.zoom", "steps"),
        ("search: {compare: optimizer.name}", "search.compare", "choice"),
        ("model: {name: timm/resnet18, width: 3}", "model.width", "Remove it"),
        ("model: {freeze: backbone}", "model.freeze", "pretrained"),
        ("model: cnn", "model", "Indent its keys"),
        ("cloud: {max_cost_usd: .inf}", "cloud.max_cost_usd", "finite"),
        ("cloud: {max_hours: null}", "cloud.max_hours", "number"),
        ("name: ../up", "name", "letters"),
        ("seed: 1\nseed: 2", "line 3", "duplicate"),
        ("train:\n\tepochs: 2", "line 3", "tab"),
        ('name: "C:\\Users"', "line 2", "backslash"),
    ],
)
def test_a_mistake_is_named_with_its_fix(read, text, key, fix):
    with pytest.raises(BadInput) as raised:
        read(BASE + text)
    assert f"sweep.yaml: {key}:" in str(raised.value)
    assert fix in str(raised.value)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("model: {pretrained: runs/v1.2}", "as model.weights. For a published network, write model.name: timm/<name>."),
        ("model: {pretrained: runs/old}", "should be true or false, not 'runs/old'. To start from an earlier sweep"),
        ("model: {weights: true}", "not True. Give the folder of an earlier sweep."),
        ("search: {warm_start: true}", "Give the folder of an earlier sweep"),
        ("augment: {flip: 50%}", "should be true or false, not '50%'."),
        ("train: {epochs: 10k}", "Write it as a whole number"),
        ("optimizer: {lr: lr_v2}", "should be a valid number, not 'lr_v2'."),
    ],
)
def test_a_hint_is_given_only_where_it_applies(read, text, advice):
    with pytest.raises(BadInput) as raised:
        read(BASE + text)
    assert advice in str(raised.value) and "decimal point" not in str(raised.value)


def test_files_past_the_limits_are_refused(read):
    with pytest.raises(BadInput, match="larger than"):
        read(BASE + "#" * 100_001)
    laughs = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    with pytest.raises(BadInput, match="more than 20,000 values"):
        read("a0: &a0 1\n" + laughs)


def test_set_overrides_the_file(read):
    spec = read(BASE + "optimizer: {lr: {log: [1e-4, 1]}}", "optimizer.lr=1e-2", "train.epochs={int: [1, 2]}")
    assert (spec.config.optimizer.lr, spec.swept) == (0.01, ["train.epochs"])


def test_blocks_give_each_optimizer_its_own_range(read):
    spec = read(BASE + "optimizer: {choice: [{name: sgd, lr: {log: [0.01, 1], steps: 3}}, {name: adam}]}")
    params = [spec.params(space.nth(spec.space, planned.grid_index)) for planned in spec.plan]
    assert sorted(tuple(map(str, (each["optimizer.name"], each.get("optimizer.lr")))) for each in params) == [
        ("adam", "None"),
        ("sgd", "0.01"),
        ("sgd", "0.1"),
        ("sgd", "1.0"),
    ]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_a_grid_has_each_point_once(sizes):
    tree = space.parse({str(n): {"choice": [*range(size), {"int": [10, 11]}]} for n, size in enumerate(sizes)})
    points = {repr(space.nth(tree, index)) for index in range(space.size(tree))}
    assert len(points) == space.size(tree)


def test_raising_the_trials_only_adds_to_the_plan(read):
    text = BASE + "optimizer: {name: {choice: [sgd, adam]}}\ntrain: {epochs: {int: [1, 9]}}\n"
    short, long = (
        read(text + f"search: {{strategy: grid, compare: optimizer.name, trials: {n}}}").plan for n in (4, 10)
    )
    assert long[:4] == short
    assert [planned.group for planned in long] == [0, 1] * 5


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_stored_spec_is_the_same_sweep(path):
    spec = load(path)
    assert (Spec(spec.tree).identity, Spec(spec.tree).plan) == (spec.identity, spec.plan)


@pytest.mark.parametrize("url", ["postgresql://me:s3@cret@db/x", "postgresql://me@db/x?password=s3cret&a=1"])
def test_a_stored_spec_has_no_password(read, url):
    assert "cret" not in str(read(BASE, f"search.storage={url}").tree)


@pytest.mark.parametrize(
    ("sections", "name"),
    [
        ({}, "210e985a0fcce09c"),
        ({"train": {"compile": False}, "search": {"stall_minutes": 3}}, "210e985a0fcce09c"),
        ({"train": {"choice": [{"epochs": 1}, {"epochs": 2}]}}, "93eb9532aac08c33"),
        ({"train": {"cuda_graph": {"choice": [True, False]}}}, "4cc156279ab8766e"),
    ],
)
def test_keys_that_are_added_with_defaults_change_no_schedules_names(sections, name):
    """The names are those that version 0.2.0 gave."""
    assert digest(naming_settings(Spec({"data": {"source": "digits"}, **sections}).identity)) == name


def test_a_newer_key_that_is_set_makes_another_sweep():
    plain, compiled = (Spec({"data": {"source": "digits"}, "train": {"compile": on}}).identity for on in (False, True))
    assert naming_settings(plain) != naming_settings(compiled)
