"""Number formats, statistics, calibrators, algorithms and recipes. Nothing here knows a framework or a runtime."""
