"""Rows from files, the tokens and targets made of them, and the order in which they are served."""
