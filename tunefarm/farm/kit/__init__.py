"""The host's side of the hardware kit: building what `tunefarm.device.kit` runs."""
