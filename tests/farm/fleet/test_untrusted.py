"""Which of a job's boards runs the whole model, and with whose weights. The boards are synthetic."""

import json
from dataclasses import replace

from tests.farm.synthetic import SyntheticBoard
from tunefarm.core.errors import BoardLost, Untrusted


class Watched(SyntheticBoard):
    """Notes whether each bundle that it runs is seeded. If it is not trusted, it runs no other, as a real lease."""

    def __init__(self, name, trusted):
        super().__init__(name)
        self.board = replace(self.board, trusted=trusted)
        self.seeded = set()

    def take_turns(self, folders, *rest):
        seeded = json.loads((folders[0] / "graph.json").read_text())["seeded"]
        if not (seeded or self.board.trusted):
            raise Untrusted("It is not trusted.")
        self.seeded.add(seeded)
        return super().take_turns(folders, *rest)


def test_a_trusted_board_checks_the_real_weights_while_the_others_only_tune(lab):
    boards = [lab.farm.add(Watched(name, name == "agent")) for name in ("stock", "agent", "other stock")]
    job = lab.submit(trials=12)
    assert lab.run(job) == "done"
    assert [board.seeded for board in boards] == [set(), {False}, set()]


def test_a_job_that_loses_its_trusted_board_at_the_end_finishes_with_seeded_weights(lab):
    agent, stock = lab.farm.add(Watched("agent", True)), Watched("stock", False)

    def go_down(*_):
        agent.register = lambda: None
        lab.farm.add(stock)
        raise BoardLost("It was switched off.")

    agent.take_turns = go_down
    job = lab.submit(trials=0)
    assert lab.run(job) == "done" and lab.status(job).model_ms
    assert stock.seeded == {True} and any("seeded weights" in note for note in lab.events(job, "note"))
