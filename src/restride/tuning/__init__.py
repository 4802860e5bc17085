"""Autotuning: timing problems on synthetic data, and storing schedules that beat the planner's."""
