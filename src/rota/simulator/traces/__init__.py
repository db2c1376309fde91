"""Records of past work, read into jobs that the simulator can replay."""
