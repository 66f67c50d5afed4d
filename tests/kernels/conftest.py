from tests.kernels.interpreter import interpreter, on_kernels  # noqa: F401
