"""The kit's examination of a board that is leased from here."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from tunefarm.core.runner import Runner
from tunefarm.device.kit.examination import Examination
from tunefarm.device.shared.asking import Files
from tunefarm.device.shared.wire import Fields, Message
from tunefarm.farm.kit.contents import Kit, driver_number, make_kit
from tunefarm.farm.kit.scope import Scope, scope_for
from tunefarm.target.gpu_code import release
from tunefarm.target.limits import capability


class Examiner:
    """Builds only what a board can run, and keeps that for the next one like it."""

    def __init__(self, builders: Executor, progress: Callable[[int, int], None]) -> None:
        self._builders, self._progress = builders, progress
        self._kits: dict[Scope, Kit] = {}

    def examination(self, runner: Runner) -> Examination:
        board, gpu = runner.board, runner.board.device.gpu
        assert gpu is not None
        scope = scope_for(board.device)
        if scope not in self._kits:
            self._kits[scope] = make_kit(scope, self._builders, self._progress)

        def ask(fields: Fields, blobs: Sequence[bytes], files: Files) -> Message:
            answer = runner.ask(fields, blobs, files, public=True)
            return Message(answer.fields, list(answer.blobs))

        found = {
            "name": board.device.model,
            "arch": capability(gpu.arch),
            "sms": gpu.sms,
            "driver_version": driver_number(release(gpu.cuda_version)),
        }
        kit = self._kits[scope]
        return Examination(kit.manifest, kit.files.__getitem__, ask, found, False)
