"""The three layers of the quick benchmarks, and this machine as a board."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tunefarm.boards.session.connect import THIS_MACHINE, wait_for_board
from tunefarm.core.runner import Runner


@dataclass(frozen=True)
class Layer:
    """A convolution with its bias and a leaky ReLU."""

    kernel: int
    channels: int
    filters: int
    side: int

    def __str__(self) -> str:
        return f"{self.kernel}x{self.kernel}-{self.channels}-{self.filters}-at-{self.side}"

    @property
    def flops(self) -> int:
        return 2 * self.kernel**2 * self.channels * self.filters * self.side**2

    def write_cfg(self, folder: Path) -> Path:
        path = folder / f"{self}.cfg"
        path.write_text(
            f"[net]\nwidth={self.side}\nheight={self.side}\nchannels={self.channels}\n"
            f"[convolutional]\nfilters={self.filters}\nsize={self.kernel}\npad=1\nactivation=leaky\n"
        )
        return path


LAYERS = (Layer(3, 128, 256, 26), Layer(3, 64, 128, 52), Layer(1, 1024, 256, 13))


@contextmanager
def this_machine() -> Iterator[Runner]:
    with closing(wait_for_board(THIS_MACHINE, lease_s=4 * 3600, say=print)) as runner:
        yield runner
