"""Stores the message of a task that must wait, and hands it to a worker when its turn comes."""
