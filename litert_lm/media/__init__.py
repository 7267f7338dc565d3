"""What lies between a user's image, sound or sentence and an encoder's graph. Nothing here runs a graph."""
