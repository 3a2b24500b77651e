"""A depthwise convolution or a gate, with its 1×1 neighbours, on codes."""
