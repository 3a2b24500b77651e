"""Writing a program down as a bundle. Of these, only a call of `write_bundle` imports TVM."""

from tunefarm.compiler.bundle.contents import write_bundle
from tunefarm.compiler.bundle.folder import archive, check_destination

__all__ = ["archive", "check_destination", "write_bundle"]
