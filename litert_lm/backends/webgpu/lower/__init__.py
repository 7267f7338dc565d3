"""The dispatches for each kind of op. `Lowering` decides when each is called."""
