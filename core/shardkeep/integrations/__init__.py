"""Adapters that make a training framework checkpoint with Shardkeep. Each imports only its own framework."""
