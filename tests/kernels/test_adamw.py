import pytest
import torch

from gradloom.kernels import adamw
from gradloom.kernels.adamw import AdamWPass, AdamWTensors, Settings

SIZES = [1, 0, 2048, 4099]


def make_slots(device, sizes, offset=0, cast=True):
    def zeros(size, dtype=torch.float32):
        return torch.zeros(size + offset, dtype=dtype, device=device)[offset:]

    slots = [
        AdamWTensors(
            zeros(n).normal_(), zeros(n), zeros(n), zeros(n), zeros(n, torch.bfloat16) if cast else None, zeros(1)[0]
        )
        for n in sizes
    ]
    for slot in slots if cast else ():
        slot.weight.copy_(slot.master)
    return slots


def check(device, name, betas, tensor_lr, offset, cast):
    """Four steps: the third is skipped, and in the second the first parameter has no gradient, and the user has
    edited the last."""
    torch.manual_seed(0)
    update = adamw.reference if name == "reference" else AdamWPass()
    slots = make_slots(device, SIZES, offset, cast)
    params = [slot.master.clone() for slot in slots]
    plain = torch.optim.AdamW(params, betas=betas, eps=1e-3, weight_decay=0.3)
    for step, lr in enumerate([0.1, 0.05, 0.2, 0.01]):
        scale, skip = torch.tensor(1 / (step + 3), device=device), torch.tensor(step == 2, device=device)
        for slot, param in zip(slots, params, strict=True):
            param.grad = slot.grad.normal_() * scale
            if skip:
                slot.grad.fill_(torch.nan)
        if step == 1 and cast:
            slots[3].weight[::7] = params[3][::7] = 0.375
        if step == 1:
            params[0].grad = None
        settings = Settings(torch.tensor(lr, device=device) if tensor_lr else lr, betas, 1e-3, 0.3)
        update(slots[step == 1 :], settings, scale, skip)
        plain.param_groups[0]["lr"] = lr
        if not skip:
            plain.step()
        for slot, param in zip(slots, params, strict=True):
            torch.testing.assert_close(slot.master, param, rtol=1e-6, atol=2e-7)
            for key, value in plain.state[param].items():
                torch.testing.assert_close(
                    getattr(slot, key), value.to(device), rtol=1e-6, atol=1e-7 * (key == "exp_avg")
                )
            assert not cast or torch.equal(slot.weight, slot.master.bfloat16())


def test_the_reference():
    check("cpu", "reference", (0.9, 0.999), False, 0, True)


@pytest.mark.parametrize(
    ("betas", "tensor_lr", "offset", "cast"),
    [((0.9, 0.999), False, 0, True), ((0.0, 0.8), True, 1, True), ((0.9, 0.95), True, 0, False)],
)
@pytest.mark.thorough
def test_the_kernel(on_kernels, betas, tensor_lr, offset, cast):
    on_kernels(check, "kernel", betas, tensor_lr, offset, cast)


def check_rounding(device):
    (slot,) = make_slots(device, [7])
    values = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.4e38, torch.inf, torch.nan, 0.0]
    slot.master.copy_(torch.tensor(values))
    slot.weight.copy_(slot.master)
    one, no = torch.ones((), device=device), torch.tensor(False, device=device)
    AdamWPass()([slot], Settings(0.0, (0.9, 0.999), 1e-8, 0.0), one, no)
    torch.testing.assert_close(slot.weight.cpu(), torch.tensor(values).bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_ties_overflow_and_nan_round_as_in_pytorch(on_kernels):
    on_kernels(check_rounding)


def test_tensors_that_the_kernel_would_misread_are_refused():
    (slot,) = make_slots("cpu", [4])
    for wrong in (slot._replace(grad=slot.grad[:2]), slot._replace(exp_avg=slot.exp_avg.double())):
        with pytest.raises(ValueError, match="contiguous fp32"):
            AdamWPass()([wrong], Settings(0.1, (0.9, 0.999), 1e-8, 0.0), torch.ones(()), torch.tensor(False))


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 42 * 2**30:
        pytest.skip("needs 42 GiB of free GPU memory")
    (slot,) = make_slots("cuda", [2**31 + 4099])
    slot.grad.normal_()
    tail = AdamWTensors(*(tensor[-9000:].clone() for tensor in slot[:5]), slot.step.clone())
    arguments = (
        Settings(0.1, (0.9, 0.999), 1e-8, 0.1),
        torch.ones((), device="cuda"),
        torch.tensor(False, device="cuda"),
    )
    AdamWPass()([slot], *arguments)
    adamw.reference([tail], *arguments)
    torch.testing.assert_close([tensor[-9000:] for tensor in slot[:5]], list(tail[:5]))
