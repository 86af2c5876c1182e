"""Running a party: its steps, in one process with the others or over the network."""
