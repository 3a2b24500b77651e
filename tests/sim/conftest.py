from tests.compiler.cuda.toolkits import _no_toolkits, wheels, with_cuda102, with_wheels  # noqa: F401
