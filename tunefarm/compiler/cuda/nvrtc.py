"""`nvrtc.py LIBRARY OPTION...` compiles standard input to PTX on standard output, or fails with the log.

This is a program, because NVRTC 10 finds its built-ins only on the loader's path, which a running process cannot
change. It needs the standard library alone, so it starts in milliseconds.
"""

import ctypes
import sys


def _text(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value + 1)
    nvrtc[f"nvrtcGet{what}"](program, buffer)
    return buffer.value


def main(library: str, *options: str) -> str | None:
    try:
        nvrtc = ctypes.CDLL(library)
    except OSError as error:
        return str(error)
    program = ctypes.c_void_p()
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), sys.stdin.buffer.read(), b"kernel.cu", 0, None, None)
    listed = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    if status := status or nvrtc.nvrtcCompileProgram(program, len(options), listed):
        return _text(nvrtc, program, "ProgramLog").decode(errors="replace") or f"NVRTC error {status}"
    sys.stdout.buffer.write(_text(nvrtc, program, "PTX"))
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
