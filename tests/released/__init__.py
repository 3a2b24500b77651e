"""What the release at commit 5f69e56 stored and offered, and tests that all of it still works."""
