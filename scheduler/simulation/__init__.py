"""A seeded simulator that drives the real `Pacer` and `Admission`, and the peers they face."""
