"""Adapters that make a training framework checkpoint with Shardkeep. Each imports it only when called."""
