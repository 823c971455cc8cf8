"""Files, the network, runtimes and the user."""
