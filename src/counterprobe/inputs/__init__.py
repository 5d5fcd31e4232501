"""Reading users' text files as they were really saved."""
