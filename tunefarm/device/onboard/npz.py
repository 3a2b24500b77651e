"""numpy's .npz files, read and written without numpy."""

import ast
import itertools
import lzma
import struct
import zipfile
import zlib
from typing import IO, Dict, Mapping, Tuple

from .outputs import replacing
from .tensors import STRUCT_CODES, BundleError, Port, Tensor, check_ports

_MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 4096
_DAMAGE = (
    ArithmeticError,
    EOFError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    lzma.LZMAError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


def _description(dtype: str) -> str:
    width = struct.calcsize(STRUCT_CODES[dtype])
    return f"{'<' if width > 1 else '|'}{dtype[0]}{width}"


_DTYPES = {_description(dtype): dtype for dtype in STRUCT_CODES}


def _read_header(member: IO[bytes]) -> Tuple[Port, bool]:
    """The array's type, and whether it is stored column-major."""
    start = member.read(len(_MAGIC) + 2)
    if not start.startswith(_MAGIC):
        raise ValueError("it holds something other than arrays")
    length_code = "<H" if start[len(_MAGIC)] == 1 else "<I"
    (length,) = struct.unpack(length_code, member.read(struct.calcsize(length_code)))
    header = ast.literal_eval(member.read(min(length, _MOST_HEADER_BYTES)).decode("utf-8"))
    description = str(header["descr"])
    return Port(tuple(map(int, header["shape"])), _DTYPES.get(description, description)), bool(header["fortran_order"])


def _row_major(data: bytes, port: Port) -> bytes:
    width = Port((), port.dtype).nbytes
    strides = [Port(port.shape[:axis], port.dtype).nbytes for axis in range(len(port.shape))]
    offsets = itertools.product(*(range(0, size * stride, stride or 1) for size, stride in zip(port.shape, strides)))
    return b"".join(data[start : start + width] for start in map(sum, offsets))


def _read_arrays(archive: zipfile.ZipFile, wanted: Mapping[str, Port]) -> Dict[str, Tensor]:
    members = {name[:-4] if name.endswith(".npy") else name: name for name in archive.namelist()}
    ports = {}
    for name, entry in members.items():
        with archive.open(entry) as member:
            ports[name], _ = _read_header(member)
    check_ports(ports, wanted)
    tensors = {}
    for name, entry in members.items():
        with archive.open(entry) as member:
            port, column_major = _read_header(member)
            data = member.read(port.nbytes + 1)
        if len(data) != port.nbytes:
            raise ValueError(f"{name} does not have the {port.nbytes} bytes that its shape needs")
        tensors[name] = Tensor(port.shape, port.dtype, _row_major(data, port) if column_major else data)
    return tensors


def read_inputs(path: str, wanted: Mapping[str, Port]) -> Dict[str, Tensor]:
    """Names, shapes and types are checked before any values are read, so no file takes more memory than the model."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_arrays(archive, wanted)
    except BundleError as error:
        raise BundleError(f"{path}: {error}") from None
    except OSError as error:
        raise BundleError(f"{path} cannot be read: {error.strerror or error}.") from None
    except _DAMAGE as error:
        raise BundleError(
            f"{path} is damaged, or is not an .npz file: {error}. Write it with numpy.savez(path, NAME=array)."
        ) from None


def _member(tensor: Tensor) -> bytes:
    header = repr({"descr": _description(tensor.dtype), "fortran_order": False, "shape": tuple(tensor.shape)})
    header += " " * (-(len(_MAGIC) + 4 + len(header) + 1) % 64) + "\n"
    return _MAGIC + struct.pack("<BBH", 1, 0, len(header)) + header.encode("ascii") + bytes(tensor.data)


def write_npz(path: str, tensors: Mapping[str, Tensor]) -> None:
    try:
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            for name, tensor in tensors.items():
                archive.writestr(name + ".npy", _member(tensor))
    except OSError as error:
        raise BundleError(f"{path} cannot be written: {error.strerror}.") from None
