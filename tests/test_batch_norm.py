import pytest
import torch

from models.layers.batch_norm import BatchNorm


@pytest.mark.parametrize(
    ("shape", "widened"),
    [((3, 4, 160, 144), True), ((2, 24, 80, 80), True), ((3, 4, 151, 151), False), ((3, 4, 8, 6), False)],
)
def test_outputs_gradients_and_statistics_are_pytorchs(shape, widened):
    results = []
    for kind in (torch.nn.BatchNorm2d, BatchNorm):
        torch.manual_seed(0)
        norm = kind(shape[1]).double()
        torch.nn.init.normal_(norm.weight)
        x = (torch.randn(shape).double() * 3 + 5).contiguous(memory_format=torch.channels_last).requires_grad_()
        output = norm(x)
        is_widened = "WideRows" in output.grad_fn.name()
        (output.relu_() * torch.randn(shape)).sum().backward()
        results.append([output, x.grad, norm.weight.grad, norm.bias.grad, *norm.buffers()])
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)
    assert is_widened == widened
