"""The one matrix product of a GPU: a loader for each side, and an atom that multiplies their tiles."""
