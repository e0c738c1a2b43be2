"""The schedule's walk and one round, for ranks, the simulator and sites alike."""
