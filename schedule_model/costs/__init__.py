"""Where times and sizes come from: a profile, or a transformer's shape and a device. Milliseconds and bytes."""
