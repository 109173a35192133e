"""What the admission actor decides: who goes next, to which replica, and each replica's grant."""
