"""What the releases showed and wrote, and tests that it all still holds. `record*.py` make `recorded/`."""
