import time
from datetime import datetime, timedelta

from tests.cli.harness import queue_job
from tests.rig.farm import Rig
from tunefarm.core.config import WebhookConfig
from tunefarm.core.records import JobState
from tunefarm.daemon.board_watch import BoardWatch
from tunefarm.daemon.webhooks import Webhooks
from tunefarm.store.events import list_events
from tunefarm.store.jobs import set_state


class Later:
    by_s = 0

    def __call__(self):
        return time.time() + self.by_s


def notes(database):
    return [event.message for event in list_events(database) if event.kind == "note"]


def test_endings_are_sent_once_across_daemons_and_only_where_wanted(database, hook):
    hooks = [WebhookConfig(url=hook.url, on=("failed",))]
    set_state(database, queue_job(database, "good").id, JobState.DONE)
    set_state(database, queue_job(database, "<!all>").id, JobState.FAILED, "It broke.")
    for _ in range(2):
        Webhooks(database, hooks).deliver()
    (body,) = hook.bodies
    assert (body["event"], body["job"]["name"]) == ("failed", "<!all>")
    assert body["text"] == "tunefarm job &lt;!all&gt; has failed. It broke."
    (note,) = notes(database)
    assert "secret" not in note


def test_a_refused_delivery_is_retried_with_back_off_and_at_last_given_up(database, hook):
    hook.status, clock = 500, Later()
    webhooks = Webhooks(database, [WebhookConfig(url=hook.url)], clock)
    set_state(database, queue_job(database).id, JobState.DONE)
    webhooks.deliver()
    clock.by_s -= 60
    webhooks.deliver()
    assert len(hook.bodies) == 1
    for _ in range(10):
        clock.by_s += 3600
        webhooks.deliver()
    assert [body["id"] for body in hook.bodies] == [hook.bodies[0]["id"]] * 7
    assert "given up after 7 tries: it answered 500" in notes(database)[0]


def test_a_long_wait_is_sent_once_and_waiting_for_its_hours_is_none(database, hook):
    clock, now = Later(), datetime.now()
    webhooks = Webhooks(database, [WebhookConfig(url=hook.url, long_wait="10m")], clock)
    job = queue_job(database)
    nightly = queue_job(database, "nightly", hours=f"{now + timedelta(hours=5):%H:%M}-{now + timedelta(hours=6):%H:%M}")
    set_state(database, nightly.id, JobState.WAITING, "Its hours.")
    set_state(database, job.id, JobState.WAITING, "No tracker.")
    webhooks.deliver()
    assert not hook.bodies
    clock.by_s = 601
    for reason in ("No board.", "Still none."):
        set_state(database, job.id, JobState.WAITING, reason)
        webhooks.deliver()
    (body,) = hook.bodies
    assert (body["event"], body["text"]) == ("long_wait", "tunefarm job job has long been waiting. No board.")


def test_the_log_says_when_boards_and_the_tracker_come_and_go(database, here):
    with Rig(here / "rig") as rig:
        tracker = rig.tracker()
        queue_job(database, tracker=str(tracker.address))
        watch = BoardWatch(database, None)
        watch.check()
        rig.agent("k", tracker)
        rig.wait_until_free(tracker, "k")
        watch.check()
        watch.check()
        tracker.kill()
        watch.check()
    assert notes(database) == [
        f"Key k has 1 server at {tracker.address}; it had 0.",
        f"The tracker at {tracker.address} does not answer.",
    ]
