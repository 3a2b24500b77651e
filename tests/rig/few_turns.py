"""The command line, with as few and as short samples of a whole model as decide anything.

A job's full samples are most of a small job's time.
"""

from tunefarm.cli.main import main
from tunefarm.core.pairs import FEWEST_SAMPLES
from tunefarm.farm.tuning import loop, timing

FEW = {"MOST_SAMPLES": FEWEST_SAMPLES, "MOST_ROUNDS": 1, "_SHORTEST_SAMPLE_MS": 10, "_LONGEST_SAMPLE_MS": 10}


def take_few(set_attribute):
    for name, value in FEW.items():
        assert hasattr(timing, name)
        set_attribute(timing, name, value)


if __name__ == "__main__":
    take_few(setattr)
    # A second builder takes longer to start than it saves on a few trials.
    loop.default_builders = lambda: 1
    main()
