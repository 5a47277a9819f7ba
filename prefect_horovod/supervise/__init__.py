"""One attempt: start it, watch it, stop it, and collect what it left."""
