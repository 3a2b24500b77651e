"""What a board is: the known CPUs and Jetsons, profiles by name, and a description from a board's own facts."""
