from tests.kernels.interpreter import interpreter, on_kernel_ranks, on_kernels  # noqa: F401
