"""The tuning loop: builds, leases and recovery."""
