"""The parts of the topic `shuffle`."""
