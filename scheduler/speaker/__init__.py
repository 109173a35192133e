"""The decisions of a speaker, which turns the tokens of answers into audio."""
