"""Short programs, interrupted at each of their checkpoints and failed at each driver call."""
