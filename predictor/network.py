"""The paper's network: encoder, feature attention, GRU, temporal attention and an MLP head."""

import math

import torch
from torch import Tensor, nn


class CompletionNetwork(nn.Module):
    """Maps [B, L, F] states to the logit of finishing the round.

    `latent`, `attention` and `hidden` are the paper's d_z, d_a and d_h.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, features: int, latent: int = 32, attention: int = 4, hidden: int = 16
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("deviation", torch.ones(features))
        self.encoder = nn.Linear(features, latent)
        self.feature_key = nn.Linear(1, attention)
        self.feature_query = nn.Parameter(torch.randn(attention) / math.sqrt(attention))
        self.gru = nn.GRUCell(latent, hidden)
        self.head = nn.Sequential(nn.Linear(hidden + latent, 48), nn.ReLU(), nn.Linear(48, 1))

    def fit_scale(self, sequences: Tensor) -> None:
        """Set the z-score statistics, which are saved with the weights."""
        rows = sequences.flatten(0, 1)
        mean = rows.nanmean(0).nan_to_num()
        deviation = (rows - mean).square().nanmean(0).nan_to_num().sqrt()
        self.mean.copy_(mean)
        # The floor keeps a feature that hardly varied in pre-training from exploding later.
        self.deviation.copy_(deviation.clamp(min=0.1))

    def forward(self, sequences: Tensor) -> Tensor:
        return self.what_if(sequences[:, :-1], sequences[:, -1:])[0][:, 0]

    def what_if(self, history: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        """Score P alternative last steps [B, P, F] after one history [B, L - 1, F].

        Return the logits [B, P] and the temporal attention [B, P, L].
        """
        batch, plans = last.shape[:2]
        encoded = self._encode(torch.cat([history, last], dim=1))
        past, now = self._attend(encoded).split([history.shape[1], plans], dim=1)
        # The cell over a whole sequence, in one call.
        start = past.new_zeros(1, batch, self.gru.hidden_size)
        weights = tuple(self.gru.parameters())
        earlier, (state,) = torch.gru(past, start, weights, True, 1, 0.0, False, False, True)
        final = self.gru(now.flatten(0, 1), state.repeat_interleave(plans, 0))
        context, alpha = self._recall(earlier, final.unflatten(0, (batch, plans)))
        return self.head(torch.cat([context, encoded[:, -plans:]], dim=-1))[..., 0], alpha

    def _recall(self, earlier: Tensor, final: Tensor) -> tuple[Tensor, Tensor]:
        scores = torch.cat([final @ earlier.mT, final.square().sum(-1, keepdim=True)], dim=-1)
        alpha = (scores / math.sqrt(self.gru.hidden_size)).softmax(-1)
        return alpha[..., :-1] @ earlier + alpha[..., -1:] * final, alpha

    def _encode(self, states: Tensor) -> Tensor:
        # A missing value contributes nothing; a flag among the features says that it is missing.
        return self.encoder(((states - self.mean) / self.deviation).nan_to_num()).relu()

    def _attend(self, encoded: Tensor) -> Tensor:
        # The d_a axis goes first: it is too short to vectorise over.
        key = self.feature_key
        keys = torch.addcmul(key.bias[:, None], key.weight, encoded.reshape(1, -1)).tanh()
        return (self.feature_query @ keys).view_as(encoded).softmax(-1) * encoded
