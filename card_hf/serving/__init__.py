"""Rewards over HTTP: the routes, who may call them, and batches across requests. Needs the serve extra."""
