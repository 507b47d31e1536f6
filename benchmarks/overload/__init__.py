"""Overload and tenants. Each scenario runs on a simulated cluster or a live one."""
