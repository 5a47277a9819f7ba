"""Where ranks go, which network they use, and the ways to start them."""
