"""Machine code: generating it, linking it into a TVM library, and reading such a library."""
