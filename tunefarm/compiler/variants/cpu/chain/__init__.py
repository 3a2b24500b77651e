"""A depthwise convolution or a gate, with its 1×1 neighbours, on a CPU."""
