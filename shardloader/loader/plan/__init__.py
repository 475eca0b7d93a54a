"""The epoch's plan as pure arithmetic: windows, ranks' parts, positions and checkpoints."""
