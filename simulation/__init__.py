"""The ground truth that strategies must not see."""
