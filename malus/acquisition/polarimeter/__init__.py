"""A camera between a generator and an analyser, as a source of one B per cycle of states."""
