import pytest

from tunefarm.farm.fleet.health import BoardHealth, next_level


@pytest.mark.parametrize(
    ("level", "first", "second", "expected"),
    [
        (1.0, 1.1, 1.15, 1.0),
        (1.0, 1.9, 1.0, 1.0),
        (1.0, 1.9, 1.8, 1.8),
        (1.0, 1.5, 0.7, 1.0),
        (1.0, 0.7, 0.75, 0.7),
        (1.8, 1.7, 1.9, 1.8),
        (1.8, 1.05, 1.02, 1.0),
        (1.22, 1.05, 1.04, 1.0),
    ],
)
def test_only_a_clear_and_confirmed_change_moves_the_drift(level, first, second, expected):
    assert next_level(level, first, second) == expected


def test_a_board_rests_for_longer_each_time_up_to_a_limit():
    health = BoardHealth()
    assert [health.note_loss(0) for _ in range(10)] == [None, None, 10, 20, 40, 80, 160, 320, 600, 600]
