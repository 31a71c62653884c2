"""The trainers, their rows and their objective, and how a command runs and resumes them."""
