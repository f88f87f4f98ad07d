"""Running one job on several ranks: launching them, their collectives, and stopping them together."""
