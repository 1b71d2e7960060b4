"""What a store, a format, a layer and a plugin must provide. `shardkeep.backend` exports these."""
