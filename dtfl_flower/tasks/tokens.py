"""The ids that mean the same in all text. This imports nothing, so readers of data may use it."""

START, UNKNOWN, FIRST_CHARACTER = range(3)
"""Among characters. `START` also pads an example's end."""
NO_TOKEN = -1
"""Pads the input of a pre-trained model, whose tokeniser has a use for every other id."""
NO_TARGET = -100
"""Pads the targets of next-token prediction, as PyTorch's cross-entropy expects."""
