"""The parts of the topic `device`: its clock, its workloads, its peers and its training steps."""
