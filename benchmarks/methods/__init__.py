"""What runs on a task: CARD, its ablations and its peers."""
