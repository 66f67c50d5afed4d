"""Identifying an operation from inside `__torch_function__`, and whether it reads a tensor's values."""

from typing import Any

NEEDS_NO_DATA = frozenset(
    """shape dtype device layout ndim itemsize nbytes names requires_grad requires_grad_ grad grad_fn grad_dtype is_leaf
    is_cpu is_cuda is_meta is_sparse is_sparse_csr is_nested is_quantized is_mkldnn is_xla is_mps is_xpu is_mtia
    size dim ndimension numel nelement element_size is_floating_point is_complex is_inference get_device __len__
    __hash__ __dir__ register_hook register_post_accumulate_grad_hook retains_grad output_nr _backward_hooks
    _post_accumulate_grad_hooks _version _base _is_view new_zeros new_ones new_empty new_full new_tensor""".split()  # noqa: SIM905
)


def operation_name(func: Any) -> str:
    """Return the name of a function, or of the attribute that it accesses. An assignment to `.data` is "data="."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "")
        return "data=" if (attribute, name) == ("data", "__set__") else attribute
    return name
