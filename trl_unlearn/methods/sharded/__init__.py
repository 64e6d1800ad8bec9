"""`method: sharded` and `logged`: independent shards, of which a deletion retrains one."""
