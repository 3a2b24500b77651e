"""Turning an archive from a daemon back into a bundle."""

import hashlib
import io
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from tunefarm.compiler.bundle.folder import replace_bundle
from tunefarm.core.errors import TunefarmError
from tunefarm.device.onboard.members import SUMS


def unpack(archive: bytes, folder: Path) -> None:
    damaged = TunefarmError("The bundle arrived damaged, and was not written. Export it again.")
    files = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:gz") as packed:
            for member in packed:
                path = PurePosixPath(member.name)
                content = packed.extractfile(member) if member.isfile() else None
                if content is None or path.is_absolute() or ".." in path.parts or len(path.parts) < 2:
                    raise damaged
                files["/".join(path.parts[1:])] = content.read()
    except (tarfile.TarError, zlib.error, EOFError, OSError) as error:
        raise damaged from error
    listed = set(files.pop(SUMS, b"").decode(errors="replace").splitlines())
    if not files or listed != {f"{hashlib.sha256(content).hexdigest()}  {name}" for name, content in files.items()}:
        raise damaged
    replace_bundle(folder, files)
