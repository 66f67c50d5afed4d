"""The driver has no cuDNN. torch's dense flash attention stands in for it, as it does for the models' own attention."""

import torch

aten = torch.ops.aten


def _prefers_cudnn(q, v):
    fits = q.shape[3] == v.shape[3] <= 128 and q.shape[3] % 8 == 0
    return fits and torch.cuda.get_device_capability()[0] >= 9 and not torch.are_deterministic_algorithms_enabled()


def _forward(q, k, v, causal, scale):
    operands = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, *_ = aten._scaled_dot_product_flash_attention(*operands, 0.0, causal, scale=scale)
    return out.transpose(1, 2), lse.transpose(1, 2)


def _backward(dout, q, k, v, out, lse, causal, scale):
    *operands, lse = (x.transpose(1, 2) for x in (dout, q, k, v, out, lse))
    state = q.new_empty(2, dtype=torch.uint64)
    rest = None, None, q.shape[1], k.shape[1], 0.0, causal, state, state.new_empty(0)
    grads = aten._scaled_dot_product_flash_attention_backward(*operands, lse.contiguous(), *rest, scale=scale)
    return tuple(grad.transpose(1, 2) for grad in grads)


def install(torch_ops):
    torch_ops.prefers_cudnn = _prefers_cudnn
    torch_ops.cudnn_forward, torch_ops.cudnn_backward = _forward, _backward
