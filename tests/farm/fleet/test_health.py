from tunefarm.farm.fleet.health import BoardHealth


def test_a_board_rests_for_longer_each_time_up_to_a_limit():
    health = BoardHealth()
    assert [health.note_loss(0) for _ in range(10)] == [None, None, 10, 20, 40, 80, 160, 320, 600, 600]
