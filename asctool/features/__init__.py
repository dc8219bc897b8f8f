"""Feature extraction: functions from arrays to arrays."""
