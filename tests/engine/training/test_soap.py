"""The SOAP optimizer."""

import pytest
import torch

from labelsets.engine.training.soap import Soap


def create_soap(parameters, lr, weight_decay=0.0):
    return Soap([{"params": parameters, "lr": lr, "weight_decay": weight_decay}])


def minimize(create_optimizer, shape, compute_loss, step_count):
    parameter = torch.nn.Parameter(torch.ones(shape))
    optimizer = create_optimizer([parameter])
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss(parameter).backward()
        optimizer.step()
    return parameter.detach()


def test_bias_is_updated_as_by_adamw():
    arguments = (5,), lambda bias: (bias * torch.arange(1, 6)).sin().sum(), 30
    expected = minimize(lambda p: torch.optim.AdamW(p, 0.05, (0.9, 0.99), weight_decay=0.1), *arguments)
    torch.testing.assert_close(minimize(lambda p: create_soap(p, 0.05, 0.1), *arguments), expected)


@pytest.mark.parametrize("shape", [(4, 24), (4, 6, 2, 2), (2, 576)])
def test_correlated_inputs_are_fitted_faster_than_by_adam(shape):
    generator, input_count = torch.Generator().manual_seed(0), torch.Size(shape[1:]).numel()
    inputs = torch.randn(1000, input_count, generator=generator) + 10 * torch.randn(1000, 1, generator=generator)
    solution = 1 + 0.1 * torch.randn(shape[0], input_count, generator=generator)

    def compute_loss(weight):
        return (inputs @ (weight.flatten(1) - solution).T).square().mean()

    adam, soap = (
        compute_loss(minimize(create_optimizer, shape, compute_loss, 100))
        for create_optimizer in (lambda p: torch.optim.Adam(p, 0.01), lambda p: create_soap(p, 0.01))
    )
    assert soap < adam / 3


def test_zero_gradient_leaves_the_weight_unchanged():
    assert minimize(lambda p: create_soap(p, 0.1), (3, 4), lambda weight: 0 * weight.sum(), 30).eq(1).all()
