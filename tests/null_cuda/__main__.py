"""Prints the figures of docs/cost.md:

NULL_CUDA_KB=unlimited tests/run-null-cuda python -m tests.null_cuda
"""

from tests.null_cuda import device

device.install()  # Before we bind torch's private names.

from tests.null_cuda import counting  # noqa: E402

counting.main()
