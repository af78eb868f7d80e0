"""Local training in textbook PyTorch, for the engines to be compared with."""

import copy

import torch
from torch import nn


class Opaque(nn.Sequential):
    """Arithmetic of its own has it trained one device at a time."""

    def forward(self, x):
        return super().forward(x) + torch.zeros(1)


def plain_training(model, job, x, y, batch_size, optimiser_of, clip_norm=0.0, correction=None):
    """Return the job's trained state. `correction` is added to each gradient, once clipped."""
    own, rng, batches = copy.deepcopy(model), copy.deepcopy(job.rng), []
    for name, tensor in own.state_dict(keep_vars=True).items():
        tensor.data = torch.tensor(job.start.get(name, tensor.detach().numpy()))
    learning = {name: p for name, p in own.named_parameters() if p.requires_grad}
    starts = {name: p.detach().clone() for name, p in learning.items()}
    optimiser = optimiser_of(list(learning.values()))
    while len(job.examples) and len(batches) < job.steps:
        order = rng.permutation(job.examples) if len(job.examples) > batch_size else job.examples
        batches += torch.from_numpy(order).split(batch_size)
    for rows in batches[: job.steps]:
        loss = nn.functional.cross_entropy(
            own(torch.from_numpy(x)[rows]), torch.from_numpy(y)[rows]
        )
        drift = sum((p - starts[name]).square().sum() for name, p in learning.items())
        optimiser.zero_grad()
        (loss + job.proximal_mu / 2 * drift).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(learning.values(), clip_norm)
        for name, values in (correction or {}).items():
            learning[name].grad += torch.from_numpy(values)
        optimiser.step()
    return {name: own.state_dict()[name].numpy() for name in job.start}
