"""Takes a thinker's hidden states at a prompt's media, which a speaker needs in place of tokens."""
