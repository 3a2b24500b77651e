"""From a graph to tasks, from a schedule to code, from code to a bundle."""
