"""Timing problems on made-up data, and keeping better schedules than the planner's."""
