"""The parts of `checkpoints.py`."""
