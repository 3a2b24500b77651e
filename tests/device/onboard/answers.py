import pytest


def assert_finds(found, wanted, score_error=0.05, box_error=8, above=0.5):
    """Each wanted detection is found, and nothing else is found that is clearly above the threshold."""

    def has(detections, one):
        return any(
            other["label"] == one["label"]
            and other["score"] == pytest.approx(one["score"], abs=score_error)
            and other["box"] == pytest.approx(one["box"], abs=box_error)
            for other in detections
        )

    assert [one for one in wanted if one["score"] > above and not has(found, one)] == []
    assert [one for one in found if one["score"] > above + score_error and not has(wanted, one)] == []
