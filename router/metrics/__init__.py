"""The series at /metrics and /admin/metrics."""
