"""A model that imports nothing of this project, so that any version can train it."""

from torch import nn

WINDOW_SHAPE = 6, 128


def sensor() -> nn.Module:
    """For windows of an accelerometer and a gyroscope."""

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv1d(inputs, outputs, 5, padding=2), nn.BatchNorm1d(outputs), nn.ReLU()]

    pooled = *block(WINDOW_SHAPE[0], 16), nn.MaxPool1d(2), *block(16, 32), nn.MaxPool1d(2)
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*pooled, *block(32, 64), *head)
