"""TVM's CUDA source, rewritten for every compiler from CUDA 10.0 on. The result needs no header file."""

import re

from tunefarm.core.errors import TunefarmError

_END_OF_TVM_PREAMBLE = "  #define ushort unsigned short\n#endif\n"
_HEXADECIMAL_FLOAT = re.compile(r"\b(0x[0-9a-f.]+p[+-]?\d+)(f?)(?:/\*[^*]*\*/)?")

# Stock TVM puts headers before this source, and they disagree about the 64-bit types. A macro clashes with neither.
_PREAMBLE = """\
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
#define int64_t long
#define uint64_t unsigned long
#define uchar unsigned char
#define ushort unsigned short
#define uint unsigned int
#ifndef CUDART_INF_F
#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
#define CUDART_INF __longlong_as_double(0x7ff0000000000000LL)
#define CUDART_NAN __longlong_as_double(0x7ff8000000000000LL)
#endif
"""


def portable_source(generated: str) -> str:
    preamble, found, kernels = generated.partition(_END_OF_TVM_PREAMBLE)
    if not found:
        raise TunefarmError("This TVM writes CUDA in a form that tunefarm does not know. Install the pinned release.")
    if re.search(r"#include <cuda_(fp|bf)\d+\.h>", preamble):
        raise TunefarmError("The kernel uses floats of fewer than 32 bits, which tunefarm does not build for CUDA.")
    # NVRTC 10 reads C++03 unless told otherwise. No access is wider than 16 bytes, so more would only be padding.
    kernels = re.sub(r"\balignas\(\d+\)", "__align__(16)", kernels)
    return _PREAMBLE + _HEXADECIMAL_FLOAT.sub(_decimal, kernels)


def _decimal(literal: re.Match[str]) -> str:
    """Python prints a double with the digits that bring back the same bits."""
    return f"{float.fromhex(literal[1])!r}{literal[2]}"
