"""Holds admission against the real scheduler, on generated clusters."""
