"""What a round does, and when. Written once, for real ranks and the simulator alike."""
