"""How much timing a kernel, a contest or a report gets, as pure decisions."""

from collections.abc import Iterable, Sequence

from tunefarm.core.pairs import FEWEST_SAMPLES, Verdict, gain_of, verdict
from tunefarm.core.settings import JobSettings

_SLOWER_THAN_DEFAULT = 10
_MOST_REQUESTS = 4
_FRAMES_A_SAMPLE = 60
_SHORTEST_SAMPLE_MS, _LONGEST_SAMPLE_MS = 50.0, 600.0
_TRANSFER_S = 60
MOST_SAMPLES = 24
_CONTEST_S = 8.0
_WHOLE_MODEL_S = 15.0
_FEWEST_TO_REPORT = 6
_NARROW = 1.01
_NEGLIGIBLE = 0.005
"""Of a model's time."""
_TRIALS_WORTH_MERGES = 50
_TRIALS_A_MERGE = 8
_TRIALS_A_ROUND = 100
MOST_ROUNDS = 3


def timeout_s(settings: JobSettings, default_ms: float | None) -> float:
    """A task's default has no earlier timing to go by, so it gets a generous wait; its candidates then follow it."""
    if default_ms is None:
        return 6 * settings.run_timeout
    sampling_ms = settings.repeats * (settings.min_sample_ms + default_ms)
    return max(settings.run_timeout, (_SLOWER_THAN_DEFAULT * default_ms + 2 * sampling_ms) / 1000)


def enough_of_candidate(samples: Sequence[float], requests: int) -> bool:
    """Only a candidate that seems to win, and has not yet shown it, goes to the board again."""
    seems_slower = bool(samples) and gain_of(samples).ratio <= 1
    return seems_slower or requests >= _MOST_REQUESTS or verdict(samples) != Verdict.OPEN


def is_worth_a_contest(trials: int) -> bool:
    """Of merges, or of layers in float32. It would be most of a very short job."""
    return trials >= _TRIALS_WORTH_MERGES


def merges_worth_trying(trials: int) -> int:
    """Each costs about as much as a few trials."""
    return trials // _TRIALS_A_MERGE if is_worth_a_contest(trials) else 0


def contest_rounds(trials: int) -> int:
    """A round brings one challenger for each task into the model."""
    return min(MOST_ROUNDS, 1 + trials // _TRIALS_A_ROUND)


def sample_span_ms(model_ms: float) -> float:
    return min(_LONGEST_SAMPLE_MS, max(_SHORTEST_SAMPLE_MS, _FRAMES_A_SAMPLE * model_ms))


def sample_limit_s(model_ms: float) -> float:
    """What one sample of two whole models should never exceed, with the sending of their bundles."""
    return _TRANSFER_S + 2 * _FRAMES_A_SAMPLE * min(model_ms, _LONGEST_SAMPLE_MS) / 1000 + 20 * model_ms / 1000


def _is_spent(samples: int, spent_s: float, budget_s: float) -> bool:
    return samples >= MOST_SAMPLES or (samples > FEWEST_SAMPLES and spent_s >= budget_s)


def undecided_share(changes: Iterable[tuple[float, Sequence[float]]]) -> float:
    """How much of a model's time the changes that are still open might save. Each has its share and its samples."""
    open_changes = ((share, gain_of(samples)) for share, samples in changes if verdict(samples) == Verdict.OPEN)
    return sum(share * max(0.0, 1 - 1 / gain.high) for share, gain in open_changes)


def enough_of_contest(changes: Sequence[tuple[float, Sequence[float]]], spent_s: float, whole: bool = False) -> bool:
    """`whole` is for the one change from the default model to the tuned one, on which all the others hang."""
    count = len(changes[0][1])
    is_settled = count >= FEWEST_SAMPLES and undecided_share(changes) < _NEGLIGIBLE
    return is_settled or _is_spent(count, spent_s, _WHOLE_MODEL_S if whole else _CONTEST_S)


def enough_to_report(samples: Sequence[float], spent_s: float) -> bool:
    """By the interval's width and never by its place, since stopping at a good moment would bias it."""
    is_narrow = len(samples) >= _FEWEST_TO_REPORT and (gain := gain_of(samples)).high / gain.ratio < _NARROW
    return is_narrow or _is_spent(len(samples), spent_s, _WHOLE_MODEL_S)


def enough_alone(samples: int) -> bool:
    """Of a model that is compared with nothing, whose time is only shown."""
    return samples >= FEWEST_SAMPLES


def last_phase_s(trials: int) -> float:
    """Roughly what the contests and the whole model take."""
    return _CONTEST_S * (1 + contest_rounds(trials)) + 2 * _WHOLE_MODEL_S if trials else _CONTEST_S
