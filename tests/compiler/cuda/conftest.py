from tests.compiler.cuda.toolkits import _no_toolkits, with_cuda102, with_wheels  # noqa: F401
