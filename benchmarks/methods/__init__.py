"""What runs on a task: CARD and its peers."""
