"""What can be said of a program without running it: its cost, its ranges, its formulas and its axes."""
