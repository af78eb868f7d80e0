"""The built-in model of text: a recurrent network over characters."""

from torch import Tensor, nn

from dtfl_flower.tasks.tokens import START

EMBEDDING, HIDDEN = 32, 128


class CharacterGru(nn.Module):
    """Answers at each position, or else once for the mean of the text's states."""

    def __init__(self, vocabulary: int, outputs: int, per_position: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, EMBEDDING)
        self.gru = nn.GRU(EMBEDDING, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, outputs)
        self.per_position = per_position

    def forward(self, ids: Tensor) -> Tensor:
        states = self.gru(self.embedding(ids))[0]
        if self.per_position:
            return self.head(states)
        real = (ids != START)[..., None]
        return self.head((states * real).sum(1) / real.sum(1).clamp(min=1))
