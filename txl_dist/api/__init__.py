"""What the commands do, as functions. `txl_dist` exports them, and `cli` calls them."""
