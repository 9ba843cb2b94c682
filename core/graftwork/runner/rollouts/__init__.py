"""What a trainer calls: lending it the device's memory, and taking its weights."""
