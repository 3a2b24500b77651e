"""A deploy or a rollback over a key's boards, with a word on each, also on those that are away."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunefarm.boards.catalog.fit import misfit
from tunefarm.boards.session.connect import Place, why_no_board
from tunefarm.boards.session.deploying import CheckedBundle, Outcome, Recipient, other_kind
from tunefarm.boards.session.rounds import visit_each
from tunefarm.boards.tvm_rpc.tracker import summary
from tunefarm.core.address import DEFAULT_TRACKER
from tunefarm.core.errors import BoardRefused, InputError, NoBoard, StoreUnavailable
from tunefarm.device.shared.bundle_folder import PLAIN_NAME
from tunefarm.store.database import Database
from tunefarm.store.roster import KnownBoard, forget_boards, known_boards, note_seen

_NOT_NOTED = "The boards are not noted for next time."
_RETIRED = "If it is retired, name it to --forget."


def _absent(board: KnownBoard, bundle: CheckedBundle | None, cause: str | None) -> Outcome:
    if bundle and (difference := misfit(bundle.target, board.device)):
        return Outcome(board.name, "other kind", other_kind(board.device, difference))
    seen = time.strftime("%Y-%m-%d %H:%M", time.localtime(board.last_seen_at))
    return Outcome(board.name, "away", cause or f"It was last seen at {board.address} on {seen}. {_RETIRED}")


def open_roster(results: Path, say: Callable[[str], None]) -> Database:
    """The database that remembers boards. A full disk on the host must not stand in the way of a rollback."""
    try:
        return Database(results, "create")
    except (InputError, StoreUnavailable) as error:
        roster = Database(results, "read")
        if not roster.exists:
            say(f"warning: {_NOT_NOTED} {error}")
        return roster


def forget(database: Database, key: str, names: Sequence[str]) -> None:
    """Deploys to the key no longer miss these boards."""
    known = known_boards(database, key)
    if unknown := sorted(set(names) - {board.name for board in known}):
        listed = ", ".join(sorted(board.name for board in known)) or "none; is --results right?"
        raise InputError(f"Key {key} has no board named {', '.join(unknown)}. Its boards are: {listed}")
    forget_boards(database, [board.identity for board in known if board.name in names])


@dataclass(frozen=True)
class Rollout:
    database: Database
    place: Place
    name: str
    wait_s: float
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        if not PLAIN_NAME.fullmatch(self.name):
            raise InputError(f"{self.name!r} cannot be a --name. Use a folder's name, of letters, digits, _, - and .")

    def deploy(self, bundle: CheckedBundle, force: bool = False) -> list[Outcome]:
        """`force` allows random weights, and an inconclusive self-test."""
        if bundle.graph.get("random_weights") and not force:
            raise InputError(
                "The bundle's weights are random, so its outputs mean nothing, and it would replace the boards' model. "
                "Export it with --weights, or deploy it all the same with --force."
            )
        return self._everywhere(lambda recipient: recipient.deploy(bundle, force), bundle)

    def roll_back(self, bundle: CheckedBundle | None) -> list[Outcome]:
        """Takes back that bundle, or else the latest to be deployed. A board that never got it is left alone."""
        undone_id = bundle.id if bundle else self._latest_id()
        return self._everywhere(lambda recipient: recipient.roll_back(undone_id), bundle)

    def _latest_id(self) -> str:
        survey = visit_each(self.place, lambda runner: Recipient(runner, self.name).latest(), self.wait_s, self.say)
        if latest := max(filter(None, survey.results.values()), default=None):
            return latest[1]
        if survey.untrusted and not survey.results:
            raise BoardRefused(" ".join(survey.untrusted.values()))
        raise NoBoard(f"No board that answers ({self.place}) has a bundle deployed as {self.name!r}. Check --name.")

    def _everywhere(self, act: Callable[[Recipient], Outcome], bundle: CheckedBundle | None) -> list[Outcome]:
        place = self.place
        met = visit_each(place, lambda runner: (runner.board, act(Recipient(runner, self.name))), self.wait_s, self.say)
        outcomes = [outcome for _, outcome in met.results.values()]
        if place.key and not place.server:
            for board in known_boards(self.database, place.key):
                # A stock server that a job once used is no part of the fleet, unless it is trusted.
                if board.identity in met.results or (board.kind == "stock" and not place.trust_stock_servers):
                    continue
                cause = met.unreached.pop(board.address, None) or met.untrusted.pop(board.address, None)
                outcomes.append(_absent(board, bundle, cause))
            try:
                note_seen(self.database, place.key, [board for board, _ in met.results.values()])
            except StoreUnavailable as error:
                self.say(f"warning: {_NOT_NOTED} {error}")
        outcomes += [Outcome(address, "away", cause) for address, cause in met.unreached.items()]
        outcomes += [Outcome(address, "not trusted", cause) for address, cause in met.untrusted.items()]
        if not outcomes:
            tracker = place.tracker or DEFAULT_TRACKER
            raise NoBoard(why_no_board(place.key or "", tracker, summary(tracker)))
        return sorted(outcomes, key=lambda outcome: outcome.board)
