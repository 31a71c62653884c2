"""The least linear change to a reward that removes a bias, and how much of it to take."""
