from tests.cli.harness import here, run

__all__ = ["here", "run"]
