"""An earlier sweep's trials, encoded again in this sweep's search space.

They go to the sampler and not to the study, where they would break the numbering and bar the old winner as tried.
"""

from collections.abc import Sequence

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from spotsweep.spec import space
from spotsweep.spec.nearest import Pick, nearest
from spotsweep.spec.spec import Spec
from spotsweep.state.warm_start import EarlierTrial

LEADERS = 5  # So many of the best earlier trials, the winner included, may be tried again.


def distribution(axis: space.Choice | space.Range) -> BaseDistribution:
    """Return Optuna's distribution of a choice's indices, or of a range's values."""
    match axis:
        case space.Choice(ordered=True):
            return IntDistribution(0, len(axis.options) - 1)
        case space.Choice():
            return CategoricalDistribution(range(len(axis.options)))
        case space.Range(kind="int"):
            return IntDistribution(int(axis.low), int(axis.high))
    return FloatDistribution(axis.low, axis.high, log=axis.kind == "log")


class Prior:
    """A prior is what the earlier trials say about one compared group of a sweep's space."""

    def __init__(self, spec: Spec, group: int, earlier: Sequence[EarlierTrial]) -> None:
        compared_value, subspace = spec.groups[group]
        if spec.backbones:  # Probes are not sampled, and say nothing about fine-tuning.
            earlier = [trial for trial in earlier if not trial.is_probe]
            subspace = {section: subspace[section] for section in subspace if section != "model"}
        if compare := spec.config.search.compare:
            earlier = [trial for trial in earlier if trial.settings.get(compare) == compared_value]
        self.first_number = next((number for number in spec.searched if spec.plan[number].group == group), 0)
        winner = nearest(subspace, earlier[0].settings).picks if earlier else {}
        self.winner = _params(winner)  # As Optuna's parameters.
        self._trials: list[tuple[dict[str, Pick], float]] = []
        for trial in reversed(earlier):  # TPE gives the later trials more weight.
            point = nearest(subspace, trial.settings)
            # A setting that the earlier sweep did not vary is left out, so that the sampler explores it afresh.
            picks = {name: pick for name, pick in point.picks.items() if pick.key in (None, *trial.params)}
            if picks and not any(_rules_out(key, trial, spec) for key in point.missed):
                self._trials.append((picks, trial.regret))

    def trials(self, history: list[FrozenTrial]) -> list[FrozenTrial]:
        """Return the earlier trials that lie in the space, with scores on the scale of this sweep's `history`.

        The first trial repeats the earlier winner, so each is scored as that one, less its regret. One that
        has been tried again is left out, since its new score is the better evidence.
        """
        complete = (trial.values[0] for trial in history if trial.state == TrialState.COMPLETE)
        winner_value = next(complete, 0)
        untried = [(picks, regret) for picks, regret in self._trials if not _is_among(picks, history)]
        return [_as_optuna_trial(picks, winner_value - regret) for picks, regret in untried]

    def runner_up(self, history: list[FrozenTrial]) -> dict[str, float]:
        """Return the parameters of an earlier runner-up, if it is the turn of one.

        The earlier winner may have won by chance. So they take every other turn, until a new point beats them all.
        """
        leaders = [picks for picks, _ in reversed(self._trials[-LEADERS:])]
        complete = [trial for trial in history if trial.state == TrialState.COMPLETE]
        if not complete or len(history) % 2 == 1:
            return {}
        best = max(complete, key=lambda trial: trial.values[0])
        if best is not history[0] and not any(_is_among(picks, [best]) for picks in leaders):
            return {}
        return next((_params(picks) for picks in leaders if not _is_among(picks, history)), {})


def _params(picks: dict[str, Pick]) -> dict[str, float]:
    return {name: pick.value for name, pick in picks.items()}


def _is_among(picks: dict[str, Pick], trials: list[FrozenTrial]) -> bool:
    params = _params(picks).items()
    return any(params <= trial.params.items() for trial in trials)


def _rules_out(key: str, trial: EarlierTrial, spec: Spec) -> bool:
    """Whether a trial is of no use, given that the space lacks its value for this key.

    It is still of use if all the earlier trials had that value, or if a number has merely been fixed since.
    """
    return key in trial.params and (space.is_under(key, *spec.swept) or isinstance(trial.params[key], str))


def _as_optuna_trial(picks: dict[str, Pick], value: float) -> FrozenTrial:
    distributions = {name: distribution(pick.axis) for name, pick in picks.items()}
    return create_trial(params=_params(picks), distributions=distributions, value=value)
