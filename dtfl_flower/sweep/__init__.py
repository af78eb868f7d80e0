"""Many runs from one file: grids, seeds and tuning."""
