"""An auto-tuning farm for NVIDIA Jetson boards."""
