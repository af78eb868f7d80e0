import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from predictor.adam import Adam
from predictor.network import CompletionNetwork


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = CompletionNetwork(7, latent=6, attention=3, hidden=5).double().requires_grad_(False)
    for parameter in network.parameters():
        parameter.normal_()  # Large enough that neither attention is nearly uniform.
    network.fit_scale(3 + 2 * torch.randn(50, 4, 7).double())
    return network


def by_the_formulas(w, states):
    """Return the probability and the temporal attention for one [L, F] input."""
    h, hidden = np.zeros(5), []
    for x in states:
        z = np.maximum(
            w["encoder.weight"] @ ((x - w["mean"]) / w["deviation"]) + w["encoder.bias"], 0
        )
        w_f, b_f, q = w["feature_key.weight"][:, 0], w["feature_key.bias"], w["feature_query"]
        beta = softmax([q @ np.tanh(w_f * z_m + b_f) for z_m in z])
        x_r, x_u, x_n = np.split(w["gru.weight_ih"] @ (beta * z) + w["gru.bias_ih"], 3)
        h_r, h_u, h_n = np.split(w["gru.weight_hh"] @ h + w["gru.bias_hh"], 3)
        reset, update = expit(x_r + h_r), expit(x_u + h_u)
        h = (1 - update) * np.tanh(x_n + reset * h_n) + update * h
        hidden.append(h)
    alpha = softmax([h @ h_j / np.sqrt(5) for h_j in hidden])
    joined = np.concatenate([alpha @ np.array(hidden), z])
    layer = np.maximum(w["head.0.weight"] @ joined + w["head.0.bias"], 0)
    return expit(w["head.2.weight"] @ layer + w["head.2.bias"]).item(), alpha


@pytest.mark.parametrize("window", [2, 8])
def test_the_network_is_the_papers(network, window):
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    sequences = 3 + 2 * torch.randn(6, window, 7).double()
    probabilities, alphas = zip(
        *(by_the_formulas(weights, s.numpy()) for s in sequences), strict=True
    )
    np.testing.assert_allclose(network(sequences).sigmoid(), probabilities, rtol=1e-9)
    np.testing.assert_allclose(
        network.what_if(sequences[:, :-1], sequences[:, -1:])[1][:, 0], alphas
    )


def test_what_if_equals_a_forward_pass_for_each_plan(network):
    history, last = torch.randn(3, 4, 7).double(), torch.randn(3, 5, 7).double()
    separate = [network(torch.cat([history, last[:, [plan]]], dim=1)) for plan in range(5)]
    torch.testing.assert_close(network.what_if(history, last)[0], torch.stack(separate, dim=1))


def test_a_missing_value_adds_nothing_to_the_encoding(network):
    missing = torch.randn(2, 4, 7).double()
    average = missing.clone()
    missing[..., 2], average[..., 2] = torch.nan, network.mean[2]
    torch.testing.assert_close(network(missing), network(average))


def test_the_scale_ignores_missing_values_and_survives_constant_ones():
    network, nan = CompletionNetwork(3), torch.nan
    network.fit_scale(torch.tensor([[[1, 4, nan], [nan, 4, nan], [5, 4, nan]]]))
    assert network.mean.tolist() == [3, 4, 0]
    assert network.deviation[0] == 2
    assert (network.deviation > 0).all()


def test_adam_is_pytorchs():
    torch.manual_seed(0)
    ours, theirs, x = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2), torch.randn(8, 3)
    theirs.load_state_dict(ours.state_dict())
    adam, reference = Adam(ours), torch.optim.Adam(theirs.parameters(), 0.05, betas=(0.9, 0.99))
    for _ in range(5):
        adam.step(ours(x).square().mean(), 0.05)
        reference.zero_grad()
        theirs(x).square().mean().backward()
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
