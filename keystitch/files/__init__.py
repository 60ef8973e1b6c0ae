"""Reading the files that users bring, and writing the ones they take away."""
