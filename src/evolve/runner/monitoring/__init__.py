"""Follows a run's events for those who operate it: logs, alerts and traces."""
